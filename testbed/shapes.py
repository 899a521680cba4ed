"""The configs of models that people deploy, for checkpoints of random weights."""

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
SHAPES = {
    "qwen2.5-0.5b": dict(zip(_KEYS, (896, 24, 14, 2, 4864, 151_936, True, 32_768), strict=True)),
    "qwen2.5-7b": dict(zip(_KEYS, (3584, 28, 28, 4, 18_944, 152_064, False, 4096), strict=True)),
    "olmoe-1b-7b": dict(zip(_KEYS, (2048, 16, 16, 16, 1024, 50_304, False, 4096), strict=True))
    | {"model_type": "olmoe", "num_experts": 64, "num_experts_per_tok": 8},
}
