"""Loops whose programs keep changing, and programs that are too long, launched in parts."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_like_cpu, assert_matches, count, in_parts, on_strict, to_host
from torch import nn

import torch_tpu
from benchmarks.changing_programs import LOOPS, python_rnn
from torch_tpu import _C


@pytest.fixture(autouse=True)
def no_programs():
    _C.forget_programs()


def losses(loop, device, steps):
    torch.manual_seed(0)
    step = LOOPS[loop](device)
    for i in range(steps):
        yield step(i)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_changing_loop_stops_compiling(loop):
    expected = list(losses(loop, "cpu", 70))
    actual, built = [], []
    for loss in losses(loop, DEVICE, 70):
        actual.append(loss)
        built.append(count("compiles"))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    assert max(built[i + 20] - built[i] for i in range(29, 50)) <= 2


def chain(x, order):
    for choice in order:
        x = x.sin() + 1 if choice else x.cos() * 2
    return x


def random_orders(number, length=10):
    generator = random.Random(0)
    return [[generator.random() < 0.5 for _ in range(length)] for _ in range(number)]


def run_chains(orders):
    x = torch.randn(5)
    for order in orders:
        assert_matches(chain(x.to(DEVICE), order), chain(x, order))


def test_what_repeats_becomes_one_launch():
    run_chains(random_orders(20))
    torch.tpu.reset_stats()
    run_chains(random_orders(30)[20:])
    assert count("compiles") == 0
    assert count("programs_in_parts") == 10
    assert count("launches") <= 10 * 20 / 2


@pytest.mark.parametrize(("period", "launches_in_parts"), [(1, 4), (2, 2 * 8)])
def test_a_loop_that_settles_is_whole_again(period, launches_in_parts):
    orders = random_orders(11 + period)
    run_chains(orders[:11] + orders[11:] * 9)
    assert count("programs_in_parts") == 6 + launches_in_parts
    torch.tpu.reset_stats()
    run_chains(orders[11:] * 5)
    assert (count("launches"), count("programs_in_parts"), count("compiles")) == (5 * period, 0, 0)


def test_programs_that_come_again_stay_whole():
    run_chains([order for order in random_orders(9) for _ in range(2)])
    assert count("programs_in_parts") == 0


def test_random_draws_do_not_depend_on_parts():
    def draws():
        torch.manual_seed(3)
        x = torch.rand(64, device=DEVICE)
        return to_host([x, F.dropout(torch.ones_like(x)), torch.randperm(9, device=DEVICE)])

    whole = draws()
    with in_parts():
        assert_matches(draws(), whole, rtol=0, atol=0)
    assert count("programs_in_parts") > 0


@pytest.mark.parametrize("alike", [True, False])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_cat_of_any_number_of_tensors(alike, axis):
    generator = random.Random(1)
    for number in [*range(13, 20), 33, 256, 257, 300] if alike else range(13, 24):
        lengths = [2 if alike else generator.randint(2, 4) for _ in range(number)]
        pieces = [torch.randn(length, 6).movedim(0, axis).contiguous() for length in lengths]
        joined = torch.cat([piece.to(DEVICE) for piece in pieces], axis)
        assert_matches(joined, torch.cat(pieces, axis), rtol=0, atol=0)
    assert count("programs_in_parts") == 6


def test_layers_of_several_widths_are_not_padded():
    layers = [nn.Linear(a, b).to(DEVICE) for a, b in [(3, 5), (5, 7), (7, 9), (9, 11), (11, 3)]]
    for order in random_orders(16, 5):
        x = torch.ones(2, 3, device=DEVICE)
        for layer, choice in zip(layers, order, strict=True):
            x = chain(layer(x), [choice, not choice])
        x.sum().item()
    assert count("programs_in_parts") > 0
    assert count("padded_launches") == 0
    assert count("host_syncs") == 16


def test_a_bad_label_in_parts_leaves_the_weights():
    model = nn.Linear(4, 3).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(label):
        optimizer.zero_grad()
        x, y = torch.ones(1, 4).to(DEVICE), torch.tensor([label]).to(DEVICE)
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    with in_parts():
        first = step(1)
        before = to_host(model.state_dict())
        with pytest.raises(IndexError):
            step(7)
        assert_matches(model.state_dict(), before, rtol=0, atol=0)
        assert step(1) < first


def test_parts_that_do_not_fit_give_way_to_the_whole_program():
    on_strict(
        """
        torch_tpu._C.set_parting(torch_tpu._C.Choice.always)
        x = torch.zeros(1024, 6144).to(DEVICE)
        x.add_(1).mul_(3)
        assert x.cpu().unique().tolist() == [3]
        assert count("programs_in_parts") == 0
        """,
        STRICT_PLUGIN_MEMORY=40 << 20,
    )


def test_a_long_recurrence_compiles_a_few_parts():
    expected = python_rnn("cpu", 1000)
    step = python_rnn(DEVICE, 1000)
    torch.testing.assert_close([step(0), step(1)], [expected(0), expected(1)])
    assert count("compiles") <= 40
    assert count("launches") <= 2 * 500


def test_a_bad_index_in_a_long_recurrence_is_raised_and_leaves_the_weights():
    table = nn.Embedding(5, 3).to(DEVICE)
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    before = to_host(table.weight)

    def step():
        hidden = torch.zeros(3, device=DEVICE)
        for token in torch.tensor([1] * 600 + [9] + [2] * 100).to(DEVICE):
            hidden = (hidden + table(token)).tanh()
        hidden.sum().backward()
        optimizer.step()
        torch.tpu.synchronize()

    with pytest.raises(IndexError):
        step()
    assert_matches(table.weight, before, rtol=0, atol=0)


def test_thousands_of_live_tensors_compile_a_few_parts():
    def program(device):
        return torch.stack([x.to(device) * 2 + 1 for x in torch.arange(6000.0).view(-1, 2)])

    assert_like_cpu(program)
    inputs = [x.to(DEVICE) for x in torch.arange(6000.0).view(-1, 2)]
    torch.tpu.reset_stats()
    results = [x * 3 for x in inputs]
    assert_matches(results[-1], torch.tensor([5998.0, 5999.0]) * 3)
    assert count("compiles") <= 4
    assert count("programs_in_parts") == 1


def test_explain_names_a_loop_that_never_settles():
    with torch_tpu.explain() as found:
        list(losses("tree", DEVICE, 12))
    (finding,) = (each for each in found.findings if each.kind == "changing program")
    assert "never settles" in finding.what
    assert "changing_programs.py" in finding.what
    assert "time(s) in one step" in finding.what
