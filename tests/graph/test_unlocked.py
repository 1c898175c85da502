"""While one thread makes a program, the others go on."""

import pytest
from support import on_strict

# A pipe in a dump's place stops the thread that writes to it, until somebody reads.
STOPPED = """
import threading, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from torch_tpu import _C

dumps = Path(os.environ["TORCH_TPU_DUMP_DIR"])
start, weight = torch.linspace(0, 1, 8), torch.ones(4).to(DEVICE).requires_grad_()
optimizer = torch.optim.SGD([weight], 0.01)

def large(device):
    x = start.to(device).requires_grad_()  # so that the loop is not cut
    for _ in range(LENGTH):
        x = x.tanh() * 1.5
    return x.detach()

def step():
    optimizer.zero_grad()
    (loss := weight.sum()).backward()
    optimizer.step()
    return loss.item()

def stop_at(dump, after):
    (pipe,), (earlier,) = dumps.glob(dump), dumps.glob(after)
    pipe.unlink()
    os.mkfifo(pipe)
    earlier.unlink()
    return pipe, earlier

def wait_for(path):
    while not path.exists():
        time.sleep(0.001)
"""

STAGES = {
    "passes": ("*.fold_views.after.txt", "*.fold_views.before.txt"),
    "lowered": ("*.mlir", "*.fold_views.after.txt"),
    "compiling": ("*.fold_views.after.txt", "*.mlir"),
}


@pytest.mark.parametrize("length", [25, pytest.param(2000, marks=pytest.mark.full)])
@pytest.mark.parametrize("stage", STAGES)
def test_cached_steps_run_while_another_thread_makes_a_program(stage, length, tmp_path):
    source = f"""
LENGTH = {length}
large(DEVICE).cpu()
_C.forget_programs()
pipe, earlier = stop_at(*{STAGES[stage]})
if {stage == "compiling"}:
    pipe.unlink()
    os.environ["STRICT_PLUGIN_HOLD"] = "compile:tanh"
step(), step()
torch.tpu.reset_stats()
with ThreadPoolExecutor(1) as pool:
    result = pool.submit(lambda: large(DEVICE).cpu())
    wait_for(earlier)
    losses = [step() for _ in range(20)]
    assert (result.done(), count("compiles"), count("launches")) == (False, 0, 20)
    os.environ["STRICT_PLUGIN_HOLD"] = ""
    pipe.read_text()
    assert_matches(result.result(), large("cpu"))
assert losses == pytest.approx([4 - 0.04 * i for i in range(2, 22)], abs=1e-4)
"""
    on_strict(STOPPED + source, TORCH_TPU_DUMP_DIR=tmp_path)


def test_outputs_that_are_dropped_during_each_compile_cost_only_one_more(tmp_path):
    source = """
x = start.to(DEVICE)
kept = [x[:size].tanh() for size in (2, 3, 4, 5)]
with ThreadPoolExecutor(1) as pool:
    os.environ["STRICT_PLUGIN_HOLD"] = "compile:tanh"
    done = pool.submit(torch.tpu.synchronize)
    second = "compile:-> (tensor<2xf32>, tensor<3xf32>, tensor<4xf32>)"
    for programs, hold in [(1, second), (2, "")]:
        while len(list(dumps.glob("*.mlir"))) < programs:
            time.sleep(0.001)
        kept.pop()
        os.environ["STRICT_PLUGIN_HOLD"] = hold
    done.result()
assert (count("compiles"), count("launches")) == (2, 1)
assert_matches(kept, [start[:2].tanh(), start[:3].tanh()])
"""
    on_strict(STOPPED + source, TORCH_TPU_DUMP_DIR=tmp_path)
