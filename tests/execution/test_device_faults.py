"""Waits that do not end, memory that runs short and transfers that lag, on the strict plugin."""

import pytest
from support import on_strict


def test_starting_says_what_it_awaits_and_can_be_tried_again():
    stderr = on_strict(
        """
        with pytest.raises(RuntimeError, match="after 2 s.*every host.*TORCH_TPU_TIMEOUT"):
            torch.ones(1, device="tpu")
        assert not torch.tpu.is_initialized()
        os.environ |= {"STRICT_PLUGIN_HOLD": "", "TORCH_TPU_TIMEOUT": "200"}
        assert torch.ones(2, device="tpu").sum().item() == 2
        """,
        STRICT_PLUGIN_HOLD="client",
        TORCH_TPU_TIMEOUT=2,
    ).stderr
    assert stderr.count("still waiting for the PJRT plugin to start") == 1


def test_one_host_of_a_pod_names_the_others_and_exits(tmp_path):
    on_strict(
        """
        with pytest.raises(RuntimeError, match=r"all 2 processes .*\\(first, second\\)"):
            torch.tpu.init()
        """,
        STRICT_PLUGIN_HOST=tmp_path,
        TPU_HOST_BOUNDS="2,1,1",
        TPU_WORKER_HOSTNAMES="first,second",
        TORCH_TPU_TIMEOUT=1,
    )


def test_ctrl_c_ends_the_wait_to_start():
    on_strict(
        """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
        with pytest.raises(KeyboardInterrupt):
            torch.ones(1, device="tpu")
        """,
        STRICT_PLUGIN_HOLD="client",
    )


def test_a_non_blocking_upload_returns_before_it_is_read_and_keeps_its_values():
    on_strict(
        """
        rows = torch.arange(1 << 20, dtype=torch.float32)
        torch.tpu.init()
        for source in (rows.pin_memory(), rows.clone(), rows.double()):
            os.environ["STRICT_PLUGIN_HOLD"] = "upload"
            moved = source.to("tpu", torch.float32, non_blocking=True)
            source.zero_()
            del source
            event = torch.tpu.current_stream().record_event()
            torch.ones(1, device="tpu").cpu()  # the plugin has had its turn
            assert not event.query()
            del os.environ["STRICT_PLUGIN_HOLD"]
            event.synchronize()
            assert torch.equal(moved.cpu(), rows)
        """
    )


PROGRAMS = """
x = torch.arange(4.0).to("tpu")
def run(programs):
    for exponent in range(programs):
        assert_matches(x ** (exponent + 4), x.cpu() ** (exponent + 4))
"""


def test_loaded_programs_are_counted_and_give_way():
    on_strict(
        PROGRAMS
        + """
run(6)
assert count("program_bytes") == 6 * 1_100_000 <= torch.tpu.memory_reserved()
large = torch.ones(1_500_000).to("tpu")
assert count("program_bytes") == 0
run(12)
assert 0 < count("program_bytes") < 4_000_000
torch.tpu.reset_stats()
for _ in range(3):
    assert large.sum().item() == 1_500_000
assert count("compiles") == 1
with pytest.raises(torch.OutOfMemoryError):
    torch.ones(1_500_000).to("tpu")
with pytest.raises(torch.OutOfMemoryError):
    torch.ones(1_500_000, device="tpu").cpu()
assert large.sum().item() == 1_500_000
""",
        STRICT_PLUGIN_MEMORY=10_000_000,
    )


def test_zeros_of_changing_shapes_take_little_memory():
    on_strict(
        """
for shape in [(3, 3, 4, 7), (2, 2, 3, 6), (4, 5, 6, 3), (5, 2, 7, 4)]:
    assert_matches(torch.zeros(shape, device="tpu"), torch.zeros(shape))
assert count("padded_launches") > 0
""",
        STRICT_PLUGIN_MEMORY=30_000_000,
    )


def test_padded_copies_give_way():
    on_strict(
        """
hosts = [torch.randn(rows, 16384) for rows in range(33, 43)]
kept = [x.to("tpu") for x in hosts]
def use():
    for x, host in zip(kept, hosts):
        assert_matches(x.amax(0), host.amax(0))
use()
assert count("padded_launches") == 9
assert torch.tpu.memory_reserved() > torch.tpu.memory_allocated() + 9 * 64 * 65536
assert torch.ones(10_000_000).to("tpu").sum().item() == 10_000_000
use()
""",
        STRICT_PLUGIN_MEMORY=100_000_000,
    )


def test_padded_copies_give_way_but_not_those_of_the_launch_that_needs_the_room():
    on_strict(
        """
kept = []
for rows in range(33, 43):
    hosts = [torch.randn(rows, 16384) for _ in range(3)]
    kept.append([x.to("tpu") for x in hosts])
    assert_matches(torch.stack(kept[-1]).amax(1), torch.stack(hosts).amax(1))
assert count("padded_launches") > 4 and count("compiles") > 2  # so programs were unloaded
""",
        STRICT_PLUGIN_MEMORY=110_000_000,
    )


@pytest.mark.parametrize("step", ["compile", "allocation", "launch"])
def test_weights_outlive_a_refused_step(step):
    on_strict(
        f"""
        weights = torch.ones(3).to("tpu")
        os.environ["STRICT_PLUGIN_FAIL"] = {step!r}
        weights.mul_(2)
        with pytest.raises(RuntimeError, match="STRICT_PLUGIN_FAIL"):
            weights.cpu()
        del os.environ["STRICT_PLUGIN_FAIL"]
        assert weights.tolist() == [2, 2, 2]
        """
    )


def test_a_program_that_halts_is_an_error_and_never_a_value():
    on_strict(
        """
        x = torch.ones(3).to("tpu")
        y = x.sin()
        for each in (y, y + 1):
            with pytest.raises(RuntimeError, match="halted"):
                each.cpu()
        with pytest.raises(RuntimeError, match="halted"):
            torch.tpu.synchronize()
        assert (x + 1).tolist() == [2, 2, 2]
        """,
        STRICT_PLUGIN_FAIL="run:stablehlo.sine",
    )
