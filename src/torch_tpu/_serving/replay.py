"""Runs a model's Python once for each shape of batch, as CUDA graphs do."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.generation.continuous_batching.utils import logger

from torch_tpu._compile import partition
from torch_tpu._serving.attention import Layout, PagedStep, Sequences


class Forward:
    """Stands for the model. Its weights are held by reference, so they may be updated in place."""

    def __init__(self, model: Any, layout: Layout, replays: bool) -> None:
        self._model, self._layout, self._replays = model, layout, replays
        self._by_size: dict[int, Callable[..., Tensor]] = {}

    def _supports_logits_to_keep(self) -> bool:
        return True

    def __call__(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        logits_to_keep: Tensor,
        rows: Tensor,
        sequences: Sequences,
        **_: Any,
    ) -> SimpleNamespace:
        given = input_ids, position_ids, logits_to_keep, rows, *sequences
        size = input_ids.size(1)
        if size not in self._by_size:
            self._by_size[size] = self._traced(given) if self._replays else self._logits
        return SimpleNamespace(logits=self._by_size[size](*given))

    def _logits(self, tokens: Tensor, positions: Tensor, kept: Tensor, *cache: Tensor) -> Any:
        step = PagedStep(cache[0], Sequences(*cache[1:]), self._layout)
        given = {"input_ids": tokens, "position_ids": positions, **step.arguments()}
        if self._model._supports_logits_to_keep():
            logits = self._model(**given, logits_to_keep=kept).logits
        else:
            logits = self._model(**given).logits[:, kept]
        if not step.cached:
            raise RuntimeError("The model's attention was changed while its manager was running")
        return logits

    def _traced(self, given: tuple[Tensor, ...]) -> Callable[..., Tensor]:
        try:
            graph = make_fx(
                lambda *each: self._logits(*each), tracing_mode="fake", _allow_non_fake_inputs=True
            )(*given)
        except Exception as error:  # whatever the model's own code makes of a fake tensor
            self._replays = False
            logger.warning(f"torch_tpu: the model's Python runs for every batch, since: {error}")
            return self._logits
        return partition.partitioned(graph, taped=False).forward
