"""Hugging Face's pipelines and `generate`, with pretrained weights, against the CPU."""

import copy

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from support import DEVICE, assert_matches, count

full = pytest.mark.full
GREEDY = {"max_new_tokens": 6, "do_sample": False, "num_beams": 1}


def picture():
    rows, columns = np.mgrid[:96, :96]
    return PIL.Image.fromarray(
        np.stack([rows * 2, columns * 2, rows ^ columns], -1).astype("uint8")
    )


def sound():
    return np.sin(np.linspace(0, 80, 16000, dtype="float32") ** 2)


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
    else:
        assert actual == (pytest.approx(expected, 1e-4) if type(expected) is float else expected)


@pytest.mark.parametrize(
    ("task", "name", "given", "options"),
    [
        pytest.param("text-generation", "openai-community/gpt2", "Once upon a", GREEDY, marks=full),
        pytest.param("fill-mask", "google-bert/bert-base-uncased", "A [MASK] day.", {}, marks=full),
        ("fill-mask", "distilbert/distilbert-base-uncased", "A [MASK] day.", {}),
        pytest.param(
            "image-classification", "google/vit-base-patch16-224", picture(), {}, marks=full
        ),
        pytest.param(
            "automatic-speech-recognition",
            "openai/whisper-tiny",
            sound(),
            {"generate_kwargs": GREEDY},
            marks=full,
        ),
        # There is no pipeline that generates with an encoder and a decoder of text.
        pytest.param("feature-extraction", "google-t5/t5-small", "A fine day.", {}, marks=full),
    ],
    ids=lambda value: value if isinstance(value, str) and "/" in value else "",
)
def test_pipelines(task, name, given, options):
    def answer(device):
        if task == "feature-extraction":
            encoder = transformers.T5EncoderModel.from_pretrained(name)
            pipeline = transformers.pipeline(task, encoder, tokenizer=name, device=device)
            return pipeline(given, return_tensors=True)
        pipeline = transformers.pipeline(task, name, device=device)
        assert pipeline.model.device.type == device
        return pipeline(given, **copy.deepcopy(options))

    actual, expected = answer("tpu"), answer("cpu")
    (assert_matches if torch.is_tensor(expected) else assert_same)(actual, expected)
    assert count("launches") > 0


def prompts(name):
    if "whisper" in name:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        return extractor(sound(), sampling_rate=16000, return_tensors="pt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["translate English to German: The house is small.", "The weather"]
    return tokenizer(texts, padding=True, return_tensors="pt")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("openai-community/gpt2", "AutoModelForCausalLM"), marks=full),
        pytest.param(("google-t5/t5-small", "AutoModelForSeq2SeqLM"), marks=full),
        pytest.param(("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"), marks=full),
    ],
    ids=lambda param: param[0],
)
def generate(request):
    name, auto = request.param
    models = {
        device: getattr(transformers, auto).from_pretrained(name, device_map=device)
        for device in ("cpu", "tpu")
    }
    assert {parameter.device.type for parameter in models["tpu"].parameters()} == {"tpu"}
    yield lambda device, **options: models[device].generate(
        **prompts(name).to(device), **GREEDY | options
    )
    torch.compiler.reset()


CACHES = pytest.mark.parametrize("cache", [None, "static"])


@CACHES
@pytest.mark.parametrize("beams", [1, 3])
def test_search(generate, beams, cache):
    expected = generate("cpu", num_beams=beams)
    assert_matches(generate("tpu", num_beams=beams, cache_implementation=cache), expected)


class Follow(transformers.LogitsProcessor):
    """Makes a search take the given tokens, and keeps the scores that it had."""

    def __init__(self, tokens):
        self.tokens, self.scores = tokens, []

    def __call__(self, so_far, scores):
        self.scores.append(scores.cpu())
        if self.tokens is None:
            return scores
        chosen = self.tokens[len(self.scores) - 1][:, None]
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0)


@CACHES
def test_sampling(generate, cache):
    """The draws are the device's own. Along their path the CPU must find the same scores."""

    def sample():
        torch.manual_seed(1)
        seen = Follow(None)
        options = {"do_sample": True, "top_k": 5, "top_p": 0.95, "temperature": 3.0}
        result = generate(
            "tpu",
            logits_processor=[seen],
            cache_implementation=cache,
            min_new_tokens=6,
            return_dict_in_generate=True,
            **options,
        )
        return result.sequences[:, -6:].T.cpu(), torch.stack(seen.scores)

    tokens, scores = sample()
    assert_matches(sample()[0], tokens)
    follow = Follow(tokens)
    generate("cpu", logits_processor=[follow], min_new_tokens=6)
    expected = torch.stack(follow.scores)
    assert_matches(scores.log_softmax(2), expected.log_softmax(2), rtol=0, atol=1e-3)
    assert (expected.topk(5).indices == tokens[..., None]).any(2).all()
    assert (expected.argmax(2) != tokens).any()


def test_the_static_cache_compiles_with_the_tpu_backend():
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(64, (1, 4))
    expected = model.generate(prompt, **GREEDY)
    model.to(DEVICE)
    assert_matches(
        model.generate(prompt.to(DEVICE), cache_implementation="static", **GREEDY), expected
    )
    assert model._last_compile_config.backend == "tpu"


def with_linear_layers(model):
    """torchao quantizes `nn.Linear`, where GPT-2 has a transposed layer of its own."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, transformers.Conv1D):
            linear = torch.nn.Linear(*layer.weight.shape, device="meta")
            weights = {"weight": layer.weight.T.contiguous(), "bias": layer.bias}
            linear.load_state_dict(weights, assign=True)
            model.set_submodule(name, linear)
    return model


class Int4Linear(torch.nn.Module):
    """By PyTorch's own ops, of which the CPU has a pair of its own."""

    def __init__(self, linear, device):
        super().__init__()
        groups = linear.weight.detach().unflatten(1, (-1, 32))
        least, most = groups.aminmax(dim=2, keepdim=True)
        scales = (most - least) / 15
        levels = ((groups - least) / scales).round().flatten(1).int()
        affine = torch.cat([scales, least + 8 * scales], 2).transpose(0, 1).contiguous()
        self.affine, self.bias = affine.to(device), linear.bias.detach().to(device)
        if device == "cpu":
            self.packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels, 8)
            self.multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
        else:
            pairs = (levels[:, ::2] << 4 | levels[:, 1::2]).to(device, torch.uint8)
            self.packed = torch._convert_weight_to_int4pack(pairs, 8)
            self.multiply = torch._weight_int4pack_mm

    def forward(self, x):
        rows = self.multiply(x.flatten(0, 1), self.packed, 32, self.affine)
        return rows.unflatten(0, x.shape[:2]) + self.bias


@full
@pytest.mark.parametrize("kind", ["int8", "int4"])
@torch.no_grad()
def test_quantized_gpt2(kind):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    name, results = "openai-community/gpt2", []
    tokens = transformers.AutoTokenizer.from_pretrained(name)("Once upon a", return_tensors="pt")
    for device in ("cpu", DEVICE):
        model = with_linear_layers(transformers.AutoModelForCausalLM.from_pretrained(name))
        blocks = model.transformer.h
        if kind == "int8":
            quantize_(blocks, Int8WeightOnlyConfig())
        for place, layer in list(blocks.named_modules()) if kind == "int4" else []:
            if isinstance(layer, torch.nn.Linear):
                blocks.set_submodule(place, Int4Linear(layer, device))
        options = {"return_dict_in_generate": True, "output_logits": True}
        made = model.to(device).generate(**tokens.to(device), **GREEDY, **options)
        results.append((made.sequences, torch.stack(made.logits)))
    print("largest difference:", (results[1][1].cpu() - results[0][1]).abs().max())
    assert_matches(results[1], results[0], atol=0, rtol=1e-4)
