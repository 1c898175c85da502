"""`generate` with no sort of the vocabulary, and one launch and no wait for each token."""

import collections
from typing import Any

import torch
from torch import Tensor

from torch_tpu import _C, tpu
from torch_tpu._patches.registry import Function
from torch_tpu.tpu._modes import fusing_collectives
from torch_tpu.tpu._sampling import outside_top_k, outside_top_p


def _is_ours(scores: Tensor) -> bool:
    return scores.device.type == "tpu" and scores.dim() == 2 and scores.dtype == torch.float32


def top_p_without_sorting(original: Function) -> Function:
    def call(self: Any, input_ids: Tensor, scores: Tensor) -> Any:
        if not _is_ours(scores):
            return original(self, input_ids, scores)
        outside = outside_top_p(scores, self.top_p, self.min_tokens_to_keep)
        return scores.masked_fill(outside, self.filter_value)

    return call


def each_top_p_without_sorting(original: Function) -> Function:
    def call(self: Any, scores: Tensor, tensor_arg: Tensor) -> Any:
        if not _is_ours(scores):
            return original(self, scores, tensor_arg)
        top_p = tensor_arg[: len(scores)].view(torch.float32)
        outside = outside_top_p(scores, top_p, self.min_tokens_to_keep)
        return scores.masked_fill(outside, self.filter_value)

    return call


def each_top_k_without_sorting(original: Function) -> Function:
    def call(self: Any, scores: Tensor, tensor_arg: Tensor) -> Any:
        if not _is_ours(scores):
            return original(self, scores, tensor_arg)
        outside = outside_top_k(scores, tensor_arg[: len(scores)])
        return scores.masked_fill(outside, self.filter_value)

    return call


def defer_on_the_device(original: Function) -> Function:
    def is_supported(device: torch.device, *args: Any, **kwargs: Any) -> Any:
        # That is the device on which it defers whether or not the model is compiled.
        return original(torch.device("mps") if device.type == "tpu" else device, *args, **kwargs)

    return is_supported


def fuse_collectives(original: Function) -> Function:
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (getattr(self, "_tp_size", None) or 1) == 1 or self.device.type != "tpu":
            return original(self, *args, **kwargs)
        # No promise, since one rank alone may stream or print.
        with fusing_collectives(_C.LIKELY_ALIKE_KEY):
            return original(self, *args, **kwargs)

    return generate


class _Slot:
    """Stands for a pinned tensor that is filled in the background, and for that copy's event."""

    def copy_(self, source: Tensor, non_blocking: bool) -> None:
        self._copy = tpu.copy_to_host_async(source)

    def clone(self) -> Tensor:
        return self._copy.wait()

    def __bool__(self) -> bool:
        return bool(self._copy.wait())

    def record(self) -> None:
        pass

    synchronize = record


def read_a_step_behind(original: Function) -> Function:
    def __init__(self: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> None:
        original(self, input_ids, *args, **kwargs)
        if input_ids.device.type == "tpu":
            self.slots = collections.deque(tuple(_Slot() for _ in each) for each in self.slots)

    return __init__
