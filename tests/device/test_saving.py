"""torch.save, pickle, deepcopy and safetensors."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from support import DEVICE, assert_matches, run_script

from torch_tpu.integrations import safetensors as shim


def shared_tensors():
    base = torch.arange(24.0).to(DEVICE).view(4, 6) * 2
    return {
        "base": base,
        "column": base[:, 2],
        "bits": torch.arange(4).to(DEVICE) > 1,
        "half": torch.nn.Parameter(base.T.bfloat16()),
        "conjugate": torch.complex(base, base).conj(),
        "empty": base.new_empty(0, 3),
    }


def saved_and_loaded(value, zipped=True, **options):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize(
    ("duplicate", "device"),
    [
        (copy.deepcopy, DEVICE),
        (saved_and_loaded, DEVICE),
        (lambda value: saved_and_loaded(value, zipped=False), DEVICE),
        (lambda value: saved_and_loaded(value, map_location="cpu"), "cpu"),
        (lambda value: saved_and_loaded(value, map_location={DEVICE: "cpu"}), "cpu"),
        (
            lambda value: saved_and_loaded(
                saved_and_loaded(value, map_location="cpu"), map_location="tpu"
            ),
            DEVICE,
        ),
    ],
)
def test_values_strides_and_sharing_survive(duplicate, device):
    original = shared_tensors()
    twin = duplicate(original)
    assert_matches(twin, original)
    for name, tensor in twin.items():
        assert (tensor.device, type(tensor)) == (torch.device(device), type(original[name]))
        assert tensor.stride() == original[name].stride()
    twin["column"].fill_(-1)
    assert twin["base"][:, 2].tolist() == [-1] * 4
    assert original["base"].min().item() == 0


def test_pickle():
    original = shared_tensors()
    twin = pickle.loads(pickle.dumps(original))
    assert_matches(twin, original)
    assert twin["base"].device == original["base"].device
    generator = torch.Generator("tpu").manual_seed(1)
    torch.rand(2, device=DEVICE, generator=generator)
    assert_matches(pickle.loads(pickle.dumps(generator)).get_state(), generator.get_state())


def test_a_checkpoint_loads_where_the_package_is_missing(tmp_path):
    model = torch.nn.Linear(3, 2).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(3).to(DEVICE)).sum().backward()
    optimizer.step()
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved.pt")
    run_script(
        f"""
        sys.modules["torch_tpu"] = None
        assert not hasattr(torch, "tpu")
        for mmap in (False, True):
            weights, optimizer = torch.load("{tmp_path}/saved.pt", map_location="cpu", mmap=mmap)
            assert weights["weight"].tolist() == {model.weight.tolist()}
            assert optimizer["state"][0]["step"] == 1
        """,
        imports="sys, torch",
        TORCH_DEVICE_BACKEND_AUTOLOAD=0,
    )


def test_safetensors(tmp_path, monkeypatch):
    def tied():
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model.to(DEVICE, torch.bfloat16)

    model, other, path = tied(), tied(), tmp_path / "model.safetensors"
    safetensors.torch.save_model(model, path)
    assert len(safetensors.torch.load_file(path)) == 2
    with pytest.raises(safetensors.SafetensorError, match="device"):
        safetensors.torch.load_file(path, device="tpu")

    monkeypatch.setattr(safetensors.torch, "safe_open", safetensors.safe_open)
    shim.enable()
    for device in ("tpu", DEVICE, torch.device("tpu"), "cpu"):
        loaded = safetensors.torch.load_file(path, device=device)
        assert {x.device.type for x in loaded.values()} == {torch.device(device).type}
    safetensors.torch.load_model(other, path, device="tpu")
    assert_matches(other.state_dict(), model.state_dict())
    assert other[1].weight is other[0].weight
