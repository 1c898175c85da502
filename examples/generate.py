"""Continues a prompt with a pretrained GPT-2: `python examples/generate.py "Once upon a time"`."""

import sys
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_tpu

MODEL = "distilbert/distilgpt2"


def main() -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, device_map="tpu")
    prompt = tokenizer(" ".join(sys.argv[1:]) or "The best thing about", return_tensors="pt")
    tokens = model.generate(**prompt.to("tpu"), max_new_tokens=16, do_sample=False)
    print(tokenizer.decode(tokens[0]))
    print(f"{torch_tpu.tpu.stats()['compiles']} programs compiled")


if __name__ == "__main__":
    main()
