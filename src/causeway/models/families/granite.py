"""Granite: Llama, with a multiplier on the embeddings, the scores, each branch and the logits."""

from causeway.models.families.llama import Decoder
from causeway.models.program import Program
from causeway.models.settings import Settings


def granite(settings: Settings) -> Program:
    settings.assume(vocab_size=32_000, intermediate_size=11_008, max_position_embeddings=2048)
    decoder = Decoder.read(settings)
    decoder.qkv_bias = decoder.out_bias = bool(settings.get("attention_bias"))
    decoder.mlp_bias = bool(settings.get("mlp_bias"))
    decoder.embedding_scale = settings.number("embedding_multiplier", 1)
    decoder.attention_scale = settings.number("attention_multiplier", 1)
    decoder.branch_scale = settings.number("residual_multiplier", 1)
    decoder.logit_scale = 1 / settings.number("logits_scaling", 1)
    return decoder.program()
