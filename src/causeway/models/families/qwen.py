"""Qwen2 gives queries, keys and values a bias. Qwen3 normalises queries and keys instead."""

from causeway.models.families.llama import Decoder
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
