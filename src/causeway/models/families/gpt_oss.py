"""gpt-oss: attention with sinks, every other layer local, and experts with a clamped SwiGLU."""

from causeway.models.blocks import Attention, GatedMlp, Mixture
from causeway.models.decoder import Decoder
from causeway.models.program import Program
from causeway.models.settings import Settings

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False}


def gpt_oss(settings: Settings) -> Program:
    settings.assume(vocab_size=201_088, hidden_size=2880, intermediate_size=2880, head_dim=64)
    settings.assume(num_hidden_layers=36, num_attention_heads=64, num_key_value_heads=8)
    settings.assume(num_experts=128, num_experts_per_tok=4, sliding_window=128, rms_norm_eps=1e-5)
    settings.assume(max_position_embeddings=131_072, attention_bias=True, rope_theta=150_000.0)
    settings.assume(rope_scaling=_YARN | {"original_max_position_embeddings": 4096})
    settings.require("swiglu_limit", 7.0)
    settings.require("swiglu_alpha", 1.702)
    settings.get("experts_per_token")  # a copy of num_experts_per_tok that transformers never reads
    decoder = Decoder.read(settings)
    attention = Attention.read(settings, decoder, sinks=True).biased(settings)
    local = [layer % 2 == 0 for layer in range(decoder.layers)]
    mixers = attention.by_layer(settings, settings.get("sliding_window"), local)
    inner = settings.size("intermediate_size")
    expert = GatedMlp(inner, "CLAMPED_SWIGLU", bias=True, fused=True, alternating=True)
    mixture = Mixture.read(settings, expert, normalised=True, router="router")
    return decoder.program((mixer, mixture) for mixer in mixers)
