"""torch.compile on the device, against eager code."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_matches, count, program_text, script_result, to_host
from torch.utils.checkpoint import checkpoint
from training import MODELS

import torch_tpu
from benchmarks import models


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="tpu", **{"fullgraph": True} | options)


def randn(*sizes):
    return torch.randn(sizes).to(DEVICE)


def assert_like_eager(function, *args, **options):
    torch.manual_seed(1)
    actual = to_host(compiled(function, **options)(*copy.deepcopy(args)))
    torch.manual_seed(1)
    assert_matches(actual, function(*copy.deepcopy(args)))


def loss_of(model, inputs, labels):
    return F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


@pytest.mark.parametrize("name", ["mlp", "gpt", pytest.param("resnet", marks=pytest.mark.full)])
def test_models_match_eager_in_one_launch_and_a_few_nodes(name):
    make_model, make_batch = MODELS[name]
    eager, (inputs, labels) = make_model().to(DEVICE), (x.to(DEVICE) for x in make_batch())
    twin = copy.deepcopy(eager)
    model = torch.compile(twin, fullgraph=True)

    def results(model):
        model.zero_grad()
        loss = loss_of(model, inputs, labels)
        loss.backward()
        return loss, [p.grad for p in model.parameters()], list(model.buffers())

    for _ in range(2):
        expected = to_host(results(eager))
        torch.tpu.reset_stats()
        assert_matches(results(model), expected, rtol=1e-4, atol=1e-4)
        assert count("launches") == 1
    assert count("compiles") == 0
    with torch.no_grad():
        model.eval()(inputs).cpu()
        before = count("pending_ops")
        output = model(inputs)
        assert count("pending_ops") == before + 1
        assert_matches(output, eager.eval()(inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.full
def test_a_second_run_of_a_script_compiles_nothing(tmp_path):
    source = """
        torch.manual_seed(0)
        model = torch.compile(torch.nn.Linear(5, 3).to("tpu"))
        model(torch.randn(4, 5).to("tpu")).relu().sum().backward()
        print(json.dumps([model.weight.grad.tolist(), torch.tpu.stats()["compiles"]]))
    """
    first, second = (script_result(source, TORCH_TPU_CACHE_DIR=tmp_path) for _ in range(2))
    assert (first[1], second) == (1, [first[0], 0])


def test_a_graph_for_the_cpu_still_goes_to_inductor(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx",
        lambda graph, *_, **options: seen.append(options["config_patches"]) or graph.forward,
    )
    function = torch.compile(lambda x: x.sin(), mode="max-autotune")
    assert_matches(function(torch.ones(3).to(DEVICE)), function(torch.ones(3)))
    assert [patches["max_autotune"] for patches in seen] == [True]


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.AdamW(parameters, torch.tensor(1e-2)),
        lambda parameters: torch.optim.SGD(parameters, 1e-2, momentum=0.9),
    ],
    ids=["adamw", "sgd"],
)
def test_forward_backward_and_a_compiled_optimizer_are_one_launch(make):
    def train(wrap):
        torch.manual_seed(0)
        model, losses = models.MLP(8, 16, 4).to(DEVICE), []
        optimizer = make(model.parameters())
        forward, update = wrap(loss_of), wrap(lambda: optimizer.step())
        for step in range(9):
            if step == 4:
                torch.tpu.reset_stats()
            optimizer.param_groups[0]["lr"] *= 0.9
            losses.append(forward(model, randn(6, 8), torch.randint(4, (6,)).to(DEVICE)))
            losses[-1].backward()
            update()
            optimizer.zero_grad()
        assert (count("launches"), count("compiles"), count("host_syncs")) == (5, 0, 0)
        return to_host([losses, model.state_dict()])

    assert_matches(train(torch.compile), train(lambda function: function))


def test_each_call_of_an_inference_loop_is_a_launch():
    model = compiled(models.MLP(8, 16, 4).to(DEVICE))
    with torch.no_grad():
        outputs = [model(randn(5, 8) * 2) for _ in range(6)]
    torch.tpu.synchronize()
    assert (count("launches"), count("compiles")) == (len(outputs), 1)


def test_layers_that_share_a_graph_stay_in_one_program():
    layers = torch.nn.Sequential(*[compiled(models.MLP(8, 8, 8)) for _ in range(5)]).to(DEVICE)
    with torch.no_grad():
        layers(randn(3, 8)).cpu()
    assert count("launches") == 1


def test_inputs_are_mutated_and_outputs_keep_their_aliases():
    def function(a, b):
        a.mul_(2)
        b[1:].add_(a[1:])
        fresh = a + b
        return a.T, fresh, fresh[1:, ::2], b

    def run(function):
        torch.manual_seed(0)
        base = randn(6, 8)
        outputs = function(base[1:5, :3], base[2:, 4:7])
        outputs[0].add_(1), outputs[2].zero_()
        return to_host([base, outputs]), [(y.stride(), y.storage_offset()) for y in outputs]

    assert_matches(run(compiled(function)), run(function))


def test_inputs_that_overlap():
    def function(base):
        def inner(a, b):
            a.add_(1)
            return a[:3] * b[:3]

        return inner, (base[:4], base[2:])

    results = []
    for wrap in (compiled, lambda inner: inner):
        base = torch.arange(6.0).to(DEVICE)
        inner, args = function(base)
        results.append([wrap(inner)(*args), base])
    assert_matches(*results)


@pytest.mark.parametrize(
    "view",
    [
        lambda x, i: x[i : i + 2],
        lambda x, i: x[:, i : i + 2].T,
        lambda x, i: x[i].expand(3, 6),
        lambda x, i: x[i:i],
        lambda x, i: torch.complex(x, x + i).conj(),
    ],
)
def test_inputs_that_are_views(view):
    def function(x):
        return x * 2, x[..., 1:]

    x, fast = randn(6, 6), compiled(function)
    for i in (0, 3, 1):
        assert_matches(fast(view(x, i)), function(view(x, i)))


def test_each_call_draws_what_eager_code_would():
    def function(x):
        return (
            F.dropout(x) + torch.rand_like(x) + F.scaled_dot_product_attention(x, x, x, None, 0.5)
        )

    x, draws = randn(1, 2, 8, 4), []
    for each in (compiled(function), function):
        torch.manual_seed(3)
        draws.append(to_host([each(x), each(x)]))
    assert_matches(*draws)
    assert not torch.equal(*draws[0])


def test_graph_breaks_host_tensors_and_sizes_that_depend_on_values():
    def function(x, scale, offsets):
        y = x.cos() * scale + offsets.to(x.device)
        if y.sum() > -100:
            y = y[y > 0]
        return y.exp().cpu() + 1, torch.bincount(x.abs().long().flatten())

    args = randn(4, 3), torch.tensor(1.5), torch.ones(3)
    assert_like_eager(function, *args, fullgraph=False)
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_like_eager(function, *args, fullgraph=False)


def test_a_custom_op_is_called_every_time():
    calls = []

    @torch.library.custom_op("test_compile::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x + len(calls)

    counted.register_fake(torch.empty_like)
    function, x = compiled(lambda x: counted(x * 2) * 2), torch.zeros(1).to(DEVICE)
    assert [function(x).item() for _ in range(3)] == [2, 4, 6]


def test_autocast():
    def function(a, b):
        with torch.autocast("tpu"):
            return a @ b, (a @ b).softmax(0)

    assert_like_eager(function, randn(4, 4), randn(4, 4))


def test_the_precision_in_force_reaches_both_passes():
    function, x = compiled(lambda x: (x @ x).sum()), randn(4, 4).requires_grad_()

    def step():
        with torch.tpu.precision(torch.tpu.Precision.HIGH):
            loss = function(x)
        loss.backward()

    function(x).backward()
    text = program_text(step)
    assert (text.count("precision HIGH>"), text.count("HIGHEST")) == (6, 0)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_checkpointing_recomputes_behind_a_barrier(dropout):
    def function(x, w):
        for _ in range(2):
            x = checkpoint(lambda x: F.dropout((x @ w).tanh(), dropout) @ w, x, use_reentrant=False)
        return x.square().sum()

    x, w, fast = randn(4, 4), randn(4, 4).requires_grad_(), compiled(function)
    gradients = []
    for each in (fast, function):
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(each(x, w), w))
    assert_matches(*gradients)
    assert 'loc("torch.utils.checkpoint")' in program_text(lambda: fast(x, w).backward())


def test_cond_is_one_program_for_both_branches():
    def function(x, w):
        return torch.cond(x.sum() > 0, lambda x: (x @ w).sin(), lambda x: x * 3, (x,)).sum()

    fast, w = compiled(function), randn(3, 3).requires_grad_()
    for sign in (1, -1):
        x = (torch.rand(3, 3) * sign).to(DEVICE).requires_grad_()
        loss = (x @ w).sin().sum() if sign > 0 else (x * 3).sum()
        expected = to_host([loss, torch.autograd.grad(loss, [x, w], materialize_grads=True)])
        torch.tpu.reset_stats()
        loss = fast(x, w)
        gradients = torch.autograd.grad(loss, [x, w])
        assert count("host_syncs") == 0
        assert_matches([loss, gradients], expected)
    assert (count("compiles"), count("launches")) == (0, 1)
    assert "stablehlo.if" in program_text(lambda: fast(x, w).item())


def test_while_loop_and_a_check_inside_it():
    def function(x, table, trips):
        def body(i, x):
            return i + 1, x * 2 + table.index_select(0, i[None])

        return torch.while_loop(lambda i, x: i < trips, body, (torch.zeros_like(trips), x))[1]

    fast, table = compiled(function), torch.arange(4.0).to(DEVICE)

    def run(trips):
        return fast(torch.ones(2).to(DEVICE), table, torch.tensor(trips).to(DEVICE)).tolist()

    assert [run(trips) for trips in (0, 1, 4)] == [[1, 1], [2, 2], [27, 27]]
    assert (count("compiles"), count("host_syncs")) == (1, 3)
    with pytest.raises(IndexError, match="index_select"):
        run(5)


@pytest.mark.parametrize("marked", [pytest.param(False, marks=pytest.mark.full), True])
def test_dynamic_sizes_share_programs(marked):
    model = models.GPT(1, 16, 2, 32, 64).to(DEVICE)
    fast = compiled(model, dynamic=None if marked else True)
    reference = copy.deepcopy(model).cpu()
    for length in range(23, 32):
        tokens = torch.randint(32, (3, length))
        moved = tokens.to(DEVICE)
        if marked:
            torch._dynamo.mark_dynamic(moved, 1)
        actual = torch.autograd.grad(fast(moved).square().mean(), model.tokens.weight)
        expected = torch.autograd.grad(reference(tokens).square().mean(), reference.tokens.weight)
        assert_matches(actual, expected)
    assert count("compiles") <= 2


@torch.library.custom_op("test_compile::on_the_cpu", mutates_args=(), device_types="cpu")
def on_the_cpu(x: torch.Tensor) -> torch.Tensor:
    return x + 1


on_the_cpu.register_fake(torch.empty_like)


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
@pytest.mark.parametrize(
    ("op", "name"), [(torch.linalg.eig, "linalg_eig"), (on_the_cpu, "on_the_cpu")]
)
@pytest.mark.parametrize("purpose", ["compiled", "exported"])
def test_an_op_with_no_lowering_is_named_with_its_line(op, name, purpose, fallback_allowed):
    class Model(torch.nn.Module):
        def forward(self, x):
            return op(x * 2)

    line, x = inspect.currentframe().f_lineno - 2, randn(257, 257)
    with pytest.raises(RuntimeError, match=rf'(?s){name}.* {purpose}.*{__file__}", line {line}'):
        compiled(Model())(x) if purpose == "compiled" else torch_tpu.export(Model(), (x,))
    assert_like_eager(lambda x: x + 1, x)


def test_statistics_may_move_before_the_backward_pass():
    def train(wrap, device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(device)
        call = wrap(model)
        (call(torch.randn(8, 4).to(device)) * call(torch.randn(8, 4).to(device))).sum().backward()
        return to_host([model[1].weight.grad, model.state_dict()])

    assert_matches(train(compiled, DEVICE), train(lambda model: model, "cpu"))


@pytest.mark.parametrize("written", ["weight", "output"])
def test_a_write_to_what_the_backward_pass_needs_is_refused(written):
    weight = randn(4, 4).requires_grad_()
    function = compiled(lambda x: F.linear(x, weight).tanh())
    for _ in range(2):
        output = function(randn(3, 4).requires_grad_())
        with torch.no_grad():
            (weight if written == "weight" else output).add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()
        function(randn(3, 4).requires_grad_()).sum().backward()
