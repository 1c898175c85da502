"""Tables with sparse gradients: their values, and that a step costs only its rows."""

import functools
import re

import pytest
import torch
from support import DEVICE, assert_like_cpu, assert_matches, count, program_text
from torch import nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, lr=0.1),
    "momentum": functools.partial(optim.SGD, lr=0.1, momentum=0.9),
    "adagrad": functools.partial(optim.Adagrad, lr=0.1, lr_decay=0.1, maximize=True),
    "adam": functools.partial(optim.SparseAdam, lr=0.1),
}
#: With how many tensors of the table's size each writes.
WITHOUT_READS = {"sgd": 1, "adagrad": 2, "adam": 3}


def look_up(table, ids):
    if isinstance(table, nn.Embedding):
        return table(ids)
    offsets = torch.tensor([0, 0, len(ids) // 2] + [len(ids)] * table.include_last_offset)
    factors = torch.rand(len(ids)).to(ids.device) if table.mode == "sum" else None
    return table(ids, offsets.to(ids.device), factors)


def step(table, optimizer, ids):
    optimizer.zero_grad()
    look_up(table, ids).sin().sum().backward()
    optimizer.step()


TABLES = {
    "plain": functools.partial(nn.Embedding, sparse=True),
    "padded": functools.partial(nn.Embedding, sparse=True, padding_idx=1, max_norm=1.0),
    "sum": functools.partial(nn.EmbeddingBag, sparse=True, mode="sum", include_last_offset=True),
    "mean": functools.partial(nn.EmbeddingBag, sparse=True, mode="mean", padding_idx=1),
}


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training(kind, name):
    def program(device):
        table = TABLES[kind](9, 3).to(device)
        optimizer = OPTIMIZERS[name](list(table.parameters()))
        for length in (6, 0, 1, 12):
            step(table, optimizer, torch.randint(9, (length,)).to(device))
        state = optimizer.state[table.weight].values()
        return (
            table.weight,
            table.weight.grad.coalesce(),
            [torch.as_tensor(x).to_dense() for x in state],
        )

    assert_like_cpu(program)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_gather(name):
    def program(device):
        weight = torch.randn(5, 3).to(device).requires_grad_()
        optimizer = OPTIMIZERS[name]([weight])
        for dim in (0, 1):
            index = torch.randint(3, (4, 3)).to(device)
            weight.gather(dim, index, sparse_grad=True).sin().sum().backward()
            optimizer.step()
        return weight, weight.grad.to_dense()

    assert_like_cpu(program)


def test_dense_and_sparse_gradients_together():
    def program(device):
        model = nn.Sequential(*(TABLES["plain"](9, 3), nn.Linear(3, 9))).to(device)
        optimizer = optim.Adagrad(model.parameters(), 0.1)
        for is_tied in (False, True):
            optimizer.zero_grad()
            y = model(torch.randint(9, (5,)).to(device))
            (y @ model[0].weight if is_tied else y).sin().sum().backward()
            optimizer.step()
        return list(model.parameters())

    assert_like_cpu(program)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "sum"])
@pytest.mark.parametrize("name", WITHOUT_READS)
def test_a_step_is_one_program_that_only_scatters_into_the_table(name, kind, dtype):
    table = TABLES[kind](1009, 8).to(DEVICE, dtype)
    optimizer = OPTIMIZERS[name](list(table.parameters()))
    ids, offsets = torch.randint(1009, (6,)).to(DEVICE), torch.tensor([0, 2, 6]).to(DEVICE)

    def one_step():
        optimizer.zero_grad()
        table(ids, *[offsets] * (kind == "sum")).sin().sum().backward()
        optimizer.step()

    for i in range(6):
        if i == 3:
            torch.tpu.synchronize()
            torch.tpu.reset_stats()
        one_step()
    assert (count("host_syncs"), count("launches")) == (0, 2)
    tables = WITHOUT_READS[name]
    assert count("donated_buffers") == 2 * tables
    text = program_text(one_step)
    makers = re.findall(r"^(?!.*func\.)(.*)-> \(?tensor<1009x8x", text, re.MULTILINE)
    assert len(makers) == tables
    assert all(line.lstrip().startswith("})") or "scatter" in line for line in makers)


@pytest.mark.parametrize("name", WITHOUT_READS)
def test_a_step_whose_loss_is_read_does_not_copy_the_table(name):
    table = TABLES["plain"](1 << 18, 4).to(DEVICE)
    optimizer = OPTIMIZERS[name](list(table.parameters()))
    for i in range(8):
        optimizer.zero_grad()
        loss = table(torch.randint(9, (6,)).to(DEVICE)).sin().sum()
        before = count("donated_buffers")
        loss.backward()
        optimizer.step()
        if i % 4 == 3:
            loss.item()
            assert count("donated_buffers") - before == WITHOUT_READS[name]


def test_tables_of_several_sizes_are_not_padded():
    for rows in (70_000, 90_000, 110_000):
        table = TABLES["plain"](rows, 16, device=DEVICE)
        optimizer = OPTIMIZERS["adagrad"](list(table.parameters()))
        step(table, optimizer, torch.randint(rows, (6,)).to(DEVICE))
        torch.tpu.synchronize()
    assert count("padded_launches") == 0


def test_duplicates_in_16_bits_are_summed_in_32():
    weight = torch.full((3, 1), 256.0, dtype=torch.bfloat16, device=DEVICE)
    ones = torch.ones(300, 1, dtype=torch.bfloat16, device=DEVICE)
    weight.add_(torch.sparse_coo_tensor(torch.ones(1, 300, device=DEVICE).long(), ones, (3, 1)))
    assert weight.flatten().tolist() == [256, 556, 256]


@pytest.mark.parametrize("name", WITHOUT_READS)
def test_a_bad_id_leaves_the_table_as_it_was(name):
    table = TABLES["plain"](9, 3).to(DEVICE)
    optimizer = OPTIMIZERS[name](list(table.parameters()))
    step(table, optimizer, torch.tensor([1, 2]).to(DEVICE))
    before = copy_of(table, optimizer)
    with pytest.raises(IndexError, match="out of range"):  # noqa: PT012
        step(table, optimizer, torch.tensor([1, 9]).to(DEVICE))
        torch.tpu.synchronize()
    assert_matches(copy_of(table, optimizer), before)


def copy_of(table, optimizer):
    state = optimizer.state[table.weight].values()
    return [torch.as_tensor(x).detach().cpu().clone() for x in (table.weight, *state)]


def test_a_compiled_model():
    def program(device):
        model = nn.Sequential(TABLES["sum"](9, 3), nn.Linear(3, 2)).to(device)
        ids, offsets = torch.randint(9, (6,)).to(device), torch.tensor([0, 2, 6]).to(device)

        def loss():
            return model[1](model[0](ids, offsets)).sin().sum()

        (loss if device == "cpu" else torch.compile(loss))().backward()
        return [p.grad.to_dense() for p in model.parameters()]

    assert_like_cpu(program)
