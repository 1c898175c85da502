"""Includes and imports point one way, as docs/architecture.md lays out."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from support import ROOT, script_result

#: From the bottom up. Each may use those before it.
WITHOUT_TORCH = ["base", "pjrt", "hlo", "ops", "bounds", "graph", "runtime", "trace", "execution"]
FOLDERS = [*WITHOUT_TORCH, "device", "distributed", "python"]
PACKAGES = [
    *("_C", "_version", "_compatibility", "_runtime", "_chip_model", "_estimate", "_interop"),
    *(
        "_kernels",
        "_attention",
        "_vision",
        "tpu",
        "_compile",
        "_serving",
        "_patches",
        "_export",
        "_tools",
        "integrations",
        "_registration",
        "",
        "__main__",
    ),
]


def includes():
    for path in (ROOT / "csrc").rglob("*.*"):
        folder = path.relative_to(ROOT / "csrc").parts[0]
        for first in re.findall(r'^#include ["<](\w+)/', path.read_text(), re.MULTILINE):
            yield path.name, folder, first


def test_includes_point_down():
    ours = [(file, folder, used) for file, folder, used in includes() if used in FOLDERS]
    assert {folder for _, folder, _ in ours} == set(FOLDERS)
    assert [each for each in ours if FOLDERS.index(each[2]) > FOLDERS.index(each[1])] == []


def test_only_the_top_sees_torch():
    torchs = ("ATen", "c10", "pybind11", "torch")
    seeing = {folder for _, folder, used in includes() if used in torchs}
    assert seeing == set(FOLDERS) - set(WITHOUT_TORCH)


def imported_by(node):
    """Also inside functions, but not for annotations alone."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_by(child)


@pytest.fixture(scope="module")
def imports():
    """For each of our modules, those that it imports."""
    sources = [*(ROOT / "src").rglob("*.py"), *(ROOT / "src").rglob("*.pyi")]
    dotted = (".".join(path.relative_to(ROOT / "src").with_suffix("").parts) for path in sources)
    paths = dict(zip((name.removesuffix(".__init__") for name in dotted), sources, strict=True))

    def ours(path):
        for name in imported_by(ast.parse(path.read_text())):
            if name.startswith("torch_tpu"):
                yield name if name in paths else name.rpartition(".")[0]

    return {module: set(ours(path)) for module, path in paths.items()}


def test_no_modules_import_each_other(imports):
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(imports)


def test_imports_point_down(imports):
    def level(module):
        root, package, *_ = f"{module}.".split(".")
        return PACKAGES.index(package) if root == "torch_tpu" else -1

    pairs = [(module, used) for module in imports for used in imports[module]]
    assert [(module, used) for module, used in pairs if level(used) > level(module)] == []


def test_the_import_loads_no_tool():
    loaded = set(script_result("import sys; print(json.dumps(list(sys.modules)))"))
    ours = {f"torch_tpu.{name}" for name in ("_compile", "_estimate", "_interop", "_tools")}
    assert "torch_tpu._runtime" in loaded
    assert not loaded & {*ours, "jax", "jaxlib", "ml_dtypes", "safetensors", "torch._dynamo"}


def test_no_borrowed_sparse_kernel_is_written_for_the_cpu_alone():
    """Such a kernel would follow a data pointer."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    sources = "".join(path.read_text() for path in (ROOT / "csrc/device/sparse").iterdir())
    borrowed = []
    for entry in yaml.load(table.read_text(), yaml.CSafeLoader):
        name, listed = entry["func"].partition("(")[0], entry.get("dispatch", {})
        kernels = {key: listed[keys] for keys in listed for key in re.split(", *", keys)}
        for kind in ("Sparse", "SparseCsr"):
            has_ours = functools.partial(
                torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{name}"
            )
            if (
                f"{kind}CPU" in kernels
                and has_ours(f"{kind}PrivateUse1")
                and f'impl("{name}"' not in sources
            ):
                borrowed.append((name, kernels[f"{kind}CPU"] == kernels.get(f"{kind}CUDA")))
    assert len(borrowed) > 200
    assert [name for name, is_shared in borrowed if not is_shared] == []
