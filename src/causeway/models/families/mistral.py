"""Mistral: Llama with a sliding window on every layer. Mixtral has experts."""

from dataclasses import replace

from causeway.models.families.llama import Decoder, Mixture
from causeway.models.program import Program
from causeway.models.settings import Settings


def mistral(settings: Settings) -> Program:
    settings.assume(vocab_size=32_000, intermediate_size=14_336, num_key_value_heads=8)
    settings.assume(max_position_embeddings=131_072, sliding_window=4096)
    decoder = Decoder.read(settings)
    decoder.slide(settings, settings.get("sliding_window"), [True] * decoder.shape.layers)
    return decoder.program()


def mixtral(settings: Settings) -> Program:
    settings.assume(vocab_size=32_000, intermediate_size=14_336, num_key_value_heads=8)
    settings.assume(max_position_embeddings=131_072, rope_theta=1e6, rms_norm_eps=1e-5)
    settings.assume(num_experts=8, num_experts_per_tok=2)
    decoder = Decoder.read(settings)
    decoder.slide(settings, settings.get("sliding_window"), [True] * decoder.shape.layers)
    mixture = Mixture.read(settings, normalised=True)
    decoder.mixture = replace(mixture, module="block_sparse_moe", matrices=("w1", "w3", "w2"))
    return decoder.program()
