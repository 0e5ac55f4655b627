"""Tiny random models of every family of transformers, and inputs for them."""

import inspect
import re

import torch

MOST_PARAMETERS = 6_000_000
_HEADS = "CAUSAL_LM SEQ_TO_SEQ_CAUSAL_LM IMAGE_TEXT_TO_TEXT MASKED_LM IMAGE_CLASSIFICATION"
# The most that a field of a config may be, by a pattern for its name. The first that fits counts.
_LIMITS = {
    "vocab_size": 128,
    "num_key_value_heads|num_kv_heads|(attention|num|n)_heads?$": 2,
    "head_dim$|^d_kv|lora_rank": 16,
    "experts_per_tok|moe_topk|moe_k$|top_k_experts": 2,
    "^n_group$|topk_group|first_k_dense": 1,
    "num_(local_)?experts|routed_experts": 4,
    "(num|n)_(hidden_|decoder_|encoder_)?layers?$|(en|de)coder_layers$|^depth$": 2,
    "hidden_size$|^d_model|^n_embd|embed(ding)?_(dim|size)$": 32,
    "^(hidden_|emb_)?dim$|projection_dim": 32,
    "intermediate_size|ffn_(dim|hidden_size)|^d_ff|^dff|^d_inner|^n_inner|mlp_dim": 48,
    "max_position_embeddings|^n_positions": 128,
}


def names():
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    return sorted(MODEL_MAPPING_NAMES)


def tiny(family):
    """Its class, with a head if it has a common one, and a config. None if those build no model."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    tables = [getattr(auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS.split()]
    name = next(each[family] for each in (*tables, auto.MODEL_MAPPING_NAMES) if family in each)
    try:
        kind = getattr(transformers, name if isinstance(name, str) else name[0])
        config = kind.config_class()
        _shrink(config)
        with torch.device("meta"):
            size = kind._from_config(config).num_parameters()
    except Exception:
        return None
    return (kind, config) if size <= MOST_PARAMETERS else None


def _shrink(config):
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in list(vars(config).items()):
        if hasattr(value, "sub_configs"):
            _shrink(value)
        elif type(value) is int and re.search("token_(id|index)$", key):
            vars(config)[key] = value if value < 128 else 100 + value % 28
        elif type(value) is int:
            limits = (most for pattern, most in _LIMITS.items() if re.search(pattern, key))
            vars(config)[key] = min(value, next(limits, value))
        elif isinstance(value, list) and len(value) == layers and re.search("layer|block", key):
            vars(config)[key] = [value[0], value[-1]]
    if getattr(config, "stage_names", None) and (layers or 0) > 2:  # Of a backbone.
        config.stage_names = config.stage_names[:3]
        config._out_features, config._out_indices = config.stage_names[-1:], [2]


def inputs(model):
    generator, config = torch.Generator().manual_seed(0), model.config
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 64)
        shape = 2, getattr(config, "num_channels", 3), *([side] * 2 if type(side) is int else side)
        return {"pixel_values": torch.randn(shape, generator=generator)}
    if model.main_input_name == "input_values":
        return {"input_values": torch.randn(2, 2000, generator=generator)}
    tokens = torch.randint(3, 20, (2, 8), generator=generator)
    found = {"input_ids": tokens}
    if model.main_input_name == "input_features":
        shape = 2, config.num_mel_bins, 2 * config.max_source_positions
        found = {"input_features": torch.randn(shape, generator=generator)}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        found["decoder_input_ids"] = tokens
    return found
