"""OLMo 2 and OLMoE normalise all of a token's queries together, and all of its keys."""

from causeway.models.families.llama import Decoder, Mixture
from causeway.models.program import Program
from causeway.models.settings import Settings


def _olmo(settings: Settings) -> Decoder:
    settings.assume(vocab_size=50_304, rms_norm_eps=1e-5)
    decoder = Decoder.read(settings)
    decoder.qkv_bias = decoder.out_bias = bool(settings.get("attention_bias"))
    decoder.head_norms = decoder.norms_span_heads = True
    return decoder


def olmo2(settings: Settings) -> Program:
    """Its norms come after each branch, and not before."""
    settings.assume(intermediate_size=11_008, max_position_embeddings=2048)
    decoder = _olmo(settings)
    decoder.input_norms = False
    decoder.branch_norms = True
    return decoder.program()


def olmoe(settings: Settings) -> Program:
    settings.assume(hidden_size=2048, intermediate_size=2048, num_hidden_layers=16)
    settings.assume(num_attention_heads=16, max_position_embeddings=4096)
    settings.assume(num_experts=64, num_experts_per_tok=8)
    decoder = _olmo(settings)
    decoder.mixture = Mixture.read(settings, bool(settings.get("norm_topk_prob")))
    return decoder.program()
