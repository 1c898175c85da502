"""A model as a StableHLO module that needs none of its code."""

import copy
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from torch_tpu import _C
from torch_tpu._interop import modules
from torch_tpu._interop.arrays import from_numpy, to_numpy
from torch_tpu._interop.dtypes import numpy_dtype
from torch_tpu._interop.replays import with_tensors
from torch_tpu_exported import Archive
from torch_tpu_exported._format import Type
from torch_tpu_exported._trees import Tree, unflatten


def _signature(types: Sequence[Type]) -> modules.Signature:
    return [(getattr(torch, dtype), shape) for dtype, shape in types]


def _types(tensors: Sequence[torch.Tensor]) -> list[Type]:
    return [(numpy_dtype(x.dtype).name, list(x.shape)) for x in tensors]


# Pickles name this class by its module.
class Exported:
    """Call it as the model was called, with tensors on a tpu device. It has no gradient."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._on_device: dict[torch.device, list[torch.Tensor]] = {}

    def __reduce__(self) -> tuple[type["Exported"], tuple[Archive]]:
        return Exported, (self._archive,)

    @property
    def stablehlo(self) -> str:
        return self._archive.stablehlo

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        return self._archive.weights

    def save(self, path: str | os.PathLike[str]) -> None:
        self._archive.save(path)

    def to_jax(self) -> Callable[..., Any]:
        """A function of JAX arrays, which works under `jax.jit`."""
        import torch_tpu._interop.jax_tracing  # noqa: F401 (keeps JAX off the chip)

        return self._archive.to_jax()

    @functools.cached_property
    def _module(self) -> modules.Module:
        archive = self._archive
        operands = archive.inputs + [(x.dtype.name, list(x.shape)) for x in self.weights.values()]
        operands += [("uint32", [archive.random_words])] * (archive.random_words > 0)
        results = archive.outputs + [("int32", [])] * bool(archive.faults)
        signatures = _signature(operands), _signature(results)
        return modules.register("an exported program", self.stablehlo, *signatures)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        archive = self._archive
        inputs = archive.inputs_of(args, kwargs)
        device = _device_of(inputs)
        if device not in self._on_device:
            self._on_device[device] = [from_numpy(x, device) for x in self.weights.values()]
        inputs = [x.to(device) for x in inputs] + self._on_device[device]
        if archive.random_words:
            words = torch.randint(2**32, (archive.random_words,), device=device)
            inputs.append(words.to(torch.uint32))
        results = modules.call(self._module, inputs, device)
        for number, fault in enumerate(archive.faults, start=1):
            torch._assert_async(results[-1] != number, fault)
        return unflatten(archive.output_tree, iter(results))


def _device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    devices = (x.device for x in tensors if x.device.type == "tpu")
    return next(devices, torch.device("tpu", _C.current_device()))


def _describe(value: Any, tensors: list[torch.Tensor]) -> Tree:
    """Adds the value's tensors to `tensors`. A class that holds them becomes a dict or a list."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor"
    if value is None or isinstance(value, bool | int | float | str):
        return {"constant": value}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _describe(item, tensors) for key, item in value.items()}}
    if pytree.tree_is_leaf(value):
        raise TypeError(f"An exported program cannot take or give a {type(value).__name__}")
    items = value if isinstance(value, tuple | list) else pytree.tree_leaves(value)
    return {"tuple" if isinstance(value, tuple) else "list": [_describe(x, tensors) for x in items]}


def _state(program: torch.export.ExportedProgram) -> dict[int, tuple[str, torch.Tensor]]:
    """The weights that the graph uses, by their places among its inputs."""
    held = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    nodes = program.graph.find_nodes(op="placeholder")
    return {
        index: (spec.target, held[spec.target])
        for index, (spec, node) in enumerate(zip(specs, nodes, strict=True))
        if spec.target is not None and node.users
    }


def _moved(module: torch.fx.GraphModule, device: torch.device) -> torch.fx.GraphModule:
    """A copy whose ops name no other device, and do not check for the old one."""
    module = copy.deepcopy(module)
    for each in (x for x in module.modules() if isinstance(x, torch.fx.GraphModule)):
        for node in list(each.graph.nodes):
            if node.target is torch.ops.aten._assert_tensor_metadata.default:
                each.graph.erase_node(node)
                continue
            node.args, node.kwargs = pytree.tree_map_only(
                torch.device, lambda _: device, (node.args, node.kwargs)
            )
            if "autocast" in str(node.target) and isinstance(node.args[0], str):
                node.update_arg(0, "tpu")
        each.recompile()
    return module


def _stand_in(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only its type is read. It is contiguous, as the module's arguments are."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)


def _with_strides_of(like: Any, value: Any) -> Any:
    """The graph's views hold only for the strides that it was traced with."""
    if not isinstance(like, torch.Tensor) or like.is_contiguous():
        return value
    return torch.empty_like(like, device=value.device).copy_(value)


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Exported:
    """Translates a call of `model`, on any device, for the shapes of these arguments.

    A program from `torch.export` has arguments of its own, which serve if none are given.
    """
    from torch_tpu._compile import interpreter

    if isinstance(args, torch.Tensor):
        args = (args,)
    if isinstance(model, torch.export.ExportedProgram):
        program = model
        if args is None and kwargs is None:
            args, kwargs = program.example_inputs
        args, kwargs = tuple(args or ()), dict(kwargs or {})
    else:
        args, kwargs = tuple(args or ()), dict(kwargs or {})
        program = torch.export.export(model, args, kwargs)
    if program.graph_signature.buffers_to_mutate or program.graph_signature.user_inputs_to_mutate:
        raise ValueError(_WRITES)
    ordered = {key: kwargs[key] for key in program.call_spec.in_spec.child(1).context}
    given: list[torch.Tensor] = []
    input_tree = _describe((args, ordered), given)
    state = _state(program)
    weights = {id(tensor): (name, tensor) for name, tensor in reversed(state.values())}
    sources = given + [tensor for _, tensor in weights.values()]
    device = _device_of(sources)

    stand_ins = [_stand_in(x, device) for x in sources]
    with _C.Capture(device.index, "export", stand_ins, False) as capture, torch.no_grad():
        held = list(map(_with_strides_of, sources, capture.placeholders()))
        by_id = dict(zip(weights, held[len(given) :], strict=True))
        user = iter(with_tensors(pytree.tree_leaves((args, ordered)), held))
        flat = [
            next(user) if spec.target is None else by_id.get(id(state.get(index, ("", None))[1]))
            for index, spec in enumerate(program.graph_signature.input_specs)
        ]
        results = interpreter.run(_moved(program.graph_module, device), flat, "exported")
        outputs: list[torch.Tensor] = []
        output_tree = _describe(pytree.tree_unflatten(results, program.call_spec.out_spec), outputs)
        captured = capture.finish([_stand_in(y, device).copy_(y) for y in outputs])
    if captured.writes_inputs():
        raise ValueError(_WRITES)

    text, random_words, faults = captured.export()
    named = [*weights.values(), *((f"constant:{i}", x) for i, x in enumerate(captured.constants()))]
    arrays = {name: to_numpy(tensor) for name, tensor in named}
    types = _types(given), _types(outputs)
    return Exported(Archive(text, arrays, *types, input_tree, output_tree, random_words, faults))


_WRITES = (
    "A model that writes to its inputs or buffers cannot be exported. "
    "For a batch norm's statistics, call model.eval() first."
)


def load(path: str | os.PathLike[str]) -> Exported:
    """Opens what `Exported.save` wrote. It runs no pickle, and needs none of the model's code."""
    return Exported(Archive.load(path))
