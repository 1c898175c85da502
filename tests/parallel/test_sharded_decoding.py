"""Tensor parallel decoding with `transformers`, on a slice of the strict plugin."""

import torch
import transformers
from hosts import HOSTS
from jobs import script, torchrun
from support import finish_script


def test_one_launch_a_token(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "vocab_size": 96}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes, **heads, eos_token_id=None, initializer_range=0.3)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path / "model")
    prompt = [5, 17, 3, 80, 41]
    wanted = model.generate(torch.tensor([prompt]), max_new_tokens=40)[0, 5:].tolist()
    source = f"""
        import transformers
        model = transformers.AutoModelForCausalLM.from_pretrained(
            {str(tmp_path / "model")!r}, tp_plan="auto"
        )
        assert model.model.layers[0].mlp.up_proj.weight.to_local().shape == (24, 64)

        def generate(tokens):
            generation = transformers.GenerationConfig(max_new_tokens=tokens, eos_token_id=-1)
            settings = transformers.ContinuousBatchingConfig(num_blocks=4, page_size=32)
            torch.tpu.reset_stats()
            found = model.generate_batch([{prompt}], generation, settings, progress_bar=False)
            assert [each.generated_tokens for each in found.values()] == [{wanted}[:tokens]]
            return torch.tpu.stats()

        _, short, long = map(generate, (2, 20, 40))
        for name, more in [("launches", 20), ("compiles", 0), ("unfused_collectives", 0)]:
            assert long[name] - short[name] == more, (name, short, long)

        def generate(tokens, **options):
            torch.tpu.reset_stats()
            given = torch.tensor([{prompt}]).to(model.device)
            made = model.generate(given, max_new_tokens=tokens, **options)
            assert made[0, 5:].tolist() == {wanted}[:tokens]
            return torch.tpu.stats()

        first, long, short = map(generate, (40, 40, 20))
        assert first["compiles"] < 40 and first["padded_launches"] > 30, first
        for name, more in [("launches", 20), ("unfused_collectives", 0)]:
            assert long[name] - short[name] == more, (name, short, long)

        class Reader(transformers.generation.BaseStreamer):
            put = end = lambda *_: None

        # Ranks may differ after a token's last collective, and before it.
        streamed = generate(20, streamer=Reader() if dist.get_rank() == 0 else None)
        assert streamed["unfused_collectives"] == 0, streamed
        if dist.get_rank() == 1:
            layer = model.model.layers[1]
            layer.register_forward_hook(lambda _m, _x, y: (y.sum().item(), None)[1])
        generate(6)
        dist.destroy_process_group()
    """
    finish_script(torchrun(4, script(tmp_path, source), **HOSTS["vm"].environment(tmp_path)))
