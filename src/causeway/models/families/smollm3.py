"""SmolLM3: Llama, with some layers that have no position embedding."""

from dataclasses import replace

from causeway.models.blocks import Attention, GatedMlp
from causeway.models.decoder import Decoder
from causeway.models.program import Program
from causeway.models.settings import Settings


def smollm3(settings: Settings) -> Program:
    settings.assume(vocab_size=128_256, hidden_size=2048, intermediate_size=11_008)
    settings.assume(num_hidden_layers=36, num_attention_heads=16, num_key_value_heads=4)
    settings.assume(max_position_embeddings=32_768, rope_theta=2e6, tie_word_embeddings=True)
    settings.get("max_window_layers")  # inherited from Qwen's config, and never read
    decoder = Decoder.read(settings)
    attention = Attention.read(settings, decoder).biased(settings)
    mlp = GatedMlp.read(settings, bias=bool(settings.get("mlp_bias")))
    layers = range(decoder.layers)
    period = settings.size("no_rope_layer_interval", 4)
    rotates = settings.get("no_rope_layers") or [(layer + 1) % period for layer in layers]
    slides = bool(settings.get("use_sliding_window"))
    local = [slides and not rotates[layer] for layer in layers]
    mixers = attention.by_layer(settings, settings.get("sliding_window"), local)
    return decoder.program(
        (mixer if rotates[n] else replace(mixer, rope=None), mlp) for n, mixer in enumerate(mixers)
    )
