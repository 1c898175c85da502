"""Each pass, called on the graph of some pending work, and the dumps around it."""

import gc
import re

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_like_cpu, assert_matches, count, run_script
from torch.utils.checkpoint import checkpoint

from torch_tpu import _C

BARRIER = "checkpoint"


def names(graph):
    found = re.findall(r"= (?:aten::|torch\.utils\.)([\w.]+)\(|^(split)$", str(graph), re.MULTILINE)
    return [op.partition(".")[0] or split for op, split in found]


def line_of(graph, op):
    """The results and the operands of the last node of that name."""
    line = rf"^(.*) = \S*[:.]{op}(?:\.\w+)?\((.*)\)"
    results, operands = re.findall(line, str(graph), re.MULTILINE)[-1]
    return re.findall(r"%\w+", results), re.findall(r"%\w+", operands)


def test_a_graph_outlives_its_tensors_and_holds_no_memory():
    gc.collect()
    before = torch.tpu.memory_allocated(), count("pending_ops")
    graph = _C.pending_graph(torch.ones(2, 3).to(DEVICE).sin() * 2)
    assert (torch.tpu.memory_allocated(), count("pending_ops")) == before
    assert str(graph).splitlines() == [
        "input %in0: Float[2, 3]",
        "%0: Float[2, 3] = aten::sin(%in0)",
        "%1: Float[2, 3] = aten::mul.Tensor(%0, $0)",
        "return %1",
    ]


def test_a_barrier_ties_a_recomputation_to_the_gradient_so_far():
    x = torch.ones(4).to(DEVICE).requires_grad_()
    y = checkpoint(lambda x: x.sin().tanh(), x, use_reentrant=False)
    graph = _C.pending_graph(torch.autograd.grad(y.exp().sum(), x)[0])
    text = str(graph)
    after = _C.passes()["checkpoint_barriers"](graph)
    assert str(graph) == text
    assert [name for name in names(after) if name != BARRIER] == names(graph)
    (source, gradient), tied = line_of(after, BARRIER)
    assert tied == ["%in0", line_of(graph, "tanh_backward")[1][0]]
    assert line_of(after, "sin")[1] == [source]
    assert line_of(after, "tanh_backward")[1][0] == gradient
    assert line_of(after, "cos")[1] == ["%in0"]


def test_a_plain_backward_pass_gets_no_barrier():
    x = torch.ones(4).to(DEVICE).requires_grad_()
    graph = _C.pending_graph(torch.autograd.grad(x.sin().tanh().sum(), x)[0])
    assert str(_C.passes()["checkpoint_barriers"](graph)) == str(graph)


@pytest.mark.parametrize("label", [1, 9])
def test_a_failed_check_holds_back_a_gradient_that_passes_a_barrier(label):
    """Each reentrant segment adds to the same gradient, and checks its indices again."""

    def gradient_after(device, index):
        torch.manual_seed(0)
        table = torch.randn(4, 3).to(device).requires_grad_()
        table.grad = torch.ones(4, 3).to(device)
        x, index = torch.randn(3).to(device).requires_grad_(), torch.tensor([index]).to(device)
        for _ in range(3):
            x = checkpoint(lambda x: (x * F.embedding(index, table)).sin(), x, use_reentrant=True)
        x.exp().sum().backward()
        return table.grad

    gradient = gradient_after(DEVICE, label)
    if label < 4:
        assert_matches(gradient, gradient_after("cpu", label))
    else:
        with pytest.raises(IndexError):
            torch.tpu.synchronize()
        assert_matches(gradient, torch.ones(4, 3))


def test_ops_on_a_transposed_tensor_meet_directly():
    graph = _C.pending_graph(torch.ones(2, 3).to(DEVICE).t().sin().cos().sum())
    stored = ["copy_", "as_strided"]
    assert names(graph) == ["as_strided", "sin", *stored, "cos", *stored, "sum"]
    after = _C.passes()["fold_views"](graph)
    assert names(after) == ["as_strided", "sin", "cos", "sum"]
    assert line_of(after, "cos")[1] == line_of(after, "sin")[0]


def test_a_write_stays_for_a_read_through_another_view():
    y = torch.ones(3, 3).to(DEVICE).t().sin()
    after = _C.passes()["fold_views"](_C.pending_graph((y + y[1]).sum()))
    assert names(after) == ["as_strided", "sin", "copy_", "as_strided", "add", "sum"]
    assert line_of(after, "add")[1] == line_of(after, "sin")[0] + line_of(after, "as_strided")[0]


READS = {
    "same": lambda y: y,
    "transposed": lambda y: y.transpose(0, 1),
    "rotated": lambda y: y.permute(1, 2, 0),
    "sliced": lambda y: y[1:],
    "conjugate": lambda y: y.conj(),
    "as real": torch.view_as_real,
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("source", ["plain", "broadcast", "converted"])
def test_folding_keeps_the_values(source, read):
    def program(device):
        x = torch.randn(3, 3, 3, dtype=torch.complex64).to(device)
        y = torch.empty_like(x).permute(2, 0, 1)
        y.copy_({"plain": x, "broadcast": x[0], "converted": x.real}[source] * 2)
        return READS[read](y) + 1, y

    assert_like_cpu(program)


def chain(length):
    x = torch.ones(4).to(DEVICE)
    for _ in range(length):
        x = x.sin()
    return _C.pending_graph(x)


def test_a_split_falls_on_both_sides_of_a_run_of_nodes():
    graph = chain(12)
    after = _C.split_around({_C.first_position(graph) + i for i in (3, 4)})(graph)
    assert names(after) == 3 * ["sin"] + ["split"] + 2 * ["sin"] + ["split"] + 7 * ["sin"]


def test_a_split_that_spares_too_little_is_not_made():
    graph = chain(5)
    assert "split" not in names(_C.split_around({_C.first_position(graph) + 2})(graph))


def test_the_dump_has_each_graph_before_and_after_each_pass(tmp_path):
    run_script(
        """
        from torch.utils.checkpoint import checkpoint
        x = torch.ones(2, 3).to("tpu").requires_grad_()
        checkpoint(lambda x: x.t().sin().tanh(), x, use_reentrant=False).exp().sum().backward()
        x.grad.cpu()
        for size in range(5, 12):  # a transform of each length is a program of its own
            y = torch.ones(size).to("tpu")
            for _ in range(30):
                y = y.sin()
            torch.fft.fft(y).cpu()

        from torch_tpu._estimate import record
        torch.tpu.distributed.init_stand_in(2)
        from torch.distributed.fsdp import fully_shard
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))).to("tpu")
        for each in [*model, model]:
            fully_shard(each)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def sharded():
            model(torch.ones(2, 4, device="tpu")).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        record(sharded)
        """,
        TORCH_TPU_DUMP_DIR=tmp_path,
    )
    for name in [*_C.passes(), "split"]:
        befores = list(tmp_path.glob(f"*.{name}.before.txt"))
        afters = [path.with_name(path.name.replace("before", "after")) for path in befores]
        changed = [a.read_text() != b.read_text() for a, b in zip(befores, afters, strict=True)]
        assert any(changed), name
