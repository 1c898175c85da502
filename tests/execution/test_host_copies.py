"""torch.tpu.copy_to_host_async."""

import pytest
import torch
from support import DEVICE, assert_matches, count


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.T, lambda x: x[1, 2], lambda x: x[:0], lambda x: x.conj()]
)
def test_it_keeps_the_value_of_its_time(view):
    host = torch.randn(3, 4, dtype=torch.complex64)
    ours = host.to(DEVICE) * 2
    copy = torch.tpu.copy_to_host_async(view(ours))
    ours.zero_()
    torch.tpu.synchronize()
    for _ in range(2):
        assert copy.wait().device.type == "cpu"
        assert_matches(copy.wait(), view(host * 2))


def test_a_later_steps_error_waits_for_its_own_read():
    table = torch.arange(4.0).to(DEVICE)
    good, bad = (
        torch.tpu.copy_to_host_async(table[torch.tensor([place]).to(DEVICE)]) for place in (2, 7)
    )
    pending = table[torch.tensor([1]).to(DEVICE)]
    assert count("launches") == 2
    assert good.wait().tolist() == [2]
    assert count("launches") == 2
    with pytest.raises(IndexError):
        bad.wait()
    assert pending.tolist() == [1]


def test_a_failed_step_updates_nothing():
    model = torch.nn.Linear(4, 3).to(DEVICE)
    before, optimizer = model.weight.detach().cpu(), torch.optim.SGD(model.parameters(), 0.1)
    logits = model(torch.ones(1, 4, device=DEVICE))
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([5]).to(DEVICE))
    loss.backward()
    copy = torch.tpu.copy_to_host_async(loss)
    optimizer.step()
    with pytest.raises(IndexError):
        copy.wait()
    assert_matches(model.weight, before)
