"""All that torch_tpu knows of each TPU. The core is given its part at import."""

from typing import NamedTuple

Shape = tuple[int, ...]


class Chip(NamedTuple):
    #: Its device number on the PCI bus, as JAX lists them.
    pci_device: str
    #: One of these is part of libtpu's name for the device's kind, and the first begins its name
    #: for a topology.
    libtpu_names: tuple[str, ...]
    #: The usual shapes of its slices, from the smallest.
    slices: tuple[Shape, ...]
    #: These three are of one device, by Google's published figures.
    memory_gib: int
    bfloat16_flops: float
    bytes_a_second: float
    #: The bfloat16 peak that libtpu assumes, over the operations of its matrix units in a cycle.
    clock_hz: float
    #: Whether libtpu prices a step lower if activations are rounded to halve their traffic.
    is_short_of_bandwidth: bool = False
    #: How many devices libtpu shows for one chip.
    devices: int = 1


_FLAT = ((2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
# A larger slice of these comes in several shapes.
_CUBIC = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), (4, 4, 4), (4, 4, 8))

CHIPS = {
    "v4": Chip("0x005e", ("v4",), _CUBIC, 32, 275e12, 1200e9, 1.05e9, True),
    "v5e": Chip("0x0063", ("v5e", "v5 lite"), _FLAT, 16, 197e12, 819e9, 1.5e9, True),
    "v5p": Chip("0x0062", ("v5p", "v5"), _CUBIC, 95, 459e12, 2765e9, 1.5e9),
    "v6e": Chip("0x006f", ("v6e", "v6 lite"), _FLAT, 32, 918e12, 1640e9, 1.75e9),
    "v7": Chip("0x0076", ("tpu7x", "TPU7x"), _CUBIC, 96, 1153e12, 3690e9, 1.9e9, devices=2),
}
_ASYNC_GATHERS = {
    "xla_enable_async_all_gather": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
}
_FUSED_COLLECTIVES = (
    _ASYNC_GATHERS
    | {"xla_enable_async_all_reduce": "true"}
    | {
        f"xla_tpu_enable_async_collective_fusion{part}": "true"
        for part in ("", "_fuse_all_gather", "_fuse_all_reduce", "_multiple_steps")
    }
)
#: The compiler's options with which MaxText has collectives run under compute, from its
#: benchmarks/xla_flags_library.py. It has none for v4, and v7 overlaps them by default.
OVERLAP_OPTIONS = {
    "v5e": _FUSED_COLLECTIVES,
    "v5p": _ASYNC_GATHERS | {"xla_tpu_enable_async_collective_fusion": "false"},
    "v6e": _FUSED_COLLECTIVES
    | {
        "xla_tpu_use_minor_sharding_for_major_trivial_input": "true",
        "xla_tpu_relayout_group_size_threshold_for_reduce_scatter": "1",
        "xla_tpu_assign_all_reduce_scatter_layout": "true",
    },
}
#: These others are known only so that they can be refused by name.
_REFUSED = {"0x0027": "v2 or v3", "0x007c": "v8t", "0x0083": "v8i"}
BY_PCI_DEVICE = _REFUSED | {chip.pci_device: name for name, chip in CHIPS.items()}
