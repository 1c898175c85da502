"""What is compared for ops that have several right answers: the property that defines them."""

import torch
from support import to_host
from torch.utils._pytree import tree_leaves


def _svd(u, s, vh):
    u, s, vh = to_host((u, s, vh))
    product = (u[..., : s.size(-1)] * s[..., None, :]) @ vh[..., : s.size(-1), :]
    return [s, product, u.mH @ u, vh @ vh.mH]


_FACTORS = {
    "linalg.svd": _svd,
    "svd": lambda u, s, v: _svd(u, s, v.mH),
    "linalg.eigh": lambda values, vectors: _svd(vectors, values, vectors.mH),
}

# Unless a sort is stable, which of several equal elements these pick is unspecified. With each is
# where its `dim` stands among the arguments after the first.
_PICKS = {
    "kthvalue": 1,
    "topk": 1,
    "mode": 0,
    "median": 0,
    "nanmedian": 0,
    "sort": 0,
    "argsort": 0,
    "msort": 0,
}


def _has_ties(name, x, kwargs):
    if name not in _PICKS or kwargs.get("stable"):
        return False
    return x.detach().cpu().double().nan_to_num().unique().numel() < x.numel()


def in_order(name, results):
    """Eigenvalues come in no set order, and an eigenvector's sign is free."""
    if name not in ("linalg.eig", "linalg.eigvals"):
        return results
    values, *vectors = tree_leaves(results)
    order = (values.real + values.imag / 3).detach().argsort()
    columns = [v.gather(-1, order.unsqueeze(-2).expand_as(v)) for v in vectors]
    return (values.gather(-1, order), *columns) if columns else values.gather(-1, order)


def shown(name, results, first, args, kwargs):
    """The results of the entry `name`, as they are compared."""
    leaves = tree_leaves(results)
    if name in ("linalg.eig", "linalg.eigvals"):
        values, *vectors = tree_leaves(in_order(name, to_host(results)))
        return [values, *(v.unsqueeze(-2) * v.conj().unsqueeze(-3) for v in vectors)]
    if name in _FACTORS:
        return _FACTORS[name](*leaves)
    if (len(leaves) == 2 or name == "argsort") and _has_ties(name, first, kwargs):
        dim = kwargs.get("dim", args[_PICKS[name]] if len(args) > _PICKS[name] else -1)
        indices = leaves[-1].cpu()
        indices = indices if indices.dim() == first.dim() else indices.unsqueeze(dim)
        distinct = (indices.sort(dim).values.diff(dim=dim) > 0).all()
        return [*leaves[:-1], first.detach().cpu().gather(dim, indices), distinct]
    return [str(x) if isinstance(x, torch.dtype) else x for x in leaves]


def shown_gradients(name, gradients, first, kwargs):
    if not _has_ties(name, first, kwargs):
        return gradients
    # What each distinct value gets in all, and what the elements get in any order.
    values, groups = first.detach().cpu().double().unique(return_inverse=True)
    gradient = gradients[0].cpu().flatten()
    totals = torch.zeros_like(values).index_add(0, groups.flatten(), gradient.double())
    return [totals, gradient.sort().values]
