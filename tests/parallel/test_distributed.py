"""torch.distributed: on the device with ranks as threads, and through the host under torchrun."""

import pytest
from jobs import assert_passed, free_port, run_checks, script, start, torchrun
from ranks import asynchrony, collectives, tables
from support import ROOT, STRICT, finish_script, script_result

full = pytest.mark.full
TRANSPORTS = pytest.mark.parametrize("transport", ["device", "host"])


@pytest.mark.parametrize(
    ("transport", "ranks"),
    [
        ("device", 2),
        ("host", 2),
        pytest.param("device", 4, marks=full),
        pytest.param("host", 4, marks=full),
    ],
)
def test_collectives(transport, ranks, tmp_path):
    dumps = tmp_path / "dumps"
    run_checks(transport, ranks, collectives.CHECKS, tmp_path, TORCH_TPU_DUMP_DIR=dumps)
    texts = [path.read_text() for path in dumps.iterdir()]
    for op in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
        assert any(f"stablehlo.{op}" in text for text in texts) == (transport == "device")
    fused = [text for text in texts if "stablehlo.all_reduce" in text and "cosine" in text]
    expected = [2 + (ranks > 2)] * (transport == "device")  # a half of two ranks needs none
    assert [text.count("stablehlo.all_reduce") for text in fused] == expected


@pytest.mark.parametrize(
    ("transport", "ranks"),
    [
        ("device", 2),
        ("host", 2),
        pytest.param("device", 4, marks=full),
        pytest.param("slice", 4, marks=full),
    ],
)
def test_calls_that_do_not_wait(transport, ranks, tmp_path):
    run_checks(transport, ranks, asynchrony.CHECKS, tmp_path)


@full
@pytest.mark.parametrize("chip", ["v4", "v5e", "v5p", "v6e", "v7"])
def test_the_tpu_compiler_accepts_the_collectives(chip, tmp_path, compiler):
    run_checks("device", 4, collectives.CHECKS, tmp_path, TORCH_TPU_TARGET=chip)


def test_collectives_between_devices_whose_ids_are_out_of_order(tmp_path):
    run_checks("device", 4, collectives.CHECKS, tmp_path, TORCH_TPU_PLATFORM=STRICT)


@full
def test_ranks_whose_chips_form_no_slice_go_through_the_host_and_say_so(tmp_path):
    source = """
        dist.init_process_group("tpu_dist")
        dist.all_reduce(x := torch.ones(2, device="tpu"))
        assert x.tolist() == [2, 2]
    """
    job = torchrun(2, script(tmp_path, source), TORCH_TPU_PLATFORM=STRICT)
    assert "are not those of one slice" in finish_script(job).stderr


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=full)])
@pytest.mark.parametrize("transport", ["host", pytest.param("slice", marks=full)])
def test_tables_with_sparse_gradients(transport, ranks, tmp_path):
    run_checks(transport, ranks, tables.CHECKS, tmp_path)


def test_training_on_the_device(tmp_path):
    run_checks("device", 2, ["ddp-fused", "fsdp-eager"], tmp_path)


@full
@TRANSPORTS
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("way", ["eager", "compiled", "fused"])
def test_every_kind_of_parallelism(transport, ranks, way, tmp_path):
    kinds = ["ddp", "fsdp", "tp"] + ["mesh"] * (ranks == 4)
    run_checks(transport, ranks, [f"{kind}-{way}" for kind in kinds], tmp_path)


@full
@TRANSPORTS
def test_a_checkpoint_of_four_ranks_resumes_on_two(transport, tmp_path):
    run_checks(transport, 4, ["save"], tmp_path)
    run_checks(transport, 2, ["resume"], tmp_path)


@full
def test_a_job_killed_during_an_asynchronous_save_resumes_on_fewer_ranks(tmp_path):
    _, stderr = torchrun(4, "-m", "ranks", tmp_path, "die-while-saving").communicate(timeout=900)
    assert "SIGKILL" in stderr
    assert list(tmp_path.glob("step-5/*.distcp"))
    run_checks("host", 2, ["resume"], tmp_path)


@full
def test_two_nodes_that_share_a_disk_cache(tmp_path):
    cache = tmp_path / "cache"
    for attempt in ("cold", "warm"):
        port, before = free_port(), {path: path.read_bytes() for path in cache.rglob("*.xla")}
        command = ["-m", "ranks", tmp_path, "fsdp-eager"]
        job = {"port": port, "nodes": 2, "TORCH_TPU_CACHE_DIR": cache}
        dumps = {"TORCH_TPU_DUMP_DIR": tmp_path / attempt}
        for node in [torchrun(2, *command, node=node, **job, **dumps) for node in (0, 1)]:
            finish_script(node)
        assert_passed(["fsdp-eager"], 4, tmp_path)
    assert before
    assert before == {path: path.read_bytes() for path in cache.rglob("*.xla")}


def test_spawned_ranks_have_an_index_each_and_keep_their_seed(tmp_path):
    source = f"""
        def work(rank):
            torch.manual_seed(5)
            dist.init_process_group("tpu_dist", "file://{tmp_path}/store", rank=rank, world_size=2)
            x = torch.rand(3, device=f"tpu:{{rank}}")
            total = x.clone()
            dist.all_reduce(total)
            assert torch.equal(total, 2 * x)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    finish_script(start(script(tmp_path, source)))


def test_a_rank_that_has_started_its_device_joins_one_that_has_not(tmp_path):
    source = f"""
        def work(rank):
            if rank == 0:
                torch.tpu.init()
            dist.init_process_group("tpu_dist", "file://{tmp_path}/store", rank=rank, world_size=2)
            for group in (None, dist.new_group()):
                x = torch.full((2,), rank + 1.0).to("tpu")
                dist.all_reduce(x, group=group)
                assert x.tolist() == [3, 3]
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    finish_script(start(script(tmp_path, source)))


def test_a_dead_or_absent_rank_is_an_exception(tmp_path):
    """The ranks are started by hand, since torchrun would stop the survivor."""
    source = """
        import datetime, pytest
        from torch_tpu._runtime import jobs
        rank = int(os.environ["LOCAL_RANK"])
        assert (torch.tpu.device_count(), torch.tpu.current_device()) == (2, rank)
        assert not torch.tpu.is_initialized()
        assert jobs.exchange_hosts(200) == ["127.0.0.1"] * 2
        x = torch.ones(3).to(f"tpu:{rank}") + 1
        assert x.to(f"tpu:{1 - rank}").tolist() == [2] * 3
        dist.init_process_group("tpu_dist")
        impatient = dist.new_group(timeout=datetime.timedelta(seconds=3))
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="(?i)did not arrive.*timed out"):
                dist.all_reduce(x, group=impatient)
        dist.all_reduce(x)
        if rank == 1:
            os.kill(os.getpid(), 9)
        with pytest.raises(dist.DistBackendError, match="another rank has died"):
            dist.all_reduce(x)
        assert x.tolist() == [4] * 3
    """
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    path = script(tmp_path, source)
    survivor, victim = (start(path, RANK=rank, LOCAL_RANK=rank, **job) for rank in (0, 1))
    try:
        finish_script(survivor, timeout=200)
    finally:
        victim.kill()
        victim.communicate()


@full
@pytest.mark.parametrize("chips", [4, 256])
def test_one_process_estimates_its_share_of_a_slice(chips, compiler, request):
    # The strict plugin's memory is that of the CPU's compiler, which holds 16 layers at once.
    is_strict = request.node.callspec.params["compiler"] == "strict"
    source = f"""
        from torch.distributed.fsdp import fully_shard
        torch.tpu.distributed.init_stand_in({chips})
        with torch.device("meta"):
            model = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096, False) for _ in range(16)])
        for layer in [*model, model]:
            fully_shard(layer)
        model.to_empty(device="tpu")
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.ones(8, 4096, device="tpu")

        def step():
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        with torch.tpu.precision(torch.tpu.Precision.DEFAULT):
            found = torch_tpu.estimate(step)
            peak = (torch_tpu.estimate(step, libtpu=False) if {is_strict} else found).peak_bytes
        texts = [program.stablehlo for program in found.programs]
        ops = [sum(x.count(f".{{op}}") for x in texts) for op in ("all_gather", "reduce_scatter")]
        print(json.dumps([ops, peak, any("1x{chips}xi64" in x for x in texts)]))
    """
    ops, peak, spans_the_slice = script_result(source)
    layer = 4096 * 4096 * 4
    assert (ops, spans_the_slice) == ([31, 16], True)  # the first layer's input needs no gradient
    assert 3 * 16 * layer / chips < peak < 5 * 16 * layer / chips + 8 * layer


@full
def test_the_example():
    lines = finish_script(torchrun(2, ROOT / "examples" / "sharded.py")).stdout.splitlines()
    losses = [float(line.split()[-1]) for line in lines if "loss" in line]
    assert losses[-1] < losses[0] / 2
