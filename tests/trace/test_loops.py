"""Loops settle into a few programs by themselves."""

import gc

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_like_cpu, assert_matches, count, script_result
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks import models
from torch_tpu import _C


def watch(step, steps):
    """The compiles and launches of each call of `step(i)`."""
    compiles, launches = [], []
    for i in range(steps):
        torch.tpu.reset_stats()
        step(i)
        compiles.append(count("compiles"))
        launches.append(count("launches"))
    return compiles, launches


def assert_settles(step, steps=12):
    compiles, launches = watch(step, steps)
    assert not any(compiles[3:]), compiles
    assert all(1 <= n <= 2 for n in launches[3:]), launches


def batch(width=16):
    return torch.randn(8, width).to(DEVICE), torch.randint(4, (8,)).to(DEVICE)


def classifier(width=16):
    return nn.Sequential(
        nn.Linear(width, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 4)
    ).to(DEVICE)


OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=1e-2),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=1e-2, momentum=0.9),
    "adam-one-by-one": lambda parameters: torch.optim.Adam(parameters, foreach=False),
}


@pytest.mark.parametrize("style", ["in place", "new tensors", "per sample", "second order"])
def test_training_with_torch_func_settles(style):
    _C.forget_programs()  # another style's may be the first part of this one's step
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(DEVICE)
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def loss(weights, x, y):
        return F.cross_entropy(torch.func.functional_call(model, weights, x), y)

    def adapted(weights, x, y):
        inner = torch.func.grad(loss)(weights, x, y)
        return loss({name: weights[name] - 0.1 * inner[name] for name in weights}, x, y)

    def step(_):
        gradient = torch.func.grad(adapted if style == "second order" else loss)
        if style == "per sample":
            each = torch.func.vmap(gradient, (None, 0, 0))(weights, *batch())
            gradients = {name: value.mean(0) for name, value in each.items()}
        else:
            gradients = gradient(weights, *batch())
        for name, weight in weights.items():
            if style == "in place":
                weight -= 0.1 * gradients[name]
            else:
                weights[name] = weight - 0.1 * gradients[name]

    # Autograd orders a second derivative's ops by two threads' counters, until those have crossed.
    with torch.autograd.set_multithreading_enabled(style != "second order"):
        assert_settles(step)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x)
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        return None, context.saved_tensors[0].T @ gradient


@pytest.mark.parametrize(
    "call",
    [Product.apply, lambda x, w: checkpoint(torch.mm, x.requires_grad_(), w, use_reentrant=True)],
    ids=["custom", "reentrant checkpoint"],
)
def test_training_settles_when_only_functions_use_the_weights(call):
    """As with checkpointed adapters between a frozen embedding and a frozen head."""
    weight = torch.randn(16, 4).to(DEVICE).requires_grad_()
    optimizer = torch.optim.AdamW([weight])

    def step(_):
        x, y = batch()
        F.cross_entropy(call(x / 2, weight), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert_settles(step)


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
@pytest.mark.parametrize("read", ["never", "after forward", "after backward", "after step"])
def test_training_settles(read, optimizer_name):
    model = classifier()
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=20)

    def step(_):
        x, y = batch()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x / 2 + 1), y)
        if read == "after forward":
            loss.item()
        loss.backward()
        if read == "after backward":
            loss.item()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if read == "after step":
            loss.item()

    assert_settles(step)


def trainer(model, data=batch, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)

    def step(_):
        x, y = data()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).flatten(0, -2), y.flatten())
        loss.backward()
        optimizer.step()
        return loss

    return step, optimizer


def test_48_identical_layers_are_one_program():
    layers = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(48)]
    step, _ = trainer(nn.Sequential(*layers).to(DEVICE))
    compiles, launches = watch(step, 6)
    assert not any(compiles[2:])
    assert launches[2:] == [1] * 4


def test_identical_layers_that_share_a_mask_are_not_cut_in_inference():
    model = models.BERT(layers=12, width=16, heads=2, vocab=32, context=8).to(DEVICE).eval()
    tokens, mask = torch.randint(32, (2, 8)).to(DEVICE), torch.ones(2, 8).bool().to(DEVICE)
    with torch.no_grad():
        model(tokens, mask).cpu()
    assert count("launches") == 1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.input, self.hidden, self.head = nn.Linear(16, 8), nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        state = x.new_zeros(len(x), 8)
        for t in range(x.size(1)):
            state = torch.tanh(self.input(x[:, t]) + self.hidden(state))
        return self.head(state)


@pytest.mark.parametrize("tried_first", [False, True])
def test_a_recurrent_cell_is_not_cut_between_time_steps(tried_first):
    if tried_first:  # a forward pass that no backward pass follows
        classifier()(batch()[0]).cpu()
    length = 40 + tried_first
    step, _ = trainer(
        Recurrent().to(DEVICE), lambda: (torch.randn(8, length, 16).to(DEVICE), batch()[1])
    )
    compiles, launches = watch(step, 6)
    assert not any(compiles[2:])
    assert launches[2:] == [1] * 4


@pytest.mark.parametrize("read", [False, True])
def test_gradient_accumulation_settles(read):
    model = classifier()
    optimizer = torch.optim.AdamW(model.parameters())

    def micro_step(i):
        x, y = batch()
        loss = F.cross_entropy(model(x), y) / 4
        loss.backward()
        if i % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
        if read:
            loss.item()

    compiles, launches = watch(micro_step, 24)
    assert not any(compiles[8:]), compiles
    assert all(1 <= n <= 2 for n in launches[8:]), launches


def test_a_learning_rate_that_first_drops_at_step_100_compiles_nothing():
    step, optimizer = trainer(classifier())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [100])
    assert_settles(lambda i: (step(i), schedule.step()), steps=105)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(1e-4)


def test_slices_of_a_data_set_on_the_device_share_a_program():
    inputs, labels = torch.randn(96, 16).to(DEVICE), torch.randint(4, (96,)).to(DEVICE)
    starts = iter(range(0, 96, 8))
    step, _ = trainer(
        classifier(), lambda: (inputs[(i := next(starts)) : i + 8], labels[i : i + 8])
    )
    assert_settles(step)


@pytest.mark.parametrize("first_read", [0, 5])
def test_with_adamw_and_an_occasional_read_the_model_compiles_once(first_read):
    width = 17 + first_read  # a shape that no other test has compiled
    step, _ = trainer(classifier(width), lambda: batch(width))

    def logged(i):
        loss = step(i)
        if i % 10 == first_read:
            loss.item()

    compiles, _ = watch(logged, 30)
    assert sum(compiles) == 2  # the model, and the zeros of the optimizer's state
    assert not any(compiles[2:])


def test_gradients_that_a_program_left_out_are_still_right():
    def program(device):
        model = models.MLP(12, 8, 4).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(5):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 12).to(device)).square().mean()
            loss.backward()
            optimizer.step()
        return loss.item(), [(p, p.grad) for p in model.parameters()]

    assert_like_cpu(program)


def test_an_evaluation_pass_does_not_compile_the_training_step_again():
    model = classifier(19)
    step, _ = trainer(model, lambda: batch(19))
    watch(step, 4)
    torch.tpu.reset_stats()
    with torch.no_grad():
        model.eval()(torch.randn(5, 19).to(DEVICE)).cpu()
    assert (count("compiles"), count("launches")) == (1, 2)
    model.train()
    assert not any(watch(step, 4)[0])


def test_a_model_initialised_on_the_device_compiles_once():
    with torch.device(DEVICE):
        model = models.MLP(21, 8, 4)
    step, _ = trainer(model, lambda: batch(21))
    compiles, _ = watch(lambda i: step(i).item(), 4)
    assert not any(compiles[1:])


@pytest.mark.parametrize("grad", [False, True])
def test_an_inference_loop_that_never_reads_settles(grad):
    model = classifier().eval()
    total = torch.zeros((), device=DEVICE)

    def step(_):
        with torch.set_grad_enabled(grad):
            total.add_(model(batch()[0]).sum().detach())
        assert count("pending_ops") < 600

    compiles, launches = watch(step, 400)
    assert sum(compiles) <= 3
    assert not any(compiles[100:])
    assert any(launches[350:])


def test_uploads_that_only_pending_work_needs_are_bounded():
    total = torch.zeros((), device=DEVICE)
    chunk = torch.ones(16 << 20)
    for _ in range(20):
        total += chunk.to(DEVICE)[0]
        assert count("buffer_bytes") < 10 * chunk.nbytes
    assert total.item() == 20


def test_parameters_and_optimizer_state_are_donated():
    model = models.MLP(16, 8, 4).to(DEVICE)
    step, _ = trainer(model)
    watch(lambda i: step(i).item(), 3)
    assert count("donated_buffers") >= 3 * len(list(model.parameters()))


def test_a_snapshot_is_not_donated():
    model = models.MLP(16, 8, 4).to(DEVICE)
    step, _ = trainer(model)
    step(0).item()
    snapshot = model.head.weight.detach().clone()
    expected = snapshot.cpu()
    compiles, _ = watch(lambda i: step(i).item(), 3)
    assert not any(compiles)
    assert_matches(snapshot, expected, rtol=0, atol=0)
    assert not torch.equal(model.head.weight, snapshot)


# AddressSanitizer otherwise keeps freed memory and stack traces, which would look like growth.
FREEING = {"ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=0:malloc_context_size=0"}
RESIDENT = """
import os
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
"""


@pytest.mark.full
def test_memory_is_flat_over_10000_steps():
    early, late = script_result(
        RESIDENT
        + """
from test_loops import classifier, trainer
step, _ = trainer(classifier())
marks = []
for i in range(10_000):
    step(i)
    if i in (999, 9_999):
        marks.append({**torch.tpu.stats(), "resident": resident()})
print(json.dumps(marks))
""",
        **FREEING,
    )
    for name in ("compiles", "pending_ops", "buffer_bytes"):
        assert late[name] == early[name]
    assert late["resident"] - early["resident"] < 4 << 20


def test_a_chain_of_a_million_ops():
    value, compiles, growth = script_result(
        RESIDENT
        + """
x = torch.zeros(4, device="tpu")
for i in range(1_000_000):
    x = x + 1
    if i == 10_000:
        early = resident()
print(json.dumps([x[0].item(), torch.tpu.stats()["compiles"], resident() - early]))
""",
        **FREEING,
    )
    assert value == 1_000_000
    assert compiles <= 4
    assert growth < 64 << 20


@pytest.mark.full
def test_a_long_chain_that_autograd_holds_is_cut_into_equal_programs():
    def program(device):
        x = y = torch.linspace(0.1, 1, 4).to(device).requires_grad_()
        for _ in range(20_000):
            y = y.relu()
        y.sum().backward()
        return y, x.grad

    assert_like_cpu(program)
    assert count("compiles") <= 8


def test_dropping_a_long_pending_chain_does_not_recurse():
    before = count("pending_ops")
    x = torch.zeros(2, device=DEVICE)
    for i in range(60_000):
        x = x.pow(i + 4)  # each exponent is another signature, so nothing repeats
    assert count("pending_ops") > 60_000
    del x
    gc.collect()
    assert count("pending_ops") == before
    assert count("launches") == 0
