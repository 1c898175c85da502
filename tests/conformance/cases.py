"""A case is all the trials of one entry of a database in one dtype."""

from typing import NamedTuple

import torch

from conformance import bounded, foreach, layouts, modules, on_host, operators, optimizers
from conformance.expected import expected_failures
from conformance.running import GROUP, LARGE_GROUP, run_trials
from conformance.trial import Limit
from torch_tpu import _C

DATABASES = {
    "op": operators,
    "foreach": foreach,
    "module": modules,
    "optim": optimizers,
    "coo": layouts.Sparse(torch.sparse_coo),
    "csr": layouts.Sparse(torch.sparse_csr),
    "jagged": layouts.Jagged(),
}
LAYOUTS = ("coo", "csr", "jagged")
DTYPES = "float32 bfloat16 float16 float64 int64 int32 uint8 bool complex64".split()  # noqa: SIM905


class Case(NamedTuple):
    database: str
    name: str
    dtype: str

    def __str__(self):
        return "-".join(self)

    def has_every_stage(self):
        kind = self.database, self.dtype
        return kind == ("op", "float32") and not expected_failures(self) & {"*", "forward"}

    def is_strided(self):
        return self.database not in LAYOUTS

    def _group_size(self):
        # XLA's CPU compiler takes over 15 minutes for all of histogramdd's samples as one program.
        is_small = self.database in ("op", "jagged") and self.name != "histogramdd"
        return LARGE_GROUP if is_small else GROUP

    def run(self, limit, variants=0, most_seconds=None, stage="plugin"):
        """`limit` samples forward and backward, or all; `variants` in each of the other ways."""
        _C.forget_sizes()
        _C.set_host_evaluation(_C.Choice.never)
        dtype = getattr(torch, self.dtype)
        limit = Limit(limit)
        if stage == "bounded":
            outcome = bounded.run(self.name, dtype, limit)
        elif stage == "host":
            outcome = on_host.run(self.name, dtype, limit, variants)
        elif stage == "traced":
            outcome = run_trials(operators.traced_trials(self.name, dtype, limit))
        else:
            trials = DATABASES[self.database].trials(self.name, dtype, limit, variants)
            together = (
                self._group_size() if stage in ("plugin", "layouts") and not most_seconds else GROUP
            )
            outcome = run_trials(trials, most_seconds, stage == "constants", together)
        outcome.samples = limit.most if limit.left_some_out else None
        return outcome


def all_cases():
    return [
        Case(title, name, dtype)
        for dtype in DTYPES
        for title, database in DATABASES.items()
        for name, entry in database.ENTRIES.items()
        if database.supports(entry, getattr(torch, dtype))
    ]
