"""The blocks in which a kernel works.

They follow the best that Tokamax found on real chips, which benchmarks/calibration/timings.csv
lists. After those come smaller ones, for a chip whose compiler finds them too large.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch_tpu._runtime import config
from torch_tpu_autoload.chips import CHIPS

Request = dict[str, Any]
_LANES = 128
#: With more blocks of keys, the fused gradient's copy of the queries for each takes too much room.
_MOST_FUSED_BLOCKS = 8
#: The paged kernel's body has a copy written out for each page of a block.
_MOST_PAGE_COPIES = 128


class Tuning(NamedTuple):
    #: The side of a block of scores, and the keys within it that are computed at once.
    block: int
    computed: int
    #: The side under a causal mask, of which smaller blocks skip more, for up to so many tokens.
    causal_block: int
    causal_tokens: int
    #: The fewest rows in a grouped product's tile, and the size of weights that may stay loaded.
    rows: int
    slab_bytes: int
    #: The side under a narrow window. None is published, so this is the best by the chip model.
    window_block: int = 512


#: No attention timing of a v5e is published, and none at all of a v4.
TUNINGS = {
    "v4": Tuning(1024, 512, 1024, 0, 128, 6 << 20),
    "v5e": Tuning(1024, 512, 1024, 0, 128, 6 << 20),
    "v5p": Tuning(2048, 256, 1024, 8192, 128, 6 << 20),
    "v6e": Tuning(2048, 512, 1024, 4096, 256, 8 << 20),
    "v7": Tuning(2048, 512, 1024, 4096, 256, 8 << 20, 1024),
}
#: Whose blocks the interpreter has on a plugin that is no known TPU.
INTERPRETED_CHIP = "v6e"
#: What `doctor` is trying. It comes before the table and the file.
on_trial: dict[str, int] = {}


def tuned_file(chip: str) -> Path | None:
    """Where `doctor --full --tune` keeps the members of a chip's tuning that it has measured."""
    folder = config.read().cache_dir
    return Path(folder, f"kernel_blocks_{chip}.json") if folder else None


def tuning_for(chip: str) -> Tuning:
    tuning, file = TUNINGS.get(chip, TUNINGS["v5e"]), tuned_file(chip)
    if file is not None and file.exists():
        try:
            tuning = tuning._replace(**json.loads(file.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{file} is not a tuning, and can be deleted: {error}") from None
        if not all(type(each) is int and each >= 0 and each % _LANES == 0 for each in tuning):
            raise ValueError(f"{file} must hold multiples of {_LANES}, or can be deleted")
    return tuning._replace(**on_trial)


def _even_block(length: int, most: int) -> int:
    """The fewest blocks of whole lanes, up to `most` each, with the least padding."""
    count = -(-length // max(most, _LANES))
    return -(-length // (count * _LANES)) * _LANES


def _attention(request: Request, tuning: Tuning) -> Iterator[Request]:
    (dtype, (_, _, queries, _)), (_, (_, _, keys, _)) = request["operands"][:2]
    before, after = request["before"], request["after"]
    is_short_and_causal = after is not None and keys <= tuning.causal_tokens
    most = tuning.causal_block if is_short_and_causal else tuning.block
    is_window = before is not None and after is not None and 2 * (before + after) < keys
    if is_window:
        most = min(most, tuning.window_block if before + after <= 2048 else 1024)
    if dtype == "f32":
        most = min(most, 1024 if request["precision"] == "default" else 512)
    for side in (most, min(most, 512), min(most, 256)):
        rows, columns = _even_block(queries, side), _even_block(keys, side)
        computed = math.gcd(columns, tuning.computed)
        if computed == _LANES and columns <= 1024:
            computed = columns
        fused = not is_window and keys <= _MOST_FUSED_BLOCKS * columns
        yield {"blocks": [rows, columns, computed], "fused": fused}


def _grouped_product(request: Request, tuning: Tuning) -> Iterator[Request]:
    (dtype, (rows, depth)), _, (_, (groups,)) = request["operands"]
    columns = request["results"][0][1][-1]
    size = 4 if dtype == "f32" else 2

    def tiles(tile_rows: int, *sides: int) -> Request:
        pairs = zip((depth, columns), sides, strict=True)
        across = (length if length <= side else _even_block(length, side) for length, side in pairs)
        return {"blocks": [tile_rows, *across]}

    def share_of_a_group(parts: int, least: int) -> int:
        """Each group's last tile is shared with the next, and so computed twice."""
        return max(1 << (rows // (groups * parts)).bit_length() >> 1, least)

    slab = tuning.slab_bytes // (depth * size) // _LANES * _LANES
    if request["function"] == "by_shared_axis":
        yield tiles(min(512, share_of_a_group(2, _LANES)), 2048 // size, 1024)
    elif slab >= min(columns, 512):
        # With all of its depth in one tile, a slab of weights is read once for its whole group.
        yield tiles(min(512, share_of_a_group(8, tuning.rows)), depth, min(slab, 2048))
    else:
        yield tiles(min(1024, share_of_a_group(2, _LANES)), 1024 // size, 1024)
    yield tiles(min(512, share_of_a_group(2, _LANES)), 512, 512)
    yield tiles(_LANES, _LANES, _LANES)


def _chip_of(request: Request) -> str:
    named = (chip for chip, facts in CHIPS.items() if request["chip"] in facts.libtpu_names)
    return next(named, INTERPRETED_CHIP)


def _paged_attention(request: Request, _tuning: Tuning) -> Iterator[Request]:
    """JAX's own table has 32 queries for most shapes, and 512 keys or more. The kernel computes
    whole blocks for each sequence, so by the chip model decoding is faster with smaller ones."""
    (_, (tokens, _, _)), (_, (_, page, both, _)), *_, (_, (sequences, pages)) = request["operands"]
    name = CHIPS[_chip_of(request)].libtpu_names[-1]
    kind = name if name.startswith("TPU") else f"TPU {name}"
    most_rows, most_keys = (8, 256) if tokens <= 2 * sequences else (32, 512)
    for rows, keys in ((most_rows, most_keys * (1 if both > 4 else 2)), (8, _LANES)):
        at_once = min(max(keys // page, 1), pages, _MOST_PAGE_COPIES)
        yield {"blocks": [min(rows, tokens + -tokens % 8), at_once], "device_kind": kind}


def choices(request: Request) -> Iterator[Request]:
    """The members to add to the request, the fastest first."""
    kinds = {"attention": _attention, "paged": _paged_attention}
    of_kind = kinds.get(request["function"].partition("_")[0], _grouped_product)
    return of_kind(request, tuning_for(_chip_of(request)))
