"""What `torch.accelerator` and `torch.tpu` offer beside ops: devices, memory, streams, events."""

import gc

import numpy as np
import pytest
import torch
from support import DEVICE, assert_matches, count, run_script, script_result

MIB = 1 << 20


def test_torch_accelerator():
    assert torch.accelerator.current_accelerator(check_available=True).type == "tpu"
    assert torch.accelerator.device_count() == torch.tpu.device_count()
    assert torch.get_device_module() is torch.tpu
    dtypes = torch.accelerator.get_device_capability()["supported_dtypes"]
    assert {torch.bfloat16, torch.int64, torch.float8_e4m3fn} <= dtypes
    assert not {torch.complex32, torch.qint8} & dtypes
    assert torch.ones(2).to(0).device == torch.ones(2).tpu().device == torch.device(DEVICE)
    torch.accelerator.empty_cache()
    if hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()


def test_two_devices():
    run_script(
        """
        x = torch.ones(256, device="tpu:1")
        assert [torch.tpu.memory_allocated(i) for i in (0, 1)] == [0, 1024]
        side = torch.tpu.Stream(1)
        with torch.tpu.stream(side):
            assert (torch.tpu.current_device(), torch.tpu.current_stream()) == (1, side)
            assert torch.tpu.current_stream(0) == torch.tpu.default_stream(0)
        assert torch.tpu.current_device() == 0
        assert torch.tpu.current_stream(1) == torch.tpu.default_stream(1)
        with torch.tpu.device_of(x):
            assert torch.accelerator.current_device_index() == 1

        torch.manual_seed(3)
        first = torch.rand(4, device="tpu:0").tolist()
        assert torch.rand(4, device="tpu:1").tolist() == first
        assert torch.tpu.default_generators[1].device == x.device

        stages = [torch.nn.Linear(4, 4) for _ in range(2)]
        def gradient(devices):
            h = given = torch.ones(3, 4, requires_grad=True)
            for stage, device in zip(stages, devices):
                h = stage.to(device)(h.to(device, non_blocking=True)).tanh()
            h.sum().backward()
            return given.grad
        torch.testing.assert_close(gradient(["tpu:0", "tpu:1"]), gradient(["cpu", "cpu"]))

        model, batch = torch.nn.Sequential(*stages), torch.randn(5, 4)
        def gradients(wrapped):
            return torch.autograd.grad(wrapped(batch).square().sum(), list(model.parameters()))
        expected = gradients(model)
        for indices in ([0], [0, 1]):
            actual = gradients(torch.nn.DataParallel(model.to("tpu"), indices))
            torch.testing.assert_close(actual, expected, check_device=False)
        """,
        TORCH_TPU_PLATFORM="cpu",
        TORCH_TPU_CPU_DEVICES=2,
    )


def test_memory_statistics():
    gc.collect()  # or the tensors in an earlier test's cycles may be freed midway
    torch.ones(MIB, device=DEVICE) * 2  # at first sight, inferring a shape makes one more storage
    torch.tpu.reset_peak_memory_stats()
    torch.tpu.reset_accumulated_memory_stats()
    before = torch.tpu.memory_stats()
    start = torch.tpu.memory_allocated()
    x = torch.ones(MIB, device=DEVICE)
    view, y = x[1:], x * 2
    assert torch.accelerator.memory_allocated() == start + 8 * MIB
    del y
    after = torch.tpu.memory_stats()
    assert torch.tpu.memory_allocated() == start + 4 * MIB
    assert torch.tpu.max_memory_allocated() == start + 8 * MIB
    assert after["allocation.all.current"] == before["allocation.all.current"] + 1
    assert after["allocated_bytes.all.allocated"] == 8 * MIB
    assert after["allocated_bytes.all.freed"] == 4 * MIB
    assert f"{start + 8 * MIB:,}" in torch.tpu.memory_summary()
    torch.tpu.reset_peak_memory_stats()
    view.untyped_storage().resize_(MIB)
    assert torch.tpu.max_memory_allocated() == start + 4 * MIB
    assert torch.tpu.memory_reserved() >= torch.tpu.memory_allocated() == start + MIB
    free, total = torch.tpu.mem_get_info()
    assert 0 < free < total == torch.tpu.get_device_properties().total_memory


def test_the_reserved_peak_covers_a_programs_temporaries():
    x = torch.ones(2048, 8).to(DEVICE)
    total = (x @ x.T).sort().values.sum()
    torch.tpu.reset_peak_memory_stats()
    start = torch.tpu.max_memory_allocated()
    assert total.item() == 8 * 2048**2
    assert torch.tpu.max_memory_allocated() == start
    assert torch.tpu.max_memory_reserved() >= 16 * MIB


def test_streams_and_untimed_events_do_not_cut():
    x, side, ready = torch.ones(4).to(DEVICE), torch.tpu.Stream(), torch.tpu.Event()
    weight = torch.ones(4).to(DEVICE).requires_grad_()
    side.wait_stream(torch.tpu.current_stream())
    with torch.tpu.stream(side):
        assert torch.accelerator.current_stream() == side != torch.tpu.default_stream()
        y = (x + 1) * weight
        ready.record()
    torch.tpu.current_stream().wait_event(ready)
    y.record_stream(side)
    y.square().sum().backward()
    assert count("launches") == 0
    assert weight.grad.tolist() == [8] * 4
    assert count("launches") == 1


@pytest.mark.parametrize("make", [torch.tpu.Event, torch.Event])
def test_an_event_waits_for_the_work_before_it_only(make):
    event, x = make(), torch.ones(4).to(DEVICE) + 1
    assert isinstance(event, torch.tpu.Event)
    assert event.query()
    event.record()
    y = x * 3
    event.synchronize()
    assert event.query()
    assert (count("launches"), count("pending_ops")) == (1, 1)
    assert y.tolist() == [6] * 4


def test_polling_launches_the_work():
    x = torch.ones(4).to(DEVICE) + 1
    event = torch.tpu.current_stream().record_event()
    while not event.query():
        pass
    y = x + 1
    while not torch.tpu.current_stream().query():
        pass
    assert (count("launches"), count("host_syncs")) == (2, 0)
    assert y.tolist() == [3] * 4


def test_timed_events():
    start, end = (torch.tpu.Event(enable_timing=True) for _ in range(2))
    x = torch.ones(256, 256).to(DEVICE) * 2
    start.record()
    y = x @ x
    end.record()
    assert count("launches") == 2
    end.synchronize()
    assert start.elapsed_time(end) == -end.elapsed_time(start) > 0
    assert y[0, 0].item() == 1024
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(torch.tpu.current_stream().record_event())


def test_pinned_and_non_blocking_copies():
    host = torch.arange(1 << 19, dtype=torch.float32).pin_memory()
    assert host.is_pinned()
    assert host[5:].is_pinned()
    assert not host.clone().is_pinned()
    expected, moved = host * 2, host.to(DEVICE, non_blocking=True)
    host.zero_()
    back = (moved * 2).to("cpu", non_blocking=True)
    torch.tpu.synchronize()
    assert back.is_pinned()
    assert_matches(back, expected)


def test_the_default_device():
    torch.set_default_device("tpu")
    try:
        layer, x = torch.nn.Linear(3, 2), torch.tensor([[1.0, 2.0, 3.0]])
        optimizer = torch.optim.AdamW(layer.parameters())
        layer(x).sum().backward()
        optimizer.step()
        assert {t.device.type for t in (layer.weight, x, torch.randperm(3))} == {"tpu"}
        assert "1., 2., 3." in str(layer.weight.grad)
    finally:
        torch.set_default_device(None)


def test_generators_and_fork_rng():
    generator = torch.Generator("tpu").manual_seed(5)
    state, default_state = generator.get_state(), torch.tpu.random.get_rng_state()
    first = torch.randn(8, device=DEVICE, generator=generator)
    assert_matches(torch.randn(8, device=DEVICE, generator=generator.set_state(state)), first)
    with torch.random.fork_rng(device_type="tpu"):
        torch.manual_seed(5)
        assert_matches(torch.randn(8, device=DEVICE), first)
    assert_matches(torch.tpu.get_rng_state(), default_state)


def test_dlpack_copies_or_refuses():
    x = torch.arange(3.0).to(DEVICE)
    for export in (torch.to_dlpack, torch.utils.dlpack.to_dlpack, np.from_dlpack):
        with pytest.raises(BufferError, match="cannot share"):
            export(x)
    assert np.from_dlpack(x, device="cpu").tolist() == [0, 1, 2]
    assert torch.from_dlpack(torch.to_dlpack(x.cpu())).tolist() == [0, 1, 2]


@pytest.mark.parametrize(("platform", "added"), [("cpu", True), (None, False)])
def test_plain_torch_adds_the_device_only_when_it_is_wanted(platform, added):
    seen = script_result(
        """
        import torch_tpu_autoload
        print(json.dumps([hasattr(torch, "tpu"), torch_tpu_autoload.count_chips() > 0]))
        """,
        imports="json, torch",
        TORCH_TPU_PLATFORM=platform,
    )
    assert seen[0] == (added or seen[1])
