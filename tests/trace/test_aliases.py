"""Writes to memory that a call also reaches in another way."""

import pytest
import torch
from support import DEVICE, assert_like_cpu, assert_matches, count

LIBRARY = torch.library.Library("aliases", "FRAGMENT")
LIBRARY.define("bump_(Tensor(a!)[] xs) -> ()")
LIBRARY.impl("bump_", lambda xs: [x.add_(1) for x in xs] and None, "CPU")
LIBRARY.define("double_then_sum_(Tensor(a!) x, Tensor y) -> (Tensor(a!), Tensor)")
LIBRARY.impl("double_then_sum_", lambda x, y: (x.mul_(2), y.sum()), "CPU")


@pytest.mark.usefixtures("fallback_allowed")
@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_an_op_on_the_cpu_sees_shared_memory():
    def program(device):
        x, y = torch.arange(6.0).to(device), torch.ones(2).to(device)
        torch.ops.aliases.bump_([x, x[:2], y, x.view(2, 3).T[1]])
        part = x[1:4]
        same, total = torch.ops.aliases.double_then_sum_(part, x)
        return x, y, total, same is part

    assert_like_cpu(program)


OVERLAPS = {
    "index_add_": lambda x, i: x.index_add_(0, i, x),
    "index_add_ of a part": lambda x, i: x[:3].index_add_(0, i[:2], x[2:]),
    "index_copy_": lambda x, i: x.index_copy_(0, i, x),
    "index_reduce_": lambda x, i: x.index_reduce_(0, i, x, "amax"),
    "index_fill_": lambda _, i: i.index_fill_(0, i, 1),
    "index_put_": lambda x, i: x.index_put_((i,), x),
    "index_put_ by itself": lambda _, i: i.index_put_((i,), i.clone()),
    "put_": lambda x, i: x.put_(i, x),
    "scatter_": lambda x, i: x.scatter_(0, i, x),
    "scatter_ by itself": lambda _, i: i.scatter_(0, i, 1),
    "scatter_add_": lambda x, i: x.scatter_add_(0, i, x),
    "scatter_reduce_": lambda x, i: x.scatter_reduce_(0, i, x, "sum"),
    "index_add into its source": lambda x, i: torch.index_add(x.clone(), 0, i, x, out=x),
    "gather into its input": lambda x, i: torch.gather(x, 0, i, out=x),
    "cross into its input": lambda x, _: torch.linalg.cross(x[:3], x[:3].clone(), out=x[:3]),
}


@pytest.mark.filterwarnings("ignore:.*beta")
@pytest.mark.parametrize("name", OVERLAPS)
def test_an_overlap_that_the_cpu_refuses(name):
    for device in ("cpu", DEVICE):
        x, index = torch.arange(4.0).to(device), torch.tensor([1, 0, 3, 2]).to(device)
        with pytest.raises(RuntimeError, match="single memory location"):
            OVERLAPS[name](x, index)
        assert x.tolist() == [0, 1, 2, 3]


def test_a_scatter_may_write_to_its_own_input():
    def program(device):
        x, index = torch.arange(4.0).to(device), torch.tensor([1, 0]).to(device)
        return torch.index_add(x, 0, index, x[2:] * 2, out=x)

    assert_like_cpu(program)


def test_a_fill_may_take_its_value_from_its_own_tensor():
    def program(device):
        x, y = torch.randn(2, 4).to(device)
        return x.masked_fill_(x > 0, x[1]), y.index_fill_(0, torch.tensor([0, 1]).to(device), y[1])

    assert_like_cpu(program)


EXPANDED = {
    "masked_fill_": lambda x, i: x.masked_fill_(i[:, None] == torch.arange(3).to(i.device), 7),
    "index_fill_": lambda x, i: x.index_fill_(1, i[:1], 7),
    "index_put_": lambda x, i: x.index_put_((i - 1, i), x.new_tensor([7, 8])),
    "accumulating": lambda x, i: x.index_put_((i - 1, i * 0), x.new_tensor(7), accumulate=True),
}


@pytest.mark.parametrize("name", EXPANDED)
def test_the_writes_to_an_expanded_tensor_that_the_cpu_allows(name):
    def program(device):
        x = torch.arange(3.0).to(device)
        with pytest.warns(UserWarning, match="on expanded tensors is deprecated"):
            EXPANDED[name](x.expand(2, 3), torch.tensor([1, 2]).to(device))
        return x

    assert_like_cpu(program)


def test_a_write_that_comes_from_its_own_tensor_by_a_long_way():
    def program(device):
        x = torch.arange(4096.0).to(device).view(64, 64)
        flat = x.view(-1)
        other = flat[:1] * 0
        for _ in range(100):
            other = (other.abs().neg().abs().neg().abs().neg()) * 1
        flat[64:] = flat[:-64].flip(0) + other
        return x

    assert_like_cpu(program)


def test_a_lazy_clone_is_a_copy_with_the_same_layout():
    x = torch.arange(12.0).to(DEVICE).view(3, 4)
    clone = x[1:].T._lazy_clone()
    assert (clone.stride(), clone.storage_offset(), count("launches")) == ((1, 4), 4, 0)
    x.zero_()
    assert_matches(clone, torch.arange(12.0).view(3, 4)[1:].T)
