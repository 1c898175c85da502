"""Models from `transformers` reach the kernels as they are, and train to the CPU's losses."""

import copy

import pytest
import torch
import transformers
from support import DEVICE, assert_matches, program_text

TOKENS = 520
SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "use_cache": False}


def padded(tokens=TOKENS):
    kept = torch.ones(2, tokens, dtype=torch.long)
    kept[0, :70] = kept[1, 400:] = 0
    return {"attention_mask": kept}


def packed():
    return {"position_ids": torch.stack([torch.arange(TOKENS) % n for n in (200, 333)])}


CASES = {
    "llama, padded": (transformers.LlamaConfig(**SIZES), padded),
    "llama, packed": (transformers.LlamaConfig(**SIZES), packed),
    "mixtral, windowed": (
        transformers.MixtralConfig(**SIZES, num_local_experts=4, sliding_window=100),
        padded,
    ),
    "llama, flex": (transformers.LlamaConfig(**SIZES), padded),
}


def losses(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    found = []
    for _ in range(3):
        loss = model(**{name: x.to(model.device) for name, x in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return torch.tensor(found), list(model.parameters())


@pytest.mark.parametrize("name", CASES)
def test_training(kernel_expected, name):
    config, extra = CASES[name]
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    moved = copy.deepcopy(model).to(DEVICE)
    if "flex" in name:
        torch.compiler.reset()
        moved.set_attn_implementation("flex_attention")
    tokens = torch.randint(16, (2, TOKENS))
    batch = {"input_ids": tokens, "labels": tokens, **extra()}
    expected = losses(model, batch)
    assert expected[0][-1] < 0.9 * expected[0][0]
    assert_matches(losses(moved, batch), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_padded_batch_holds_no_array_of_tokens_by_tokens(checkpoints):
    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SIZES))
    if checkpoints:
        model.activation_checkpointing_enable()
    model.to(DEVICE)
    tokens, kept = torch.zeros(2, 4096, dtype=torch.long).to(DEVICE), padded(4096)["attention_mask"]
    kept = kept.to(DEVICE)
    text = program_text(lambda: model(tokens, kept, labels=tokens).loss.backward())
    assert "tpu_custom_call" in text
    assert "4096x4096" not in text


@pytest.mark.parametrize("compiled", [False, True])
def test_a_padded_batch_copies_no_keys_for_a_group(compiled):
    torch.compiler.reset()
    model = transformers.AutoModel.from_config(transformers.LlamaConfig(**SIZES))
    batch = torch.randint(16, (2, TOKENS)), padded()["attention_mask"]
    expected = model(*batch).last_hidden_state
    model = torch.compile(model.to(DEVICE), disable=not compiled, fullgraph=True)
    batch = [x.to(DEVICE) for x in batch]
    assert_matches(model(*batch).last_hidden_state, expected, atol=2e-5, rtol=1e-4)
    lines = program_text(lambda: model(*batch)).splitlines()
    calls = [line for line in lines if '"func.call"' in line]
    assert [call.count(f"<2x1x{TOKENS}x64x") for call in calls] == [2, 2]
