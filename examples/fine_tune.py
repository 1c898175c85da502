"""Fine-tunes GPT-2 on a text file, with Trainer and LoRA. Run it again to resume."""

import argparse
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import torch_tpu.integrations.transformers

MODEL = "distilbert/distilgpt2"
LENGTH = 32


def rows_of(text: str) -> Any:
    """Rows of one length, so that one program serves every step."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--output", type=Path, default=Path("build/fine_tuned"))
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    torch_tpu.integrations.transformers.enable()
    adapter = LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
    trainer = Trainer(
        get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapter),
        TrainingArguments(
            str(args.output),
            max_steps=args.steps,
            per_device_train_batch_size=4,
            dataloader_drop_last=True,
            learning_rate=3e-3,
            logging_steps=5,
            save_steps=10,
        ),
        train_dataset=rows_of(args.text.read_text()),
    )
    trainer.train(resume_from_checkpoint=any(args.output.glob("checkpoint-*")))
    print(f"Trained on {trainer.args.device} to step {trainer.state.global_step}")


if __name__ == "__main__":
    main()
