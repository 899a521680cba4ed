"""OLMo 2 and OLMoE normalise all of a token's queries together, and all of its keys."""

from causeway.models.blocks import Attention, GatedMlp, Mixture
from causeway.models.decoder import Decoder, Norms
from causeway.models.program import Program
from causeway.models.settings import Settings


def olmo2(settings: Settings) -> Program:
    """OLMo 2 puts its norms after each branch, and not before."""
    settings.assume(vocab_size=50_304, rms_norm_eps=1e-5)
    settings.assume(intermediate_size=11_008, max_position_embeddings=2048)
    norms = (Norms(None, "post_attention_layernorm"), Norms(None, "post_feedforward_layernorm"))
    decoder = Decoder.read(settings, norms=norms)
    attention = Attention.read(settings, decoder, qk_norm="all heads").biased(settings)
    return decoder.program([(attention, GatedMlp.read(settings))] * decoder.layers)


def olmoe(settings: Settings) -> Program:
    settings.assume(vocab_size=50_304, rms_norm_eps=1e-5, num_experts=64, num_experts_per_tok=8)
    settings.assume(hidden_size=2048, intermediate_size=2048, num_hidden_layers=16)
    settings.assume(num_attention_heads=16, max_position_embeddings=4096)
    decoder = Decoder.read(settings)
    attention = Attention.read(settings, decoder, qk_norm="all heads").biased(settings)
    experts = Mixture.read(settings, GatedMlp.read(settings))
    return decoder.program([(attention, experts)] * decoder.layers)
