"""Calls that return before the other ranks have come: collectives with async_op, and messages."""

import time

import pytest
import torch
import torch.distributed as dist
from support import assert_matches

from ranks.collectives import empty, everyone, in_threads, mine, of
from ranks.fusing import await_file, counting

CHECKS = {}
#: Enough to go between the devices.
LARGE = (64, 128)


def check(function):
    name = function.__name__.replace("_", "-")
    CHECKS[name] = lambda folder: function(dist.get_rank(), dist.get_world_size(), folder / name)


@check
def async_calls_return_before_the_others_have_come(rank, size, path):
    if rank > 0:
        await_file(path)
    total, sent, root = mine(3), mine(size, 2), mine(2)
    gathered, part, exchanged = empty(size, size, 2), empty(2), empty(size, 2)
    works = [
        dist.all_reduce(total, async_op=True),
        dist.all_gather_into_tensor(gathered, sent, async_op=True),
        dist.reduce_scatter_tensor(part, sent, async_op=True),
        dist.all_to_all_single(exchanged, sent, async_op=True),
        dist.broadcast(root, 1, async_op=True),
    ]
    if rank == 0:
        assert not works[0].is_completed()
        path.touch()
        while not works[2].is_completed():
            time.sleep(0.01)
    for work in works[rank:]:  # a read needs no wait
        work.wait()
    stacked = torch.stack(everyone(size, 2))
    expected = sum(everyone(3)), stacked, stacked.sum(0)[rank], stacked[:, rank], of(1, 2)
    assert_matches((total, gathered, part, exchanged, root), expected)


@check
def a_call_that_is_never_waited_for_holds_up_nobody(rank, size, path):
    first, second, on_host = mine(3), mine(4), of(rank, 2)
    dist.all_reduce(first, async_op=rank == 0)
    if rank == 0:
        await_file(path)
    else:
        assert_matches(first, sum(everyone(3)))
        path.touch()
    dist.all_reduce(mine(5), async_op=rank == 0)  # its result is dropped
    dist.all_reduce(on_host)
    dist.all_reduce(first, async_op=rank == 1)
    dist.all_reduce(second)
    expected = size * sum(everyone(3)), sum(everyone(4)), sum(everyone(2))
    assert_matches((first, second, on_host), expected)


@check
def ranks_that_disagree_hear_of_it_when_they_wait(rank, size, _path):
    x = mine(3 + (rank == 0))
    work = dist.all_reduce(x, async_op=True)
    with pytest.raises(dist.DistBackendError, match="disagree"):
        work.wait()
    with pytest.raises(dist.DistBackendError, match="disagree"):
        x.cpu()
    dist.all_reduce(x := mine(3), async_op=True).wait()
    assert_matches(x, sum(everyone(3)))


@check
def an_update_behind_a_call_is_undone_with_its_step(_rank, _size, _path):
    weight = torch.nn.Parameter(torch.ones(1, 3).to("tpu"))
    group = dist.new_group()

    def step():
        torch.nn.functional.cross_entropy(weight, torch.tensor([7]).to("tpu")).backward()
        dist.all_reduce(weight.grad, group=group, async_op=True)
        with torch.no_grad():
            weight.sub_(weight.grad)
        torch.tpu.synchronize()

    with pytest.raises(IndexError):
        step()
    assert_matches(weight, torch.ones(1, 3))


@check
def a_large_message_goes_between_the_devices(rank, size, _path):
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        x, received = mine(*LARGE, dtype=dtype), empty(*LARGE, dtype=dtype)
        with counting() as counts:
            if rank == size - 1:
                work = dist.isend(x.T.mul(2).T, 0)
                x.zero_()
                work.wait()
            elif rank == 0:
                assert dist.recv(received) == size - 1
        if in_threads():
            assert counts["unfused_collectives"] * size == 2
        elif rank in (0, size - 1):
            assert counts["unfused_collectives"] == bool(torch.tpu.get_device_name().count("TPU"))
        if rank == 0:
            assert_matches(received, 2 * of(size - 1, *LARGE, dtype=dtype))


@check
def large_messages_go_both_ways_round_a_ring(rank, size, _path):
    before, after = (rank - 1) % size, (rank + 1) % size
    for turn in range(4):
        x, received = mine(*LARGE) + turn, [empty(*LARGE), empty(*LARGE), empty(*LARGE[::-1])]
        ops = [dist.P2POp(dist.isend, x, to) for to in (after, before, after)]
        ops += [
            dist.P2POp(dist.irecv, *y) for y in zip(received, (before, after, before), strict=True)
        ]
        works = dist.batch_isend_irecv(ops)
        dist.all_reduce(x)
        for work in works:
            work.wait()
        expected = [of(other, *LARGE) + turn for other in (before, after, before)]
        assert_matches([y.view(LARGE) for y in received], expected)


@check
def a_message_passes_a_collective_that_waits_for_its_receiver(rank, size, path):
    x, received = mine(*LARGE), empty(*LARGE)
    work = dist.isend(x, 1) if rank == 0 else None
    if rank == 1:
        time.sleep(0.2)
        dist.recv(received, 0)
        assert_matches(received, of(0, *LARGE))
    dist.all_reduce(x)
    assert work is None or work.wait()
    assert_matches(x, sum(everyone(*LARGE)))
