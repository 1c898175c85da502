"""Takes each batch of the scheduler to the device in one of a few shapes, and its tokens back.

The engine lays a batch out on the host, as it does for CUDA's asynchronous mode. The next batch is
recorded and launched while the device still works on this one.
"""

import contextlib
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation.continuous_batching.input_outputs import (
    ContinuousBatchingAsyncIOs,
    ContinuousBatchingIOs,
)
from transformers.generation.continuous_batching.model_runner import ModelRunner
from transformers.generation.continuous_batching.requests import RequestStatus

from torch_tpu import tpu
from torch_tpu._serving.attention import Sequences
from torch_tpu.tpu._modes import fixed_shapes

#: A small step mostly waits for its weights, so its padding costs little.
_SMALL_BUCKETS = 16, 32, 64, 128, 192, 256, 384


def token_buckets(most: int) -> list[int]:
    """From 1,024 on there are four for each doubling."""
    large = {quarters << i for i in range(8, most.bit_length()) for quarters in range(2, 8)}
    return [*sorted(size for size in {*_SMALL_BUCKETS, *large} if size < most), most]


def _filled(values: Any, length: int, fill: int = 0) -> np.ndarray:
    return np.pad(np.asarray(values, np.int32), (0, length - len(values)), constant_values=fill)


class Batches(ContinuousBatchingAsyncIOs):
    def __init__(self, processor: Any, rows: Tensor) -> None:
        cache, settings = processor.cache, processor.cb_config
        given = cache, processor.config, settings, torch.device("cpu"), processor.model_dtype
        hosts = [ContinuousBatchingIOs(*given, processor.logit_processor) for _ in range(2)]
        pairs: Any = [SimpleNamespace(host_io=host, tokens=None) for host in hosts]
        self.io_pairs, self.current_pair = pairs, 0
        self.device, self.max_batch_tokens = rows.device, cache.max_batch_tokens
        self.compute_stream: Any = None
        self.buckets = token_buckets(cache.max_batch_tokens)
        self._rows, self._page_size, self._scheduler = rows, settings.page_size, processor.scheduler
        self._output = hosts[0].output_ids[:, : settings.max_requests_per_batch + 1].to(self.device)

    @property
    def _pair(self) -> Any:
        return self.io_pairs[self.current_pair]

    def prepare_batch_tensors(
        self,
        requests_in_batch: Any,
        logits_processors: Any,
        use_block_table: bool,
        num_q_tokens: int,
        max_kv_read: int,
        use_padding: bool,
    ) -> None:
        """Prompts go by the table of blocks too."""
        self._abandon_stopped_requests(self.io_pairs[1 - self.current_pair].host_io)
        super().prepare_batch_tensors(
            requests_in_batch, logits_processors, True, num_q_tokens, 0, False
        )

    def _abandon_stopped_requests(self, in_flight: Any) -> None:
        """The engine would update a request that was cancelled since, and hand its token to a new
        request of the same name."""
        stopped = set()
        for state in (each.state for each in in_flight.requests_in_batch):
            if self._scheduler.active_requests.get(state.request_id) is not state:
                stopped.add(state.request_id)
                if state.status in (RequestStatus.PREFILLING, RequestStatus.DECODING):
                    state.status = RequestStatus.FAILED
        in_flight.req_id_to_new_token_position = {
            object() if name in stopped else name: place
            for name, place in in_flight.req_id_to_new_token_position.items()
        }

    def get_model_kwargs(self, use_padding: bool = False) -> Any:
        host = self._pair.host_io
        # A request that waits to be forked has no token.
        needed = max(host.total_seqlen_q, host.num_request_in_batch)
        size = next(size for size in self.buckets if size >= needed)
        return self.padded(size, host.num_request_in_batch)

    def padded(self, size: int, requests: int) -> dict[str, Any]:
        """The model's arguments for so many tokens, with the batch's first `requests`."""
        host = self._pair.host_io
        rows, page = min(size, host.max_requests_per_batch), self._page_size
        starts = host.cumulative_seqlens_q.numpy()[: requests + 1]
        tokens = int(starts[-1])
        positions = host.position_ids.numpy()[:tokens]
        # The engine counts a block's keys and values as pages of their own. Page 0 belongs to no
        # request, and takes what the padding writes.
        table = np.zeros((rows, host.numpy_block_table.shape[2]), np.int32)
        table[:requests] = host.numpy_block_table[0, :requests] // 2
        owners = np.repeat(np.arange(requests), np.diff(starts))
        slots = table[owners, positions // page] * page + positions % page
        sampled = len(host.req_id_to_new_token_position) if requests else 0
        for_tokens = [_filled(x, size) for x in (host.input_ids[:tokens], positions, slots)]
        for_tokens.append(_filled(host.carry_over_ids[:tokens], size, -1))
        for_requests = [
            _filled(starts, rows + 1, tokens),
            _filled(np.pad(positions + 1, (1, 0))[starts[1:]], rows + 1),
            _filled(host.logits_indices[:sampled], rows + 1),
            *host._bulk_input_tensor[host.static_inputs :, : rows + 1].numpy(),
        ]
        by_token, by_request, pages = (
            torch.from_numpy(np.asarray(x)).to(self.device, non_blocking=True)
            for x in (for_tokens, for_requests, table)
        )
        self._carried = by_token[3]
        return {
            "input_ids": by_token[:1],
            "position_ids": by_token[1:2],
            "rows": self._rows,
            "sequences": Sequences(by_token[2], by_request[1, :rows], pages, by_request[0]),
            "logits_indices": by_request[2, :rows],
            "logits_processor_args": by_request[3:, :rows],
            "max_length_q": size,
        }

    def get_cb_kwargs(self) -> tuple[Tensor, Tensor, Tensor]:
        earlier, self._output = self._output, torch.zeros_like(self._output)
        return self._carried, earlier, self._output

    def launch(self) -> None:
        self._pair.tokens = tpu.copy_to_host_async(self._output)

    def retrieve_device_outputs(self) -> None:
        self.swap_io_pairs()

    def prepare_batch_update(self) -> Any:
        pair = self._pair
        copy, pair.tokens = pair.tokens, None
        if copy is None:
            return [], [], None
        self._abandon_stopped_requests(pair.host_io)
        tokens = copy.wait()
        pair.host_io.output_ids[:, : tokens.size(1)] = tokens
        return pair.host_io.prepare_batch_update()

    def clear_graphs(self) -> None:
        """There are none."""

    def reset(self) -> None:
        self.current_pair = 0
        pairs: Any = self.io_pairs
        for pair in pairs:
            pair.host_io.reset()
            pair.tokens = None


class Runner(ModelRunner):
    inputs_and_outputs: Batches

    def __init__(self, processor: Any, forward: Any, warms_up: bool) -> None:
        given = processor.logit_processor, processor.cb_config, processor.inputs_and_outputs
        super().__init__(*given, processor.cache, processor.do_sample, processor.return_logprobs)
        self._forward = forward
        self._is_sharded, self._warms_up = processor.distributed_helper.tp_size > 1, warms_up

    def compute_batch(self, model: torch.nn.Module, batch_data: dict[str, Any]) -> None:
        batches = self.inputs_and_outputs
        together = tpu.distributed.spmd_safe if self._is_sharded else contextlib.nullcontext
        with tpu.device(batches.device), fixed_shapes(), together():
            super().compute_batch(self._forward, batch_data)
            batches.launch()

    @torch.no_grad()
    def warmup(self, model: torch.nn.Module) -> None:
        """Compiles every shape, on batches that are all padding."""
        batches = self.inputs_and_outputs
        if not self._warms_up:
            return
        for size in batches.buckets:
            for _ in range(2):  # the second launch asks for the final code
                self.compute_batch(model, batches.padded(size, 0))
        tpu.wait_for_compiles()
        tpu.synchronize(batches.device)
        batches.reset()
