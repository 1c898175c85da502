"""The `torch.compile` backend named "tpu"."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule

from torch_tpu._compile import partition, training


def _fake_attention_gradients(
    _grad: torch.Tensor, *given: torch.Tensor, **_options: Any
) -> tuple[torch.Tensor | None, ...]:
    """Those of the query, the key, the value and the bias."""
    return tuple(None if x is None else torch.empty_like(x) for x in given[:4])


# torch 2.11 does not know its shapes, and so cannot compile a model that trains with attention.
_ATTENTION_BACKWARD = "aten::_scaled_dot_product_fused_attention_overrideable_backward"
if not torch._C._dispatch_has_kernel_for_dispatch_key(_ATTENTION_BACKWARD, "Meta"):
    _library = torch.library.Library("aten", "IMPL")
    _library.impl(_ATTENTION_BACKWARD, _fake_attention_gradients, "Meta")


def uses_device(module: GraphModule) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return any(
        tensor.device.type == "tpu"
        for graph in graphs
        for node in graph.nodes
        for tensor in partition.tensors_of(node)
    )


def _boxed(compile_graph: Callable[[GraphModule], Callable[..., Any]]) -> Callable[..., Any]:
    return lambda module, _examples: make_boxed_func(compile_graph(module))


def backend(module: GraphModule, examples: list[Any], **_options: Any) -> Callable[..., Any]:
    """Nothing is decomposed, so that compiled and eager code have one set of lowerings."""
    pair = training.Pair(examples)
    wrapped = aot_autograd(
        fw_compiler=_boxed(pair.compile_forward),
        bw_compiler=_boxed(pair.compile_backward),
        inference_compiler=_boxed(lambda graph: partition.partitioned(graph, taped=False).forward),
        keep_inference_input_mutations=True,
    )(module, examples)
    return pair.around(wrapped)
