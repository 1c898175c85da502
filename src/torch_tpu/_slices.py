"""The shapes of TPU slices, and what libtpu must be told so that each process drives one device."""

import math
import os
import socket
from collections.abc import Callable, Mapping, Sequence

import torch.distributed as dist

Shape = tuple[int, ...]

_FLAT = [(2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]
# A larger slice of these comes in several shapes.
_CUBIC = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), (4, 4, 4), (4, 4, 8)]
_SHAPES: dict[str, Sequence[Shape]] = dict.fromkeys(("v5e", "v6e"), _FLAT)
_SHAPES |= dict.fromkeys(("v4", "v5p", "v7"), _CUBIC)
_FIRST_PORT = 8476
_BARRIER_FLAG = "--xla_tpu_use_enhanced_launch_barrier"


def _devices_a_chip(chip: str) -> int:
    return 2 if chip == "v7" else 1


def topology_name(chip: str, devices: int = 1) -> str:
    """libtpu's name for a slice of at least so many devices, to compile for."""
    chips = -(-devices // _devices_a_chip(chip))
    shape = next((each for each in _SHAPES[chip] if math.prod(each) >= chips), _SHAPES[chip][-1])
    if math.prod(shape) < chips and len(shape) == 2:
        raise ValueError(f"A slice of {chip} has at most {math.prod(shape)} chips, not {chips}")
    while math.prod(shape) < chips:
        shape = tuple(sorted((2 * shape[0], *shape[1:])))
    return f"{'tpu7x' if chip == 'v7' else chip}:{'x'.join(map(str, shape))}"


def _process_bounds(environment: Mapping[str, str], chip: str, present: int) -> str:
    ranks, local_ranks = (int(environment[name]) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    split = _devices_a_chip(chip)
    shapes = _SHAPES.get(chip, [])
    if given := environment.get("TPU_TOPOLOGY"):
        shapes = [tuple(map(int, given.split("x"))), *shapes]
    found = next((each for each in shapes if math.prod(each) * split == ranks), None)
    if ranks == 1:
        return ",".join("1" * (2 + split))
    if found is None or local_ranks != present:
        raise RuntimeError(
            f"torch_tpu cannot tell the shape of a {chip} slice from {ranks} ranks, with "
            f"{local_ranks} on a host of {present} devices. Start one rank for each device, or "
            "set TPU_PROCESS_BOUNDS to the slice's topology, as in 4,4,8."
        )
    return ",".join(map(str, (*found, 1)[:3] + (split,) * (split > 1)))


def libtpu_settings(
    environment: Mapping[str, str], chips: Sequence[str], find_hosts: Callable[[], list[str]]
) -> dict[str, str]:
    """The variables to add to those of torchrun and the user.

    `chips` has the kind of each device on this host. `find_hosts` gives each rank's host, and is
    called only for a job of several hosts that has not been given TPU_PROCESS_ADDRESSES.
    """
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if missing := [name for name in names if name not in environment]:
        raise RuntimeError(f"A rank of a job needs {' and '.join(missing)}, as torchrun sets them")
    rank, ranks, local_rank, local_ranks = (int(environment[name]) for name in names)
    if local_ranks > len(chips):
        raise RuntimeError(
            f"This host has {len(chips)} TPU device(s) for {local_ranks} ranks. "
            f"Give torchrun --nproc-per-node {len(chips)}."
        )
    bounds = environment.get("TPU_PROCESS_BOUNDS")
    bounds = bounds or _process_bounds(environment, chips[0], len(chips))
    one_device = environment.get("TPU_CHIPS_PER_PROCESS_BOUNDS")
    one_device = one_device or ",".join("1" * len(bounds.split(",")))
    addresses = environment.get("TPU_PROCESS_ADDRESSES")
    if not addresses:
        hosts = ["localhost"] * ranks if ranks == local_ranks else find_hosts()
        ports = (_FIRST_PORT + each % local_ranks for each in range(ranks))
        addresses = ",".join(f"{host}:{port}" for host, port in zip(hosts, ports, strict=True))
    derived = {
        "TPU_VISIBLE_CHIPS": str(local_rank),
        "CLOUD_TPU_TASK_ID": str(rank),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": one_device,
        "TPU_CHIPS_PER_HOST_BOUNDS": one_device,
        "TPU_PROCESS_BOUNDS": bounds,
        "TPU_HOST_BOUNDS": bounds,
        "TPU_PROCESS_ADDRESSES": addresses,
        "TPU_PROCESS_PORT": addresses.split(",")[rank].rpartition(":")[2],
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    settings = {name: value for name, value in derived.items() if name not in environment}
    # That barrier hangs when ranks launch different programs.
    if _BARRIER_FLAG not in (flags := environment.get("LIBTPU_INIT_ARGS", "")):
        settings["LIBTPU_INIT_ARGS"] = f"{flags} {_BARRIER_FLAG}=false".strip()
    return settings


def exchange_hosts() -> list[str]:
    """Each rank's address, through the job's store, whether or not it has a process group yet."""
    store, rank, ranks = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    hosts = dist.PrefixStore(f"torch_tpu/hosts/{attempt}", store)
    # Connecting a datagram socket sends nothing, and shows which address reaches the first host.
    family, *_, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(master)
        address = probe.getsockname()[0]
    hosts.set(str(rank), f"[{address}]" if ":" in address else address)
    _stores.append(store)
    return [hosts.get(str(each)).decode() for each in range(ranks)]


_stores: list[dist.Store] = []  # rank 0's may be the server, which the others still need
