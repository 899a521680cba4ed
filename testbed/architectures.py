"""Any architecture of transformers, shrunk to a tiny random checkpoint that keeps its structure.

Sizes are found by their names in the default config. Windows and other lengths are made shorter
than the test prompts, so that whatever happens only in long texts happens there too.
"""

import copy
import inspect
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from testbed import tokenizers

CAUSAL = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 331
LAYERS = "num_hidden_layers|n_layers?|num_layers|num_blocks|(num_)?(de|en)coder_layers|depth"
# The first pattern that matches a key gives its value, unless the default is smaller.
_SIZES = {
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r".*max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions": 640,
    r"qk_head_dim": 24,
    r"qk_rope_head_dim|rotary_dim|hidden_size_per_layer_input|.*_rank|hc_lowrank": 8,
    r".*head_?dim|.*d_head|kv_channels|attention_head_size|d_kv|.*state_size|mamba_d_state": 16,
    r"query_pre_attn_scalar|.*chunk_size|index_topk|indexer_budget|floor_scale|rel_extent": 16,
    r"log_scaling_n_floor": 16,
    r".*(window|window_size|window_len)": 24,
    r".*(key_value|kv|key)_heads|num_query_groups": 2,
    r"index(er)?_n_heads": 32,  # with few, their scores tie
    r"mamba_n_heads": 8,
    r".*heads?": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|zero_expert_num": 2,
    r".*(num|n)_(local_|routed_)?experts": 4,
    r"n_groups?|num_expert_group|topk_group|first_k_dense_replace": 1,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim": 96,
    r".*hidden_size(_global)?|adapter_in_dim|d_model|n_embd": 64,
    r".*emb(ed|edding)?_(dim|size)|lru_width|word_embed_proj_dim": 64,
    r"encoder_hash_byte_group_vocab|ngram_vocab_size_base": 8,
    r"split_ngram_parts|make_ngram_vocab_size_divisible_by": 8,
}
_UNSET = "head_dim|num_key_value_heads|n_routed_experts|num_experts_per_tok"
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_CONVOLVED = {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}
_SHARED = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_SHARED |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_INDEXER = {"indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 16, "indexer_compress_ratio": 4, "ple_layer_ids": [1]}
# By a pattern of model types: what the rules get wrong, and features that are off by default.
_CHANGES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 2, "n_output_layers": 2, "n_recurrent_layers": 4},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n.*": _SHARED | {"intermediate_size": 96, "activation_sparsity_pattern": [0.9, 0.0] * 2},
    "gemma4(_text)?": _SHARED | {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [4], "index_num_heads": 2, "index_num_local_tokens": 8},
    "lfm2(_moe)?": _CONVOLVED,
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "qwen4.*": {"indexer_n_heads": 32},
    "qwen4_exp.*": _INDEXER | {"eos_token_id": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba2?": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba": {"layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
}


def _shrunk(config: Any) -> dict[str, Any]:
    """Return the keyword arguments for a small config of the same class."""
    accepted = [*inspect.signature(type(config).__init__).parameters]
    accepted += config.attribute_map.values()
    values = {key: vars(config)[key] for key in accepted if key in vars(config)}
    depth = next((v for k, v in values.items() if re.fullmatch(LAYERS, k) and v), 0)
    per_layer = [v for v in values.values() if isinstance(v, list) and len(v) == depth]
    kinds = [list(map(str, one)) for one in per_layer if len(set(map(str, one))) <= 3]
    kept = max([2, *(one.index(kind) + 1 for one in kinds for kind in one)])
    small = {}
    for key, value in values.items():
        size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PretrainedConfig):
            small[key] = _shrunk(value) | {"model_type": value.model_type}
        elif re.fullmatch(LAYERS, key) and value:
            small[key] = kept
        elif any(value is one for one in per_layer):
            small[key] = value[:kept]
        elif size and (type(value) is int or (value is None and re.fullmatch(_UNSET, key))):
            small[key] = size if value is None else min(value, size)
        elif type(value) is int and re.search("token_(id|index)$", key) and value >= VOCABULARY:
            small[key] = VOCABULARY - 1 - len(small) % 25
        elif key == "is_decoder":
            small[key] = True
    if small.get("qk_rope_head_dim"):  # latent attention
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small


def shrunk_config(model_type: str, **changes: Any) -> Any:
    small = _shrunk(transformers.AutoConfig.for_model(model_type))
    for pattern, more in (*_CHANGES.items(), (".*", changes)):
        if re.fullmatch(pattern, model_type):
            (small.get("text_config") or small).update(copy.deepcopy(more))
    return transformers.AutoConfig.for_model(model_type, **small)


def save_random(model: Any, folder: Path, dtype: torch.dtype = torch.float32) -> Path:
    """Move every weight from its initial value, so that biases and norms matter too."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(
                torch.randn_like(parameter) * 0.1 if parameter.is_floating_point() else 0
            )
    model.to(dtype).save_pretrained(folder)
    transformers.GenerationConfig().save_pretrained(folder)  # its own is for the whole vocabulary
    return tokenizers.save(tokenizers.byte_level(), folder)


def build(
    folder: Path, model_type: str, dtype: torch.dtype = torch.float32, **changes: Any
) -> Path:
    config = shrunk_config(model_type, **changes)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if kind.config_class is not type(config):  # it is only the text part of what is released
        kind = whole or kind
    with torch.device("meta"):
        size = kind._from_config(config).num_parameters()
    if size > 50e6:
        raise ValueError(f"it still has {size} weights")
    torch.manual_seed(0)
    return save_random(kind._from_config(config), folder, dtype)
