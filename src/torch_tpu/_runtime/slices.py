"""The shapes of TPU slices, and what libtpu must be told so that each process drives one device."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from torch_tpu._runtime.jobs import Job
from torch_tpu_autoload.chips import CHIPS, Shape

_FIRST_PORT = 8476
BARRIER_FLAG = "xla_tpu_use_enhanced_launch_barrier"
#: How many processes there are along each axis, and how many chips each has. libtpu has two names
#: for both.
_BOUNDS = [
    ("TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"),
    ("TPU_HOST_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"),
]


def topology_name(chip: str, devices: int = 1) -> str:
    """libtpu's name for a slice of at least so many devices, to compile for."""
    chips, shapes = -(-devices // CHIPS[chip].devices), CHIPS[chip].slices
    shape = next((each for each in shapes if math.prod(each) >= chips), shapes[-1])
    if math.prod(shape) < chips and len(shape) == 2:
        raise ValueError(f"A slice of {chip} has at most {math.prod(shape)} chips, not {chips}")
    while math.prod(shape) < chips:
        shape = tuple(sorted((2 * shape[0], *shape[1:])))
    return f"{CHIPS[chip].libtpu_names[0]}:{'x'.join(map(str, shape))}"


def default_flags(environment: Mapping[str, str]) -> dict[str, str]:
    # That barrier hangs when devices launch different programs. It is the one flag that TorchTPU
    # and PyTorch/XLA both set.
    if BARRIER_FLAG in (flags := environment.get("LIBTPU_INIT_ARGS", "")):
        return {}
    return {"LIBTPU_INIT_ARGS": f"{flags} --{BARRIER_FLAG}=false".strip()}


def listed(environment: Mapping[str, str], name: str) -> list[str]:
    return environment.get(name, "").replace(",", " ").split()


def _shape(environment: Mapping[str, str], name: str) -> Shape:
    """Empty if it is not set."""
    text = environment.get(name, "").strip()
    if text and not re.fullmatch(r"\d+( *[,x] *\d+)*", text):
        raise ValueError(f"{name} must be a shape such as 2,2,1, but is {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def _process_bounds(environment: Mapping[str, str], job: Job, chips: Sequence[str]) -> Shape:
    for name, _ in _BOUNDS:
        given = _shape(environment, name)
        if given and math.prod(given) == job.ranks > 1:
            return given
    given = _shape(environment, "TPU_PROCESS_BOUNDS")
    if given and math.prod(given) != job.ranks // job.local_ranks:
        raise RuntimeError(f"TPU_PROCESS_BOUNDS is {given}, but the job has {job.ranks} ranks")
    known = CHIPS.get(chips[0])
    split = known.devices if known else 1
    if job.ranks == 1:
        return (1,) * (2 + split)
    shapes = [_shape(environment, "TPU_TOPOLOGY")]
    for names in _BOUNDS:  # as they are preset for one process a host
        hosts, each = (_shape(environment, name)[:3] for name in names)
        shapes.append(tuple(a * b for a, b in zip(hosts, each, strict=False)))
    shapes += known.slices if known else ()
    found = next((each for each in shapes if each and math.prod(each) * split == job.ranks), None)
    if found is None or job.local_ranks != len(chips):
        raise RuntimeError(
            f"torch_tpu cannot tell the shape of a {chips[0]} slice from {job.ranks} ranks, with "
            f"{job.local_ranks} on a host of {len(chips)} devices. Start one rank for each device, "
            "or set TPU_PROCESS_BOUNDS to the slice's topology, as in 4,4,8."
        )
    return (*found, 1)[:3] + (split,) * (split > 1)


def _bounds_settings(
    environment: Mapping[str, str], job: Job, chips: Sequence[str]
) -> dict[str, str]:
    bounds = _process_bounds(environment, job, chips)
    settings = {}
    for names in _BOUNDS:
        for name, wanted in zip(names, (bounds, (1,) * len(bounds)), strict=True):
            given = _shape(environment, name)
            if not given or math.prod(given) != math.prod(wanted):
                settings[name] = ",".join(map(str, wanted))
    return settings


def _address_settings(environment: Mapping[str, str], job: Job) -> dict[str, str]:
    addresses = listed(environment, "TPU_PROCESS_ADDRESSES")
    if len(addresses) == job.ranks and addresses != ["local"]:
        derived = {
            "CLOUD_TPU_TASK_ID": str(job.rank),
            "TPU_PROCESS_PORT": addresses[job.rank].rpartition(":")[2],
        }
        return {name: value for name, value in derived.items() if not environment.get(name)}
    if addresses not in ([], ["local"]) and len(addresses) != job.ranks // job.local_ranks:
        raise RuntimeError(
            f"TPU_PROCESS_ADDRESSES lists {len(addresses)} addresses, but the job has {job.ranks} "
            "ranks. List one for each rank, or unset it."
        )
    seen: Counter[str] = Counter()
    addresses = []
    for host in ["localhost"] * job.ranks if job.ranks == job.local_ranks else job.find_hosts():
        addresses.append(f"{host}:{_FIRST_PORT + seen[host]}")
        seen[host] += 1
    # A preset task or port would point into another list.
    return {
        "CLOUD_TPU_TASK_ID": str(job.rank),
        "TPU_PROCESS_ADDRESSES": ",".join(addresses),
        "TPU_PROCESS_PORT": addresses[job.rank].rpartition(":")[2],
    }


def _chip_settings(environment: Mapping[str, str], job: Job, present: int) -> dict[str, str]:
    visible = listed(environment, "TPU_VISIBLE_CHIPS")
    if len(visible) == 1:
        return {}
    visible = visible or list(map(str, range(present)))
    if job.local_ranks > len(visible):
        raise RuntimeError(
            f"This host has {len(visible)} visible TPU device(s) for {job.local_ranks} ranks. "
            f"Give torchrun --nproc-per-node {len(visible)}."
        )
    return {"TPU_VISIBLE_CHIPS": visible[job.local_rank]}


def libtpu_settings(
    environment: Mapping[str, str], chips: Sequence[str], job: Job | None
) -> dict[str, str]:
    """The variables to set before libtpu loads. `chips` has the kind of each device on this host.

    A given value stays if it fits one process a device. Kaggle and GKE preset some that describe
    one process a host, and in a job those are replaced.
    """
    settings = default_flags(environment)
    if job is None:
        return settings
    if "ALLOW_MULTIPLE_LIBTPU_LOAD" not in environment:
        settings["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
    settings |= _chip_settings(environment, job, len(chips))
    return (
        settings | _bounds_settings(environment, job, chips) | _address_settings(environment, job)
    )
