"""The one list of expected failures. No sample may run on the CPU."""

from typing import NamedTuple


class Failure(NamedTuple):
    #: Entries and dtypes are separated by spaces, and aspects by commas. "*" stands for any.
    names: str
    dtypes: str
    aspects: str
    reason: str
    #: "cpu" or "tpu", if it fails only as it is lowered for that.
    target: str = "*"
    #: Whether it fails only without XLA's optimisation of machine code.
    only_quick: bool = False
    #: Whether it passes with inputs as constants.
    unless_folded: bool = False
    databases: str = "op foreach module optim"


_LIMITS = "At poles and infinities we give the limit, where the CPU gives NaN or rounding noise."

FAILURES = [
    Failure("chalf", "*", "*", "XLA has no complex type of 16-bit parts.", databases="*"),
    Failure("complex view_as_complex", "float16", "*", "XLA has no complex type of 16-bit parts."),
    Failure(
        "addmm",
        "complex64",
        "forward",
        "With a COO matrix, the CPU ignores a lazy conjugate of the dense factor. We do not.",
        databases="coo",
    ),
    Failure(
        "narrow_copy",
        "float32",
        "errors",
        "A dimension out of range is an IndexError, as on CUDA. The CPU fails an assertion.",
    ),
    Failure(
        "angle",
        "complex64",
        "noncontiguous strides",
        "The result keeps the input's order, as other elementwise ops' do.",
    ),
    Failure(
        " ".join(f"polygamma.polygamma_n_{n}" for n in range(5))
        + " special.polygamma.special_polygamma_n_0 special.zeta",
        "float32 bfloat16 float16 float64",
        "extremes",
        _LIMITS,
    ),
    Failure("polygamma.polygamma_n_3 special.zeta", "int64", "extremes", _LIMITS),
    Failure("polygamma.polygamma_n_1 polygamma.polygamma_n_2", "int32", "extremes", _LIMITS),
    Failure(
        "special.airy_ai special.bessel_j1",
        "int32",
        "extremes",
        "At 2³¹ float32 does not hold a wave's phase, on the CPU either.",
    ),
    Failure(
        "special.hermite_polynomial_he",
        "int32 uint8",
        "extremes",
        "Unoptimised code has no fused multiply-adds, and one value of degree 40 is 1.5e-6 off.",
        only_quick=True,
    ),
    Failure(
        "__rpow__",
        "complex64",
        "backward",
        "One sum of large powers is 2.1e-6 off, since `exp` magnifies its argument's rounding. "
        "It passes with inputs as constants.",
        unless_folded=True,
    ),
    Failure(
        "logcumsumexp",
        "complex64",
        "backward",
        "The scan sums in another order, and one ill-conditioned gradient is 1e-3 off.",
    ),
    Failure(
        "fmod remainder igamma igammac",
        "float64",
        "extremes",
        "Near the largest float the CPU overflows to NaN, and we do not.",
    ),
    Failure(
        "nn.functional.conv1d nn.functional.conv2d nn.functional.conv_transpose1d "
        "nn.functional.conv_transpose2d nn.functional.conv_transpose3d",
        "float64",
        "extremes",
        "XLA fills a grouped filter with zeros, through which a NaN reaches the other groups.",
        target="cpu",
    ),
    Failure(
        "nan_to_num",
        "float64",
        "extremes",
        "For a TPU, an infinity becomes float32's largest number, which is the end of its range.",
        target="tpu",
    ),
    Failure(
        "frexp",
        "float64",
        "extremes",
        "For a TPU, the exponent is sought only within float32's range, which is its float64's.",
        target="tpu",
    ),
    Failure(
        "erfinv igamma igammac special.ndtri _foreach_lgamma nn.functional.ctc_loss "
        "nn.functional.multi_head_attention_forward nn_ConvTranspose3d nn_LazyConvTranspose3d "
        "linalg.svd linalg.cond linalg.matrix_norm norm.nuc svd_lowrank pca_lowrank linalg.eig "
        "linalg.eigvals linalg.lstsq linalg.lstsq.grad_oriented nn_CTCLoss nn_GRU nn_LSTM "
        "nn_Transformer nn_TransformerDecoderLayer",
        "float64",
        "compile time",
        "libtpu takes up to a minute to emulate so much float64 arithmetic.",
    ),
    Failure(
        "nn.functional.conv3d nn.functional.conv_transpose3d",
        "*",
        "compile time",
        "libtpu takes up to a minute for some with very few channels, mostly at six passes.",
    ),
    Failure(
        "grid_sampler_3d",
        "*",
        "compile time",
        "libtpu takes about 20 s for the gradient's scatter of 211,200 rows.",
    ),
]


def _lists(listed, word):
    return listed == "*" or word in listed.split()


def expected_failures(case, stage="plugin", quick=True):
    """The aspects in which `case` must fail."""
    return {
        aspect
        for failure in FAILURES
        if case.name in failure.names.split() and _lists(failure.dtypes, case.dtype)
        if _lists(failure.databases, case.database)
        if _lists(failure.target, "tpu" if stage in ("strict", "v5e") else "cpu")
        if quick or not failure.only_quick
        if stage != "constants" or not failure.unless_folded
        for aspect in failure.aspects.split(", ")
    }


def surprises(case, outcome, stage="plugin"):
    """What this list does not foresee in an Outcome that is given as a dict."""
    expected = expected_failures(case, stage, outcome.get("quick", True))
    failures = outcome["failures"]
    if "*" in expected and "process" not in failures:
        return [] if failures else ["forward: passed unexpectedly"]
    found = [f"{aspect}: {failures[aspect]}" for aspect in failures if aspect not in expected]
    # With a limit on the samples, the one that fails may not have run.
    judged = expected - {"forward", "backward"} if outcome.get("samples") else expected
    found += [
        f"{aspect}: passed unexpectedly"
        for aspect in sorted(judged - failures.keys())
        if aspect.removesuffix(" strides") in outcome.get("trials", {})
    ]
    for aspect, ops in outcome.get("fallbacks", {}).items():
        if aspect != "errors" and ops:
            found.append(f"{aspect}: ran on the CPU: {', '.join(ops)}")
    return found
