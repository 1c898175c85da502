"""Trials from op_db."""

import contextlib
import copy
import functools
import re

import torch
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_map_only

from conformance.extremes import extreme_samples
from conformance.invariants import in_order, shown, shown_gradients
from conformance.trial import Place, Trial, gradients, some, tensors_in

ENTRIES = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}

# The device draws other numbers than the CPU. test_random.py checks their distributions.
_RANDOM = re.compile(
    r"rand|normal|uniform|bernoulli|cauchy|exponential|geometric|log_normal|multinomial"
    r"|(svd|pca)_lowrank|nn\.functional\.(.*dropout|rrelu)"
)
_UNINITIALISED = re.compile("empty|new_empty|resize")
# What becomes of a NaN in these depends on the algorithm, so they must only not crash or hang.
_SPREADS = re.compile(
    r"fft|i?stft|.*(cholesky|svd|solve|lowrank|inverse|matrix_exp)|lu|qr|geqrf|ormqr|logdet|mode|unique"
    r"|linalg\.(?!cross|diagonal|multi_dot|vander|vecdot|vector_norm)|norm\.nuc|.*embedding_bag"
)
# Whether an infinity stays one in these, or becomes NaN, depends on the order of a sum.
_SUMS = re.compile(r"(std|var)_mean|_?(native|batch)_.*norm|.*grid_sample|prod|.*polynomial")


# For inputs that are not contiguous, the CPU's strides depend on which of its libraries it picks.
_BY_BACKEND = re.compile(r"nn\.functional\.(conv|scaled_dot_product_attention)")
# The database says that these take out=, but on the CPU they refuse it or leave it unwritten.
_NO_OUT = ("equal", "_batch_norm_with_update", "histogramdd", "fft.ihfft2", "fft.ihfftn")


def supports(entry, dtype):
    return entry.supports_dtype(dtype, "cpu")


def own_tolerance(entry, dtype):
    """The loosest that PyTorch's tests of the entry use for `dtype`."""
    rtol, atol = torch.testing._comparison.default_tolerances(dtype)
    for each in entry.decorators:
        for decorator in getattr(each, "decorators", [each]):
            if getattr(each, "device_type", None) not in (None, "cpu", "cuda"):
                continue
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                rtol, atol = max(rtol, decorator.d[dtype].rtol), max(atol, decorator.d[dtype].atol)
            elif isinstance(decorator, precisionOverride):
                atol = max(atol, decorator.d.get(dtype, 0))
    return {"rtol": rtol, "atol": atol} if rtol else None


def _agreement(name, sample):
    if _UNINITIALISED.match(name):
        return "types"
    if name == "nn.functional.multi_head_attention_forward":
        return "seeded" if sample.args[9] else "values"  # dropout_p
    if "fractional" in name and sample.kwargs.get("_random_samples") is None:
        return "seeded"
    return "seeded" if _RANDOM.match(name) or sample.kwargs.get("dropout_p") else "values"


def _arguments(entry, sample, place):
    first, args, kwargs = place((sample.input, sample.args, sample.kwargs))
    return first, sample.args if entry.name == "tensor_split" else args, kwargs  # CPU indices


def _call(entry, sample, place):
    first, args, kwargs = given = _arguments(entry, sample, place)
    results = entry.op(first, *args, **kwargs)
    yield shown(entry.name, results, first, args, kwargs)
    found = gradients(sample.output_process_fn_grad(in_order(entry.name, results)), given)
    yield shown_gradients(entry.name, found, first, kwargs)


def _survive(entry, sample, place):
    with contextlib.suppress(RuntimeError):
        results = next(_call(entry, sample, place))  # noqa: F841 (alive, so that they are computed)
        torch.tpu.synchronize()
    yield []


def _call_in_place(entry, sample, place):
    first, args, kwargs = _arguments(entry, sample, place)
    with torch.no_grad():
        result = entry.inplace_variant(first, *args, **kwargs)
    yield [first, result is first]


def _call_with_out(entry, sample, place, strided):
    def blank(y):
        if y.layout != torch.strided:
            return torch.zeros_like(y)
        return noncontiguous_like(torch.zeros_like(y)) if strided else y.new_empty(0)

    with torch.no_grad():
        first, args, kwargs = _arguments(entry, sample, Place("cpu", place.widen))
        out = entry.op(first, *args, **kwargs)
        # The reference is the functional form: some CPU kernels ignore the strides of out.
        if place.device != "cpu":
            out = out if isinstance(out, torch.Tensor) else tuple(out)
            out = place(tree_map_only(torch.Tensor, blank, out))
            first, args, kwargs = _arguments(entry, sample, place)
            entry.op(first, *args, **kwargs | {"out": out})
    yield shown(entry.name, out, first, args, kwargs)


def _call_traced(entry, sample, place):
    """A trace taken on other values, called on the sample's."""
    given = _arguments(entry, sample, place)
    inputs = {id(x): x.detach() for x in tensors_in(given)}

    def call(*tensors):
        known = dict(zip(inputs, tensors, strict=True))
        first, args, kwargs = tree_map_only(torch.Tensor, lambda x: known[id(x)], given)
        return tuple(tensors_in(entry.op(first, *args, **kwargs)))

    examples = [x * 0.5 if x.is_floating_point() else x.clone() for x in inputs.values()]
    results = torch.jit.trace(call, tuple(examples), check_trace=False)(*inputs.values())
    yield shown(entry.name, results if len(results) > 1 else results[0], *given)


def _permuted(x):
    """The same values in channels-last order, or with the order of the axes reversed."""
    order = [0, *range(2, x.dim()), 1] if x.dim() in (4, 5) else list(reversed(range(x.dim())))
    moved = torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x.detach())
    return moved.requires_grad_(x.requires_grad)


def _rearranged(sample, arrange):
    changed = copy.copy(sample)
    changed.input, changed.args, changed.kwargs = tree_map_only(
        lambda x: isinstance(x, torch.Tensor) and x.layout == torch.strided,
        arrange,
        (sample.input, sample.args, sample.kwargs),
    )
    return changed


def passes_of(name, dtype):
    entry = ENTRIES[name]
    backward = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    return ("forward", "backward")[: 1 + backward]


def samples_of(name, dtype):
    torch.manual_seed(0)
    backward = "backward" in passes_of(name, dtype)
    return list(ENTRIES[name].sample_inputs("cpu", dtype, requires_grad=backward))


def _trial(name, dtype, sample, aspects, call=_call, **options):
    entry = ENTRIES[name]
    stages = functools.partial(call, entry, sample)
    options.setdefault("agreement", _agreement(name, sample))
    return Trial(
        sample.summary(), aspects, stages, tolerance=own_tolerance(entry, dtype), **options
    )


def plain_trial(name, dtype, sample):
    return _trial(name, dtype, sample, passes_of(name, dtype))


def traced_trials(name, dtype, limit):
    """Those that the CPU cannot trace are left out."""
    samples = [s for s in samples_of(name, dtype) if any(x.numel() for x in tensors_in(s.input))]
    for sample in limit.choose(samples, name):
        yield _trial(name, dtype, sample, ("traced",), _call_traced, checks_errors=False)


def trials(name, dtype, limit, variants):
    """The chosen samples forward and backward, and `variants` in each of the other ways."""
    entry = ENTRIES[name]
    passes = passes_of(name, dtype)
    samples = samples_of(name, dtype)
    trial = functools.partial(_trial, name, dtype)

    yield from (trial(sample, passes) for sample in limit.choose(samples, f"{dtype}{name}"))
    if not variants:
        return
    filled = [s for s in samples if any(x.numel() > 1 for x in tensors_in([s.input, s.args]))]
    chosen = some(filled or samples, variants, f"{name}{dtype}")
    for i, sample in enumerate(chosen, start=len(name) + dtype.itemsize):
        changed = _rearranged(sample, _permuted if i % 2 else noncontiguous_like)
        yield trial(
            changed,
            ("noncontiguous", "noncontiguous backward")[: len(passes)],
            checks_errors=False,
            has_fixed_strides=not _BY_BACKEND.match(name),
        )
        if entry.inplace_variant and not sample.broadcasts_input:
            yield trial(sample, ("in place",), _call_in_place)
        if entry.supports_out and name not in _NO_OUT and not sample.kwargs.get("as_tuple"):
            call = functools.partial(_call_with_out, strided=i % 2)
            yield trial(sample, ("out",), call, checks_errors=False)
    for sample in extreme_samples(entry, dtype, chosen):
        agreement = _agreement(name, sample)
        if (dtype.is_complex or _SUMS.match(name)) and agreement == "values":
            agreement = "finite"
        call = _survive if _SPREADS.match(name) else _call
        yield trial(sample, ("extremes",), call, agreement=agreement, checks_errors=False)
    if dtype is torch.float32 or not supports(entry, torch.float32):
        for error in entry.error_inputs("cpu") if entry.error_inputs_func else []:
            yield trial(error.sample_input, ("errors",))
