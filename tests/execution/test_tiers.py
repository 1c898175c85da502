"""Programs start on quick code, and take their final code when the background has compiled it."""

import signal
import textwrap

import pytest
from support import STRICT, finish_script, on_strict, run_script, start_script

TIERS = {"TORCH_TPU_QUICK_COMPILES": 1, "XLA_FLAGS": None}
STEP = """
import os, warnings
from support import *

def step(device=DEVICE, dtype=torch.float32):
    x = torch.linspace(0, 1, 8).to(device)
    for _ in range(12):
        x = (x.sin() + 0.5).to(dtype).float()
    return x.cpu()

def steps(number, **options):
    for _ in range(number):
        assert_matches(step(**options), step("cpu", **options))

def compiles():
    return count("compiles"), count("background_compiles")
"""


def script(source):
    return STEP + textwrap.dedent(source)


@pytest.mark.parametrize("platform", ["cpu", STRICT])
def test_only_a_program_that_runs_again_gets_final_code(platform):
    source = """
        steps(1)
        torch.tpu.wait_for_compiles()
        assert compiles() == (1, 0)
        steps(1)
        torch.tpu.wait_for_compiles()
        assert compiles() == (1, 1)
        steps(3)
        torch.tpu.wait_for_compiles()
        assert compiles() == (1, 1)

        steps(1, dtype=torch.float8_e4m3fn)

        torch.use_deterministic_algorithms(True)
        steps(1, dtype=torch.float8_e4m3fn)
        assert compiles() == (2, 2)
        steps(3, dtype=torch.float64)
        torch.tpu.wait_for_compiles()
        assert compiles() == (3, 2)
        """
    run_script(script(source), TORCH_TPU_PLATFORM=platform, **TIERS)


def test_the_next_process_starts_on_the_final_code(tmp_path):
    for expected in [(1, 1), (0, 0)]:
        source = f"""
            steps(3)
            torch.tpu.wait_for_compiles()
            assert compiles() == {expected}
            """
        on_strict(script(source), TORCH_TPU_CACHE_DIR=tmp_path, STRICT_PLUGIN_FAIL="", **TIERS)


def test_a_compile_in_the_background_holds_up_no_step_and_no_exit():
    source = """
        steps(20)
        assert compiles() == (1, 0)
        print("done")
        """
    assert on_strict(script(source), STRICT_PLUGIN_HOLD="final", **TIERS).stdout == "done\n"


def test_ctrl_c_ends_the_wait_for_it():
    source = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        steps(2)
        try:
            print("waiting", flush=True)
            torch.tpu.wait_for_compiles()
        except KeyboardInterrupt:
            steps(1)
            print("interrupted")
        """
    process = start_script(
        script(source), TORCH_TPU_PLATFORM=STRICT, STRICT_PLUGIN_HOLD="final", **TIERS
    )
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGINT)
    assert finish_script(process).stdout == "interrupted\n"


def test_a_failure_in_the_background_leaves_the_quick_code_with_one_warning():
    source = """
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            steps(2)
            torch.tpu.wait_for_compiles()
            steps(5)
        (warning,) = caught
        assert "stays on its quick code" in str(warning.message)
        assert "STRICT_PLUGIN_FAIL" in str(warning.message)
        """
    on_strict(script(source), STRICT_PLUGIN_FAIL="final", **TIERS)


@pytest.mark.parametrize(
    "fault",
    [
        {"STRICT_PLUGIN_FAIL": "quick"},
        {"STRICT_PLUGIN_QUICK_MEMORY": 80 << 20},
        {"STRICT_PLUGIN_QUICK_MEMORY": 48 << 20},
    ],
    ids=["refused", "too large", "too large beside the rest"],
)
def test_the_final_code_stands_in_for_quick_code_that_cannot_run(fault):
    source = """
        rest = torch.zeros(1024, 8192).to(DEVICE)
        steps(2)
        """
    on_strict(script(source), STRICT_PLUGIN_MEMORY=64 << 20, **fault, **TIERS)


def test_the_next_bucket_of_a_growing_size_is_ready_when_it_is_needed():
    source = """
        cache, expected = torch.zeros(2, 4).to(DEVICE), torch.zeros(2, 4)
        for i in range(600):
            row = torch.full((1, 4), float(i))
            cache, expected = torch.cat([cache, row.to(DEVICE)]), torch.cat([expected, row])
            assert_matches(cache.amax(0) + cache.mean(0), expected.amax(0) + expected.mean(0))
            if i == 20:
                early = count("compiles")
        assert count("compiles") == early
        assert count("background_compiles") > 0
        """
    run_script(script(source), **TIERS)
