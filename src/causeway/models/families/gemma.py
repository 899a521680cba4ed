"""Gemma 2 and 3 (text): norms on both sides of each branch, and local layers among global ones."""

from dataclasses import replace

from causeway.models.blocks import Attention, GatedMlp
from causeway.models.decoder import Decoder, Norms
from causeway.models.program import Program
from causeway.models.rope import ORIGINAL, make_rope
from causeway.models.settings import Settings

SANDWICH = (
    Norms("input_layernorm", "post_attention_layernorm"),
    Norms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)


def _gemma(settings: Settings, period: int) -> tuple[Decoder, list[Attention], GatedMlp]:
    """Every `period`-th layer sees the whole text."""
    settings.assume(hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, head_dim=256)
    settings.assume(num_attention_heads=8, num_key_value_heads=4, query_pre_attn_scalar=256)
    settings.assume(hidden_activation="gelu_pytorch_tanh", sliding_window=4096)
    settings.assume(tie_word_embeddings=True)
    settings.get("sliding_window_size")  # a copy of sliding_window that transformers never reads
    decoder = Decoder.read(
        settings,
        norms=SANDWICH,
        norm_offset=1.0,
        embedding_scale=settings.size("hidden_size") ** 0.5,
        logit_cap=settings.number("final_logit_softcapping", 0),
    )
    scale = settings.number("query_pre_attn_scalar") ** -0.5
    attention = Attention.read(settings, decoder, scale=scale).biased(settings)
    local = [(layer + 1) % period != 0 for layer in range(decoder.layers)]
    mixers = attention.by_layer(settings, settings.get("sliding_window"), local)
    return decoder, mixers, GatedMlp.read(settings, "hidden_activation")


def gemma2(settings: Settings) -> Program:
    settings.assume(vocab_size=256_000, max_position_embeddings=8192)
    settings.assume(final_logit_softcapping=30.0, attn_logit_softcapping=50.0)
    decoder, mixers, mlp = _gemma(settings, period=2)
    cap = settings.number("attn_logit_softcapping", 0)
    return decoder.program((replace(mixer, cap=cap), mlp) for mixer in mixers)


def gemma3(settings: Settings) -> Program:
    settings.assume(vocab_size=262_208, max_position_embeddings=131_072)
    settings.assume(rope_theta=1e6, rope_local_base_freq=1e4)
    settings.require(ORIGINAL, None)  # transformers reads it for some spellings of RoPE only
    decoder, mixers, mlp = _gemma(settings, period=settings.size("sliding_window_pattern", 6))
    local = make_rope(settings.number("rope_local_base_freq"), mixers[0].head_size)
    return decoder.program(
        (replace(mixer, qk_norm="each head", rope=local if mixer.window else mixer.rope), mlp)
        for mixer in mixers
    )
