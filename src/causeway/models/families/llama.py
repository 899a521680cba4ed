"""Llama: pre-norm layers of rotary attention and a gated MLP. The other families vary it."""

from causeway.models.blocks import Attention, GatedMlp
from causeway.models.decoder import Decoder
from causeway.models.program import Program
from causeway.models.settings import Settings


def llama(settings: Settings) -> Program:
    settings.assume(vocab_size=32_000, intermediate_size=11_008, max_position_embeddings=2048)
    decoder = Decoder.read(settings)
    attention = Attention.read(settings, decoder).biased(settings)
    mlp = GatedMlp.read(settings, bias=bool(settings.get("mlp_bias")))
    return decoder.program([(attention, mlp)] * decoder.layers)
