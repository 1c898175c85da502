"""Arithmetic on lists of the host's numbers, such as an optimizer's step counts, as on vectors.

On the CPU a `_foreach_` op is a call for each tensor, and a model has hundreds of step counts.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_tpu._compile.calls import Partition

aten = torch.ops.aten

_ON_VECTORS = {
    getattr(aten, f"_foreach_{name}"): getattr(torch, name)
    for name in ("add", "sub", "mul", "div", "pow", "neg", "reciprocal", "sqrt")
}


def _dtype_of_number(node: object) -> torch.dtype | None:
    example = node.meta.get("val") if isinstance(node, Node) else None
    if isinstance(example, torch.Tensor) and example.is_cpu and example.dim() == 0:
        return example.dtype
    return None


def _takes_numbers(node: Node) -> bool:
    """Of one dtype, since with several a vector would promote otherwise than a number does."""
    if getattr(node.target, "overloadpacket", None) not in _ON_VECTORS:
        return False
    lists = [each for each in node.args if isinstance(each, Sequence)]
    dtypes = set(map(_dtype_of_number, itertools.chain(node.all_input_nodes, *lists)))
    return dtypes in ({torch.float32}, {torch.float64})


def _copies_a_number(node: Node) -> bool:
    return (
        node.target is aten.copy_.default
        and not node.users
        and all(_dtype_of_number(each) is not None for each in node.args)
    )


def _choose(graph: Graph) -> list[Node]:
    """Their results will be views of a vector, and so must only be read."""
    chosen: dict[Node, None] = {}

    def only_reads(user: Node, item: Node) -> bool:
        is_source = _copies_a_number(user) and user.args[0] is not item
        return is_source or user in chosen or isinstance(user.target, Partition)

    for node in reversed(graph.nodes):
        if _takes_numbers(node) and all(
            item.target is operator.getitem and all(only_reads(user, item) for user in item.users)
            for item in node.users
        ):
            chosen[node] = None
    return list(reversed(chosen))


def _join_copies(graph: Graph) -> None:
    for copying, run in itertools.groupby(list(graph.nodes), _copies_a_number):
        if copying and len(copies := list(run)) > 1:
            targets, sources = ([copy.args[side] for copy in copies] for side in (0, 1))
            with graph.inserting_before(copies[0]):
                graph.call_function(torch._foreach_copy_, (targets, sources))
            for copy in copies:
                graph.erase_node(copy)


def vectorize(graph: Graph) -> None:
    vectors: dict[tuple[Node, ...], Node] = {}

    def as_vector(argument: Any) -> Any:
        if not isinstance(argument, Sequence):
            return argument
        return vectors.get(tuple(argument)) or graph.call_function(torch.stack, (argument,))

    chosen = _choose(graph)
    for node in chosen:
        function = _ON_VECTORS[node.target.overloadpacket]  # type: ignore[union-attr]
        with graph.inserting_before(node):
            vector = graph.call_function(function, tuple(map(as_vector, node.args)), node.kwargs)
        node.target, node.args, node.kwargs = torch.unbind, (vector,), {}
        items = {item.args[1]: item for item in node.users}
        if len(items) == len(node.meta["val"]):
            vectors[tuple(items[index] for index in range(len(items)))] = vector
    for node in chosen:
        for each in (*node.users, node):
            if not each.users:
                graph.erase_node(each)
    _join_copies(graph)
