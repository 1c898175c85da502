"""`transformers serve` on the device, through the `openai` client, against the CPU's texts."""

import contextlib
import random
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from jobs import free_port

WORDS = "why how is the a sky sea blue cold tell me about write story of cats trains rain stars"
AT_ONCE = 16
#: Two logits this near are a tie, which another order of sums may break the other way.
NEAR = 1e-3


def processes_of(server):
    """The model is in a child."""
    if server.poll() is not None:
        return []
    first = psutil.Process(server.pid)
    return [*first.children(recursive=True), first]


@contextlib.contextmanager
def serving(model, folder, monkeypatch):
    import openai

    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(folder / "programs"))
    port, log = free_port(), folder / "log"
    command = [Path(sys.executable).with_name("transformers"), "serve", model]
    command += f"--device tpu --continuous-batching --host 127.0.0.1 --port {port}".split()
    command += ["--dtype", "float32", "--cb-max-batch-tokens", "64", "--cb-num-blocks", "40"]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        while "Uvicorn running" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)
        url = f"http://127.0.0.1:{port}"
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0), server
        assert urllib.request.urlopen(f"{url}/health").status == 200
    finally:
        for each in processes_of(server):
            each.kill()
        server.wait()


def random_requests(count):
    rng = random.Random(0)
    texts = (
        " ".join(rng.choices(WORDS.split(), k=rng.choice([2, 8, 30, 120]))) for _ in range(count)
    )
    return [([{"role": "user", "content": text}], rng.randint(1, 24)) for text in texts]


def answer(client, model, messages, tokens):
    given = {"model": model, "messages": messages, "max_tokens": tokens, "temperature": 0}
    if tokens % 2:
        return client.chat.completions.create(**given).choices[0].message.content or ""
    chunks = client.chat.completions.create(**given, stream=True)
    return "".join(each.choices[0].delta.content or "" for each in chunks if each.choices)


def disturb(client, model):
    """One request is too long, and one is dropped while it streams."""
    import openai

    with pytest.raises(openai.BadRequestError):
        answer(client, model, [{"role": "user", "content": "rain " * 9000}], 5)
    messages = [{"role": "user", "content": "write a long story"}]
    with client.chat.completions.create(
        model=model, messages=messages, max_tokens=400, stream=True
    ) as chunks:
        for _ in zip(range(3), chunks, strict=False):
            pass


def differences(name, requests, answers):
    """How many differ from the CPU's, each of which must do so only from a near tie on."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    pairs = sorted(zip(requests, answers, strict=True), key=lambda pair: len(str(pair[0])))
    ties = 0
    for first in range(0, len(pairs), 25):
        some = pairs[first : first + 25]
        given = tokenizer.apply_chat_template(
            [x for (x, _), _ in some], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        made = model.generate(**given, max_new_tokens=24, **options)
        gaps = -torch.stack(made.logits, 1).topk(2).values.diff()[..., 0]
        new = made.sequences[:, given["input_ids"].size(1) :]
        for ((_, limit), text), tokens, gap in zip(some, new, gaps, strict=True):
            if text.strip() != tokenizer.decode(tokens[:limit], skip_special_tokens=True).strip():
                tie = next((i for i in range(limit) if gap[i] < NEAR), None)
                assert tie is not None, (text, tokenizer.decode(tokens[:limit]))
                before = tokenizer.decode(tokens[:tie], skip_special_tokens=True)
                assert text.strip().startswith(before.strip())
                ties += 1
    return ties


def assert_serves(name, count, folder, monkeypatch):
    requests, answers, memory = random_requests(count), [], []
    with (
        serving(name, folder, monkeypatch) as (client, server),
        ThreadPoolExecutor(AT_ONCE) as pool,
    ):
        programs = set((folder / "programs").rglob("*"))
        for half in (requests[: count // 2], requests[count // 2 :]):
            jobs = [pool.submit(answer, client, name, *each) for each in half]
            disturb(client, name)
            answers += [job.result() for job in jobs]
            memory.append(sum(each.memory_info().rss for each in processes_of(server)))
        assert programs
        assert set((folder / "programs").rglob("*")) == programs
    assert memory[1] < 1.05 * memory[0]
    print(f"{differences(name, requests, answers)} near ties; bytes in use: {memory}")


def test_a_small_model(tmp_path, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}\n{% endfor %}"
    tokenizer.pad_token = tokenizer.eos_token
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, initializer_range=0.3)
    for part in (tokenizer, transformers.GPT2LMHeadModel(config)):
        part.save_pretrained(tmp_path / "model")
    assert_serves(str(tmp_path / "model"), 40, tmp_path, monkeypatch)


@pytest.mark.full
def test_a_chat_model(tmp_path, monkeypatch):
    assert_serves("HuggingFaceTB/SmolLM2-135M-Instruct", 200, tmp_path, monkeypatch)
