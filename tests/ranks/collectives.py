"""Each collective, against values that every rank can work out alone."""

import functools
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support import assert_matches

Op = dist.ReduceOp
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = lambda _folder: function(dist.get_rank(), dist.get_world_size())


def of(rank, *shape, dtype=torch.float32):
    """What a rank holds, on the host."""
    values = torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(rank))
    return (values + 1j * values.flip(0) if dtype.is_complex else values).to(dtype)


def mine(*shape, dtype=torch.float32):
    return of(dist.get_rank(), *shape, dtype=dtype).to("tpu")


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="tpu")


def everyone(*shape, dtype=torch.float32):
    return [of(rank, *shape, dtype=dtype) for rank in range(dist.get_world_size())]


def in_threads():
    return threading.current_thread() is not threading.main_thread()


@check
def all_reduce(rank, size):
    folds = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MIN: torch.minimum, Op.MAX: torch.maximum}
    bitwise = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
    cases = [(op, dtype) for op in folds for dtype in (torch.float32, torch.int64)]
    cases += [(op, torch.int32) for op in bitwise] + [(Op.BXOR, torch.bool), (Op.MAX, torch.uint8)]
    cases += [(Op.SUM, dtype) for dtype in (torch.bfloat16, torch.bool, torch.complex64)]
    for op, dtype in cases:
        x = mine(3, 2, dtype=dtype)
        dist.all_reduce(x, op)
        assert_matches(x, functools.reduce((folds | bitwise)[op], everyone(3, 2, dtype=dtype)))
    for op, factor in [(Op.AVG, 1 / size), (dist._make_nccl_premul_sum(0.5), 0.5)]:
        x = mine(3, 2)
        dist.all_reduce(x, op)
        assert_matches(x, sum(everyone(3, 2)) * factor)


@check
def scalars_views_parameters_and_host_tensors(rank, size):
    scalar, base, host = mine(), mine(4, 4), of(rank, 3)
    parameter = torch.nn.Parameter(mine(3))
    for x in (scalar, base[1:3].T, host, parameter, empty(0, 2)):
        dist.all_reduce(x)
    expected = of(rank, 4, 4)
    expected[1:3] = sum(everyone(4, 4))[1:3]
    totals = sum(everyone()), expected, sum(everyone(3)), sum(everyone(3))
    assert_matches((scalar, base, host, parameter), totals)


@check
def broadcast_and_reduce(rank, size):
    special = torch.tensor([-0.0, torch.nan, torch.inf, 1e-45])
    for sent in (special, special.half(), special > 0, torch.tensor([-(2**60), 1])):
        x = (sent if rank == size - 1 else torch.ones_like(sent)).to("tpu")
        dist.broadcast(x, size - 1)
        assert_matches(x.cpu().view(torch.uint8), sent.view(torch.uint8))
    x = mine(3)
    dist.reduce(x, 1)
    assert_matches(x, sum(everyone(3)) if rank == 1 else of(rank, 3))


@check
def gather_and_scatter(rank, size):
    whole = empty(size, 2, 3)
    dist.all_gather_into_tensor(whole, mine(2, 3))
    assert_matches(whole, torch.stack(everyone(2, 3)))
    parts = [empty(each, 2) for each in range(size)]
    dist.all_gather(parts, mine(rank, 2))
    assert_matches(parts, [of(each, each, 2) for each in range(size)])
    parts = [empty(3) for _ in range(size)] if rank == 1 else None
    dist.gather(mine(3), parts, 1)
    assert_matches(parts, everyone(3) if rank == 1 else None)
    part = empty(3)
    dist.scatter(part, parts, 1)
    assert_matches(part, of(rank, 3))
    objects = [None] * size
    dist.all_gather_object(objects, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * each} for each in range(size)]


@check
def reduce_scatter(rank, size):
    part = empty(2, 3)
    dist.reduce_scatter_tensor(part, mine(2 * size, 3), Op.AVG)
    assert_matches(part, sum(everyone(2 * size, 3)).chunk(size)[rank] / size)
    lengths = list(range(1, size + 1))
    part = empty(rank + 1)
    dist.reduce_scatter(part, list(mine(sum(lengths)).split(lengths)), Op.MAX)
    assert_matches(part, torch.stack(everyone(sum(lengths))).amax(0).split(lengths)[rank])
    part = empty(2, dtype=torch.int64)
    dist.reduce_scatter_tensor(part, mine(size, 2, dtype=torch.int64), Op.BXOR)
    assert_matches(
        part, functools.reduce(torch.bitwise_xor, everyone(size, 2, dtype=torch.int64))[rank]
    )


@check
def all_to_all(rank, size):
    received = empty(size, 3)
    dist.all_to_all_single(received, mine(size, 3))
    assert_matches(received, torch.stack(everyone(size, 3))[:, rank])

    def lengths(sender):
        return [(sender + 2 * each) % 3 for each in range(size)]

    parts = [of(each, sum(lengths(each)), 2).split(lengths(each))[rank] for each in range(size)]
    expected, counts = torch.cat(parts), [len(part) for part in parts]
    received, sent = empty(*expected.shape), mine(sum(lengths(rank)), 2)
    dist.all_to_all_single(received, sent, counts, lengths(rank))
    assert_matches(received, expected)
    listed = [empty(*part.shape) for part in parts]
    dist.all_to_all(listed, list(sent.split(lengths(rank))))
    assert_matches(listed, parts)


@check
def send_and_receive(rank, size):
    before, after = (rank - 1) % size, (rank + 1) % size
    first, second = empty(3), empty(2, 2)
    ops = [dist.P2POp(dist.isend, x, after) for x in (mine(3), mine(2, 2))]
    ops += [dist.P2POp(dist.irecv, x, before) for x in (first, second)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert_matches([first, second], [of(before, 3), of(before, 2, 2)])
    if rank == 1:
        dist.send(mine(3), 0, tag=7)
        dist.send(mine(4), 0)
    elif rank == 0:
        assert dist.recv(first, tag=7) == 1
        assert_matches(first, of(1, 3))
        with pytest.raises(dist.DistBackendError, match="sent 16 bytes to a tensor of 12"):
            dist.recv(first, 1)


@check
def coalesced_functional_and_async(rank, size):
    a, b = mine(2), mine(3)
    with dist._coalescing_manager(async_ops=True) as manager:
        dist.all_reduce(a)
        dist.all_reduce(b)
    manager.wait()
    assert_matches([a, b], [sum(everyone(2)), sum(everyone(3))])
    work = dist.all_reduce(a, async_op=True)
    assert_matches(work.get_future().wait(), [size * sum(everyone(2))])
    assert work.wait()
    assert work.is_completed()

    world, x, all_x = dist.group.WORLD, mine(size, 2), everyone(size, 2)
    results = [
        functional.all_reduce(x, "max", world),
        functional.all_gather_tensor(x, 1, world),
        functional.reduce_scatter_tensor(x, "sum", 0, world),
        functional.all_to_all_single(x, None, None, world),
        *functional.all_gather_into_tensor_coalesced([x], world),
        *functional.reduce_scatter_tensor_coalesced([x], "sum", [0], world),
    ]
    total, stacked = sum(all_x)[rank, None], torch.stack(all_x)
    expected = [
        stacked.amax(0),
        torch.cat(all_x, 1),
        total,
        stacked[:, rank],
        torch.cat(all_x),
        total,
    ]
    assert_matches([y + 0 for y in results], expected)


@check
def sync_batch_norm_with_uneven_and_empty_batches(rank, size):
    counts = [3 * each for each in range(size)]
    x, gradient = (of(seed, sum(counts), 4, 2, 3) + 100 * seed for seed in (1, 0))
    results = []
    for norm, device in [(torch.nn.BatchNorm2d(4), "cpu"), (torch.nn.SyncBatchNorm(4), "tpu")]:
        own = (lambda y: y) if device == "cpu" else (lambda y: y.split(counts)[rank].to("tpu"))
        y = norm.to(device)(given := own(x).clone().requires_grad_())
        y.backward(own(gradient))
        results.append([y, given.grad, norm.weight.grad, norm.running_mean, norm.running_var])
    dist.all_reduce(results[1][2])
    results[0][:2] = (y.split(counts)[rank] for y in results[0][:2])
    assert_matches(results[1], results[0], rtol=1e-4, atol=1e-4)


@check
def subgroups(rank, size):
    groups = [dist.new_group(list(range(first, size, 2))) for first in (0, 1)]
    x = mine(3)
    dist.all_reduce(x, group=groups[rank % 2])
    assert_matches(x, sum(everyone(3)[rank % 2 :: 2]))


@check
def a_rank_that_reads_alone_hangs_nobody(rank, size):
    x, expected = mine(3), everyone(3)
    for step in range(3):
        x = x.sin()
        if rank == step:
            str(x.sum())
        dist.all_reduce(x)
        expected = [sum(each.sin() for each in expected)] * size
    assert_matches(x, expected[0])


@check
def collectives_fuse_where_all_ranks_run_the_same(rank, size):
    halves = [dist.new_group(ranks.tolist()) for ranks in torch.arange(size).chunk(2)]
    x = mine(5)
    with torch.tpu.distributed.spmd_safe():
        y = x.cos()
        dist.all_reduce(y)
        y = y * x
        dist.all_reduce(y)
        if in_threads():
            assert torch.tpu.stats()["pending_ops"] >= 4
        dist.all_reduce(y, group=halves[2 * rank // size])
        dist.reduce(x, 0)
        dist.all_reduce(x, Op.MAX)
    assert_matches(x, torch.stack([sum(everyone(5)), *everyone(5)[1:]]).amax(0))
    total = sum(each.cos() for each in everyone(5)) * sum(everyone(5))
    assert_matches(y, total * (size // 2))


@check
def uneven_parts_of_many_narrow_rows(rank, size):
    def part(source, target):
        return torch.arange(20_000.0 * ((source + target) % 3)) + source

    sent = [part(rank, other) for other in range(size)]
    expected = [part(other, rank) for other in range(size)]
    received = empty(sum(map(len, expected)))
    sizes = ([len(x) for x in parts] for parts in (expected, sent))
    dist.all_to_all_single(received, torch.cat(sent).to("tpu"), *sizes)
    assert_matches(received, torch.cat(expected))


@check
def ranks_that_disagree_get_an_exception(rank, size):
    x = mine(4)
    dist.all_reduce(mine(4))
    with pytest.raises(
        dist.DistBackendError, match=r"rank 0 is at all_reduce \(sum\) of Float\[3\]"
    ):
        dist.all_reduce(x[:3] if rank == 0 else x)
    with pytest.raises(dist.DistBackendError, match="rank 1 is at broadcast from rank 0"):
        dist.broadcast(x, 0) if rank == 1 else dist.all_reduce(x)
    with pytest.raises(dist.DistBackendError, match="sends 1 elements to rank 0, which expects 2"):
        dist.all_to_all([empty(1 + (rank == 0)) for _ in range(size)], [x[:1]] * size)
    with pytest.raises(ValueError, match=f"{size} times 4 elements"):
        dist.all_gather_into_tensor(empty(3), x)
    dist.all_reduce(x)
    assert_matches(x, sum(everyone(4)))
