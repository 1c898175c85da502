"""Autograd beyond a plain backward pass, activation checkpointing and custom ops."""

import copy

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from support import DEVICE, assert_like_cpu, assert_matches, count, script_result
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_tpu


def network():
    layers = [torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.Linear(8, 3)]
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("before", ["", "import torch_tpu"], ids=["import", "more devices"])
def test_devices_that_come_after_the_first_backward_pass_have_gradients(before):
    script = f"""
    import json, os, torch
    {before}
    torch.ones(1, requires_grad=True).sum().backward()
    os.environ["TORCH_TPU_CPU_DEVICES"] = "2"
    import torch_tpu
    xs = [torch.ones(1).to(device).requires_grad_() for device in ("tpu:0", "tpu:1")]
    for x in xs:
        (x * 3).sum().backward()
    print(json.dumps([x.grad.item() for x in xs]))
    """
    settings = {"TORCH_TPU_PLATFORM": "", "TORCH_TPU_CPU_DEVICES": "1"}
    assert script_result(script, imports="sys", **settings) == [3, 3]


def test_hooks():
    def program(device):
        model, seen = network().to(device), []
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        model[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.sum().item()))
        model[2].register_full_backward_hook(lambda _, given, __: (given[0] * 2,))
        with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="tpu"):
            loss = model(torch.randn(5, 4).to(device)).square().sum()
        loss.backward()
        return [p.grad for p in model.parameters()], torch.tensor(seen)

    assert_like_cpu(program)


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient

    jvp = backward


def test_a_custom_function_passes_gradcheck():
    x = torch.randn(3, dtype=torch.float64).to(DEVICE).requires_grad_()
    assert torch.autograd.gradcheck(Cube.apply, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(Cube.apply, x)


def test_batch_norm_passes_gradcheck():
    def normalize(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True)

    shapes = [(2, 3, 4), 3, 3]
    inputs = [torch.randn(each, dtype=torch.float64).to(DEVICE).requires_grad_() for each in shapes]
    assert torch.autograd.gradcheck(normalize, inputs, fast_mode=True)
    # XLA fuses the subtraction that compares two runs with the last product of one of them.
    assert torch.autograd.gradgradcheck(normalize, inputs, fast_mode=True, nondet_tol=1e-12)


def test_a_gradient_penalty():
    def program(device):
        critic = torch.nn.Sequential(
            torch.nn.Conv2d(2, 4, 3), torch.nn.GroupNorm(2, 4), torch.nn.Flatten(2), network()
        ).to(device)
        x = torch.randn(3, 2, 4, 4).to(device).requires_grad_()
        (slope,) = torch.autograd.grad(critic(x).tanh().mean(), x, create_graph=True)
        (slope.flatten(1).norm(dim=1) - 1).square().mean().backward()
        return [p.grad for p in critic.parameters()]

    assert_like_cpu(program)


def test_forward_mode():
    def program(device):
        model = network().to(device)
        with forward_ad.dual_level():
            x = forward_ad.make_dual(*torch.randn(2, 5, 4).to(device))
            return tuple(forward_ad.unpack_dual(model(x).softmax(1)[1:].T.contiguous()))

    assert_like_cpu(program)


@pytest.mark.filterwarnings("error:There is a performance drop")
def test_torch_func():
    def program(device):
        model, x = network().to(device), torch.randn(5, 4).to(device)
        weights, labels = dict(model.named_parameters()), torch.randint(3, (5,)).to(device)

        def loss(weights, row, label):
            return F.cross_entropy(torch.func.functional_call(model, weights, row), label)

        def shifted(x):
            y = x.clone()
            y[1:].add_(1)
            return y

        return (
            torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, labels),
            torch.func.jacfwd(model)(x[0]),
            torch.func.hessian(lambda row: Cube.apply(row).sin().sum())(x[0]),
            torch.func.functionalize(shifted)(x),
        )

    assert_like_cpu(program)


@pytest.mark.filterwarnings("ignore:There is a performance drop.*_for_cpu")
def test_attention_and_recurrences_under_vmap_and_grad():
    def program(device):
        def loss(q):
            return F.scaled_dot_product_attention(q, q, q, is_causal=True).square().mean()

        x, layer = torch.randn(3, 1, 2, 5, 4).to(device), torch.nn.GRU(4, 3).to(device)
        return (
            torch.vmap(torch.func.grad(loss))(x),
            torch.func.grad(lambda series: layer(series)[0].sum())(x[0, 0]),
        )

    assert_like_cpu(program)


def test_inference_mode():
    def program(device):
        model = network().to(device)
        with torch.inference_mode():
            y = model(torch.randn(5, 4).to(device))
            y[0] += 1
        assert y.is_inference()
        with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
            y.add_(1)
        return y

    assert_like_cpu(program)


def test_anomaly_mode_finds_a_nan():
    x = torch.zeros(2).to(DEVICE).requires_grad_()
    with (
        pytest.warns(UserWarning, match="Anomaly|Traceback"),
        torch.autograd.detect_anomaly(),
        pytest.raises(RuntimeError, match=r"SqrtBackward0.*nan"),
    ):
        (x.sqrt() * 0).sum().backward()


def blocks(layers, width, dropout):
    def block():
        up, down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)
        return torch.nn.Sequential(up, torch.nn.Tanh(), torch.nn.Dropout(dropout), down)

    return torch.nn.ModuleList(block() for _ in range(layers)).to(DEVICE)


def keep_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


PLAIN, REENTRANT = {"use_reentrant": False}, {"use_reentrant": True}


def loss_of(model, x, checkpointing):
    for block in model:
        x = x + (checkpoint(block, x, **checkpointing) if checkpointing else block(x))
    return x.square().mean()


@pytest.mark.parametrize("options", [PLAIN, REENTRANT, PLAIN | {"context_fn": keep_products}])
def test_checkpointing_replays_dropout_in_the_same_program(options):
    original, x = blocks(3, 8, 0.5), torch.randn(6, 8).to(DEVICE).requires_grad_()

    def gradients(checkpointing):
        model = copy.deepcopy(original)
        torch.manual_seed(1)
        loss_of(model, x, checkpointing).backward()
        return [p.grad.cpu() for p in model.parameters()], torch.tpu.get_rng_state()

    expected = gradients(None)
    torch.tpu.reset_stats()
    assert_matches(gradients(options), expected)
    assert count("launches") == 1


@pytest.mark.parametrize("options", [PLAIN, pytest.param(REENTRANT, marks=pytest.mark.full)])
def test_checkpointing_saves_memory(options, source):
    model = blocks(4, 128, 0).bfloat16()
    optimizer = torch.optim.SGD(model.parameters())
    x = torch.ones(1 << 17, 128, dtype=torch.bfloat16).to(DEVICE)

    def peak(checkpointing):
        def step():
            optimizer.zero_grad()
            loss_of(model, x.detach().requires_grad_(), checkpointing).backward()
            optimizer.step()

        return torch_tpu.estimate(step, chip="v5e").peak_bytes

    assert peak(options) < 0.6 * peak(None)


@torch.library.custom_op("tests::accumulate", mutates_args=["total"])
def accumulate(x: torch.Tensor, total: torch.Tensor) -> None:
    total += F.softplus(x).sum()


@torch.library.custom_op("tests::scaled_sin", mutates_args=[], device_types="cpu")
def scaled_sin(x: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.from_numpy(np.sin(x.numpy())) * scale


@torch.library.custom_op("tests::doubled", mutates_args=[], device_types="tpu")
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda _, gradient: doubled(gradient))


def test_custom_ops_join_the_program():
    x, total = torch.ones(3).to(DEVICE).requires_grad_(), torch.zeros(()).to(DEVICE)
    doubled(x).square().sum().backward()
    accumulate(x.grad, total)
    assert_matches(total, F.softplus(torch.full((3,), 8.0)).sum())
    assert count("launches") == 1
    checks = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
    assert set(torch.library.opcheck(doubled, (x,), test_utils=checks).values()) == {"SUCCESS"}


def test_a_custom_op_for_the_cpu_alone_is_a_counted_fallback(fallback_allowed):
    assert_like_cpu(lambda device: scaled_sin(torch.randn(3).to(device), 2.0))
    assert count("cpu_fallbacks") == {"tests::scaled_sin": 1}
