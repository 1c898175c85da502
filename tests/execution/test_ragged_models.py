"""Unchanged Hugging Face code whose sizes change: generation, and batches of their own lengths."""

import copy
import random

import pytest
import torch
import transformers
from support import DEVICE, assert_matches, count, script_result

full = pytest.mark.full
OTHER_PROMPTS = (12, 30, 5, 64, 45, 100, 21, 150, 77, 9)


def language_model(name):
    if name != "llama":
        return transformers.AutoModelForCausalLM.from_pretrained(name)
    # Large weights keep the best two tokens apart, so that rounding does not choose.
    config = transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=1000,
        initializer_range=0.3,
    )
    return transformers.LlamaForCausalLM(config).eval()


class Generator:
    def __init__(self, name):
        self.models = {"cpu": language_model(name)}
        self.models[DEVICE] = copy.deepcopy(self.models["cpu"]).to(DEVICE)

    def on(self, device, prompt, tokens, **options):
        return self.models[device].generate(
            prompt.to(device),
            attention_mask=(prompt != 0).long().to(device),
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            pad_token_id=0,
            **options,
        )

    def check(self, prompt, tokens, **options):
        assert_matches(*(self.on(device, prompt, tokens, **options) for device in (DEVICE, "cpu")))


def prompt_of(length, rows=1):
    """All rows but the first are padded on the left."""
    prompt = torch.randint(3, 1000, (rows, length))
    prompt[1:, :2] = 0
    return prompt


@pytest.mark.parametrize(
    ("name", "cache"),
    [
        ("llama", None),
        pytest.param("llama", "static", marks=full),
        pytest.param("distilbert/distilgpt2", None, marks=full),
        pytest.param("distilbert/distilgpt2", "static", marks=full),
    ],
)
def test_greedy_generation(name, cache):
    generator = Generator(name)
    generator.check(prompt_of(7), 200, cache_implementation=cache)
    assert count("compiles") <= 25
    assert count("launches") <= 3 * 200
    torch.tpu.reset_stats()
    for length in OTHER_PROMPTS:
        generator.check(prompt_of(length), 20, cache_implementation=cache)
    assert count("compiles") <= 10


@full
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize(
    ("rows", "options"),
    [(3, {}), (1, {"num_beams": 3}), (2, {"do_sample": True, "top_k": 1, "top_p": 0.9})],
    ids=["padded batch", "beam search", "sampling"],
)
def test_other_kinds_of_generation(rows, options, cache):
    Generator("llama").check(prompt_of(7, rows), 200, cache_implementation=cache, **options)
    assert count("compiles") <= 25


def bert(**sizes):
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=1000, num_attention_heads=4, **dropout, **sizes)
    return transformers.BertForSequenceClassification(config)


def fine_tune(model, device, steps):
    model, sizes = copy.deepcopy(model).to(device), random.Random(0)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
    torch.manual_seed(0)
    for step in range(steps):
        rows, longest = 8 if step < steps - 1 else 5, sizes.randint(8, 256)
        lengths = torch.tensor([longest] + [sizes.randint(8, longest) for _ in range(rows - 1)])
        tokens = torch.randint(1000, (rows, longest))
        batch = {
            "input_ids": tokens,
            "attention_mask": (torch.arange(longest) < lengths[:, None]).long(),
            "labels": tokens[:, 0] % 2,
        }
        loss = model(**{name: x.to(device) for name, x in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [loss.item() for loss in losses]


@full
@pytest.mark.parametrize(("layers", "width"), [(1, 32), (4, 256)])
def test_fine_tuning_on_ragged_batches(layers, width):
    model = bert(num_hidden_layers=layers, hidden_size=width, intermediate_size=4 * width)
    assert_matches(fine_tune(model, DEVICE, 200), fine_tune(model, "cpu", 200), rtol=1e-3, atol=0)
    assert count("compiles") <= 15
    assert count("padded_launches") > 190
    assert count("host_evaluations") > 190  # the check of each mask
    assert count("padding_flops") <= 0.35 * count("useful_flops")


@pytest.mark.parametrize(
    "work",
    [
        "Generator('llama').check(prompt_of(7), 6)",
        pytest.param(
            "generator = Generator('llama')\n"
            "for cache in (None, 'static'):\n"
            "  for length in (7, 9): generator.check(prompt_of(length, 2), 6, num_beams=2,"
            " cache_implementation=cache)",
            marks=full,
        ),
        pytest.param("fine_tune(bert(num_hidden_layers=1, hidden_size=32), DEVICE, 4)", marks=full),
    ],
    ids=["greedy", "beam search", "fine-tuning"],
)
def test_the_tpu_compiler_accepts_the_padded_programs(work, compiler):
    source = f"from test_ragged_models import *\n{work}\nprint(count('padded_launches'))"
    assert script_result(source, TORCH_TPU_TARGET="v5e") >= 3
