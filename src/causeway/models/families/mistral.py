"""Mistral: Llama with a sliding window on every layer. Mixtral has experts."""

from causeway.models.blocks import Attention, GatedMlp, Mixture
from causeway.models.decoder import Decoder
from causeway.models.program import Program
from causeway.models.settings import Settings


def _mistral(settings: Settings, mlp: GatedMlp | Mixture) -> Program:
    settings.assume(vocab_size=32_000, num_key_value_heads=8, max_position_embeddings=131_072)
    decoder = Decoder.read(settings)
    attention = Attention.read(settings, decoder)
    mixers = attention.by_layer(settings, settings.get("sliding_window"), [True] * decoder.layers)
    return decoder.program((mixer, mlp) for mixer in mixers)


def mistral(settings: Settings) -> Program:
    settings.assume(intermediate_size=14_336, sliding_window=4096)
    return _mistral(settings, GatedMlp.read(settings))


def mixtral(settings: Settings) -> Program:
    settings.assume(intermediate_size=14_336, rope_theta=1e6, rms_norm_eps=1e-5)
    settings.assume(num_experts=8, num_experts_per_tok=2)
    expert = GatedMlp.read(settings, module="block_sparse_moe", names=("w1", "w3", "w2"))
    return _mistral(settings, Mixture.read(settings, expert, normalised=True))
