"""The configs of models that people deploy, for checkpoints of random weights."""

from typing import Any

_KEYS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
    "tie_word_embeddings",
    "max_position_embeddings",
)


def _shape(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    return {"model_type": model_type, **dict(zip(_KEYS, sizes, strict=True)), **others}


SHAPES = {
    "qwen2.5-0.5b": _shape("qwen2", 896, 24, 14, 2, 4864, 151_936, True, 32_768),
    "qwen2.5-7b": _shape("qwen2", 3584, 28, 28, 4, 18_944, 152_064, False, 4096),
    "olmoe-1b-7b": _shape("olmoe", 2048, 16, 16, 16, 1024, 50_304, False, 4096)
    | {"num_experts": 64, "num_experts_per_tok": 8},
    "qwen3-30b-a3b": _shape("qwen3_moe", 2048, 48, 32, 4, 6144, 151_936, False, 40_960)
    | {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 768, "norm_topk_prob": True},
    "qwen3.5-2b": _shape("qwen3_5_text", 2048, 24, 8, 2, 6144, 248_320, True, 262_144)
    | {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "lfm2-1.2b": _shape("lfm2", 2048, 16, 32, 8, 12_288, 65_536, True, 128_000)
    | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "gemma-4-e2b": _shape("gemma4_text", 1536, 35, 8, 1, 6144, 262_144, True, 131_072)
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
    | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0},
    "gpt-oss-20b": _shape("gpt_oss", 2880, 24, 64, 8, 2880, 201_088, False, 131_072)
    | {"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
}
