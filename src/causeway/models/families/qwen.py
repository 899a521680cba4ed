"""Qwen2 gives queries, keys and values a bias. Qwen3 normalises queries and keys instead."""

from dataclasses import replace

from causeway.models.families.llama import Decoder, Mixture
from causeway.models.program import Program
from causeway.models.settings import Settings


def _qwen(settings: Settings) -> Decoder:
    settings.assume(vocab_size=151_936, intermediate_size=22_016, num_key_value_heads=32)
    settings.assume(max_position_embeddings=32_768, sliding_window=4096, max_window_layers=28)
    decoder = Decoder.read(settings)
    window = settings.get("sliding_window")
    first = settings.number("max_window_layers", 0)
    decoder.slide(
        settings,
        window if settings.get("use_sliding_window") else None,
        [layer >= first for layer in range(decoder.shape.layers)],
    )
    return decoder


def qwen2(settings: Settings) -> Program:
    decoder = _qwen(settings)
    decoder.qkv_bias = True
    return decoder.program()


def qwen3(settings: Settings) -> Program:
    settings.assume(head_dim=128)
    decoder = _qwen(settings)
    decoder.head_norms = True
    decoder.qkv_bias = decoder.out_bias = bool(settings.get("attention_bias"))
    return decoder.program()


def qwen3_moe(settings: Settings) -> Program:
    settings.assume(hidden_size=2048, num_hidden_layers=24, num_key_value_heads=4)
    settings.assume(moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8)
    settings.require("decoder_sparse_step", 1)
    settings.require("mlp_only_layers", [])
    settings.require("use_sliding_window", False)
    decoder = _qwen(settings)
    decoder.shape = replace(decoder.shape, inner=settings.size("moe_intermediate_size"))
    decoder.head_norms = True
    decoder.qkv_bias = decoder.out_bias = bool(settings.get("attention_bias"))
    decoder.mixture = Mixture.read(settings, bool(settings.get("norm_topk_prob")))
    return decoder.program()
