"""The continuous batching of `transformers`, on paged attention, against `generate` on the CPU."""

import copy
import random

import pytest
import torch
import transformers
from support import DEVICE, count, on_strict
from transformers import ContinuousBatchingConfig, GenerationConfig

import torch_tpu

SIZES = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "llama": DECODER,
    "gpt2": SIZES | {"max_position_embeddings": 64, "scale_attn_by_inverse_layer_idx": True},
    "gemma2": DECODER | {"sliding_window": 6, "attn_logit_softcapping": 0.5},
    "diffllama": DECODER,
}


def model_of(kind, attention=None):
    torch.manual_seed(0)
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    config = transformers.AutoConfig.for_model(
        kind, **CONFIGS[kind], **tokens, initializer_range=0.3
    )
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


def prompts_of(lengths):
    rng = random.Random(0)
    return [[rng.randrange(97) for _ in range(length)] for length in lengths]


def greedy(model, prompt, tokens):
    made = model.generate(torch.tensor([prompt]), max_new_tokens=tokens, do_sample=False)
    return made[0, len(prompt) :].tolist()


def settings(**more):
    return ContinuousBatchingConfig(
        **{"page_size": 8, "max_batch_tokens": 32, "num_blocks": 40} | more
    )


def batched(model, prompts, tokens=10, config=None, **sampling):
    generation = GenerationConfig(max_new_tokens=tokens, eos_token_id=-1, **sampling)
    found = model.generate_batch(prompts, generation, config or settings(), progress_bar=False)
    return list(found.values())


def assert_batches_like_generate(kind, attention=None, reference=None, config=None):
    prompts = prompts_of([1, 45, 8, 17, 3, 30])
    prompts += [[*prompts[1][:40], 5], prompts[5]]  # which share pages
    wanted = [greedy(model_of(kind, reference), prompt, 10) for prompt in prompts]
    model = model_of(kind, attention).to(DEVICE)
    before = model.config._attn_implementation
    with torch_tpu.explain() as found:
        assert [each.generated_tokens for each in batched(model, prompts, 10, config)] == wanted
    assert model.config._attn_implementation == before
    return any("paged attention" in str(row) for row in found.tables()["kernels"].rows)


def test_llama_takes_paged_attention_by_itself(caplog):
    assert assert_batches_like_generate("llama")
    assert count("programs_in_parts") == count("padded_launches") == 0
    assert "torch_tpu" not in caplog.text


@pytest.mark.parametrize("replays", [None, False])
def test_the_model_is_replayed_with_its_newest_weights(replays):
    theirs, (prompt,), calls = model_of("llama"), prompts_of([5]), []
    model = copy.deepcopy(theirs).to(DEVICE)
    model.lm_head.register_forward_hook(lambda *_: calls.append(None))
    generation = GenerationConfig(max_new_tokens=10, eos_token_id=-1)
    for _ in range(2):
        found = model.generate_batch(
            [prompt], generation, settings(use_cuda_graph=replays), persistent_manager=True
        )
        assert [each.generated_tokens for each in found.values()] == [greedy(theirs, prompt, 10)]
        for each in (theirs, model):
            each.model.layers[0].mlp.up_proj.weight.detach().neg_()
    assert len(calls) > 20 if replays is False else len(calls) == 3  # two probes and one shape


def test_a_model_that_reads_its_values_is_not_replayed(caplog):
    theirs, (prompt,) = model_of("llama"), prompts_of([9])
    model = copy.deepcopy(theirs).to(DEVICE)
    model.lm_head.register_forward_hook(lambda _, __, y: y if y.isfinite().all() else y * 0)
    assert batched(model, [prompt])[0].generated_tokens == greedy(theirs, prompt, 10)
    assert "the model's Python runs for every batch" in caplog.text


def test_gpt2_with_a_cache_that_is_sized_for_it():
    assert assert_batches_like_generate("gpt2", config=settings(num_blocks=None))


def test_windows_and_soft_caps():
    assert assert_batches_like_generate("gemma2", "tpu_paged", "eager")


def test_requests_that_must_wait_for_pages():
    assert assert_batches_like_generate("llama", config=settings(num_blocks=9))


def test_heads_are_padded_for_the_kernel():
    on_strict("""
        from models.test_batching import *
        assert assert_batches_like_generate("llama")
    """)


def test_a_model_with_attention_of_its_own_keeps_the_mask():
    manager = (
        model_of("diffllama").to(DEVICE).init_continuous_batching(GenerationConfig(), settings())
    )
    assert manager.model.config._attn_implementation == "sdpa"
    with pytest.raises(ValueError, match="other keys and values than it caches"):
        batched(model_of("diffllama", "tpu_paged").to(DEVICE), [[1]])


def test_sampling_with_forks_and_log_probabilities():
    model, (prompt,) = model_of("llama"), prompts_of([11])
    config = settings(return_logprobs=True, per_request_processors=True, seed=0)
    sampling = {"do_sample": True, "top_k": 5, "top_p": 0.9, "num_return_sequences": 4}
    found = batched(copy.deepcopy(model).to(DEVICE), [prompt], 6, config, **sampling)
    assert len({tuple(each.generated_tokens) for each in found}) > 1
    for each in found:
        tokens = torch.tensor([prompt + each.generated_tokens])
        logits = model(tokens).logits[0, 10:-1].detach()
        logits = transformers.TopPLogitsWarper(0.9)(
            None, transformers.TopKLogitsWarper(5)(None, logits)
        )
        wanted = logits.log_softmax(1).gather(1, tokens[0, 11:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(each.logprobs), wanted, atol=1e-4, rtol=0)


def test_more_requests_than_tokens():
    model, config = model_of("llama").to(DEVICE), settings(num_blocks=120)
    found = batched(model, prompts_of([1] * 20), 2, config, do_sample=True, num_return_sequences=2)
    assert [len(each.generated_tokens) for each in found] == [2] * 40


def test_a_warm_manager_compiles_nothing_and_outlives_bad_requests():
    model, prompts = model_of("gpt2"), prompts_of([20, 64, 53, 9, 52, 2])
    generation = GenerationConfig(max_new_tokens=12, eos_token_id=-1)
    manager = copy.deepcopy(model).to(DEVICE).init_continuous_batching(generation, settings())
    manager.warmup()
    torch.tpu.reset_stats()
    manager.start()
    try:
        for i, prompt in enumerate(prompts):
            manager.add_request(prompt, str(i))
        manager.add_request([3], "cancelled", max_new_tokens=60, streaming=True)
        found = {}
        while len(found) < len(prompts):
            result = manager.get_result(timeout=60)
            if result.request_id == "cancelled":
                manager.cancel_request("cancelled")
            else:
                found[int(result.request_id)] = result
        assert count("compiles") == 0
        assert count("launches") <= manager.current_batch + 1
        with manager.pause(release_memory=True):
            pass
        manager.add_request(prompts[0], "again")
        assert next(manager.request_id_iter("again")).generated_tokens == found[0].generated_tokens
    finally:
        manager.stop()
    for i, prompt in enumerate(prompts):
        if len(prompt) + 12 > 64:
            assert "at most 64 tokens" in found[i].error
        else:
            assert found[i].generated_tokens == greedy(model, prompt, 12)


def test_a_manager_that_is_started_again():
    model, (prompt,) = model_of("llama"), prompts_of([9])
    generation = GenerationConfig(max_new_tokens=6, eos_token_id=-1)
    manager = copy.deepcopy(model).to(DEVICE).init_continuous_batching(generation, settings())
    for _ in range(2):
        manager.start()
        manager.add_request(prompt)
        result = manager.get_result(timeout=60)
        manager.stop()
        assert result.generated_tokens == greedy(model, prompt, 6)
        assert manager.model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_request_that_is_cancelled_in_flight_leaves_nothing_behind(steps):
    model, prompts = model_of("llama"), prompts_of([15, 6, 9])
    generation = GenerationConfig(max_new_tokens=6, eos_token_id=-1)
    manager = copy.deepcopy(model).to(DEVICE).init_continuous_batching(generation, settings())
    manager.batch_processor = processor = manager._get_batch_processor()
    manager.current_batch = 0
    manager.add_request(prompts[0], "twice")
    manager.add_request(prompts[1], "other")
    for step in range(14):
        if step == steps:
            manager.cancel_request("twice")
        if step == steps + 1:
            manager.add_request(prompts[2], "twice")
        manager._generation_loop_body(processor, bootstrapping=step == 0)
    found = {x.request_id: x.generated_tokens for x in manager.output_router.output_queue.queue}
    assert found == {"other": greedy(model, prompts[1], 6), "twice": greedy(model, prompts[2], 6)}


def test_bfloat16():
    model, prompts = model_of("llama").bfloat16(), prompts_of([30, 4])
    found = batched(copy.deepcopy(model).to(DEVICE), prompts, 6)
    for prompt, each in zip(prompts, found, strict=True):
        logits = model(torch.tensor([prompt + each.generated_tokens])).logits[0, -7:-1].float()
        chosen = logits.gather(1, torch.tensor(each.generated_tokens)[:, None])[:, 0]
        assert (logits.amax(1) - chosen).max() <= 2**-5 * logits.abs().max()


@pytest.mark.parametrize("stop", [None, 1, 4])
def test_generate_stops_and_streams_as_on_the_cpu(stop):
    class Streamed(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append(None)

    model, (prompt,) = model_of("llama"), prompts_of([5])
    last = None if stop is None else greedy(model, prompt, stop)[-1]
    results = []
    for device in ("cpu", DEVICE):
        streamed, options = Streamed(), {"return_dict_in_generate": True, "output_scores": True}
        made = model.to(device).generate(
            torch.tensor([prompt]).to(device),
            max_new_tokens=7,
            eos_token_id=last,
            streamer=streamed,
            **options,
        )
        results.append(
            (made.sequences.tolist(), len(made.scores), made.cache.get_seq_length(), streamed)
        )
    assert results[0] == results[1]
