"""int4 weights, and torchao's configs."""

import copy
import functools
import io

import pytest
import torch
from support import DEVICE, assert_matches, count
from torch import nn

import torch_tpu


def packed(levels, tiles):
    pairs = (levels[:, ::2] << 4 | levels[:, 1::2]).to(torch.uint8)
    return torch._convert_weight_to_int4pack(pairs.to(DEVICE), tiles)


@pytest.mark.parametrize(
    ("dtype", "group", "tiles"),
    [(torch.float32, 32, 2), (torch.float16, 64, 4), (torch.bfloat16, 128, 8)],
)
def test_int4_products(dtype, group, tiles):
    levels, x = torch.randint(16, (48, 256), dtype=torch.int32), torch.randn(5, 256).to(dtype)
    affine = (torch.randn(256 // group, 48, 2) / 16).to(dtype)
    weight = packed(levels, tiles)
    assert (weight.shape, weight.dtype) == ((6, 256 // (16 * tiles), 32, tiles // 2), torch.int32)
    theirs = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels, tiles)
    wanted = torch.ops.aten._weight_int4pack_mm_for_cpu(x, theirs, group, affine)
    actual = torch._weight_int4pack_mm(x.to(DEVICE), weight, group, affine.to(DEVICE))
    # As on CUDA, each weight may be rounded to the dtype. The CPU keeps it in float32.
    assert_matches(actual, wanted, atol=4 * torch.finfo(dtype).eps * wanted.abs().max(), rtol=0)
    assert_matches(weight[2:4, 1:], packed(levels[16:32, 16 * tiles :], tiles))


@pytest.mark.parametrize(
    ("tokens", "columns", "group"), [(1, 256, 32), (4, 2816, 32), (16, 2560, 128), (17, 256, 128)]
)
def test_int4_products_of_whole_numbers_are_exact(tokens, columns, group):
    levels, x = torch.randint(16, (24, columns)), torch.randint(-9, 9, (tokens, columns))
    affine = torch.randint(-4, 4, (columns // group, 24, 2))
    scales, zeros = affine.repeat_interleave(group, 0).unbind(2)
    given = x.float().to(DEVICE), packed(levels, 2), group, affine.float().to(DEVICE)
    wanted = x @ ((levels.T - 8) * scales + zeros)
    assert torch._weight_int4pack_mm(*given).cpu().equal(wanted.float())


def test_the_stored_layout():
    levels = (torch.arange(8)[:, None] + 3 * torch.arange(32)) % 16
    words = packed(levels, 2).cpu().flatten().view(torch.uint32).tolist()
    assert words[:3] + words[-1:] == [0x76543210, 0xA9876543, 0xDCBA9876, 0x43210FED]


def test_bad_int4_arguments():
    levels, x = torch.zeros(8, 64, dtype=torch.int32), torch.zeros(1, 64, device=DEVICE)
    affine = torch.zeros(2, 8, 2, device=DEVICE)
    for call, message in [
        (lambda: packed(levels[:7], 2), "multiple of 8 rows"),
        (lambda: packed(levels, 3), "innerKTiles"),
        (lambda: torch._weight_int4pack_mm(x, packed(levels, 2), 48, affine), "qGroupSize"),
        (lambda: torch._weight_int4pack_mm(x, packed(levels, 2), 64, affine), "scales and zeros"),
        (lambda: torch._weight_int4pack_mm(x[:, :32], packed(levels, 2), 32, affine), "columns"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


def configs():
    from torchao import quantization as ao

    int4 = {"group_size": 32, "int4_packing_format": "tile_packed_to_4d"}
    return {
        "int8": ao.Int8WeightOnlyConfig(),
        "int8 activations": ao.Int8DynamicActivationInt8WeightConfig(),
        "int4": ao.Int4WeightOnlyConfig(**int4),
        "intx": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "float8": ao.Float8WeightOnlyConfig(),
        "float8 activations": ao.Float8DynamicActivationFloat8WeightConfig(),
    }


@pytest.mark.parametrize(
    "name", ["int8", "int8 activations", "int4", "intx", "float8", "float8 activations"]
)
@torch.no_grad()
def test_torchao(name, monkeypatch):
    from torchao.quantization import quant_api, quantize_

    plain = nn.Sequential(nn.Linear(1024, 64)).bfloat16()
    x = torch.randn(3, 1024).bfloat16()
    model, theirs = copy.deepcopy(plain).to(DEVICE), copy.deepcopy(plain)
    quantize_(model, configs()[name])
    if name == "int4":  # which the CPU cannot run
        weight = model(torch.eye(1024, dtype=torch.bfloat16).to(DEVICE)) - model[0].bias
        assert (weight.T.cpu() - plain[0].weight).abs().max() < plain[0].weight.max() / 12
        theirs[0].weight.copy_(weight.T)
    else:
        monkeypatch.setattr(quant_api, "_check_hardware_support", lambda _: None)
        quantize_(theirs, configs()[name])
    torch.tpu.synchronize()
    torch.tpu.reset_stats()
    actual = model(x.to(DEVICE)).cpu()
    assert (count("launches"), count("host_syncs")) == (1, 1)
    assert_matches(actual, theirs(x), atol=2**-6, rtol=0)

    torch.save(model.state_dict(), file := io.BytesIO())
    for place in (None, "cpu"):
        file.seek(0)
        again = copy.deepcopy(plain)
        again.load_state_dict(torch.load(file, map_location=place), assign=True)
        assert again.to(DEVICE)(x.to(DEVICE)).cpu().equal(actual)


@pytest.mark.usefixtures("no_libtpu")
@pytest.mark.parametrize("name", ["int8", "int4", "float8"])
@torch.no_grad()
def test_weights_stay_packed(name):
    from torchao.quantization import quantize_

    layer = nn.Linear(2048, 2048, bias=False).to(DEVICE, torch.bfloat16)
    whole, x = layer.weight.nbytes, layer.weight[:4].clone()
    quantize_(layer, configs()[name])
    torch.tpu.synchronize()
    assert torch_tpu.estimate(lambda: layer(x), "v6e").bytes_accessed < 0.6 * whole


@torch.no_grad()
def test_a_model_that_transformers_has_quantized_and_saved(tmp_path):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 32}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "plain")
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, device_map="tpu")
    int4 = transformers.TorchAoConfig(configs()["int4"])
    model = load(tmp_path / "plain", quantization_config=int4)
    model.save_pretrained(tmp_path / "packed")
    again, tokens = load(tmp_path / "packed"), torch.tensor([[3, 1, 4]]).to(DEVICE)
    assert again.model.layers[0].mlp.up_proj.weight.qdata.dtype == torch.int32
    assert again(tokens).logits.equal(model(tokens).logits)
