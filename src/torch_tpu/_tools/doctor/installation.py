"""What is installed, and what it runs on."""

import platform
import shutil
from collections import Counter
from importlib import metadata
from pathlib import Path

from torch_tpu import _C, tpu
from torch_tpu._patches import registry
from torch_tpu._runtime import config, plugins
from torch_tpu._version import __version__
from torch_tpu_autoload import list_chips


def cache_files() -> list[Path]:
    folder = config.read().cache_dir
    return [path for path in Path(folder).glob("*.xla") if path.is_file()] if folder else []


def describe_cache() -> str:
    folder, files = config.read().cache_dir, cache_files()
    size = sum(path.stat().st_size for path in files) / 2**20
    return f"{folder}: {len(files)} program(s), {size:.1f} MiB" if folder else "turned off"


def versions() -> str:
    found = [f"Python {platform.python_version()}", f"torch_tpu {__version__}"]
    for package in ("torch", "xla-cpu-pjrt", "libtpu", "jax"):
        try:
            found.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            found.append(f"no {package}")
    return ", ".join(found)


def patches() -> str:
    if registry.failures:
        raise RuntimeError("\n".join(registry.failures))
    return f"all {len(registry.applied)} are applied"


def chips() -> str:
    return ", ".join(f"{n} {kind}" for kind, n in Counter(list_chips()).items()) or "none"


def plugin_version() -> str:
    return " ".join(_C.platform_version().split())


def plugin() -> str:
    settings = config.read()
    why = "a chip was found" if list_chips() else "no chip was found"
    tpu.init()
    path = plugins.find_plugin(settings).path
    return (
        f"{_C.platform()}, since {'TORCH_TPU_PLATFORM says so' if settings.platform else why}; "
        f"{tpu.device_count()} device(s) of kind {tpu.get_device_name()}; {path}; "
        f"{plugin_version()}"
    )


def cache() -> str:
    folder = config.read().cache_dir
    if folder and Path(folder).exists() and shutil.disk_usage(folder).free < 2**27:
        raise RuntimeError(f"the disk of {folder} is nearly full")
    return describe_cache()
