"""Platforms, eager modes, the fallback and the dump."""

import re
import warnings

import pytest
import torch
from support import DEVICE, ROOT, assert_like_cpu, assert_matches, count, run_script, script_result

import torch_tpu_autoload
from benchmarks import models
from torch_tpu import _compatibility
from torch_tpu._runtime import config, plugins

EagerMode = torch.tpu.EagerMode


def test_the_first_example():
    result = run_script(
        """
        assert torch.tpu.is_available() and torch.tpu.device_count() == 1
        assert not torch.tpu.is_initialized()
        model = torch.nn.Sequential(
            torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
        ).to("tpu:0")
        print(model(torch.randn(64, 784).to("tpu:0")))
        stats = torch.tpu.stats()
        assert (stats["compiles"], stats["launches"], stats["host_syncs"]) == (1, 1, 1)
        """,
        TORCH_TPU_PLATFORM=None,
        TF_CPP_MIN_LOG_LEVEL=None,
    )
    assert "device='tpu:0', grad_fn=<AddmmBackward0>)" in result.stdout
    if not plugins.count_chips():
        (notice,) = result.stderr.splitlines()
        assert "runs on XLA's CPU plugin" in notice


@pytest.fixture
def pci(tmp_path, monkeypatch):
    """Puts devices on a stand-in for the PCI bus."""
    monkeypatch.setattr(torch_tpu_autoload, "PCI_DEVICES", tmp_path)
    for name in ("TORCH_TPU_PLATFORM", "TPU_LIBRARY_PATH", "TPU_VISIBLE_CHIPS"):
        monkeypatch.delenv(name, raising=False)

    def plug(*devices):
        for slot, (vendor, device) in enumerate(devices):
            (tmp_path / str(slot)).mkdir()
            (tmp_path / str(slot) / "vendor").write_text(f"{vendor}\n")
            (tmp_path / str(slot) / "device").write_text(f"{device}\n")

    return plug


def test_a_chip_chooses_libtpu(pci, monkeypatch, tmp_path_factory):
    package = tmp_path_factory.mktemp("packages") / "libtpu"
    package.mkdir()
    (package / "__init__.py").write_text("raise AssertionError")
    (package / "libtpu.so").touch()
    monkeypatch.syspath_prepend(package.parent)
    pci(*[("0x1ae0", "0x0063")] * 4, ("0x1ae0", "0x0042"))
    assert plugins.find_plugin(config.read()).path == str(package / "libtpu.so")
    assert plugins.expected_devices(config.read()) == 4
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "1,3")
    assert plugins.expected_devices(config.read()) == 2


def test_other_devices_of_the_vendor_are_not_chips(pci):
    pci(("0x1ae0", "0x0042"), ("0x8086", "0x0063"))
    assert plugins.find_plugin(config.read()).path.endswith("xla_cpu_pjrt.so")


def test_a_chip_without_libtpu_is_an_error_and_not_a_cpu_run(pci, monkeypatch):
    pci(("0x1ae0", "0x006f"))
    monkeypatch.setattr(plugins, "_package_folders", lambda package: [])
    with pytest.raises(RuntimeError, match="`tpu` extra"):
        plugins.prepare_plugin(config.read())


@pytest.mark.parametrize(
    ("model", "name"), [("0x0027", "v3"), ("0x007c", "v8t"), ("0x0083", "v8i")]
)
def test_an_unsupported_chip_is_refused_by_name(model, name, pci):
    pci(("0x1ae0", model))
    with pytest.raises(RuntimeError, match=f"has a TPU .*{name}, and torch_tpu supports only v4"):
        plugins.prepare_plugin(config.read())


def test_the_tpu_platform_without_a_chip_is_an_error(pci, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "tpu")
    with pytest.raises(RuntimeError, match="no TPU chip"):
        plugins.prepare_plugin(config.read())


def test_the_cuda_plugin_is_found_without_importing_it(tmp_path, monkeypatch):
    package = tmp_path / "jax_plugins" / "xla_cuda13"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("raise AssertionError")
    (package / "xla_cuda_plugin.so").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cuda")
    plugin = plugins.find_plugin(config.read())
    assert plugin.path == str(package / "xla_cuda_plugin.so")
    assert plugin.client_options == [("preallocate", False)]


def test_a_plugin_by_path(monkeypatch):
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    path = plugins.find_plugin(config.read()).path
    source = "print(json.dumps(torch.tensor([1, torch.nan]).to('tpu').max().isnan().item()))"
    assert script_result(source, TORCH_TPU_PLATFORM=path) is True


@pytest.mark.parametrize(
    "name", ["TARGET", "FALLBACK", "CPU_DEVICES", "LAUNCH_BLOCKING", "TIMEOUT"]
)
def test_a_bad_setting_is_named(name, monkeypatch):
    monkeypatch.setenv(f"TORCH_TPU_{name}", "-3")
    with pytest.raises(ValueError, match=f"TORCH_TPU_{name} must be"):
        config.read()


def test_another_torch_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.0.1+cpu")
    with pytest.raises(ImportError, match=r"(?s)but torch 2\.0\.1 is installed.*pip install"):
        _compatibility.check_torch()


def test_several_devices():
    run_script(
        """
        import pytest
        x = torch.arange(6.0, device="tpu:0").view(2, 3).requires_grad_()
        y = x.T.to("tpu:1") * 2
        y.sum().backward()
        assert (y.device.index, y.tolist()) == (1, [[0, 6], [2, 8], [4, 10]])
        assert x.grad.tolist() == [[2] * 3] * 2
        with torch.tpu.device(1):
            assert torch.ones(1, device="tpu").device.index == 1
        with pytest.raises(RuntimeError, match="same device"):
            x + y.T
        """,
        TORCH_TPU_PLATFORM="cpu",
        TORCH_TPU_CPU_DEVICES=2,
    )


@pytest.mark.parametrize(("mode", "launches"), list(zip(EagerMode, [1, 3, 3], strict=True)))
def test_eager_modes(mode, launches):
    x = torch.ones(3).to(DEVICE)
    with torch.tpu.set_eager_mode(mode):
        assert torch.tpu.eager_mode is mode
        assert ((x + 1) * 2).sum().item() == 12
    assert count("launches") == launches
    assert torch.tpu.eager_mode is EagerMode.DEFER_AND_FUSE


@pytest.mark.parametrize("mode", EagerMode)
def test_every_mode_trains(mode):
    def program(device):
        model = models.MLP(6, 5, 2).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            model(torch.randn(4, 6).to(device)).square().mean().backward()
            optimizer.step()
        return list(model.parameters())

    with torch.tpu.set_eager_mode(mode):
        assert_like_cpu(program)


def test_launch_blocking_raises_at_the_op():
    run_script(
        """
        import pytest
        x = torch.ones(3).to("tpu")
        with pytest.raises(IndexError):
            x[torch.tensor([3])]
        """,
        TORCH_TPU_LAUNCH_BLOCKING=1,
    )


def test_changing_scalars_and_offsets_compile_once():
    x = torch.arange(48.0).view(12, 4).to(DEVICE)
    for i in range(8):
        x[i + 1].add_(x[i], alpha=i / 2)
        (x[i : i + 3] * i + torch.arange(i, i + 4, device=DEVICE)).clamp(max=i).triu(i).cpu()
    assert count("compiles") == 1


def test_equal_scalars_are_not_merged_or_folded():
    x = torch.tensor([41.0, 1e-3]).to(DEVICE)
    assert_matches((x + 1e5) - 1e5, (x.cpu() + 1e5) - 1e5, rtol=0, atol=0)
    assert_matches((x + 1.0) - 2.0, x.cpu() - 1)
    assert count("compiles") == 1
    whole = torch.arange(1.0, 200).to(DEVICE) * 41
    for quotient in ((whole / 41).floor(), whole // 41, whole.div(41, rounding_mode="trunc")):
        assert quotient.tolist() == list(range(1, 200))


def test_the_fallback_is_right_counted_and_warned_about_once(fallback_allowed):
    def program(device):
        x = torch.rand(257, 257).to(device)  # too large for the device's iteration
        out = [torch.empty(0, dtype=torch.cfloat, device=device) for _ in range(2)]
        torch.linalg.eig(x.T, out=out)
        return out, torch.linalg.eig(x + 1).eigenvalues * 2

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_like_cpu(program)
    assert count("cpu_fallbacks") == {"aten::linalg_eig": 2}
    assert len(caught) <= 1
    stderr = run_script(
        """
        import warnings
        warnings.simplefilter("always")
        for _ in range(3):
            torch.linalg.eig(torch.eye(257, device="tpu"))
        """,
        TORCH_TPU_FALLBACK=None,
    ).stderr
    assert stderr.count("linalg_eig has no lowering") == 1


def test_the_fallback_can_be_forbidden():
    with pytest.raises(NotImplementedError, match=r"linalg_eig.*TORCH_TPU_FALLBACK=error"):
        torch.linalg.eig(torch.eye(257, device=DEVICE))


def test_the_dump_holds_each_program_once_with_aten_names(tmp_path):
    run_script(
        """
        x = torch.ones(2, 2).to("tpu")
        for _ in range(3):
            (x @ x).cpu()
        x.relu().cpu()
        """,
        TORCH_TPU_DUMP_DIR=tmp_path / "new",
    )
    texts = [path.read_text() for path in (tmp_path / "new").glob("*.mlir")]
    assert sorted('loc("aten::mm")' in text for text in texts) == [False, True]


def test_the_demo():
    demo = ROOT / "examples" / "demo.py"
    stdout = run_script(f"import runpy; runpy.run_path({str(demo)!r}, run_name='__main__')").stdout
    assert float(re.search(r"test accuracy: +([\d.]+)%", stdout)[1]) > 95
    assert re.search(r"compiles: +2 ", stdout)
    assert "launches a step: 1.00" in stdout
