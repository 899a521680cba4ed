"""A tiny checkpoint for each family, kind of RoPE and stored dtype."""

from tests.support.oracle import AWKWARD, VOCABULARY, build

_ORIGINAL = {"original_max_position_embeddings": 160}
_LINEAR = {"rope_type": "linear", "factor": 3.0}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, **_ORIGINAL}
_LONG = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2, 3],
    "long_factor": [1.5, 2, 3, 5, 8, 13],
}
_PHI = {"hidden_size": 96, "head_dim": 16, "partial_rotary_factor": 0.75}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 50}
_GPT2 = {"n_embd": 90, "n_head": 5, "n_layer": 2, "n_positions": 640}
_SPARSE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_LFM2_MOE = _SPARSE | {"layer_types": ["full_attention", "conv"], "num_dense_layers": 1}
_SHARED_EXPERT = _SPARSE | {"shared_expert_intermediate_size": 50}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 22,
    "linear_value_head_dim": 18,
}
_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 45,
    "global_head_dim": 40,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": VOCABULARY,
}
_GEMMA4_SMALL = {
    "num_hidden_layers": 4,
    "layer_types": _GEMMA4["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "num_key_value_heads": 1,
    "global_head_dim": 512,
}
_GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}

CASES = {
    "llama": ("llama", {"stored": "bfloat16", "rope_theta": 500.0, "tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama-shards": ("llama", {"stored": "float16", "shard_size": "100KB", "head_dim": 80}),
    "rope-linear": ("llama", {"rope_scaling": _LINEAR}),
    "rope-llama3": ("llama", {"rope_scaling": _LLAMA3 | _ORIGINAL}),
    "rope-yarn": ("qwen2", {"rope_scaling": _YARN}),
    "rope-yarn-tuned": (
        "llama",
        {"rope_scaling": _YARN | {"attention_factor": 1.3, "beta_fast": 8.0}},
    ),
    "mistral": ("mistral", {"stored": "bfloat16", "sliding_window": 45}),
    "qwen2": ("qwen2", {"stored": "bfloat16", "sliding_window": 20, "use_sliding_window": False}),
    "qwen3": ("qwen3", {"stored": "float16", "num_key_value_heads": 1}),
    "gemma2": ("gemma2", {"sliding_window": 45, "attn_logit_softcapping": 0.5}),
    "gemma3": (
        "gemma3_text",
        {"sliding_window": 45, "sliding_window_pattern": 2, "rope_scaling": _LINEAR},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "rope-attn-factor": ("qwen2", {"rope_scaling": _YARN | {"attn_factor": 0.87}}),
    "phi3": ("phi3", {"stored": "bfloat16", "sliding_window": 45}),
    "phi4-mini": ("phi3", _PHI | _ORIGINAL | {"rope_scaling": _LONG}),
    "granite": ("granite", _GRANITE | {"logits_scaling": 2.0}),
    "olmo2": ("olmo2", {}),
    "mixtral": ("mixtral", _EXPERTS | {"num_local_experts": 4}),
    "qwen3-moe": (
        "qwen3_moe",
        _EXPERTS | {"num_experts": 5, "moe_intermediate_size": 40, "norm_topk_prob": True},
    ),
    "olmoe": ("olmoe", _EXPERTS | {"num_experts": 35, "hidden_size": 132}),
    "lfm2": ("lfm2", {"stored": "bfloat16", "full_attn_idxs": [1], "block_multiple_of": 26}),
    "lfm2-moe": ("lfm2_moe", _LFM2_MOE | {"conv_bias": True, "routed_scaling_factor": 1.5}),
    "qwen3.5": ("qwen3_5_text", _DELTA | {"stored": "bfloat16"}),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA | _SHARED_EXPERT),
    "qwen3-next": ("qwen3_next", _DELTA | _SHARED_EXPERT | {"linear_value_head_dim": 40}),
    "gemma4": ("gemma4_text", _GEMMA4 | _GEMMA4_SMALL | {"stored": "bfloat16"}),
    "gemma4-moe": ("gemma4_text", _GEMMA4 | _GEMMA4_MOE),
    "gpt-oss": ("gpt_oss", _EXPERTS | {"num_local_experts": 5, "sliding_window": 45}),
    "gpt2": ("gpt2", _GPT2),
    "gpt2-scaled": (
        "gpt2",
        _GPT2 | {"stored": "bfloat16", "scale_attn_by_inverse_layer_idx": True},
    ),
}


def build_case(folder, name):
    family, config = CASES[name]
    return build(folder, family, **({} if family == "gpt2" else AWKWARD) | config)
