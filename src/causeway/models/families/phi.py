"""Phi-3, Phi-3.5 and Phi-4: Llama with fused matrices, and RoPE that may be partial or long."""

from causeway.models.blocks import Attention, GatedMlp
from causeway.models.decoder import Decoder
from causeway.models.program import Program
from causeway.models.settings import Settings


def phi3(settings: Settings) -> Program:
    settings.assume(vocab_size=32_064, hidden_size=3072, intermediate_size=8192, rms_norm_eps=1e-5)
    settings.assume(max_position_embeddings=4096, original_max_position_embeddings=4096)
    # Left in the config for Phi's own code. transformers reads none of them.
    for key in ("attention_bias", "mlp_bias", "lm_head_bias"):
        settings.require(key, False)
    settings.get("full_attn_mod")
    decoder = Decoder.read(settings)
    attention = Attention.read(settings, decoder, partial_rope=True, fused=True)
    mixers = attention.by_layer(settings, settings.get("sliding_window"), [True] * decoder.layers)
    mlp = GatedMlp.read(settings, fused=True)
    return decoder.program((mixer, mlp) for mixer in mixers)
