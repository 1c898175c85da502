"""A case is all the trials of one entry of a database in one dtype."""

from typing import NamedTuple

import torch

from conformance import foreach, modules, operators, optimizers
from conformance.running import run_trials

DATABASES = {"op": operators, "foreach": foreach, "module": modules, "optim": optimizers}
DTYPES = "float32 bfloat16 float16 float64 int64 int32 uint8 bool complex64".split()  # noqa: SIM905


class Case(NamedTuple):
    database: str
    name: str
    dtype: str

    def __str__(self):
        return "-".join(self)

    def run(self, limit, variants, most_seconds=None):
        """`limit` samples forward and backward, or all; `variants` in each of the other ways."""
        database = DATABASES[self.database]
        trials = database.trials(self.name, getattr(torch, self.dtype), limit, variants)
        return run_trials(trials, most_seconds)


def all_cases():
    return [
        Case(title, name, dtype)
        for dtype in DTYPES
        for title, database in DATABASES.items()
        for name, entry in database.ENTRIES.items()
        if database.supports(entry, getattr(torch, dtype))
    ]
