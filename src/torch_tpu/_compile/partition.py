"""Parts a graph into runs of ops on the device, which are replayed, and the rest."""

import itertools
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from torch_tpu._attention import flex
from torch_tpu._compile import control_flow, host_numbers, random_state
from torch_tpu._compile.calls import CheckedCall, Partition

# An op of another namespace may do anything, and so is called every time.
_RECORDED = ("aten", "prims", "torch_tpu")
_SOURCES = ("placeholder", "get_attr")


def tensors_of(node: Node) -> list[torch.Tensor]:
    example = node.meta.get("val", node.meta.get("example_value"))
    return [leaf for leaf in tree_leaves(example) if isinstance(leaf, torch.Tensor)]


def _devices(*nodes: Node) -> set[torch.device]:
    # Attention says that its random key is on the meta device.
    return {x.device for node in nodes for x in tensors_of(node) if x.device.type != "meta"}


def _is_plain(node: Node) -> bool:
    """Whether it is a known op, or arithmetic on sizes, that reads no value to size its result."""
    if node.op != "call_function" or node.meta.get("unbacked_bindings"):
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.namespace in _RECORDED
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return control_flow.serves(node)
    return node.target is operator.getitem or not tensors_of(node)


def _is_on_host(node: Node) -> bool:
    return all(device.type != "tpu" for device in _devices(node, *node.all_input_nodes))


def _has_sparse_tensors(node: Node) -> bool:
    tensors = (x for each in (node, *node.all_input_nodes) for x in tensors_of(each))
    return any(x.layout != torch.strided for x in tensors)


def _writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _device_of(node: Node, before: dict[Node, int | None], last: int | None) -> int | None:
    """The index of the device whose partition may hold the node, if any."""
    if not _is_plain(node) or _has_sparse_tensors(node):
        return None
    if node.target is operator.getitem:
        return before.get(node.all_input_nodes[0])
    results, everything = _devices(node), _devices(node, *node.all_input_nodes)
    if not everything:
        return last
    indices = {device.index for device in everything if device.type == "tpu"}
    reads = torch.Tag.data_dependent_output in getattr(node.target, "tags", ())
    if len(indices) != 1 or reads or any(device.type != "tpu" for device in results):
        return None
    return indices.pop()


def _in_order(graph: Graph) -> list[Node]:
    """The host's work on its own tensors, such as an optimizer's step counts, moves to the ends."""
    for node in list(graph.nodes):
        if node.target is operator.getitem and node.args[0].op not in _SOURCES:
            node.args[0].append(node)
    first: dict[Node, None] = {}
    middle, last = [], []
    for node in graph.nodes:
        movable = _is_plain(node) and _is_on_host(node)
        if node.op in _SOURCES or (
            movable and not _writes(node) and all(x in first for x in node.all_input_nodes)
        ):
            first[node] = None
        elif node.op == "output" or (
            movable and _writes(node) and all(user.op == "output" for user in node.users)
        ):
            last.append(node)
        else:
            middle.append(node)
    return [*first, *middle, *last]


def _extract(root: GraphModule, nodes: list[Node]) -> tuple[GraphModule, list[Node], list[Node]]:
    """The nodes as a graph of their own, with its inputs and outputs."""
    graph, inside = Graph(), set(nodes)
    copies: dict[Node, Node] = {}
    inputs = []
    for source in dict.fromkeys(x for node in nodes for x in node.all_input_nodes):
        if source.op == "get_attr" and isinstance(getattr(root, str(source.target)), GraphModule):
            copies[source] = graph.node_copy(source)
        elif source not in inside:
            copies[source] = graph.placeholder(source.name)
            inputs.append(source)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph.output([copies[node] for node in outputs])
    return GraphModule(root, graph), inputs, outputs


def partitioned(module: GraphModule, taped: bool) -> GraphModule:
    """`taped` says that it is the forward graph of a pair."""
    devices: dict[Node, int | None] = {}
    last = None
    for node in _in_order(module.graph):
        last = devices[node] = _device_of(node, devices, last)

    graph = Graph()
    copies: dict[Node, Any] = {}
    for device, run in itertools.groupby(devices, devices.get):
        if device is not None:
            inner, inputs, outputs = _extract(module, list(run))
            call = graph.call_function(
                Partition(inner, device, taped), tuple(copies[x] for x in inputs)
            )
            for index, output in enumerate(outputs):
                copies[output] = graph.call_function(operator.getitem, (call, index))
            continue
        for node in run:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.target in random_state.REPLACEMENTS and not _is_on_host(node):
                copies[node].target = random_state.REPLACEMENTS[node.target]
            elif node.target in flex.OPS and not _is_on_host(node):
                copies[node].target = flex.Compiled(node.target, taped)
            elif isinstance(node.target, torch._ops.OperatorBase) and not _is_on_host(node):
                copies[node].target = CheckedCall(node)
    host_numbers.vectorize(graph)
    return GraphModule(module, graph)
