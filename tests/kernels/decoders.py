"""Tiny language models of three families, built from their configs."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
FAMILIES = {
    "llama": {"intermediate_size": 16, "num_key_value_heads": 2},  # rotary positions and grouped keys
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},  # learned positions, and a scale for each layer
    "gpt_neox": {"intermediate_size": 16},  # partly rotary, with attention and MLP side by side
}


def decoder(family, **options):
    torch.manual_seed(0)
    # As usually initialised, attention is even and has little effect.
    settings = SIZES | {"initializer_range": 0.5, "bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(family, **settings | FAMILIES.get(family, {}) | options)
    return AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()
