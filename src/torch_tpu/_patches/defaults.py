"""Choices that PyTorch makes from a fixed list of devices."""

import threading
from typing import Any

import torch

from torch_tpu._patches.registry import Function


def choose_as_for_the_cpu(choose: Function) -> Function:
    def stand_in(device: torch.device) -> torch.device:
        return torch.device("cpu") if device.type == "tpu" else device

    def choose_for_stand_in(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = torch.utils._pytree.tree_map_only(torch.device, stand_in, (args, kwargs))
        return choose(*args, **kwargs)

    return choose_for_stand_in


def autocast_to_bfloat16(initialize: Function) -> Function:
    thread = threading.local()
    thread.prepared = True  # the importing one, by the extension

    def prepare_thread(self: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        if device_type == "tpu" and not hasattr(thread, "prepared"):
            thread.prepared = True
            if not torch.is_autocast_enabled("tpu"):
                torch.set_autocast_dtype("tpu", torch.bfloat16)
        initialize(self, device_type, *args, **kwargs)

    return prepare_thread


def compile_with_our_backend(compile_with_inductor: Function) -> Function:
    def compile_with_either(self: Any, graph: Any, examples: Any, *args: Any, **kwargs: Any) -> Any:
        from torch_tpu import _compile  # it imports Dynamo, which is slow

        if _compile.uses_device(graph):
            return _compile.backend(graph, examples)
        return compile_with_inductor(self, graph, examples, *args, **kwargs)

    return compile_with_either


def accept_for_flex_attention(validate: Function) -> Function:
    def validate_others(query: torch.Tensor, *others: torch.Tensor) -> None:
        if query.device.type != "tpu":
            validate(query, *others)

    return validate_others


def prefer_to_the_cpu(choose: Function) -> Function:
    def choose_device() -> Any:
        name = choose()
        return f"tpu:{torch.accelerator.current_device_index()}" if name == "cpu" else name

    return choose_device


def know_of_flex_attention(_is_available: Function) -> Function:
    return lambda: True


def keep_heads_grouped(keeps: Function) -> Function:
    def keeps_here_too(attention_mask: Any, key: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return key.device.type == "tpu" or keeps(attention_mask, key, *args, **kwargs)

    return keeps_here_too


def default_to_a_backend_that_exists(register: Function) -> Function:
    def register_and_choose(group: Any, device: torch.device, kind: Any, *backend: Any) -> None:
        register(group, device, kind, *backend)
        only_ours = [each.type for each in group._device_types] == ["tpu"]
        if only_ours or group._get_backend_name() == "undefined":
            group._set_default_backend(kind)

    return register_and_choose
