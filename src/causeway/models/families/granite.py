"""Granite: Llama, with a multiplier on the embeddings, the scores, each branch and the logits."""

from causeway.models.blocks import Attention, GatedMlp
from causeway.models.decoder import Decoder
from causeway.models.program import Program
from causeway.models.settings import Settings


def granite(settings: Settings) -> Program:
    settings.assume(vocab_size=32_000, intermediate_size=11_008, max_position_embeddings=2048)
    decoder = Decoder.read(
        settings,
        embedding_scale=settings.number("embedding_multiplier", 1),
        image_scale=settings.number("embedding_multiplier", 1),
        branch_scale=settings.number("residual_multiplier", 1),
        logit_scale=1 / settings.number("logits_scaling", 1),
    )
    scale = settings.number("attention_multiplier", 1)
    attention = Attention.read(settings, decoder, scale=scale).biased(settings)
    mlp = GatedMlp.read(settings, bias=bool(settings.get("mlp_bias")))
    return decoder.program([(attention, mlp)] * decoder.layers)
