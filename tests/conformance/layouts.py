"""Trials from op_db for sparse and jagged tensors. A sample that the CPU refuses is left out."""

import copy
import functools
import unittest
import warnings

import torch
from torch.testing._internal.opinfo.definitions.nested import njt_op_db
from torch.utils._pytree import tree_leaves

from conformance import operators
from conformance.trial import Trial, gradients

# The database does not say that these take sparse tensors, but the CPU does take them.
_UNMARKED = """
    add addmm addmv any bmm cat clone div.no_rounding_mode div.floor_rounding floor_divide
    index_select linalg.vector_norm masked.mean matmul mm mv narrow_copy nn.functional.linear norm
    permute pow select stack sub t transpose unsqueeze zero_
    """
#: Where the sparse operand stands among the arguments after the first.
_LATER = {"addmm": 0, "addmv": 0}


def _shown(result):
    if not isinstance(result, torch.Tensor):
        return [result]
    host = result.detach().cpu()
    if host.is_nested:
        return [host._ragged_idx, *host.unbind()]
    if host.is_sparse and host.is_coalesced():
        assert host.clone()._coalesced_(False).coalesce()._nnz() == host._nnz()
    return [str(host.layout), host.to_dense()]


class _Later(list):
    """Reads the results only when they are compared, so that many samples share a program."""

    def __iter__(self):
        return (part for result in super().__iter__() for part in _shown(result))

    def __getitem__(self, index):
        return list(iter(self))[index]


def _call(entry, sample, place):
    first, args, kwargs = given = place((sample.input, sample.args, sample.kwargs))
    results = tree_leaves(entry.op(first, *args, **kwargs))
    yield _Later(results)
    yield _Later(gradients(results, given))


class _Database:
    def trials(self, name, dtype, limit, _variants):
        entry = self.ENTRIES[name]
        # The CPU crashes on the gradient of a jagged split that has an empty part.
        passes = operators.passes_of(name, dtype)[: 1 if name == "split_with_sizes" else 2]
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            samples = list(self._samples(entry, dtype, "backward" in passes))
        for i, sample in limit.choose(enumerate(samples), name):
            yield Trial(
                f"sample {i}: {sample.name or sample.summary()}",
                passes,
                functools.partial(_call, entry, sample),
                "types" if name in ("randn_like", "nn.functional.rrelu") else "values",
                operators.own_tolerance(entry, dtype),
                has_fixed_strides=False,
                checks_errors=False,
            )


class Sparse(_Database):
    def __init__(self, layout):
        self._layout = layout
        self.ENTRIES = {
            name: entry
            for name, entry in operators.ENTRIES.items()
            if entry.supports_sparse_layout(layout) or name in _UNMARKED.split()
        }

    def supports(self, entry, dtype):
        usual = torch.float32, torch.bfloat16, torch.int64, torch.complex64
        return dtype in usual and operators.supports(entry, dtype)

    def _thinned(self, x):
        if isinstance(x, list | tuple):
            return [self._thinned(each) for each in x]
        kept = x.detach().where(torch.rand(x.shape) < 0.6, 0)
        return kept.to_sparse(layout=self._layout).requires_grad_(x.requires_grad)

    def _samples(self, entry, dtype, requires_grad):
        """Its own, or else its dense ones with an operand made sparse."""
        try:
            yield from entry.sample_inputs_sparse(self._layout, "cpu", dtype, requires_grad)
            return
        except (NotImplementedError, unittest.SkipTest):
            pass
        for sample in map(copy.copy, entry.sample_inputs("cpu", dtype, requires_grad)):
            operands = [sample.input, *sample.args]
            place = _LATER.get(entry.name, -1) + 1
            if self._layout == torch.sparse_coo or tree_leaves(operands[place])[0].dim() == 2:
                operands[place] = self._thinned(operands[place])
                if entry.name in ("add", "sub") and operands[1].shape == operands[0].shape:
                    operands[1] = self._thinned(operands[1])
                sample.input, sample.args = operands[0], tuple(operands[1:])
                yield sample


class Jagged(_Database):
    def __init__(self):
        self.ENTRIES = {entry.full_name: entry for entry in njt_op_db if entry.supports_njt}

    def supports(self, entry, dtype):
        """Its samples are drawn as floats, and its ops are dense ones on the values."""
        return dtype is torch.float32 and operators.supports(entry, dtype)

    def _samples(self, entry, dtype, requires_grad):
        return entry.sample_inputs("cpu", dtype, requires_grad)
