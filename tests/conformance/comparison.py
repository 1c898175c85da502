"""When the device's results count as the CPU's."""

import contextlib

import torch


def _finite(x):
    return (
        torch.view_as_real(x.resolve_conj()).isfinite().all(-1) if x.is_complex() else x.isfinite()
    )


def _largest(x):
    return x.abs().where(_finite(x), 0).max().item()


def _within_the_cpus_error(ours, theirs, exact):
    """Sums go in another order than on the CPU, and 16-bit ops round at other points. So a result
    may be as far from the float64 one as twice the CPU's error and four roundings of the largest
    element."""
    # Where the CPU's rounding alone has made or hidden a NaN or an overflow, either will do.
    rounded = exact.to(theirs.dtype)
    same = (ours == rounded) | (ours.isnan() & rounded.isnan())
    theirs = rounded.where(
        ~_finite(theirs) & (_finite(ours) | same) | ~_finite(ours) & same, theirs
    )
    finite = _finite(theirs)
    torch.testing.assert_close(ours[~finite], theirs[~finite], equal_nan=True)
    ours, theirs, exact = (x.to(exact.dtype).where(finite, 0) for x in (ours, theirs, exact))
    exact = exact.where(_finite(exact), theirs)
    bound = 2 * _largest(theirs - exact) + 4 * torch.finfo(rounded.dtype).eps * _largest(exact)
    torch.testing.assert_close(ours, exact, rtol=0, atol=bound)


def compare_values(trial, ours, theirs, exact):
    """Raises AssertionError, or says whether it took `exact()`, the float64 result, to pass."""
    if not isinstance(theirs, torch.Tensor):
        if isinstance(theirs, float | complex):
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        else:
            assert ours == theirs, f"{ours} is not {theirs}"
        return False
    assert isinstance(ours, torch.Tensor), f"{ours} is no tensor"
    ours, theirs = ours.detach().cpu(), theirs.detach()
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), (
        f"{ours.dtype}{list(ours.shape)} is not {theirs.dtype}{list(theirs.shape)}"
    )
    if theirs.layout != torch.strided:
        assert ours.layout == theirs.layout, f"{ours.layout} is not {theirs.layout}"
        return compare_values(trial, ours.to_dense(), theirs.to_dense(), lambda: exact().to_dense())
    if trial.agreement in ("seeded", "types"):
        return False
    if trial.agreement == "finite" and (theirs.is_floating_point() or theirs.is_complex()):
        ours, theirs = (x.where(_finite(x), torch.nan) for x in (ours, theirs))
    if trial.tolerance:
        with contextlib.suppress(AssertionError):
            torch.testing.assert_close(ours, theirs, equal_nan=True, **trial.tolerance)
            return False
    try:
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    except AssertionError:
        if not (theirs.is_floating_point() or theirs.is_complex()):
            raise
        _within_the_cpus_error(ours, theirs, exact().detach())
        return True
    return False


def compare_strides(ours, theirs):
    """Those of axes with more than one element, since the others address nothing."""
    if isinstance(theirs, torch.Tensor) and theirs.layout == torch.strided and theirs.numel() > 0:
        a, b = (
            [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in (ours, theirs)
        )
        assert a == b, f"strides {ours.stride()} are not {theirs.stride()} for {list(ours.shape)}"
