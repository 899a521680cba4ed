"""Gemma 4 (text): wider heads in global layers, shared keys and values, and embeddings for each
layer. In the mixture, experts run beside each dense MLP.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from causeway.checkpoint.config import FULL, SLIDING
from causeway.models.blocks import Attention, GatedMlp, Mixture, layer_kinds
from causeway.models.decoder import Block, Branch, Decoder, Norms
from causeway.models.families.gemma import SANDWICH
from causeway.models.program import Elementwise, Embed, Linear, Operation, Program, Value, Vector
from causeway.models.rope import make_rope
from causeway.models.settings import Settings

_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class DenseAndExperts:
    dense: GatedMlp
    mixture: Mixture

    def operations(self, branch: Branch) -> Iterator[Operation]:
        at, stream, norm = branch.layer, branch.decoder.stream, branch.decoder.norm
        normed, part = Value("normed", stream.width), Value("part", stream.width)
        scores = Value("scores", self.mixture.count)
        yield from self.dense.operations(replace(branch, result=part))
        yield Elementwise(part, branch.result, norm(f"{at}.post_feedforward_layernorm_1"))

        router = {f"{at}.router.proj": scores.width}
        scale = stream.width**-0.5
        yield Linear(stream, scores, router, norm(f"{at}.router.scale"), scale=scale, exact=True)
        yield Elementwise(stream, normed, norm(f"{at}.pre_feedforward_layernorm_2"))
        scales = Vector(f"{at}.router.per_expert_scale", scores.width)
        yield replace(
            self.mixture.experts(at, normed, part, scores), scales=scales, accumulate=False
        )
        after = norm(f"{at}.post_feedforward_layernorm_2")
        yield Elementwise(part, branch.result, after, accumulate=True)


@dataclass(frozen=True)
class PerLayerInput:
    """The token's own embedding for this layer, gated by the stream."""

    embedding: Value
    activation: str

    def operations(self, branch: Branch) -> Iterator[Operation]:
        gate = Value("gate", self.embedding.width)
        yield branch.read(gate, {f"{branch.layer}.per_layer_input_gate": gate.width})
        yield Elementwise(self.embedding, gate, gate=gate, activation=self.activation)
        yield branch.write(gate, f"{branch.layer}.per_layer_projection")


class LayerScale:
    def operations(self, branch: Branch) -> Iterator[Operation]:
        stream = branch.decoder.stream
        yield Elementwise(stream, stream, factor=Vector(f"{branch.layer}.layer_scalar", 1))


def _per_layer_embeddings(decoder: Decoder, size: int) -> tuple[list[Operation], list[Value]]:
    """Each is a row of a large table, mixed with a projection of the token's usual embedding."""
    stream = decoder.stream
    inputs = Value("per layer", decoder.layers * size)
    projection = {"per_layer_model_projection": inputs.width}
    table = Embed(inputs, "embed_tokens_per_layer", decoder.vocabulary, (size / 2) ** 0.5)
    opening: list[Operation] = [
        Linear(stream, inputs, projection, scale=stream.width**-0.5),
        Elementwise(
            inputs, inputs, decoder.norm("per_layer_projection_norm", size), scale=0.5**0.5
        ),
        replace(table, accumulate=True, in_file=True),
    ]
    return opening, inputs.split(*[size] * decoder.layers)


def _sizes(settings: Settings, layer: int, kind: str) -> tuple[int, int]:
    """Return a layer's head size and number of key heads, in either spelling of the config."""
    own: dict[str, Any] = {}
    wide, few = settings.size("global_head_dim", 512), settings.get("num_global_key_value_heads")
    if (by_layer := settings.get("per_layer_config")) is not None:
        own = next((dict(one) for key, one in by_layer.items() if int(key) == layer), {})
    elif kind == FULL:
        own = {"head_dim": wide, "num_key_value_heads": settings.get("attention_k_eq_v") and few}
    size, key_heads = (
        own.pop(k, 0) or settings.size(k) for k in ("head_dim", "num_key_value_heads")
    )
    if own:
        raise settings.unsupported("per_layer_config")
    return size, key_heads


def _mixers(settings: Settings, decoder: Decoder) -> list[Attention]:
    usual = [SLIDING if (layer + 1) % 6 else FULL for layer in range(decoder.layers)]
    kinds = [*layer_kinds(settings, usual, _ROPES)[:-1], FULL]
    storing = kinds[: decoder.layers - int(settings.number("num_kv_shared_layers", 0))]
    if set(storing) != set(kinds):
        raise settings.unsupported("num_kv_shared_layers")
    last_of_kind = {kind: layer for layer, kind in enumerate(storing)}
    window, heads = settings.size("sliding_window"), settings.size("num_attention_heads")
    ropes: Any = settings.get("rope_parameters") or _ROPES
    mixers = []
    for layer, kind in enumerate(kinds):
        size, key_heads = _sizes(settings, layer, kind)
        scaling = dict(ropes[kind])
        rope = make_rope(scaling.pop("rope_theta"), size, scaling, decoder.context)
        attention = Attention(
            *(heads, key_heads, size, 1.0, rope, window * (kind == SLIDING)),
            qk_norm="each head",
            value_norm=True,
            values_are_keys=bool(settings.get("attention_k_eq_v")) and kind == FULL,
            shares=None if layer < len(storing) else last_of_kind[kind],
        )
        mixers.append(attention.biased(settings))
    return mixers


def gemma4(settings: Settings) -> Program:
    settings.assume(vocab_size=262_144, hidden_size=2304, intermediate_size=9216, head_dim=256)
    settings.assume(num_hidden_layers=30, num_attention_heads=8, num_key_value_heads=4)
    settings.assume(max_position_embeddings=131_072, sliding_window=512, tie_word_embeddings=True)
    settings.assume(hidden_activation="gelu_pytorch_tanh", hidden_size_per_layer_input=256)
    settings.require("use_bidirectional_attention", "vision")
    decoder = Decoder.read(
        settings,
        norms=(*SANDWICH, Norms(None, "post_per_layer_input_norm"), Norms(None)),
        embedding_scale=settings.size("hidden_size") ** 0.5,
        logit_cap=settings.number("final_logit_softcapping", 0),
    )
    dense = GatedMlp.read(settings, "hidden_activation")
    mixture = None
    count, chosen = settings.get("num_experts"), settings.get("top_k_experts")
    if settings.get("enable_moe_block"):
        expert = replace(dense, inner=settings.size("moe_intermediate_size"))
        mixture = Mixture(expert, count, chosen, normalised=True)
    opening: list[Operation] = []
    inputs: list[Block | None] = [None] * decoder.layers
    rows = settings.get("vocab_size_per_layer_input") or 262_144
    if size := settings.get("hidden_size_per_layer_input"):
        if rows != decoder.vocabulary:
            raise settings.unsupported("vocab_size_per_layer_input")
        opening, embeddings = _per_layer_embeddings(decoder, size)
        inputs = [PerLayerInput(embedding, dense.activation) for embedding in embeddings]

    layers = []
    idle: list[str] = []
    for layer, mixer in enumerate(_mixers(settings, decoder)):
        mlp = dense
        if mixer.shares is not None:
            idle += (f"layers.{layer}.self_attn.{name}" for name in ("k_proj", "v_proj", "k_norm"))
            mlp = replace(
                dense, inner=dense.inner * (1 + bool(settings.get("use_double_wide_mlp")))
            )
        block: Block = DenseAndExperts(mlp, mixture) if mixture else mlp
        layers.append((mixer, block, inputs[layer], LayerScale()))
    return replace(decoder.program(layers, *opening), idle=tuple(idle))
