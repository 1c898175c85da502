"""What is compared for ops that have several right answers: the property that defines them."""

import torch
from support import to_host
from torch.utils._pytree import tree_leaves


def _svd(u, s, vh):
    u, s, vh = to_host((u, s, vh))
    product = (u[..., : s.size(-1)] * s[..., None, :]) @ vh[..., : s.size(-1), :]
    return s, product, u.mH @ u, vh @ vh.mH


def _pointed_at(results, x, _k, dim=-1, *_, **options):
    """Which of several equal elements an index names is unspecified."""
    values, indices = to_host(tuple(results))
    dim = options.get("dim", dim)
    return values, x.detach().cpu().gather(
        dim, indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
    )


_INVARIANTS = {
    "linalg.svd": lambda results, *_, **__: _svd(*results),
    "svd": lambda results, *_, **__: _svd(results[0], results[1], results[2].mH),
    "linalg.eigh": lambda results, *_, **__: _svd(results[1], results[0], results[1].mH),
    "kthvalue": _pointed_at,
    "topk": _pointed_at,
}


def shown(name, results, first, args, kwargs):
    """The results of the entry `name`, as they are compared."""
    if name in _INVARIANTS:
        return list(_INVARIANTS[name](results, first, *args, **kwargs))
    return [str(x) if isinstance(x, torch.dtype) else x for x in tree_leaves(results)]
