"""Where the continuous batching of `transformers` is handed to `torch_tpu._serving`."""

import contextlib
import importlib
from typing import Any

from torch_tpu._patches.registry import Function

NAME = "tpu_paged"


def _engine() -> Any:
    return importlib.import_module("torch_tpu._serving.engine")


def _is_ours(config: Any) -> bool:
    return bool(config._attn_implementation == NAME)


def register_attention(modeling_utils: Any) -> None:
    def attention(*args: Any, **kwargs: Any) -> Any:
        from torch_tpu._serving.attention import attention

        return attention(*args, **kwargs)

    # A release without these has no engine that our patch fits.
    with contextlib.suppress(AttributeError, ImportError):
        from transformers import masking_utils

        modeling_utils.AttentionInterface.register(NAME, attention)
        masking_utils.AttentionMaskInterface.register(NAME, masking_utils.sdpa_mask)


def choose_paged_attention(original: Function) -> Function:
    def __init__(
        self: Any,
        model: Any,
        generation_config: Any,
        continuous_batching_config: Any,
        workload_hints: Any = None,
    ) -> None:
        asked, before = continuous_batching_config, model.config._attn_implementation
        may_switch = before == "sdpa" and asked.auto_switch_to_flash and model.device.type == "tpu"
        if may_switch:
            model.set_attn_implementation(NAME)
        reason = _engine().obstacle(model, asked) if _is_ours(model.config) else None
        if reason and not may_switch:
            raise ValueError(f"The model cannot be batched with {NAME} attention: {reason}")
        if reason:
            model.set_attn_implementation(before)
            from transformers.generation.continuous_batching.utils import logger

            logger.warning(
                f"torch_tpu: a dense mask stands in for paged attention, since {reason}."
            )
        original(self, model, generation_config, asked, workload_hints)
        self._tpu_is_paged = _is_ours(model.config)
        if self._tpu_is_paged:
            self._original_attn_impl = before
            _engine().configure(self, asked, workload_hints)

    return __init__


def keep_paged_attention(original: Function) -> Function:
    def switch(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(self, "_tpu_is_paged", False):  # a manager that is used again
            self._original_attn_impl = self._original_attn_impl or model.config._attn_implementation
            model.set_attn_implementation(NAME)
        elif not _is_ours(model.config):
            original(self, model, *args, **kwargs)

    return switch


def switch_again_after_a_stop(original: Function) -> Function:
    def processor(self: Any) -> Any:
        if self._tpu_is_paged:
            self.switch_to_cb_friendly_attn(self.model)
        return original(self)

    return processor


def probe_without_attending(original: Function) -> Function:
    def shapes(model: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(model.config):
            return _engine().cached_shapes(model)
        return original(model, *args, **kwargs)

    return shapes


def size_for_the_device(original: Function) -> Function:
    def count(self: Any, shapes: Any) -> Any:
        return (_engine().count_sectors if self._tpu_is_paged else original)(self, shapes)

    return count


def run_in_buckets(original: Function) -> Function:
    def build(self: Any, shapes: Any, settings: Any) -> Any:
        if self._tpu_is_paged:
            return _engine().build(self, original, shapes, settings)
        return original(self, shapes, settings)

    return build


def page_sliding_layers_too(original: Function) -> Function:
    def group(config: Any) -> Any:
        if _is_ours(config):
            return {"full_attention": list(range(config.num_hidden_layers))}
        return original(config)

    return group
