"""The `torch.compile` backend named "tpu"."""

from collections.abc import Callable
from typing import Any

import torch


def backend(graph: torch.fx.GraphModule, _examples: list[Any], **_: Any) -> Callable[..., Any]:
    """Runs the graph's ops as eager code does, since the recorder fuses those already."""
    return graph.forward
