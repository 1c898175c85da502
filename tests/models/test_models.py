"""Real models give the CPU's results, with no fallback."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import DEVICE, assert_matches
from training import MODELS, OPTIMIZERS, train

from benchmarks import models


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        pytest.param(*pair, marks=pytest.mark.full) if pair[0] == "resnet" else pair
        for pair in itertools.product(MODELS, OPTIMIZERS)
    ],
)
def test_training_follows_the_cpu(name, optimizer):
    expected = train(name, optimizer, "cpu", steps=20)
    assert expected[-1] < 0.9 * expected[0]
    assert_matches(train(name, optimizer, DEVICE, steps=20), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("cell", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_recurrent_layers(cell):
    layer, x = cell(3, 4, num_layers=2, bidirectional=True), torch.randn(5, 2, 3)

    def run(device):
        moved = copy.deepcopy(layer).to(device)
        output, state = moved(x.to(device))
        output.square().sum().backward()
        return output, state, [p.grad for p in moved.parameters()]

    assert_matches(run(DEVICE), run("cpu"))


def test_the_fast_paths_of_transformer_layers():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(3, 5, 8)
    padding, causal = torch.arange(5) > torch.tensor([[4], [2], [0]]), torch.ones(5, 5).triu(1) > 0

    @torch.no_grad()
    def run(device):
        moved, given = copy.deepcopy(encoder).to(device), x.to(device)
        attention, mask = moved.layers[0].self_attn, padding.to(device)
        return (
            moved(given, causal.to(device)),
            moved(given, src_key_padding_mask=mask)[~mask],
            attention(given, given, given, key_padding_mask=mask),
        )

    assert_matches(run(DEVICE), run("cpu"))


def test_a_bfloat16_model_is_as_close_to_float32_as_on_the_cpu():
    model, tokens = models.GPT(2, 32, 2, 64, 16), torch.randint(64, (4, 16))

    def gradients(device, dtype):
        moved = copy.deepcopy(model).to(device, dtype)
        logits = moved(tokens.to(device))
        F.cross_entropy(logits.flatten(0, 1), tokens.to(device).flatten()).backward()
        return torch.cat([p.grad.flatten() for p in moved.parameters()]).cpu().float()

    exact = gradients("cpu", torch.float32)
    errors = [(gradients(device, torch.bfloat16) - exact).norm() for device in (DEVICE, "cpu")]
    assert errors[0] < 1.5 * errors[1]


def assert_as_exact_as_the_cpu(model, inputs, output):
    """Sums go in another order, so both are held against the same model in float64."""

    def run(device, dtype):
        moved = copy.deepcopy(model).to(device, dtype).eval()
        given = {
            k: v.to(device, dtype if v.is_floating_point() else v.dtype) for k, v in inputs.items()
        }
        with torch.no_grad():
            return moved(**given)[output].cpu()

    exact, cpu, ours = (
        run("cpu", torch.float64),
        run("cpu", torch.float32),
        run(DEVICE, torch.float32),
    )
    assert ours.dtype == torch.float32
    assert (ours - exact).abs().max() <= 4 * (cpu - exact).abs().max()
    assert_matches(ours, cpu, rtol=1e-4, atol=1e-4)


def test_distilgpt2():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "The quick brown fox jumps over", return_tensors="pt"
    )
    assert_as_exact_as_the_cpu(model, prompt, "logits")
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**prompt, **options)
    assert_matches(model.to(DEVICE).generate(**prompt.to(DEVICE), **options), expected)


def test_distilbert():
    name = "distilbert/distilbert-base-uncased"
    texts = ["A short one.", "A longer sentence, so that the first one is padded."]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    assert_as_exact_as_the_cpu(
        transformers.AutoModel.from_pretrained(name), inputs, "last_hidden_state"
    )


def test_resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    assert_as_exact_as_the_cpu(model, {"pixel_values": torch.randn(2, 3, 224, 224)}, "logits")
