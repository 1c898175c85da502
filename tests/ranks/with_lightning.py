"""One rank of a job that trains with Lightning, under DDP or FSDP2."""

import sys
from pathlib import Path

import lightning
import pytest
import torch
from tiny_gpt2 import language_model
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from ranks import one_batch
from ranks.one_batch import ROWS, SAVED_AT, STEPS
from torch_tpu.integrations.lightning import TPUDDPStrategy, TPUModelParallelStrategy

FOLDER, SHARDED, RANKS = Path(sys.argv[1]), sys.argv[2] == "fsdp", int(sys.argv[3])


class Module(lightning.LightningModule):
    def __init__(self, dropout):
        super().__init__()
        self.model, self.losses = language_model(dropout), []

    def configure_model(self):
        if SHARDED:
            for part in (*self.model.transformer.h, self.model):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return one_batch.optimizer_of(self)

    def on_train_start(self):
        if not self.global_step:
            one_batch.seed_each_rank_apart()

    def training_step(self, batch):
        result = self.model(**batch)
        self.computed_in = result.logits.dtype
        self.log("loss", result.loss, sync_dist=True)
        self.losses.append(self.all_gather(result.loss).mean().item())
        return result.loss


def run(name, dropout, resume=None, precision=None, **options):
    if SHARDED:
        strategy = TPUModelParallelStrategy(data_parallel_size=RANKS, tensor_parallel_size=1)
    else:
        strategy = TPUDDPStrategy(**options)
    module = Module(dropout)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(FOLDER / name, "{step}", save_top_k=-1)
    trainer = lightning.Trainer(
        strategy=strategy,
        devices=RANKS,
        precision=precision,
        max_epochs=STEPS,
        gradient_clip_val=one_batch.CLIP,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(one_batch.dataset(), ROWS // RANKS), ckpt_path=resume)
    assert {isinstance(p, DTensor) for p in module.parameters()} == {SHARDED}
    return module


def main():
    expected, buckets = one_batch.expected_losses(), []

    def hook(state, bucket):
        buckets.append(bucket.buffer().device.type)
        return allreduce_hook(state, bucket)

    assert run("plain", 0.0, ddp_comm_hook=hook).losses == pytest.approx(expected, 1e-5)
    assert buckets == ([] if SHARDED else ["tpu"] * STEPS)
    whole = run("whole", 0.3).losses
    assert run("again", 0.3, FOLDER / f"whole/step={SAVED_AT}.ckpt").losses == whole[SAVED_AT:]
    mixed = run("mixed", 0.0, precision="bf16-mixed")
    assert (mixed.computed_in, mixed.losses) == (torch.bfloat16, pytest.approx(expected, 2**-7))
    assert torch.tpu.stats()["launches"]
    assert not torch.tpu.stats()["cpu_fallbacks"]
    torch.distributed.destroy_process_group()


main()
