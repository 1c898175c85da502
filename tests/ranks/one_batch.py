"""A run whose every step takes the whole data set, so that its order over the ranks is free."""

import torch
from tiny_gpt2 import language_model

STEPS, SAVED_AT, ROWS, RATE, CLIP = 4, 2, 8, 1e-2, 0.5


def dataset():
    rows = torch.randint(64, (ROWS, 8), generator=torch.Generator().manual_seed(0))
    # Trainer would count GPT-2's first label, which nothing predicts.
    labels = rows.index_fill(1, torch.tensor(0), -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(rows, labels, strict=True)]


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), RATE, weight_decay=0)


def expected_losses():
    """Those of one process on the CPU."""
    model, batch = language_model(0.0), torch.utils.data.default_collate(dataset())
    optimizer, losses = optimizer_of(model), []
    for _ in range(STEPS):
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def seed_each_rank_apart():
    torch.tpu.manual_seed(100 + torch.distributed.get_rank())
