"""Checks an installation, and says what to do about each failure."""

import copy
import platform
import shutil
from collections import Counter
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch
from torch import nn

import torch_tpu
from torch_tpu import _C, _platform, _settings, tpu
from torch_tpu_autoload import list_chips

_REPORT = "Run it under torch_tpu.check() to find the op, and report it with this output."


def cache_files() -> list[Path]:
    folder = _settings.read().cache_dir
    return [path for path in Path(folder).glob("*.xla") if path.is_file()] if folder else []


def describe_cache() -> str:
    folder, files = _settings.read().cache_dir, cache_files()
    size = sum(path.stat().st_size for path in files) / 2**20
    return f"{folder}: {len(files)} program(s), {size:.1f} MiB" if folder else "turned off"


def _versions() -> str:
    found = [f"Python {platform.python_version()}", f"torch_tpu {torch_tpu.__version__}"]
    for package in ("torch", "xla-cpu-pjrt", "libtpu", "jax"):
        try:
            found.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            found.append(f"no {package}")
    return ", ".join(found)


def _chips() -> str:
    return ", ".join(f"{n} {kind}" for kind, n in Counter(list_chips()).items()) or "none"


def _plugin() -> str:
    settings = _settings.read()
    path = _platform.find_plugin(settings).path
    why = "a chip was found" if list_chips() else "no chip was found"
    tpu.init()
    return (
        f"{_C.platform()}, since {'TORCH_TPU_PLATFORM says so' if settings.platform else why}; "
        f"{tpu.device_count()} device(s) of kind {tpu.get_device_name()}; {path}"
    )


def _cache() -> str:
    folder = _settings.read().cache_dir
    if folder and Path(folder).exists() and shutil.disk_usage(folder).free < 2**27:
        raise RuntimeError(f"the disk of {folder} is nearly full")
    return describe_cache()


def _like_cpu(work: Callable[[str], torch.Tensor], tolerance: float = 1e-4) -> Callable[[], str]:
    def compare() -> str:
        results = []
        tpu.reset_stats()
        for device in ("cpu", "tpu"):
            torch.manual_seed(0)
            results.append(work(device).detach().cpu().double())
        error = float((results[1] - results[0]).abs().max() / results[0].abs().max())
        stats = tpu.stats()
        if not error <= tolerance or stats["cpu_fallbacks"] or not stats["launches"]:
            raise RuntimeError(f"error {error:.1e} (at most {tolerance:.0e}); {stats}")
        return f"error {error:.1e}, {stats['compiles']} compile(s), {stats['launches']} launch(es)"

    return compare


def _training(
    make: Callable[[], nn.Module], *shapes: tuple[int, ...], narrow: bool = False
) -> Callable[[str], torch.Tensor]:
    def train(device: str) -> torch.Tensor:
        model, losses = copy.deepcopy(make()).to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 1e-2, momentum=0.9)
        for shape in shapes:
            with torch.autocast(device, torch.bfloat16, enabled=narrow):
                loss = (model(torch.randn(shape).to(device)).float() - 1).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses)

    return train


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 2))


def _transformer() -> nn.Module:
    return nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True)


def _convolutions() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))


def _views(device: str) -> torch.Tensor:
    x = torch.randn(37, 130).to(device)
    x.T[1::2] += x[:, ::2].T.sort().values
    return x[x[:, 0] > 0].cumsum(0)


def _compiled(device: str) -> torch.Tensor:
    model = _mlp().to(device)
    return (model if device == "cpu" else torch.compile(model))(torch.randn(4, 8).to(device))


def _random() -> str:
    draws = torch.randn(100_000, device="tpu")
    mean, spread = float(draws.mean()), float(draws.std())
    if not (abs(mean) < 0.02 and abs(spread - 1) < 0.02):
        raise RuntimeError(f"normal draws have mean {mean} and deviation {spread}")
    return f"mean {mean:.3f}, deviation {spread:.3f}"


def _bad_index() -> str:
    try:
        torch.ones(3, device="tpu")[torch.tensor([3], device="tpu")].cpu()
    except IndexError:
        return "reported"
    raise RuntimeError("an index out of range went unreported")


def run(full: bool) -> bool:
    """Prints a line for each check, and gives whether all passed."""
    starting = "Mend the setting that it names. On a TPU, stop any other process that has the chip."
    checks: list[tuple[str, Callable[[], str], str]] = [
        ("versions", _versions, "Reinstall torch_tpu."),
        ("chips", _chips, "Check that /sys/bus/pci can be read."),
        ("plugin", _plugin, starting),
        ("cache", _cache, "Run `python -m torch_tpu cache clear`, or set TORCH_TPU_CACHE_DIR."),
        ("training", _like_cpu(_training(_mlp, *[(4, 8)] * 3)), _REPORT),
    ]
    if full:
        longer = {
            "views and indexing": _like_cpu(_views),
            "convolutions": _like_cpu(_training(_convolutions, *[(4, 3, 12, 12)] * 3)),
            "changing sizes": _like_cpu(
                _training(_transformer, *[(2, n, 32) for n in (9, 14, 11)])
            ),
            "bfloat16": _like_cpu(_training(_transformer, *[(2, 9, 32)] * 3, narrow=True), 3e-2),
            "torch.compile": _like_cpu(_compiled),
            "random numbers": _random,
            "a bad index": _bad_index,
        }
        checks += [(name, test, _REPORT) for name, test in longer.items()]
    passed = True
    for name, test, remedy in checks:
        try:
            print(f"ok    {name}: {test()}", flush=True)
        except Exception as error:
            print(f"FAIL  {name}: {error}\n      {remedy}", flush=True)
            passed = False
            if name == "plugin":
                break
    return passed
