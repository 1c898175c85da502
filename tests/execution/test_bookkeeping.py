"""Reads of small values between a model's launches, which need no launch of their own."""

import pytest
import torch
from support import DEVICE, assert_like_cpu, assert_matches, count, evaluating_on_host


def model(x):
    for _ in range(70):
        x = (x * 1.01).sin()
    return x


def after_a_model(device=DEVICE):
    y = model(torch.randn(4, 6).to(device))
    y.cpu()
    torch.tpu.reset_stats()
    return y


def counts():
    return count("launches"), count("compiles"), count("host_syncs")


def test_values_that_are_pending_together_take_one_launch_and_one_wait():
    def program(device):
        x = torch.randn(300, 7).to(device)
        values = [x.sum(), x.max(), x.argmax(), x.mean(0), (x > 0).any()]
        return [each.cpu() for each in values]

    assert_like_cpu(program)
    assert counts() == (1, 1, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_metrics_need_no_program(dtype):
    def program(device):
        y = after_a_model(device).to(dtype)
        mask = y > 0
        accuracy = (mask.sum() / mask.numel()).item() if mask.any() else 0
        first = mask.int().argmax(1).tolist()
        return [accuracy, first, mask.cumsum(1).cpu(), y[mask].mean().cpu(), y.std(1).cpu()]

    assert_like_cpu(program)
    assert counts() == (0, 0, 1)
    assert count("host_evaluations") == 7


def test_small_programs_alone_run_on_the_device():
    assert (torch.ones(3).to(DEVICE) * 2).sum().item() == 6
    assert (count("launches"), count("host_evaluations")) == (1, 0)


@pytest.mark.parametrize(
    "work",
    [lambda y: y @ y.T, lambda y: y.repeat(1000, 1).sum(), lambda y: y.double().sum(), model],
    ids=["product", "large", "float64", "long"],
)
def test_other_work_runs_on_the_device(work):
    assert_like_cpu(lambda device: work(after_a_model(device)).cpu(), rtol=1e-4, atol=1e-5)
    assert (count("launches"), count("host_evaluations")) == (1, 0)


def test_the_device_goes_on_with_the_bits_that_were_read():
    y = after_a_model()
    mean = y.exp().mean(1)
    read = mean.cpu()
    assert count("host_evaluations") == 1
    assert_matches(mean.double(), read.double(), rtol=0, atol=0)
    assert count("launches") == 1


def test_gradients_pass_through_it():
    def program(device):
        after_a_model(device)
        x = torch.randn(5).to(device).requires_grad_()
        loss = (x.exp() * x).sum()
        read = loss.item()
        loss.backward()
        return read, x.grad

    assert_like_cpu(program)
    assert count("host_evaluations") == 1


def test_a_bad_index_is_raised():
    y = after_a_model()
    with pytest.raises(IndexError):
        y[torch.tensor([1, 4]).to(DEVICE)].sum().item()
    assert y[torch.tensor([1, 3]).to(DEVICE)].shape == (2, 6)
    assert (y * 0).sum().item() == 0


def test_an_error_behind_its_input_is_raised():
    table = torch.zeros(3, 2).to(DEVICE)
    y = model(table[torch.tensor([7]).to(DEVICE)])
    torch.tpu.current_stream().record_event().synchronize()
    with pytest.raises(IndexError):
        y.sum().item()


def test_a_bad_index_in_heavier_work_is_raised_by_a_later_read():
    y = after_a_model()
    rows = torch.zeros(200, 100).to(DEVICE)[torch.tensor([200]).to(DEVICE)]
    assert y.isfinite().all()
    with pytest.raises(IndexError):
        rows.cpu()


def test_padded_inputs():
    for length in range(3, 9):
        x = torch.randn(length, 3)
        y = model(x.to(DEVICE))
        y.cpu()
        assert_matches(y.amin(1), model(x).amin(1))
    assert count("padded_launches") > 0
    assert count("host_evaluations") == 6


def test_the_bits_of_a_nan_are_moved_as_they_are():
    bits = torch.tensor([0x7F800001, -1, 1], dtype=torch.int32)
    with evaluating_on_host():
        moved = bits.to(DEVICE).view(torch.float32).flip(0).view(torch.int32).cpu()
    assert_matches(moved, bits.flip(0))
    assert count("launches") == 0


@pytest.mark.parametrize("depth", [1, 40], ids=["on the device", "on the host"])
def test_a_check_of_the_next_batch_is_no_part_of_the_step(depth):
    def train(device):
        torch.manual_seed(0)
        weight = torch.randn(6).to(device).requires_grad_()
        optimizer = torch.optim.SGD([weight], 0.01)
        checks = [torch.isnan, torch.isinf, lambda x: x > 99, lambda x: x < -99]
        for step in range(12):
            if step == 4:
                torch.tpu.reset_stats()
            x = torch.randn(6).to(device)
            assert not checks[max(step - 4, 0) % 4](x).any()
            for _ in range(depth):
                x = (x * weight).sin()
            x.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return weight.detach().cpu()

    assert_like_cpu(train)
    # On the device each check is a small program. The last is launched by the read of the weight.
    assert (count("launches"), count("compiles")) == ((17, 3) if depth == 1 else (9, 0))
