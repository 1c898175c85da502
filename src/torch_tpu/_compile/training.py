"""Calls a forward and a backward graph as one autograd node, where nothing else is needed.

AOTAutograd's wrappers serve mutations, aliases, subclasses and symbolic sizes. They cost a small
model more than its eager ops do, so a pair with none of those goes round them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch.fx import GraphModule

from torch_tpu._compile import partition

_TWICE = "torch.compile with aot_autograd does not currently support double backward"


def _examples(module: GraphModule) -> list[Any]:
    return [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]


def _results(module: GraphModule) -> Any:
    return module.graph.output_node().args[0]


def _is_static(example: Any) -> bool:
    return (
        isinstance(example, Tensor)
        and example.layout == torch.strided
        and all(type(size) is int for size in (*example.shape, *example.stride()))
    )


def _needs_no_wrappers(metadata: ViewAndMutationMeta) -> bool:
    return not (
        any(each.mutates_data or each.mutates_metadata for each in metadata.input_info)
        or any(each.output_type != OutputType.non_alias for each in metadata.output_info)
        or any(not issubclass(each.raw_type, Tensor) for each in metadata.output_info)
        or any(hasattr(each, "attrs") for each in metadata.subclass_fw_graph_out_meta)
        or metadata.grad_enabled_mutation is not None
        or metadata.tokens
        or metadata.num_tensors_saved_with_no_vc_check
    )


class Pair:
    """AOTAutograd compiles the backward graph at the first pass, which its wrappers then serve."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.is_direct = self._has_plain_forward = False
        self._inputs = len(inputs)
        self._is_plain_call = (
            all(type(x) in (Tensor, torch.nn.Parameter) for x in inputs)
            and torch.is_grad_enabled()
            and not torch._C._is_any_autocast_enabled()
            and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        )

    def compile_forward(self, module: GraphModule) -> Callable[..., Any]:
        context, examples = torch._guards.TracingContext.try_get(), _examples(module)
        if self._is_plain_call and context and (metadata := context.fw_metadata):
            self._has_plain_forward = (
                _needs_no_wrappers(metadata)
                and len(examples) == self._inputs
                and all(map(_is_static, examples))
            )
            self._wanted = [each.requires_grad for each in metadata.input_info]
            self.differentiable = [each.requires_grad for each in metadata.output_info]
            self._saved = len(_results(module)) - len(self.differentiable)
        self.forward = partition.partitioned(module, taped=True).forward
        return self.forward

    def compile_backward(self, module: GraphModule) -> Callable[..., Any]:
        examples = _examples(module)
        backward = partition.partitioned(module, taped=False).forward
        self.backward = torch.compiler.disable(backward)
        self.is_direct = (
            self._has_plain_forward
            and len(examples) == self._saved + sum(self.differentiable)
            and all(map(_is_static, examples))
            and all(x.is_contiguous() for x in examples[self._saved :])
            and [each is not None for each in _results(module)] == self._wanted
        )
        return backward

    def around(self, wrapped: Callable[..., Any]) -> Callable[..., Any]:
        if not self._has_plain_forward:
            return wrapped

        def call(*inputs: Tensor) -> Any:
            return CompiledFunction.apply(self, *inputs) if self.is_direct else wrapped(*inputs)

        return call


class CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pair: Pair, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.pair, count = pair, len(pair.differentiable)
        results = pair.forward(*inputs)
        outputs = tuple(results[:count])
        # A view of an output would keep that output, and so this node, alive.
        ctx.save_for_backward(*[x.detach() if x._is_view() else x for x in results[count:]])
        if not all(pair.differentiable):
            marked = zip(outputs, pair.differentiable, strict=True)
            ctx.mark_non_differentiable(*[x for x, wanted in marked if not wanted])
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pair = ctx.pair
        given = zip(gradients, pair.differentiable, strict=True)
        arguments = *ctx.saved_tensors, *[x.contiguous() for x, wanted in given if wanted]
        if torch.is_grad_enabled():
            # Even if no argument needs a gradient, a second one must not pass for zero.
            anchor = torch.empty(0, requires_grad=True)
            return None, *CompiledFunctionBackward.apply(pair, anchor, *arguments)
        return None, *pair.backward(*arguments)


class CompiledFunctionBackward(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, pair: Pair, _anchor: Tensor, *arguments: Tensor) -> Any:
        return tuple(pair.backward(*arguments))

    @staticmethod
    def backward(_ctx: Any, *_gradients: Tensor) -> None:
        raise RuntimeError(_TWICE)
