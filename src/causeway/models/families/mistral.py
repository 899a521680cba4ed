"""Mistral: Llama with a sliding window on every layer."""

from causeway.models.families.llama import Decoder
from causeway.models.program import Program
from causeway.models.settings import Settings


def mistral(settings: Settings) -> Program:
    settings.assume(vocab_size=32_000, intermediate_size=14_336, num_key_value_heads=8)
    settings.assume(max_position_embeddings=131_072, sliding_window=4096)
    decoder = Decoder.read(settings)
    decoder.slide(settings, settings.get("sliding_window"), [True] * decoder.shape.layers)
    return decoder.program()
