"""The architectures, and how each is made small."""

import re
from typing import NamedTuple

import torch
import transformers

VOCABULARY, WIDTH, TOKENS, PIXELS = 128, 32, 12, 32

#: A setting of a configuration whose whole name matches takes the value.
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size|d_model|n_embd|dim|emb_dim|embedding_size|word_embed_proj_dim": WIDTH,
    "projection_dim|pooler_hidden_size|output_hidden_size": WIDTH,
    r"(\w+_)?intermediate_size|(\w+_)?ffn_dim|d_ff|hidden_dim": 2 * WIDTH,
    "num_hidden_layers|n_layers?|num_layers|num_decoder_layers|(en|de)coder_layers": 2,
    "(num|encoder|decoder)_attention_heads|n_heads?|num_heads": 4,
    "num_key_value_heads": 2,
    "head_dim|d_kv": WIDTH // 4,
    "num_experts|num_local_experts|n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings|n_positions|max_target_positions": 64,
    "sliding_window": 8,
    "image_size": PIXELS,
    "patch_size": 8,
    "pad_token_id|decoder_start_token_id": 0,
    "(bos|cls)_token_id": 1,
    "(eos|sep)_token_id": 2,
    # The device draws other numbers than the CPU.
    r"\w*(dropout|pdrop|drop_path|drop_connect|drop_rate|layerdrop|jitter_noise)\w*": 0,
    "apply_spec_augment": False,
}


def _text():
    ids = torch.randint(3, VOCABULARY, (2, TOKENS))
    mask = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - 3]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _images(*sizes):
    return {"pixel_values": torch.randn(sizes or (2, 3, PIXELS, PIXELS))}


def _labels(*sizes):
    return {"labels": torch.randint(3, 20, sizes) if sizes[1:] else torch.arange(*sizes) % 2}


class Task(NamedTuple):
    domain: str
    #: The name of a class of `transformers` or `diffusers`, if the entry's name is not that.
    model: str | None
    inputs: object


CAUSAL = Task("text", "AutoModelForCausalLM", _text)
MASKED = Task("text", "AutoModelForMaskedLM", _text)
SEQ2SEQ = Task("text", "AutoModelForSeq2SeqLM", _text)
CLASSES = Task("vision", "AutoModelForImageClassification", lambda: _images() | _labels(2))
# Batch norm over a handful of values magnifies rounding, so deep pyramids get more pixels.
PYRAMID = CLASSES._replace(inputs=lambda: _images(4, 3, 64, 64) | _labels(4))
FEATURES = Task("vision", "AutoModel", _images)
VIDEO = Task("vision", "AutoModel", lambda: _images(2, 4, 3, PIXELS, PIXELS))
CTC = Task(
    "audio", "AutoModelForCTC", lambda: {"input_values": torch.randn(2, 400)} | _labels(2, 4)
)
SPECTROGRAM = Task("audio", "AutoModel", lambda: {"input_values": torch.randn(2, 32, 32)})


def _speech(*sizes):
    def inputs():
        return {"input_features": torch.randn(sizes)} | _labels(2, 6)

    return Task("audio", "AutoModelForSpeechSeq2Seq", inputs)


def _denoising(first, **conditions):
    def inputs():
        noisy = {first: torch.randn(2, 4, 8, 8), "timestep": torch.tensor([10, 500])}
        return noisy | {name: make() for name, make in conditions.items()}

    return Task("diffusion", None, inputs)


def _each(task, names, **settings):
    return dict.fromkeys(names.split(), (task, settings))


_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 2], "num_stages": 2}
_WAVES = {
    "conv_dim": [8, 8],
    "conv_stride": [5, 2],
    "conv_kernel": [10, 3],
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}

#: Each name's task, and the settings that SMALL does not give it.
ARCHITECTURES = {
    **_each(CAUSAL, "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo2 granite"),
    **_each(CAUSAL, "gpt2 gpt_neox opt bloom falcon mpt stablelm starcoder2 cohere"),
    **_each(CAUSAL, "gptj", rotary_dim=4),
    **_each(CAUSAL, "mixtral qwen2_moe qwen3_moe olmoe"),
    **_each(CAUSAL, "mamba falcon_mamba", state_size=4),
    **_each(CAUSAL, "mamba2", state_size=4, n_groups=1, head_dim=16, chunk_size=4),
    **_each(MASKED, "bert roberta distilbert albert electra deberta-v2 mpnet modernbert"),
    **_each(SEQ2SEQ, "t5 mt5 bart pegasus marian", decoder_start_token_id=0),
    **_each(CLASSES, "vit beit dinov2 vit_msn data2vec-vision ijepa"),
    **_each(
        CLASSES,
        "swin swinv2",
        embed_dim=8,
        depths=[2, 1],
        num_heads=[2, 2],
        patch_size=4,
        window_size=4,
    ),
    **_each(CLASSES, "focalnet", embed_dim=8, patch_size=4, **_STAGES),
    **_each(CLASSES, "convnext convnextv2", patch_size=4, **_STAGES),
    **_each(PYRAMID, "resnet", **_STAGES),
    **_each(PYRAMID, "regnet", groups_width=4, **_STAGES),
    **_each(PYRAMID, "bit", num_groups=2, **_STAGES | {"hidden_sizes": [32, 64]}),
    **_each(
        PYRAMID,
        "efficientnet",
        width_coefficient=0.25,
        depth_coefficient=1.0,
        kernel_sizes=[3, 5],
        in_channels=[32, 16],
        out_channels=[16, 24],
        strides=[1, 2],
        num_block_repeats=[1, 1],
        expand_ratios=[1, 6],
        hidden_dim=320,
        initializer_range=1.0,
    ),
    **_each(PYRAMID, "poolformer", num_encoder_blocks=2, **_STAGES),
    **_each(
        PYRAMID,
        "segformer",
        num_encoder_blocks=2,
        num_attention_heads=[1, 2],
        sr_ratios=[4, 2],
        **_STAGES,
    ),
    **_each(FEATURES, "deit clip_vision_model siglip_vision_model"),
    **_each(FEATURES, "yolos", image_size=[64, 48], num_detection_tokens=4),
    **_each(VIDEO, "videomae timesformer", num_frames=4),
    **_each(CTC, "wav2vec2 hubert wavlm unispeech-sat", **_WAVES),
    **_each(CTC, "wav2vec2-conformer", conv_depthwise_kernel_size=5, **_WAVES),
    **_each(SPECTROGRAM, "audio-spectrogram-transformer", max_length=32, num_mel_bins=32),
    **_each(_speech(2, 16, 40), "whisper", num_mel_bins=16, max_source_positions=20),
    **_each(_speech(2, 40, 16), "speech_to_text", input_feat_per_channel=16, conv_channels=16),
    **_each(
        _denoising("sample", encoder_hidden_states=lambda: torch.randn(2, 6, 16)),
        "UNet2DConditionModel",
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=4,
    ),
    **_each(
        _denoising("hidden_states", class_labels=lambda: torch.tensor([3, 7])),
        "DiTTransformer2DModel",
        num_attention_heads=2,
        attention_head_dim=16,
        num_layers=2,
        sample_size=8,
        num_embeds_ada_norm=10,
    ),
}


def _model(name, task, settings):
    if task.model is None:
        import diffusers

        return getattr(diffusers, name)(**settings).eval()
    small = {
        key: value if default is None else type(default)(value)
        for key, default in transformers.AutoConfig.for_model(name).to_dict().items()
        for pattern, value in SMALL.items()
        if re.fullmatch(pattern, key) and not isinstance(default, list | tuple)
    }
    config = transformers.AutoConfig.for_model(name, **small | settings)
    return getattr(transformers, task.model).from_config(config).train()


def build(name):
    """A model with random weights and no randomness in its forward pass, and its inputs."""
    task, settings = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = _model(name, task, settings)
    # Initial biases and gates of zero, and tiny weights, would hide whole branches.
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
    return model, task.inputs()
