"""The model that the training libraries are tested on."""

import torch
import transformers

DROPOUTS = ["resid_pdrop", "embd_pdrop", "attn_pdrop"]


def language_model(dropout):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(**sizes, **tokens, **dict.fromkeys(DROPOUTS, dropout))
    return transformers.GPT2LMHeadModel(config)


def weights(model):
    return {name: p.detach().cpu() for name, p in model.named_parameters() if p.requires_grad}
