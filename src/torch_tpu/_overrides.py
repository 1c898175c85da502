"""The places where PyTorch has no hook for a device, and its own function is wrapped instead.

Each wrapper leaves other devices as they were.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch._tensor_str
import torch.utils.dlpack
from torch.nn.parallel import comm
from torch.utils._pytree import tree_map_only

from torch_tpu import _data_parallel, _profiling

Function = Callable[..., Any]


def _print_from_the_host(format_tensor: Function) -> Function:
    """Formatting runs about ten ops, each of which would be a compile and a wait on the device.

    PyTorch makes this one copy itself for its other lazy devices, from a list that is fixed.
    """

    @functools.wraps(format_tensor)
    def format_copy(tensor: torch.Tensor, indent: int) -> str:
        if tensor.device.type != "tpu":
            return format_tensor(tensor, indent)
        # Older Dynamos format an optimizer's parameters to label their guards. That would copy
        # all the weights, and part the backward pass from the optimizer's step for good.
        if torch.__version__ < "2.13" and torch._guards.CompileContext.try_get():
            return "..."
        return format_tensor(tensor.cpu(), indent)

    return format_copy


def _choose_as_for_the_cpu(choose: Function) -> Function:
    """A chunked linear_cross_entropy sums in 16 bits on a device that PyTorch does not list."""

    def stand_in(device: torch.device) -> torch.device:
        return torch.device("cpu") if device.type == "tpu" else device

    @functools.wraps(choose)
    def choose_for_stand_in(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.device, stand_in, (args, kwargs))
        return choose(*args, **kwargs)

    return choose_for_stand_in


def _default_to_bfloat16(initialize: Function) -> Function:
    """PyTorch keeps autocast's dtype for each thread, and starts a new one with float16."""
    thread = threading.local()
    thread.prepared = True  # the importing one, by the extension

    @functools.wraps(initialize)
    def prepare_thread(self: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        if device_type == "tpu" and not hasattr(thread, "prepared"):
            thread.prepared = True
            if not torch.is_autocast_enabled("tpu"):
                torch.set_autocast_dtype("tpu", torch.bfloat16)
        initialize(self, device_type, *args, **kwargs)

    return prepare_thread


def _export_only_a_copy(export: Function) -> Function:
    """A tensor's `data_ptr()` is not an address that a DLPack consumer could read."""
    host = (torch.utils.dlpack.DLDeviceType.kDLCPU, 0)

    @functools.wraps(export)
    def export_copy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensor, torch.Tensor) and tensor.device.type == "tpu":
            if kwargs.get("dl_device") != host or kwargs.get("copy") is False:
                raise BufferError("DLPack cannot share a tpu tensor's memory. Export tensor.cpu().")
            tensor = tensor.cpu()
        return export(tensor, *args, **kwargs)

    return export_copy


def _write_from_the_host(write: Function) -> Function:
    """`pickle` and the old format of `torch.save` reach a storage through its `data_ptr()`."""

    @functools.wraps(write)
    def write_copy(storage: torch.UntypedStorage, *args: Any) -> Any:
        return write(storage.cpu() if storage.device.type == "tpu" else storage, *args)

    return write_copy


def _read_on_the_host(read: Function) -> Function:
    @functools.wraps(read)
    def read_copy(storage: torch.UntypedStorage, *args: Any) -> Any:
        if storage.device.type != "tpu":
            return read(storage, *args)
        return storage.copy_(read(torch.UntypedStorage(storage.nbytes(), device="cpu"), *args))

    return read_copy


def _copy_between_tpus(copy: Function) -> Function:
    """These take devices by index, and `nn.DataParallel` has chosen their type in the same way."""
    ours = getattr(_data_parallel, copy.__name__)

    @functools.wraps(copy)
    def copy_on_either(*args: Any, **kwargs: Any) -> Any:
        on_tpus = torch._utils._get_available_device_type() == "tpu"
        return (ours if on_tpus else copy)(*args, **kwargs)

    return copy_on_either


def _compile_with_our_backend(compile_with_inductor: Function) -> Function:
    """Inductor, the default backend, gives the device named tpu to Google's package.

    Its hooks for a device take loops over pointers, after it has broken up the ops that we fuse.
    """

    @functools.wraps(compile_with_inductor)
    def compile_with_either(self: Any, graph: Any, examples: Any, **kwargs: Any) -> Any:
        from torch_tpu import _compile  # it imports Dynamo, which is slow

        if _compile.uses_device(graph):
            return _compile.backend(graph, examples)
        return compile_with_inductor(self, graph, examples, **kwargs)

    return compile_with_either


def _default_to_a_backend_that_exists(register: Function) -> Function:
    """A process group that names no backend takes Gloo for its default, even if it has only ours.

    One that names several gets no default, once any outside backend is known.
    """

    def register_and_choose(group: Any, device: torch.device, kind: Any, *backend: Any) -> None:
        register(group, device, kind, *backend)
        only_ours = [each.type for each in group._device_types] == ["tpu"]
        if only_ours or group._get_backend_name() == "undefined":
            group._set_default_backend(kind)

    return register_and_choose


def install() -> None:
    wrapped: list[tuple[Any, str, Callable[[Function], Function]]] = [
        (torch._tensor_str, "_tensor_str", _print_from_the_host),
        (torch._TorchCompileInductorWrapper, "__call__", _compile_with_our_backend),
        (torch.autograd.profiler.profile, "_start_trace", _profiling.record_while_tracing),
        (torch.autograd.profiler.profile, "__exit__", _profiling.stop_recording),
        (torch.autograd.profiler.profile, "export_chrome_trace", _profiling.add_device_track),
        (torch.profiler.profile, "export_chrome_trace", _profiling.add_plugin_trace),
        (torch.distributed.ProcessGroup, "_register_backend", _default_to_a_backend_that_exists),
        (torch.autocast, "__init__", _default_to_bfloat16),
        (torch.UntypedStorage, "_write_file", _write_from_the_host),
        (torch.UntypedStorage, "_set_from_file", _read_on_the_host),
        (torch.Tensor, "__dlpack__", _export_only_a_copy),
        (torch.utils.dlpack, "to_dlpack", _export_only_a_copy),
        (torch, "to_dlpack", _export_only_a_copy),
        (comm, "scatter", _copy_between_tpus),
        (comm, "gather", _copy_between_tpus),
        (comm, "broadcast_coalesced", _copy_between_tpus),
    ]
    if hasattr(options := getattr(torch.nn, "LinearCrossEntropyOptions", None), "_adjust"):
        wrapped.append((options, "_adjust", _choose_as_for_the_cpu))  # since torch 2.13
    for owner, name, wrap in wrapped:
        setattr(owner, name, wrap(getattr(owner, name)))
