"""What is measured: each workload as a seeded PyTorch module and its data, on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import models

Batch = tuple[Tensor, ...]
Recipe = tuple[nn.Module, Callable[[], Batch]]

# PyTorch's AdamW defaults, but for a rate at which rounding does not make the runners drift apart.
LEARNING_RATE = 1e-4
BETAS = (0.9, 0.999)
EPSILON = 1e-8
WEIGHT_DECAY = 0.01


class Supervised(nn.Module):
    """A model and its cross-entropy loss. A step of such a workload trains it with AdamW."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(inputs).flatten(0, -2).float(), labels.flatten())


class Decoder(nn.Module):
    """A GPT part-way through generation. The position wraps round, so it can run for ever."""

    position: Tensor

    def __init__(self, model: models.GPT, batch: int) -> None:
        super().__init__()
        self.model = model
        self.context = model.positions.num_embeddings
        self.register_buffer("position", torch.tensor([self.context // 2]))
        for layer, (keys, values) in enumerate(model.new_cache(batch)):
            self.register_buffer(f"keys{layer}", keys.normal_())
            self.register_buffer(f"values{layer}", values.normal_())

    def forward(self, tokens: Tensor) -> Tensor:
        layers = range(len(self.model.blocks))
        cache = [(getattr(self, f"keys{i}"), getattr(self, f"values{i}")) for i in layers]
        logits = self.model.decode(tokens, self.position, cache)
        self.position.copy_((self.position + 1) % self.context)
        return logits


class Generation(nn.Module):
    """Hugging Face's `generate` as it comes, with a cache that grows and a read for each token."""

    new_tokens = 200

    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        self.model.generation_config.update(eos_token_id=None, max_new_tokens=self.new_tokens)

    def forward(self, first: Tensor) -> Tensor:
        return self.model.generate(first, attention_mask=torch.ones_like(first))[:, 1:]


class Chain(nn.Module):
    """Elementwise ops on a large tensor: one pass over memory if they fuse."""

    repeats = 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(1 + 0.001 * torch.randn(width))
        self.bias = nn.Parameter(0.01 * torch.randn(width))

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(self.repeats):
            y = x * self.gain + self.bias
            x = torch.tanh(y) + 0.5 * y * torch.sigmoid(x)
        return x


class TinyOps(Chain):
    """1,000 ops on a small tensor: nearly all of the cost is the host's."""

    repeats = 250

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(self.repeats):
            x = torch.relu(x * self.gain + self.bias) - 0.001
        return x


def _mlp(batch: int) -> Recipe:
    return Supervised(models.MLP()), lambda: (torch.randn(batch, 784), torch.randint(10, (batch,)))


def _resnet(batch: int, pixels: int) -> Recipe:
    def data() -> Batch:
        return torch.randn(batch, 3, pixels, pixels), torch.randint(1000, (batch,))

    return Supervised(models.ResNet18()), data


def _language_model(model: nn.Module, batch: int, length: int, vocab: int) -> Recipe:
    def data() -> Batch:
        text = torch.randint(vocab, (batch, length + 1))
        return text[:, :-1].contiguous(), text[:, 1:].contiguous()

    return Supervised(model), data


def _gpt(batch: int, length: int, width: int, vocab: int) -> Recipe:
    return _language_model(models.GPT(4, width, width // 64, vocab, length), batch, length, vocab)


def _lstm(batch: int, length: int, width: int, vocab: int) -> Recipe:
    return _language_model(models.LSTM(1, width, vocab), batch, length, vocab)


def _bert(batch: int, length: int, width: int, vocab: int) -> Recipe:
    def data() -> Batch:
        mask = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
        return torch.randint(vocab, (batch, length)), mask

    return models.BERT(4, width, width // 64, vocab, length), data


def _decode(batch: int, length: int, width: int, vocab: int) -> Recipe:
    model = models.GPT(4, width, width // 64, vocab, length)
    return Decoder(model, batch), lambda: (torch.randint(vocab, (batch, 1)),)


def _generate() -> Recipe:
    return Generation(), lambda: (torch.randint(1000, (1, 1)),)


def _chain(rows: int, width: int) -> Recipe:
    return Chain(width), lambda: (torch.randn(rows, width),)


def _tiny(rows: int, width: int) -> Recipe:
    return TinyOps(width), lambda: (torch.randn(rows, width),)


@dataclass(frozen=True)
class Workload:
    recipe: Callable[..., Recipe]
    small: tuple[int, ...]  # the recipe's arguments for timing on a CPU
    chip: tuple[int, ...]  # and for pricing on a TPU
    steps: int  # in one timed round
    dtypes: tuple[str, ...] = ("float32", "bfloat16")
    only_timed_on: tuple[str, ...] = ()  # if it is not for pricing, or not for every runner


WORKLOADS = {
    "mlp": Workload(_mlp, (64,), (32768,), steps=100, dtypes=("float32",)),
    "gpt": Workload(_gpt, (8, 128, 256, 1024), (8, 1024, 1024, 8192), steps=3),
    "resnet": Workload(_resnet, (8, 64), (128, 224), steps=3),
    "bert": Workload(_bert, (8, 128, 256, 1024), (32, 512, 1024, 8192), steps=4),
    "decode": Workload(_decode, (8, 128, 256, 1024), (16, 1024, 1024, 8192), steps=32),
    "generate": Workload(_generate, (), (), 1, ("float32",), ("tpu", "cpu", "jax")),
    "lstm": Workload(_lstm, (16, 32, 256, 1024), (256, 64, 1024, 8192), 8, ("float32",)),
    "chain": Workload(_chain, (1024, 1024), (8192, 8192), steps=16),
    # Being small is the point of this one, so it has a single size.
    "tiny": Workload(_tiny, (4, 16), (4, 16), steps=20, dtypes=("float32",)),
}


@dataclass(frozen=True)
class Case:
    """A workload, built. A runner takes ownership of the module."""

    module: nn.Module
    batches: list[Batch]

    @property
    def trains(self) -> bool:
        return isinstance(self.module, Supervised)


def build(name: str, dtype: str, fill_chip: bool = False) -> Case:
    """The same weights and data in every process. `dtype` is that of all floating tensors."""
    workload, floating = WORKLOADS[name], getattr(torch, dtype)
    torch.manual_seed(0)
    module, data = workload.recipe(*(workload.chip if fill_chip else workload.small))
    # Each step of a round has its own batch, so that no compiler can merge two steps into one.
    batches = [
        tuple(x.to(floating) if x.is_floating_point() else x for x in data())
        for _ in range(1 if fill_chip else workload.steps)
    ]
    case = Case(module.to(floating), batches)
    module.train(case.trains)
    return case
