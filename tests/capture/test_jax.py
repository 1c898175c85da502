"""JAX functions and Pallas kernels as ops, and arrays that cross to and from JAX and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas as pl
from support import DEVICE, assert_matches, count, program_text, run_script, to_host
from torch.fx.experimental.proxy_tensor import make_fx

import torch_tpu
from torch_tpu.tpu.pallas import jax_op


def elementwise(formula, *arrays):
    def kernel(*refs):
        refs[-1][...] = formula(*(ref[...] for ref in refs[:-1]))

    block = pl.BlockSpec((8, 128), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype),
        grid=(len(arrays[0]) // 8,),
        in_specs=[block] * len(arrays),
        out_specs=block,
    )(*arrays)


@jax.custom_vjp
def square(x):
    return elementwise(lambda x: x * x, x)


# Not the true gradient, so that the tests show which one is used.
square.defvjp(lambda x: (square(x), x), lambda x, g: (elementwise(lambda x, g: 3 * x * g, x, g),))
kernel_square = jax_op("tests::square", square)


def torch_square(x):
    return (1.5 * x * x) - (0.5 * x * x).detach()


def training_step(activation, device, wrap=lambda function: function):
    torch.manual_seed(0)
    first, second = torch.nn.Linear(4, 128).to(device), torch.nn.Linear(128, 1).to(device)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 1e-3)
    x = torch.randn(16, 4).to(device)
    forward = wrap(lambda x: (second(activation(first(x))) - 1).square().mean())

    def step():
        loss = forward(x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


@pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.compile(fullgraph=True)], ids=["eager", "compiled"]
)
def test_a_kernel_with_its_own_gradient_trains_in_one_program(wrap):
    ours, theirs = training_step(kernel_square, DEVICE, wrap), training_step(torch_square, "cpu")
    losses = [ours() for _ in range(5)]
    assert_matches(losses, [theirs() for _ in range(5)], rtol=1e-4, atol=0)
    assert losses[-1] < 0.9 * losses[0]
    assert (count("compiles"), count("launches")) == (1, 5)
    assert program_text(ours).count("func.func public @main") == 1
    assert program_text(ours).count("tpu_custom_call") == 2


def test_the_tpu_compiler_accepts_a_step_with_a_kernel(compiler):
    (program,) = torch_tpu.estimate(training_step(kernel_square, DEVICE), "v5e").programs
    assert program.stablehlo.count("tpu_custom_call") == 2


def test_a_rehearsal_gives_values_and_mosaics_refusal(compiler):
    source = """
        from test_jax import *
        assert kernel_square(torch.full((8, 128), 3.0, device="tpu")).mean().item() == 9
        with pytest.raises(RuntimeError, match="cannot be lowered for a TPU"):
            jax_op(sorted_rows)(torch.ones(8, 128, device="tpu"))
    """
    run_script(source, TORCH_TPU_TARGET="v5e")


def sorted_rows(x):
    return elementwise(jnp.sort, x)


def test_a_kernel_that_mosaic_refuses_fails_only_for_a_tpu():
    op, x = jax_op(sorted_rows), torch.randn(8, 128).to(DEVICE)
    assert_matches(op(x), x.cpu().sort().values)
    with pytest.raises(RuntimeError, match="sorted_rows cannot be lowered for a TPU"):
        program_text(lambda: op(x).cpu())


def test_nested_arguments_settings_and_integer_results():
    @jax_op
    def function(pair, rows, *, power):
        picked = pair["a"][rows] ** power * jnp.where(pair["b"] > 0, pair["b"], 0)
        return {"values": picked, "best": picked.argmax()}

    a, b, rows = torch.randn(5, requires_grad=True), torch.randn(3), torch.tensor([4, 0, 4])
    for power in (2, 3):
        result = function({"a": a.to(DEVICE), "b": b.to(DEVICE)}, rows.to(DEVICE), power=power)
        expected = a[rows] ** power * b.relu()
        assert_matches(result, {"values": expected, "best": expected.argmax().int()})
        assert_matches(*(torch.autograd.grad(y.sum(), a) for y in (result["values"], expected)))
    with pytest.raises(RuntimeError, match="does not fit"):
        function({"a": a.to(DEVICE), "b": b.to(DEVICE)}, rows.to(DEVICE) + 2**32, power=2)[
            "best"
        ].cpu()
    with pytest.raises(ValueError, match=r"on a tpu device, but got \['cpu'"):
        function({"a": a, "b": b}, rows, power=2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.bfloat16])
def test_gradients_in_other_dtypes(dtype):
    x, weights = torch.randn(4, dtype=dtype, requires_grad=True), torch.randn(4, dtype=dtype)
    y = jax_op(jnp.exp)(x.to(DEVICE))
    expected = [x.exp(), torch.autograd.grad(x.exp(), x, weights)]
    assert_matches([y, torch.autograd.grad(y, x, weights.to(DEVICE))], expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda f, x: make_fx(f)(x)], ids=["jit", "fx"])
def test_a_traced_jax_op_follows_a_new_input(trace):
    sine, x = jax_op(jnp.sin), torch.randn(4)
    traced = trace(lambda x: sine(x) * 2, torch.zeros(4).to(DEVICE))
    assert_matches(traced(x.to(DEVICE)), x.sin() * 2)


def test_a_jax_op_can_be_exported():
    class Model(torch.nn.Module):
        def forward(self, x):
            return kernel_square(x + 1)

    x = torch.randn(8, 128).to(DEVICE)
    assert_matches(torch_tpu.export(Model(), (x,))(x), (x + 1).square())


def test_jax_opens_only_its_cpu_backend():
    source = """
        double = torch.tpu.pallas.jax_op(lambda x: x * 2)
        assert double(torch.ones(2, device="tpu")).tolist() == [2, 2]
        import jax
        assert jax.config.jax_platforms == "cpu"
    """
    run_script(source, JAX_PLATFORMS=None)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64]
)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_arrays_cross_in_one_call(dtype, shape):
    x = (torch.rand(shape) * 4).round().to(dtype).to(DEVICE).t()
    array, other = torch_tpu.to_numpy(x), torch_tpu.to_jax(x)
    assert isinstance(other, jax.Array)
    assert array.dtype == other.dtype == str(dtype).removeprefix("torch.")
    assert array.tolist() == other.tolist() == x.tolist()
    for back in (torch_tpu.from_numpy(array), torch_tpu.from_jax(other)):
        assert (back.device, back.dtype, back.tolist()) == (x.device, dtype, x.tolist())


def test_a_copy_from_numpy_takes_any_strides_and_shares_nothing():
    array = np.arange(6, dtype=">i4")
    tensor = torch_tpu.from_numpy(array[::-2])
    array[:] = 0
    assert to_host(tensor).tolist() == [5, 3, 1]
