"""Fine-tuning, saving and resuming with Trainer, PEFT, Accelerate and Lightning."""

import accelerate
import lightning
import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import assert_matches, count
from tiny_gpt2 import language_model, weights
from torch.utils.data import DataLoader

from torch_tpu import _C
from torch_tpu._patches import registry
from torch_tpu.integrations import safetensors as safetensors_shim
from torch_tpu.integrations.lightning import TPUStrategy
from torch_tpu.integrations.transformers import RandomStateCallback, enable

STEPS, SAVED_AT, BATCH = 8, 3, 4


def dataset():
    rows = torch.randint(64, (6 * BATCH, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def forget_accelerate_state():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


class Counts(transformers.TrainerCallback):
    def __init__(self):
        self.compiles, self.launches = [], []

    def on_step_end(self, *_, **__):
        self.compiles.append(count("compiles"))
        self.launches.append(count("launches"))


def run_trainer(folder, dropout, lora, resume=None, counts=None, callback=True, **options):
    forget_accelerate_state()
    model = language_model(dropout)
    if lora:
        config = peft.LoraConfig("CAUSAL_LM", r=2, lora_dropout=dropout, fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    defaults = {"max_steps": STEPS, "save_steps": SAVED_AT, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        learning_rate=1e-2,
        disable_tqdm=True,
        **defaults | options,
    )
    callbacks = [RandomStateCallback()] * callback + [counts or Counts()]
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset(), callbacks=callbacks)
    trainer.train(resume and str(resume))
    assert model.device.type == ("cpu" if options.get("use_cpu") else "tpu")
    return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.fixture
def shim(monkeypatch):
    monkeypatch.setattr(safetensors.torch, "safe_open", safetensors.torch.safe_open)
    safetensors_shim.enable()


LORA = pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])


@LORA
def test_trainer_follows_the_cpu(lora, tmp_path, shim):
    _, expected = run_trainer(tmp_path / "cpu", 0.0, lora, use_cpu=True)
    model, losses = run_trainer(tmp_path / "tpu", 0.0, lora)
    assert losses == pytest.approx(expected, 1e-5)
    last = tmp_path / f"tpu/checkpoint-{STEPS}"
    if lora:
        loaded = peft.PeftModel.from_pretrained(language_model(0.0), last, is_trainable=True)
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(last, device_map="tpu")
    assert_matches(weights(loaded), weights(model), rtol=0, atol=0)


@LORA
@pytest.mark.parametrize("saved_at", [SAVED_AT, 2 * SAVED_AT], ids=["mid epoch", "epoch's end"])
def test_trainer_resumes_with_the_same_dropout(lora, saved_at, tmp_path, shim):
    model, losses = run_trainer(tmp_path, 0.3, lora)
    resumed, again = run_trainer(tmp_path, 0.3, lora, tmp_path / f"checkpoint-{saved_at}")
    assert again == losses
    assert_matches(weights(resumed), weights(model), rtol=0, atol=0)


@pytest.fixture
def undo_enable(monkeypatch):
    monkeypatch.setattr(registry, "applied", list(registry.applied))
    for owner, names in {
        safetensors.torch: ["safe_open"],
        accelerate.PartialState: ["_prepare_backend", "set_device"],
        transformers.Trainer: ["_save_rng_state", "_load_rng_state"],
    }.items():
        for name in names:
            monkeypatch.setattr(owner, name, getattr(owner, name))


def test_enable_resumes_from_the_callbacks_checkpoint_and_from_its_own(tmp_path, undo_enable):
    _, losses = run_trainer(tmp_path, 0.3, True)
    enable()
    for saved_at in (SAVED_AT, 2 * SAVED_AT):  # the first run writes the second checkpoint again
        resume = tmp_path / f"checkpoint-{saved_at}"
        assert (resume / "tpu_rng_state_0.pth").exists() == (saved_at > SAVED_AT)
        assert run_trainer(tmp_path, 0.3, True, resume, callback=False)[1] == losses


@pytest.mark.parametrize(
    ("options", "late_compiles"),
    [
        ({}, {}),
        # The first log adds an op to the optimizer's program, and one to the next step's.
        ({"logging_steps": 5}, {6: 2}),
        pytest.param({"bf16": True, "gradient_checkpointing": True}, {}, marks=pytest.mark.full),
    ],
)
def test_trainer_settles_into_few_programs(options, late_compiles, tmp_path):
    _C.forget_programs()  # other tests train the same model
    counts = Counts()
    run_trainer(tmp_path, 0.3, False, counts=counts, max_steps=14, **options)
    by_step = enumerate(torch.tensor(counts.compiles).diff().tolist(), 2)
    assert {step: new for step, new in by_step if new and step > 3} == late_compiles
    assert torch.tensor(counts.launches).diff()[1:].max() <= 4


def test_accelerate(tmp_path):
    def run(dropout, first=0, **options):
        forget_accelerate_state()
        accelerator, model = accelerate.Accelerator(**options), language_model(dropout)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        model, optimizer, loader = accelerator.prepare(
            model, optimizer, DataLoader(dataset(), BATCH)
        )
        assert model.device.type == ("cpu" if options else "tpu")
        if first:
            accelerator.load_state(tmp_path)
        losses = []
        for step, batch in enumerate(accelerator.skip_first_batches(loader, first), first + 1):
            loss = model(**batch).loss
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if step == SAVED_AT:
                accelerator.save_state(tmp_path)
        return losses

    assert run(0.0) == pytest.approx(run(0.0, cpu=True), 1e-5)
    uninterrupted = run(0.3)
    assert run(0.3, first=SAVED_AT) == uninterrupted[SAVED_AT:]


class Module(lightning.LightningModule):
    def __init__(self, dropout):
        super().__init__()
        self.model, self.losses = language_model(dropout), []

    def training_step(self, batch):
        result = self.model(**batch)
        self.computed_in = (result.logits.device.type, result.logits.dtype)
        self.log("loss", result.loss)
        self.losses.append(result.loss.item())
        return result.loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


def run_lightning(folder, dropout, resume=None, **options):
    module = Module(dropout)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=2, logger=False, enable_progress_bar=False, callbacks=[saver], **options
    )
    trainer.fit(module, DataLoader(dataset(), BATCH), ckpt_path=resume)
    return module


def test_lightning(tmp_path):
    expected = run_lightning(tmp_path / "cpu", 0.0, accelerator="cpu")
    module = run_lightning(tmp_path / "plain", 0.0, strategy=TPUStrategy())
    assert module.computed_in == ("tpu", torch.float32)
    assert module.losses == pytest.approx(expected.losses, 1e-5)

    whole = run_lightning(tmp_path, 0.3, strategy=TPUStrategy())
    first_version = torch.load(tmp_path / "epoch=0.ckpt")
    assert first_version.pop("tpu_rng_states_of_other_ranks") == []
    torch.save(first_version, tmp_path / "epoch=0.ckpt")
    resumed = run_lightning(tmp_path, 0.3, tmp_path / "epoch=0.ckpt", strategy=TPUStrategy())
    assert resumed.losses == whole.losses[6:]
    assert_matches(weights(resumed), weights(whole), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16-mixed", torch.bfloat16), pytest.param("16-mixed", torch.half, marks=pytest.mark.full)],
)
def test_lightning_autocasts_on_the_device(precision, dtype, tmp_path):
    module = run_lightning(tmp_path, 0.0, strategy=TPUStrategy(), precision=precision)
    assert module.computed_in == ("tpu", dtype)
    assert module.losses[-1] < module.losses[0]
