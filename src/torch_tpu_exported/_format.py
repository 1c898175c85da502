"""The file: safetensors, with the module and its signature among the metadata."""

import dataclasses
import hashlib
import itertools
import json
import math
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and the float8 types)
import numpy as np
import safetensors
import safetensors.numpy

from torch_tpu_exported._trees import Tree, flatten

FORMAT_VERSION = 1
_KIND = "torch_tpu.export"

#: A dtype's name and a shape.
Type = tuple[str, list[int]]


class FormatError(ValueError):
    """The file is damaged, of another kind, or of a later version."""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _checksums(stored: dict[str, np.ndarray]) -> dict[str, int]:
    return {name: zlib.crc32(x.reshape(-1).view(np.uint8).data) for name, x in stored.items()}


@dataclasses.dataclass(frozen=True)
class Archive:
    """The module's `main` takes the inputs, the weights in their order, and then any random words.

    It gives the outputs. If there are `faults`, it then gives 0, or one more than the place of the
    one that it found.
    """

    stablehlo: str
    weights: dict[str, np.ndarray]
    inputs: list[Type]
    outputs: list[Type]
    #: Of (args, kwargs).
    input_tree: Tree
    output_tree: Tree
    random_words: int
    faults: list[str]

    def inputs_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        arrays = list(flatten(self.input_tree, (args, kwargs)))
        for index, (array, (_, shape)) in enumerate(zip(arrays, self.inputs, strict=True)):
            if not hasattr(array, "shape") or list(array.shape) != shape:
                found = list(array.shape) if hasattr(array, "shape") else type(array).__name__
                raise ValueError(f"Input {index} was exported with the shape {shape}, not {found}")
        return arrays

    def to_jax(self) -> Callable[..., Any]:
        from torch_tpu_exported import _jax

        return _jax.function_of(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        # safetensors keeps no order, and its NumPy side knows only NumPy's own dtypes.
        fields["weights"] = [[name, x.dtype.name, x.shape] for name, x in self.weights.items()]
        program = json.dumps(fields)
        metadata = {"format": _KIND, "version": str(FORMAT_VERSION)}
        metadata |= {"program": program, "sha256": _digest(program)}
        stored = {name: _storable(x) for name, x in self.weights.items()}
        metadata["weights_crc32"] = json.dumps(_checksums(stored))
        # A save that fails leaves the earlier file whole.
        with tempfile.TemporaryDirectory(dir=Path(path).absolute().parent) as folder:
            safetensors.numpy.save_file(stored, Path(folder) / "new", metadata)
            os.replace(Path(folder) / "new", path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Archive":
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                fields = _fields(path, metadata)
                stored = {name: file.get_tensor(name) for name, _, _ in fields["weights"]}
        except safetensors.SafetensorError as error:
            raise FormatError(f"{path} is truncated, or is no exported program: {error}") from error
        # The first files of this version have no checksums.
        if metadata.get("weights_crc32") not in (None, json.dumps(_checksums(stored))):
            raise FormatError(f"{path} is damaged: its weights do not match their checksums")
        fields["weights"] = {
            name: _restored(path, name, stored[name], dtype, shape)
            for name, dtype, shape in fields["weights"]
        }
        archive = cls(**fields)
        _check_signature(path, archive)
        return archive


def _storable(array: np.ndarray) -> np.ndarray:
    array = np.require(array, requirements="C")
    if array.dtype.kind == "c":
        return array.reshape(-1).view(array.real.dtype)
    return array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")


def _restored(
    path: str | os.PathLike[str], name: str, stored: np.ndarray, dtype: str, shape: list[int]
) -> np.ndarray:
    if stored.nbytes == np.dtype(dtype).itemsize * math.prod(shape):
        weight = stored.reshape(-1).view(dtype).reshape(shape)
        expected = _storable(weight)
        if (expected.dtype, expected.shape) == (stored.dtype, stored.shape):
            return weight
    raise FormatError(
        f"{path} does not fit its program: {name} is {stored.dtype} of shape "
        f"{list(stored.shape)}, where the program takes {dtype} of shape {shape}"
    )


def _mlir_type(dtype: str, shape: Sequence[int]) -> str:
    if dtype.startswith("float8_"):
        element = "f8" + dtype.removeprefix("float8_").upper()
    elif dtype.startswith("complex"):
        element = f"complex<f{int(dtype.removeprefix('complex')) // 2}>"
    else:
        element = "i1" if dtype == "bool" else dtype.replace("float", "f").replace("int", "i")
    return f"tensor<{'x'.join([*map(str, shape), element])}>"


def _check_signature(path: str | os.PathLike[str], archive: Archive) -> None:
    main = re.search(r"@main\((.*?)\) ->", archive.stablehlo)
    taken = re.findall(r"tensor<[^ ,]*>", main[1]) if main else []
    types = [*archive.inputs, *((x.dtype.name, x.shape) for x in archive.weights.values())]
    given = [_mlir_type(*each) for each in types]
    given += [_mlir_type("uint32", [archive.random_words])] * (archive.random_words > 0)
    for index, (ours, theirs) in enumerate(itertools.zip_longest(given, taken)):
        if ours != theirs:
            raise FormatError(
                f"{path} does not fit its program: argument {index} is {ours}, where the program "
                f"takes {theirs}"
            )


def _fields(path: str | os.PathLike[str], metadata: dict[str, str]) -> dict[str, Any]:
    version = metadata.get("version", "")
    if metadata.get("format") != _KIND or not version.isdecimal():
        raise FormatError(f"{path} is a safetensors file, but not one from torch_tpu.export")
    if int(version) > FORMAT_VERSION:
        raise FormatError(
            f"{path} has format version {version}, and this torch_tpu reads up to "
            f"{FORMAT_VERSION}. Upgrade torch_tpu to open it."
        )
    if _digest(metadata.get("program", "")) != metadata.get("sha256"):
        raise FormatError(f"{path} is damaged: its program does not match its checksum")
    return json.loads(metadata["program"])
