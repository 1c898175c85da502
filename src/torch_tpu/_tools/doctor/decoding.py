"""The forms that serving takes, each beside plain code on the CPU."""

import torch
import torch.nn.functional as F

from torch_tpu import tpu


def live_keys(device: str) -> torch.Tensor:
    stack, query = torch.randn(2, 2, 8, 1536, 64).to(device), torch.randn(2, 8, 1, 64).to(device)
    places = torch.tensor([1100, 7]).to(device)
    stack[1][torch.arange(2, device=device), :, places] = query[:, :, 0]
    mask = torch.arange(1536, device=device) <= places.view(2, 1, 1, 1)
    return F.scaled_dot_product_attention(query, stack[0], stack[1], mask)


def pages(device: str) -> torch.Tensor:
    query, cache = torch.randn(1, 4, 128), torch.randn(3, 128, 4, 128)
    if device == "cpu":
        both = cache[[2, 0]].flatten(0, 1)[:200].transpose(0, 1)
        given = query.transpose(0, 1), both[::2], both[1::2]
        return F.scaled_dot_product_attention(*given, enable_gqa=True).transpose(0, 1)
    sequence = map(torch.tensor, ([200], [[2, 0]], [0, 1]))
    return tpu.paged_attention(*(x.to(device) for x in (query, cache, *sequence)))


def top_k(device: str) -> torch.Tensor:
    logits = torch.randn(4, 1000).to(device)
    if device == "cpu":
        return logits.where(logits >= logits.topk(40).values[:, -1:], 0)
    return tpu.truncate_logits(logits, top_k=40).nan_to_num(neginf=0)


def int4(device: str) -> torch.Tensor:
    levels, x, affine = torch.randint(16, (16, 128)), torch.randn(2, 128), torch.rand(1, 16, 2)
    if device == "cpu":
        return x @ ((levels - 8) * affine[0, :, :1] + affine[0, :, 1:]).T
    pairs = (levels[:, ::2] << 4 | levels[:, 1::2]).to(device, torch.uint8)
    packed = torch._convert_weight_to_int4pack(pairs, 8)
    return torch._weight_int4pack_mm(x.to(device), packed, 128, affine.to(device))
