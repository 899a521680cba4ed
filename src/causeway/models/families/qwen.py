"""Qwen2 gives queries, keys and values a bias. Qwen3 normalises queries and keys instead."""

from dataclasses import replace

from causeway.models.blocks import Attention, GatedMlp, Mixture
from causeway.models.decoder import Decoder
from causeway.models.program import Program
from causeway.models.settings import Settings


def _decoder(settings: Settings) -> Decoder:
    settings.assume(vocab_size=151_936, intermediate_size=22_016, num_key_value_heads=32)
    settings.assume(max_position_embeddings=32_768, sliding_window=4096, max_window_layers=28)
    return Decoder.read(settings)


def _stack(
    settings: Settings, decoder: Decoder, attention: Attention, mlp: GatedMlp | Mixture
) -> Program:
    window = settings.get("sliding_window")
    first = settings.number("max_window_layers", 0)
    sliding = [layer >= first for layer in range(decoder.layers)]
    mixers = attention.by_layer(
        settings, window if settings.get("use_sliding_window") else None, sliding
    )
    return decoder.program((mixer, mlp) for mixer in mixers)


def qwen2(settings: Settings) -> Program:
    decoder = _decoder(settings)
    attention = Attention.read(settings, decoder, qkv_bias=True)
    return _stack(settings, decoder, attention, GatedMlp.read(settings))


def qwen3(settings: Settings) -> Program:
    settings.assume(head_dim=128)
    decoder = _decoder(settings)
    attention = Attention.read(settings, decoder, qk_norm="each head").biased(settings)
    return _stack(settings, decoder, attention, GatedMlp.read(settings))


def qwen3_moe(settings: Settings) -> Program:
    settings.assume(hidden_size=2048, num_hidden_layers=24, num_key_value_heads=4)
    settings.assume(moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8)
    settings.require("decoder_sparse_step", 1)
    settings.require("mlp_only_layers", [])
    settings.require("use_sliding_window", False)
    decoder = _decoder(settings)
    attention = Attention.read(settings, decoder, qk_norm="each head").biased(settings)
    expert = replace(GatedMlp.read(settings), inner=settings.size("moe_intermediate_size"))
    return _stack(settings, decoder, attention, Mixture.read(settings, expert))
