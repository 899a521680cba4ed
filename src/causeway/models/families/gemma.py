"""Gemma 2 and 3 (text): norms on both sides of each branch, and local layers among global ones."""

from causeway.models.families.llama import Decoder
from causeway.models.program import Program
from causeway.models.rope import ORIGINAL, make_rope
from causeway.models.settings import Settings


def _gemma(settings: Settings, period: int) -> Decoder:
    """Every `period`-th layer sees the whole text."""
    settings.assume(hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, head_dim=256)
    settings.assume(num_attention_heads=8, num_key_value_heads=4, query_pre_attn_scalar=256)
    settings.assume(hidden_activation="gelu_pytorch_tanh", sliding_window=4096)
    settings.assume(tie_word_embeddings=True)
    settings.get("sliding_window_size")  # a copy of sliding_window that transformers never reads
    decoder = Decoder.read(settings, "hidden_activation")
    local = [(layer + 1) % period != 0 for layer in range(decoder.shape.layers)]
    decoder.slide(settings, settings.get("sliding_window"), local)
    decoder.qkv_bias = decoder.out_bias = bool(settings.get("attention_bias"))
    decoder.branch_norms = True
    decoder.norm_offset = 1.0
    decoder.embedding_scale = decoder.shape.width**0.5
    decoder.attention_scale = settings.number("query_pre_attn_scalar") ** -0.5
    decoder.logit_cap = settings.number("final_logit_softcapping", 0)
    return decoder


def gemma2(settings: Settings) -> Program:
    settings.assume(vocab_size=256_000, max_position_embeddings=8192)
    settings.assume(final_logit_softcapping=30.0, attn_logit_softcapping=50.0)
    decoder = _gemma(settings, period=2)
    decoder.attention_cap = settings.number("attn_logit_softcapping", 0)
    return decoder.program()


def gemma3(settings: Settings) -> Program:
    settings.assume(vocab_size=262_208, max_position_embeddings=131_072)
    settings.assume(rope_theta=1e6, rope_local_base_freq=1e4)
    settings.require(ORIGINAL, None)  # transformers reads it for some spellings of RoPE only
    decoder = _gemma(settings, period=settings.size("sliding_window_pattern", 6))
    decoder.head_norms = True
    local = make_rope(settings.number("rope_local_base_freq"), None, decoder.shape)
    layers = zip(decoder.ropes, decoder.windows, strict=True)
    decoder.ropes = [local if window else rope for rope, window in layers]
    return decoder.program()
