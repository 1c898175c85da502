"""torch.autocast("tpu") and GradScaler."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_like_cpu, assert_matches, count


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_each_kind_of_op_gets_cudas_dtype(dtype):
    x = torch.rand(4, 4).to(DEVICE)
    lstm = torch.nn.LSTM(4, 4).to(DEVICE)
    with torch.autocast("tpu", dtype):
        low = x @ x
        lowered = [
            low,
            F.linear(x, x, x[0]),
            torch.linalg.multi_dot([x, x, x]),
            lstm(x)[0],
            low + low,
        ]
        widened = [low.exp(), low.softmax(0), low.sum(), low.norm(), torch.addcmul(low, low, x)]
        kept = [x.double() @ x.double(), low.sum(dtype=torch.float64), x.long().sum()]
    assert {y.dtype for y in lowered} == {dtype or torch.bfloat16}
    assert {y.dtype for y in widened} == {torch.float32}
    assert [y.dtype for y in kept] == [torch.float64, torch.float64, torch.int64]
    assert (x @ x).dtype is torch.float32


def test_a_float32_batch_norm_takes_a_bfloat16_convolution():
    def program(device):
        net = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3)).to(device)
        x = torch.randn(3, 2, 5, 5).to(device)
        with torch.autocast(x.device.type, torch.bfloat16):
            y = net(x)
        return y, net[1].running_var.bfloat16(), torch.autograd.grad(y.sum(), net[1].bias)

    assert_like_cpu(program)


def test_probabilities_are_refused():
    p = torch.rand(3).to(DEVICE)
    with torch.autocast("tpu"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(p, p)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_scaler_skips_an_overflow_and_grows_again(kind, fused):
    def program(device):
        weight = torch.randn(5).to(device).requires_grad_()
        optimizer = kind([weight], lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler(weight.device.type, growth_interval=2)
        history = []
        for factor in 1, torch.inf, 1, 1, 1:
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append((weight.detach().clone(), scaler.get_scale()))
        return history

    assert_like_cpu(program)


@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9})]
)
def test_a_fused_optimizer_compiles_the_step_once(kind, options):
    def train(device, after_step):
        torch.manual_seed(0)
        layer, x = torch.nn.Linear(5, 3).to(device), torch.randn(4, 5).to(device)
        optimizer = kind(layer.parameters(), lr=0.1, fused=True, **options)
        for _ in range(4):
            optimizer.zero_grad()
            loss = layer(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] /= 2
            after_step(loss.item())
        return layer.weight

    compiles = []
    ours = train(DEVICE, lambda _: compiles.append(count("compiles")))
    assert_matches(ours, train("cpu", lambda _: None))
    assert len(set(compiles)) == 1
