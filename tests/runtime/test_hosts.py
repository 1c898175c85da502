"""What libtpu is given on each kind of host, by real launchers and beside the real JAX."""

import itertools

import pytest
from hosts import HOSTS, Host, settings_seen
from jobs import free_port, script, start, torchrun
from support import finish_script

BARRIER = "--xla_tpu_use_enhanced_launch_barrier"
BOUNDS = {"vm": "2,2,1", "kaggle": "2,4,1", "colab": "1,1,1", "gke": "2,2,1,2"}
#: It makes `import jax` do what it does on a TPU host.
AS_ON_A_TPU = {"JAX_FORCE_TPU_INIT": 1}
IMPORTS = {
    "before": "import jax\nimport torch, torch_tpu",
    "after": "import torch, torch_tpu\nimport jax",
    "never": "import torch, torch_tpu",
}
JOB = """
import sys, torch.distributed as dist

def work(rank, ranks, store=None):
    torch.tpu.set_device(rank)
    if store:
        dist.init_process_group("tpu_dist", store, rank=rank, world_size=ranks)
    else:
        dist.init_process_group("tpu_dist")
    x = torch.full((2,), rank + 1.0).to(f"tpu:{rank}")
    gathered = [torch.empty_like(x) for _ in range(ranks)]
    dist.all_gather(gathered, x)
    assert [each.cpu()[0] for each in gathered] == list(range(1, ranks + 1))
    assert torch.tpu.get_device_properties().platform == "tpu"
    dist.destroy_process_group()

if __name__ == "__main__":
    ranks = torch.tpu.device_count()
    if "RANK" in os.environ:
        work(int(os.environ["RANK"]), ranks)
    else:
        torch.multiprocessing.spawn(work, (ranks, f"file://{sys.argv[1]}/store"), ranks)
"""


def combinations():
    """`make test` has each launcher and each order once."""
    quick = [
        ("vm", "spawn", "never"),
        ("kaggle", "torchrun", "after"),
        ("colab", "torchrun", "before"),
    ]
    for each in itertools.product(HOSTS, ["torchrun", "spawn"], IMPORTS):
        yield pytest.param(*each, marks=[] if each in quick else [pytest.mark.full])


@pytest.mark.parametrize(("name", "launcher", "order"), list(combinations()))
def test_each_rank_has_its_chip(name, launcher, order, tmp_path):
    host, path = HOSTS[name], tmp_path / "job.py"
    path.write_text(f"import os\n{IMPORTS[order]}\n{JOB}")
    dumps = tmp_path / "dumps"
    environment = host.environment(tmp_path) | AS_ON_A_TPU | {"TORCH_TPU_DUMP_DIR": dumps}
    if launcher == "torchrun":
        job = torchrun(host.devices, path, **environment)
    else:
        job = start(path, tmp_path, **environment)
    assert "through the host" not in finish_script(job).stderr
    on_the_device = any("stablehlo.all_gather" in x.read_text() for x in dumps.glob("*"))
    assert on_the_device == (host.devices > 1)

    one = ",".join("1" * len(BOUNDS[name].split(",")))
    for rank in range(host.devices):
        expected = host.presets | {"LIBTPU_INIT_ARGS": f"{BARRIER}=false"}
        if host.devices > 1 or launcher == "torchrun":
            expected |= {
                "TPU_VISIBLE_CHIPS": str(rank),
                "CLOUD_TPU_TASK_ID": str(rank),
                "TPU_PROCESS_BOUNDS": BOUNDS[name],
                "TPU_HOST_BOUNDS": BOUNDS[name],
                "TPU_CHIPS_PER_PROCESS_BOUNDS": one,
                "TPU_CHIPS_PER_HOST_BOUNDS": one,
                "TPU_PROCESS_ADDRESSES": ",".join(
                    f"localhost:{8476 + i}" for i in range(host.devices)
                ),
                "TPU_PROCESS_PORT": str(8476 + rank),
                "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            }
        ignored = ("TORCH_TPU_", "TPU_ML_", "TPU_SKIP_MDS", "TPU_LIBRARY_", "JAX_")
        seen = settings_seen(tmp_path, rank)
        assert {key: x for key, x in seen.items() if not key.startswith(ignored)} == expected


def test_two_hosts_with_presets_for_one_process_each(tmp_path):
    presets = {
        "TPU_TOPOLOGY": "2x1x1",
        "TPU_HOST_BOUNDS": "2,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1",
        "TPU_PROCESS_ADDRESSES": "localhost:8471,localhost:8471",
        "TPU_PROCESS_PORT": "8471",
        "TPU_WORKER_ID": "{worker}",
    }
    source = """
        from torch_tpu._runtime import jobs
        jobs._own_address = lambda: f"127.0.0.{1 + int(os.environ['GROUP_RANK'])}"
        x = torch.ones(2, device="tpu")
        dist.init_process_group("tpu_dist")
        dist.all_reduce(x)
        assert x.tolist() == [4, 4]
    """
    path, host, job = (
        script(tmp_path, source),
        Host("v7", 2, presets),
        {"port": free_port(), "nodes": 2},
    )
    nodes = [torchrun(2, path, node=n, **job, **host.environment(tmp_path, n)) for n in (0, 1)]
    for node in nodes:
        finish_script(node)
    seen = settings_seen(tmp_path, 3)
    addresses = "127.0.0.1:8476,127.0.0.1:8477,127.0.0.2:8476,127.0.0.2:8477"
    names = "PROCESS_ADDRESSES", "PROCESS_PORT", "PROCESS_BOUNDS", "HOST_BOUNDS", "VISIBLE_CHIPS"
    assert [seen[f"TPU_{name}"] for name in names] == [addresses, "8477", "2,1,1,2", "2,1,1,2", "1"]


def run_alone(source, folder, **environment):
    return finish_script(start("-c", source, **HOSTS["kaggle"].environment(folder) | environment))


@pytest.mark.parametrize("order", ["before", "after"])
def test_one_process_keeps_the_presets_and_the_users_flags(order, tmp_path):
    flags = f"--other=1 {BARRIER}=true"
    source = f"{IMPORTS[order]}\ntorch.tpu.init()"
    run_alone(source, tmp_path, LIBTPU_INIT_ARGS=flags, **AS_ON_A_TPU)
    expected = HOSTS["kaggle"].presets | {"LIBTPU_INIT_ARGS": flags}
    assert settings_seen(tmp_path, 0).items() >= expected.items()
    assert "TPU_PROCESS_BOUNDS" not in settings_seen(tmp_path, 0)


#: With no chip the real JAX is never let choose the TPU, so this one does as it would.
JAX_STAND_IN = """
import os, sys, types
values = {"jax_platforms": os.environ.get("JAX_PLATFORMS", "tpu,cpu")}
config = types.SimpleNamespace(values=values, update=values.__setitem__)
def compute():
    opened = dict.fromkeys(values["jax_platforms"].split(","))
    sys.modules["jax._src.xla_bridge"] = types.SimpleNamespace(_backends=opened)
"""
USE = "jax.compute(); torch.tpu.init(); assert jax.config.values['jax_platforms'] == 'cpu'"
REFUSED = "import pytest\nwith pytest.raises(RuntimeError, match='JAX has taken'): torch.tpu.init()"


@pytest.mark.parametrize(
    ("source", "notices"),
    [
        (f"import jax, torch; {USE}", 1),
        (f"import torch, importlib.util; importlib.util.find_spec('jax'); import jax; {USE}", 1),
        (f"import jax; jax.compute(); import torch; {REFUSED}", 0),
        (
            f"os.environ['JAX_PLATFORMS'] = 'tpu,cpu'; import torch, jax; jax.compute(); {REFUSED}",
            0,
        ),
    ],
    ids=["before", "after", "it was first", "the user's choice"],
)
def test_jax_leaves_the_chip(source, notices, tmp_path):
    (tmp_path / "jax.py").write_text(JAX_STAND_IN)
    setup = (
        f"import os, sys; sys.path.insert(0, {str(tmp_path)!r}); del os.environ['JAX_PLATFORMS']"
    )
    assert run_alone(f"{setup}\n{source}", tmp_path).stderr.count("JAX runs on the CPU") == notices


def test_a_connection_beyond_loopback_would_be_caught(tmp_path):
    """It raises the event by hand, and opens nothing."""
    source = "import sys; sys.audit('socket.connect', None, ('192.0.2.1', 80))"
    with pytest.raises(AssertionError, match="beyond loopback"):
        run_alone(source, tmp_path)


PAIR = Host("v5e", 2, {"TPU_TOPOLOGY": "2x1"})


def test_a_spawned_rank_that_takes_the_chips_too_early_is_told_why(tmp_path):
    source = """
        if __name__ == "__main__":
            torch.tpu.init()
            torch.multiprocessing.spawn(torch.tpu.synchronize)
    """
    with pytest.raises(AssertionError, match=r"(?s)already in use.*init_process_group first"):
        finish_script(start(script(tmp_path, source), **PAIR.environment(tmp_path)))


def test_an_unsupported_chip_is_refused_at_the_first_use(tmp_path):
    source = """
        import pytest
        torch.accelerator.set_device_index(1)
        for use in (torch.nn.Linear(2, 2).tpu, lambda: torch.ones(2, device="tpu"), torch.tpu.init):
            with pytest.raises(RuntimeError, match="This machine has a TPU v2 or v3"):
                use()
    """
    finish_script(start(script(tmp_path, source), **Host("v2 or v3", 4, {}).environment(tmp_path)))


def test_a_rank_that_never_comes_is_named(tmp_path):
    source = f"""
        import datetime, pytest
        timeout = datetime.timedelta(seconds=2)
        with pytest.raises(dist.DistBackendError, match=r"2 s .* for rank\\(s\\) 1 to join"):
            dist.init_process_group("tpu_dist", "file://{tmp_path}/store", timeout, 2, 0)
    """
    job = start(script(tmp_path, source), **PAIR.environment(tmp_path))
    assert "still waiting for rank(s) 1" in finish_script(job).stderr


def test_a_collective_that_never_ends_is_an_exception_and_loses_nothing(tmp_path):
    source = """
        import datetime, pytest
        dist.init_process_group("tpu_dist")
        group = dist.new_group(timeout=datetime.timedelta(seconds=4))
        weights, x = torch.ones(2).to("tpu") * 3, torch.ones(2).to("tpu")
        dist.all_reduce(x)  # the program is compiled, and the ranks are in step
        assert (weights.tolist(), x.tolist()) == ([3, 3], [2, 2])
        dist.barrier()
        os.environ["STRICT_PLUGIN_HOLD"] = "run:all_reduce"
        dist.all_reduce(x, group=group)
        event = torch.tpu.current_stream().record_event()
        for wait in (x.cpu, torch.tpu.synchronize, event.synchronize, (x + 1).cpu):
            with pytest.raises(dist.DistBackendError, match="after 4 s of waiting for all_reduce"):
                wait()
        assert weights.tolist() == [3, 3]
    """
    job = torchrun(2, script(tmp_path, source), **PAIR.environment(tmp_path))
    assert finish_script(job, 200).stderr.count("still waiting for all_reduce") == 2


@pytest.mark.full
def test_training_with_a_process_a_chip(tmp_path):
    names = ["ddp-fused", "fsdp-eager"]
    finish_script(torchrun(2, "-m", "ranks", tmp_path, *names, **PAIR.environment(tmp_path)))
    assert (tmp_path / "1.json").read_text().count("passed") == len(names)
