"""Strides, storages and views behave as on the CPU."""

import copy
import io

import pytest
import torch
from support import DEVICE, assert_like_cpu, assert_matches, count
from torch import nn

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
]


@pytest.mark.parametrize("stored", DTYPES, ids=str)
def test_a_storage_can_be_read_and_written_as_any_dtype(stored):
    def program(device):
        results = []
        for viewed in DTYPES[1:]:
            x = (torch.arange(64) % 3).to(device).to(stored).view(2, 32)
            alias = x.view(viewed)
            results.append(alias[:, 1:].clone())
            alias[1, :1] = 0
            results.append(x)
        return [result.contiguous().view(torch.uint8) for result in results]

    assert_like_cpu(program)


def test_resize_keeps_the_elements_that_both_sizes_have():
    def program(device):
        x = torch.arange(6.0).to(device) + 1
        alias = x[2:]
        x.resize_(3, 4)
        x[2] = 7
        grown = x.flatten()[[0, 1, 2, 3, 4, 5, 8, 11]]
        return grown, alias + 0, x.resize_(2) * 2, x.untyped_storage().nbytes()

    assert_like_cpu(program)


def test_a_storage_that_was_freed_is_an_error_to_use():
    x = torch.ones(4, device=DEVICE)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds for its storage"):
        x + 1
    with pytest.raises(RuntimeError, match="out of bounds for"):
        x.cpu()


def test_set_and_data_share_storage():
    def program(device):
        x, y, z = (torch.arange(12.0).to(device) * n for n in (1, 2, 3))
        y.set_(x.untyped_storage(), 2, (2, 3), (4, 1))
        y.mul_(-1)
        z.data = x.view(3, 4)
        z.data[0] += 100
        return x, y, z, torch.ones(2).to(device).set_(), y.is_set_to(x), z.set_(x).is_set_to(x)

    assert_like_cpu(program)


def test_conjugate_and_negative_bits():
    def program(device):
        x = torch.randn(3, 3, dtype=torch.complex64).to(device)
        y = x.clone()
        y.conj().copy_(x)
        y.conj().imag[0] = 2
        return (
            x.conj(),
            x.conj().imag,
            x.conj() @ x.mH,
            x.conj().imag.exp(),
            y,
            x.conj()[0, 0].item(),
        )

    assert_like_cpu(program)


def test_empty_and_zero_dimensional_tensors():
    def program(device):
        none, one = torch.zeros(0, 3).to(device), torch.tensor(2.5).to(device)
        return (
            none + one,
            none.sum(0),
            none.mean(),
            none.T @ none,
            torch.cat([none, one.expand(2, 3)]),
            one.sum(0),
            one.softmax(0),
            one * torch.tensor(2) + 1,
            torch.tensor(2) - one,
        )

    assert_like_cpu(program)


def test_results_have_the_strides_of_the_cpu():
    def strides(device):
        x = torch.randn(2, 3, 4, 5).to(device, memory_format=torch.channels_last)
        layers = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout()
        results = [layer.to(device)(x) for layer in layers]
        return [t.stride() for t in [*results, x.mT + 1, x.mT.abs(), x.clone(), x.sum(0)]]

    assert strides(DEVICE) == strides("cpu")


def test_overlapping_writes_are_refused():
    x = torch.ones(4, device=DEVICE)
    with pytest.raises(RuntimeError, match="more than one element"):
        x[:1].expand(4).add_(1)
    with pytest.raises(RuntimeError, match="some elements of the input"):
        x[1:].add_(x[:-1])


def test_reading_a_view_of_a_computed_tensor_compiles_nothing():
    x = torch.arange(24.0).view(4, 6).to(DEVICE)
    assert x.T[1::2, 2].tolist() == [13, 15, 17]
    assert x[3, 3].item() == 21
    assert "device='tpu:0'" in repr(x[1:])
    assert (count("launches"), count("host_syncs")) == (0, 3)


def test_an_upload_is_a_snapshot():
    host = torch.zeros(1 << 20)
    uploads = [host.add_(1).to(DEVICE) for _ in range(4)]
    host.fill_(-1)
    assert [upload.unique().tolist() for upload in map(torch.Tensor.cpu, uploads)] == [
        [1],
        [2],
        [3],
        [4],
    ]


def test_module_to_keeps_parameters_and_tied_weights():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    weight = model[1].weight = model[0].weight
    expected = weight.detach().clone()
    for device in (DEVICE, "cpu"):
        model.to(device)
        assert model[0].weight is weight
        assert model[1].weight is weight
        assert weight.device == torch.device(device)
        assert_matches(weight, expected, rtol=0, atol=0)


def test_data_pointers_tell_storages_apart():
    a, b = torch.empty(2, 16, device=DEVICE), torch.empty(16, device=DEVICE)
    assert a[1].data_ptr() == a.data_ptr() + 64
    assert abs(a.data_ptr() - b.data_ptr()) >= a.nbytes
    assert count("launches") == 0


@pytest.mark.parametrize("how", ["save", "deepcopy"])
def test_saving_and_copying_keep_values_and_sharing(how):
    x = torch.arange(12.0).to(DEVICE).view(3, 4) * 2
    if how == "save":
        file = io.BytesIO()
        torch.save([x, x[1]], file)
        whole, row = torch.load(io.BytesIO(file.getvalue()))
    else:
        whole, row = copy.deepcopy([x, x[1]])
    row.zero_()
    assert whole.device == x.device
    assert whole.sum(1).tolist() == [12, 0, 76]
    assert x.sum(1).tolist() == [12, 44, 76]


@pytest.mark.parametrize("computed", [True, False])
def test_a_shift_within_a_reshaped_tensor_reads_the_old_elements(computed):
    def program(device):
        x = torch.randn(5, 1, 26, 4).to(device)
        x = torch.nn.functional.scaled_dot_product_attention(x, x, x) if computed else x.flatten()
        x = x.view(5, 26, 4)
        x[1:, 1:-1] = x[:-1, 2:].sin()
        return x

    assert_like_cpu(program)


def test_a_shift_of_values_that_xla_finds_to_be_the_same():
    """The write and its update each put the complex numbers together from their parts."""

    def program(device):
        parts = torch.arange(6.0).to(device)
        z = torch.complex(parts, -parts)
        torch.view_as_real(z)[:, 0].add_(1)
        z[1:] = z[:-1].flip(0)
        return z

    assert_like_cpu(program)


@pytest.mark.parametrize(("cut", "joined"), [(0, 1), (1, 0), (2, -1), (1, 1), (-1, 1)])
@pytest.mark.parametrize(
    "view", [lambda x: x[0], lambda x: x[1].mT, lambda x: x[:, 1:5, :, 0], lambda x: x[1, :7]]
)
def test_chunks_of_one_tensor_are_joined(view, cut, joined):
    def program(device):
        x = torch.randn(8, 8, 8, 8).to(device)
        chunks = view(x).chunk(4, cut)
        chunks = [each for each in chunks if each.shape == chunks[0].shape]
        out = torch.empty(0, dtype=torch.float64, device=device)
        results = torch.cat(chunks, joined), torch.cat(chunks[::-1], joined, out=out)
        results[0].add_(1)
        return x, results, torch.tensor(results[0].stride())

    assert_like_cpu(program)


def test_joining_chunks_records_no_op_for_each():
    x = torch.ones(256, 4).to(DEVICE)
    before = count("pending_ops")
    joined = torch.cat(x.chunk(256), 1)
    assert count("pending_ops") - before < 8
    assert joined.shape == (1, 1024)
