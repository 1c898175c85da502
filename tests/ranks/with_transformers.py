"""One rank of a job that trains with Accelerate and with Trainer, under DDP or FSDP2."""

import os
import sys
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from tiny_gpt2 import language_model
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

import torch_tpu.integrations.transformers
from ranks import one_batch
from ranks.one_batch import ROWS, SAVED_AT, STEPS

FOLDER, SHARDED = Path(sys.argv[1]), sys.argv[2] == "fsdp"
BATCH = ROWS // int(os.environ["WORLD_SIZE"])


def assert_placed(model):
    assert {(p.is_tpu, isinstance(p, DTensor)) for p in model.parameters()} == {(True, SHARDED)}


def run_accelerate(dropout, first=0):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    accelerator = accelerate.Accelerator(fsdp_plugin=plugin if SHARDED else None)
    model = language_model(dropout)
    model, optimizer, loader = accelerator.prepare(
        model, one_batch.optimizer_of(model), DataLoader(one_batch.dataset(), BATCH)
    )
    assert_placed(model)
    if first:
        accelerator.load_state(FOLDER / "accelerate")
    else:
        one_batch.seed_each_rank_apart()
    losses = []
    for step in range(first, STEPS):
        (batch,) = loader
        loss = model(**batch).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), one_batch.CLIP)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.gather(loss.detach()).mean().item())
        if step + 1 == SAVED_AT:
            accelerator.save_state(FOLDER / "accelerate")
    return losses


class SeedsApart(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        if not state.global_step:
            one_batch.seed_each_rank_apart()


def run_trainer(dropout, resume=None, **options):
    arguments = transformers.TrainingArguments(
        FOLDER,
        per_device_train_batch_size=BATCH,
        learning_rate=one_batch.RATE,
        lr_scheduler_type="constant",
        max_grad_norm=one_batch.CLIP,
        max_steps=STEPS,
        save_steps=SAVED_AT,
        logging_steps=1,
        disable_tqdm=True,
        fsdp=SHARDED,
        **options,
    )
    trainer = transformers.Trainer(
        language_model(dropout),
        arguments,
        train_dataset=one_batch.dataset(),
        callbacks=[SeedsApart()],
    )
    trainer.train(resume and str(resume))
    assert_placed(trainer.model)
    return trainer, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main():
    torch_tpu.integrations.transformers.enable()
    expected = one_batch.expected_losses()

    assert run_accelerate(0.0) == pytest.approx(expected, 1e-5)
    whole = run_accelerate(0.3)
    assert run_accelerate(0.3, SAVED_AT) == whole[SAVED_AT:]

    trainer, losses = run_trainer(0.0)
    assert losses == pytest.approx(expected, 1e-5)
    evaluated = trainer.evaluate(one_batch.dataset())["eval_loss"]
    saved = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / f"checkpoint-{STEPS}")
    batch = torch.utils.data.default_collate(one_batch.dataset())
    assert saved(**batch).loss.item() == pytest.approx(evaluated, 1e-5)
    _, whole = run_trainer(0.3)
    assert run_trainer(0.3, FOLDER / f"checkpoint-{SAVED_AT}")[1] == whole
    assert run_trainer(0.0, bf16=True)[1] == pytest.approx(expected, 2**-7)
    assert not torch.tpu.stats()["cpu_fallbacks"]
    torch.distributed.destroy_process_group()


main()
