"""The ranks of a job take a step's final code at the same launch."""

import textwrap

import pytest
from hosts import HOSTS
from jobs import script, torchrun
from support import finish_script, run_script

TIERS = {"TORCH_TPU_QUICK_COMPILES": 1, "XLA_FLAGS": ""}
TRAINING = """
from support import assert_matches, count

def training():
    def trainer(device):
        layers = [torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)]
        model = torch.nn.Sequential(*layers).to(device)
        for weight in model.parameters():
            weight.detach().copy_(torch.linspace(-1, 1, weight.numel()).view_as(weight))
        if device == "tpu":
            model = torch.nn.parallel.DistributedDataParallel(model)
        return model, torch.optim.SGD(model.parameters(), 0.1)

    x = torch.linspace(0, 1, 8 * dist.get_world_size()).view(-1, 2, 4)
    sides = [(*trainer("cpu"), x), (*trainer("tpu"), x[dist.get_rank()].to("tpu"))]

    def steps(number):
        for model, optimizer, batch in sides:
            for _ in range(number):
                optimizer.zero_grad()
                loss = model(batch).square().mean()
                loss.backward()
                optimizer.step()
                loss.item()
        assert_matches(*(list(model.parameters()) for model, _, _ in sides))

    return steps
"""


def on_a_slice(folder, source, **environment):
    path = script(folder, TRAINING + textwrap.dedent(source))
    presets = HOSTS["vm"].environment(folder)
    return finish_script(torchrun(4, path, **presets | TIERS | environment))


def test_threads_that_share_their_code():
    source = """
        from benchmarks import thread_ranks
        finished = []

        def work():
            steps = training()
            steps(6)
            torch.tpu.wait_for_compiles()
            steps(3)
            finished.append(True)

        for thread in thread_ranks.start(2, work):
            thread.join()
        assert (len(finished), count("background_compiles")) == (2, 1)
        """
    source = "import torch.distributed as dist" + TRAINING + textwrap.dedent(source)
    run_script(source, TORCH_TPU_PLATFORM="cpu", TORCH_TPU_CPU_DEVICES=2, **TIERS)


@pytest.mark.parametrize(
    ("trouble", "compiles_later"),
    [
        ("HOLD=final", 1),
        pytest.param("FAIL=final", 0, marks=pytest.mark.full),
        pytest.param("FAIL=quick", 0, marks=pytest.mark.full),
    ],
    ids=["is late", "never comes", "is the only one"],
)
def test_the_final_code_of_one_rank(trouble, compiles_later, tmp_path):
    source = f"""
        dist.init_process_group("tpu_dist")
        steps = training()
        steps(2)
        name, value = "STRICT_PLUGIN_{trouble}".split("=")
        if dist.get_rank() == 1:
            os.environ[name] = value
        torch.tpu.reset_stats()
        steps(4)
        assert count("compiles") == 1
        if dist.get_rank() != 1:
            torch.tpu.wait_for_compiles()
        steps(2)
        torch.tpu.reset_stats()
        if "HOLD" in name:
            os.environ[name] = ""
        torch.tpu.wait_for_compiles()
        steps(3)
        assert (count("launches"), count("compiles")) == (3, 0)
        assert count("background_compiles") == ({compiles_later} if dist.get_rank() == 1 else 0)
        """
    on_a_slice(tmp_path, source)
