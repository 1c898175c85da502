"""torch_tpu.estimate prices the programs of a real run, and leaves no trace."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_matches, count, program_text, script_result
from torch import nn

import torch_tpu

libtpu = pytest.mark.libtpu


class Job:
    def __init__(self, read):
        torch.manual_seed(0)
        self.read = read
        self.model = nn.Sequential(
            nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 4)
        )
        self.optimizer = torch.optim.AdamW(self.model.to(DEVICE).parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.noise = torch.Generator(DEVICE).manual_seed(1)

    def step(self):
        x = torch.randn(8, 16).to(DEVICE) + torch.rand(16, device=DEVICE, generator=self.noise)
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(x), torch.randint(4, (8,)).to(DEVICE))
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        return loss.item() if self.read else loss


@pytest.mark.parametrize("steps_before", [0, 2])
def test_training_goes_on_as_if_nothing_had_been_estimated(steps_before):
    def run(estimated):
        job = Job(read=False)
        for _ in range(steps_before):
            job.step()
        if estimated:
            torch.tpu.reset_stats()
            program_text(job.step)
            assert (count("launches"), count("compiles")) == (0, 0)
        return [job.step().item() for _ in range(3)], job.model.state_dict()

    assert_matches(run(estimated=True), run(estimated=False), rtol=0, atol=0)


@pytest.mark.parametrize("read", [False, True])
def test_its_programs_are_those_of_a_real_run(read, tmp_path, strict_compiler):
    texts, launches = script_result(
        f"""
        from test_estimate import Job
        job = Job({read})
        texts = [program.stablehlo for program in torch_tpu.estimate(job.step).programs]
        for _ in range(4):
            torch.tpu.reset_stats()
            result = job.step()
        print(json.dumps([texts, torch.tpu.stats()["launches"]]))
        """,
        TORCH_TPU_TARGET="v5e",
        TORCH_TPU_DUMP_DIR=tmp_path,
    )
    assert len(texts) == launches == 1
    assert texts[0] in [path.read_text() for path in tmp_path.glob("*.mlir")]


@libtpu
def test_a_matmul_costs_about_its_arithmetic():
    with torch.device(DEVICE):
        x, bystander = torch.empty(4096, 4096, dtype=torch.bfloat16).normal_(), torch.ones(1 << 24)
    torch.tpu.synchronize()
    estimate = torch_tpu.estimate(lambda: x @ x, chip="v5e")
    assert estimate.flops == pytest.approx(2 * 4096**3, rel=0.01)
    assert 1 < estimate.seconds / (estimate.flops / 197e12) < 1.5
    assert estimate.peak_bytes >= 2 * x.nbytes + bystander.nbytes
    assert estimate.compile_seconds > 0
    assert torch_tpu.estimate(lambda: x @ x, chip="v6e").cycles < estimate.cycles


def test_a_read_gets_a_placeholder_unless_the_value_is_known(strict_compiler):
    known, seen = torch.tensor(5.0).to(DEVICE), []
    estimate = torch_tpu.estimate(lambda: seen.append(((known + 1).item(), known.item())))
    assert set(seen) == {(0, 5)}
    assert estimate.placeholders == ["Float[]"]


def test_a_model_too_large_for_this_machine_is_recorded():
    with torch.device(DEVICE):
        layer = nn.Linear(1 << 15, 1 << 15, bias=False)
        weights = [layer.weight.detach() + i for i in range(64)]  # 256 GiB, all pending
        x = torch.ones(1 << 15)
    assert program_text(lambda: sum(w @ x for w in weights)).count("dot_general") == 64
    assert count("launches") == 0


def test_a_tensor_that_escapes_has_no_value():
    x, kept = torch.ones(2).to(DEVICE), []
    program_text(lambda: kept.append(x.add_(1) * 2))
    with pytest.raises(RuntimeError, match=r"made during torch_tpu\.estimate"):
        kept[-1].cpu()
    assert x.tolist() == [1, 1]


def test_an_error_in_the_step_leaves_the_device_as_it_was(strict_compiler):
    x = torch.ones(2).to(DEVICE) + 1
    with pytest.raises(ZeroDivisionError):
        torch_tpu.estimate(lambda: (x.zero_(), 1 / 0))
    assert x.tolist() == [2, 2]


def test_a_step_that_never_repeats_is_an_error(strict_compiler):
    sizes = iter(range(1, 100))
    with pytest.raises(RuntimeError, match="no steady state"):
        torch_tpu.estimate(lambda: torch.ones(next(sizes), device=DEVICE))
    with pytest.raises(ValueError, match="v5e"):
        torch_tpu.estimate(lambda: None, chip="v9")


@libtpu
def test_attention_over_16384_tokens_trains_without_holding_the_scores():
    q, k, v = (torch.empty(1, 16, 16384, 64, device=DEVICE, requires_grad=True) for _ in "qkv")

    def step():
        with torch.tpu.precision(torch.tpu.Precision.DEFAULT):
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return torch.autograd.grad(y.square().sum(), (q, k, v))

    estimate = torch_tpu.estimate(step, chip="v5e")
    assert estimate.peak_bytes < 16 * 16384**2 * 4 / 8
    assert "while" not in estimate.unpriced


def test_an_lstm_program_does_not_grow_with_the_sequence():
    layer = nn.LSTM(4, 4).to(DEVICE)

    def lines(length):
        x = torch.randn(length, 2, 4).to(DEVICE)
        return program_text(lambda: layer(x)[0].sum().backward()).count("\n")

    assert lines(10) == lines(1000)


def loop(trips):
    matrix = "tensor<1024x1024xbf16>"
    return f"""
    func.func @main(%x: {matrix}) -> {matrix} {{
      %zero = stablehlo.constant dense<0> : tensor<i32>
      %r:2 = stablehlo.while(%i = %zero, %y = %x) : tensor<i32>, {matrix} cond {{
        %n = stablehlo.constant dense<{trips}> : tensor<i32>
        %more = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %more : tensor<i1>
      }} do {{
        %one = stablehlo.constant dense<1> : tensor<i32>
        %next = stablehlo.add %i, %one : tensor<i32>
        %z = stablehlo.dot %y, %y : ({matrix}, {matrix}) -> {matrix}
        stablehlo.return %next, %z : tensor<i32>, {matrix}
      }}
      return %r#1 : {matrix}
    }}"""


@libtpu
def test_a_loop_counts_each_trip():
    short, long = (torch_tpu.estimate_program(loop(trips)) for trips in (20, 200))
    assert long.cycles / short.cycles == pytest.approx(10, rel=0.05)
    assert "while" not in long.unpriced


def test_instructions_without_cycles_are_listed(compiler):
    x = torch.randn(8, 512).to(DEVICE)
    assert torch_tpu.estimate(lambda: x.sort()).unpriced["sort"] == 1
