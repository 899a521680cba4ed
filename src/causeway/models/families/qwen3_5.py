"""Qwen3.5 and Qwen3-Next: three layers of the gated delta rule to each one of gated attention."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from causeway.checkpoint.config import FULL
from causeway.models.blocks import Attention, GatedMlp, Mixture, interleaved, layer_kinds
from causeway.models.decoder import Block, Branch, Decoder
from causeway.models.program import (
    Convolve,
    DeltaRule,
    Elementwise,
    Norm,
    Operation,
    Program,
    Rope,
    Value,
    Vector,
)
from causeway.models.settings import Settings

_LINEAR = "linear_attention"


@dataclass(frozen=True)
class GatedDeltaNet:
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int
    activation: str
    by_key_head: bool  # Qwen3-Next stores each key head's projections together

    def operations(self, branch: Branch) -> Iterator[Operation]:
        at = f"{branch.layer}.linear_attn"
        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        widths = {"qkv": 2 * keys + values, "z": values, "b": self.heads, "a": self.heads}
        projected = Value("qkvzba", sum(widths.values()))
        qkv, z, gates = projected.split(widths["qkv"], values, 2 * self.heads)
        order: tuple[range, ...] = ()
        if self.by_key_head:
            widths = {"qkvz": qkv.width + values, "ba": gates.width}
            group = self.heads // self.key_heads
            sizes = (self.key_size, self.key_size, *[group * self.value_size] * 2)
            runs = interleaved(self.key_heads, *sizes)
            runs += interleaved(self.key_heads, group, group, first=widths["qkvz"])
            order = tuple(chain.from_iterable(runs))
        parts = {f"{at}.in_proj_{name}": width for name, width in widths.items()}
        convolved, mixed = Value("convolved", qkv.width), Value("mixed", values)
        weight = Vector(f"{at}.conv1d.weight", qkv.width * self.taps)
        norm = Norm(f"{at}.norm", self.value_size, branch.decoder.epsilon)

        yield branch.read(projected, parts, order=order)
        yield Convolve(qkv, convolved, weight, activation=self.activation)
        yield DeltaRule(
            *(convolved, mixed, gates, self.key_heads, self.heads, self.key_size, self.value_size),
            *(Vector(f"{at}.A_log", self.heads), Vector(f"{at}.dt_bias", self.heads)),
        )
        yield Elementwise(mixed, mixed, norm, z, "SILU")
        yield branch.write(mixed, f"{at}.out_proj")


def _for_images(rope: Rope, settings: Settings) -> Rope:
    """Time, height and width take the frequencies in turn, until each has its section."""
    sections = (settings.get("rope_scaling") or {}).get("mrope_section") or (11, 11, 10)
    pairs = range(len(rope.frequencies))
    return replace(rope, parts=tuple(n % 3 * (n // 3 < sections[n % 3]) for n in pairs))


def _stack(settings: Settings, mlp: Block, by_key_head: bool = False) -> Program:
    settings.assume(vocab_size=248_320, max_position_embeddings=32_768, num_attention_heads=16)
    settings.assume(head_dim=256, partial_rotary_factor=0.25, full_attention_interval=4)
    settings.assume(linear_num_key_heads=16, linear_num_value_heads=32, linear_conv_kernel_dim=4)
    settings.assume(linear_key_head_dim=128, linear_value_head_dim=128)
    settings.require("attn_output_gate", True)
    decoder = Decoder.read(settings, norm_offset=1.0)
    attention = Attention.read(
        settings, decoder, partial_rope=True, qk_norm="each head", gated=True
    )
    attention = replace(attention, rope=attention.rope and _for_images(attention.rope, settings))
    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    key_heads, heads, key_size, value_size, taps = (settings.size(f"linear_{key}") for key in keys)
    sizes = (key_heads, heads, key_size, value_size, taps)
    mixers: dict[str, Block] = {
        FULL: attention.biased(settings),
        _LINEAR: GatedDeltaNet(*sizes, settings.activation("hidden_act"), by_key_head),
    }
    period = settings.size("full_attention_interval")
    usual = [_LINEAR if (layer + 1) % period else FULL for layer in range(decoder.layers)]
    return decoder.program((mixers[kind], mlp) for kind in layer_kinds(settings, usual, mixers))


def _mixture(settings: Settings) -> Mixture:
    settings.assume(hidden_size=2048, num_key_value_heads=2, intermediate_size=5632)
    settings.assume(moe_intermediate_size=512, shared_expert_intermediate_size=512)
    mlp = GatedMlp.read(settings)
    expert = replace(mlp, inner=settings.size("moe_intermediate_size"))
    shared = replace(mlp, inner=settings.size("shared_expert_intermediate_size"))
    return Mixture.read(settings, expert, shared=shared)


def qwen3_5(settings: Settings) -> Program:
    settings.assume(intermediate_size=12_288, num_key_value_heads=4)
    return _stack(settings, GatedMlp.read(settings))


def qwen3_5_moe(settings: Settings) -> Program:
    settings.assume(num_hidden_layers=40, num_experts=256, num_experts_per_tok=8)
    return _stack(settings, replace(_mixture(settings), normalised=True))


def qwen3_next(settings: Settings) -> Program:
    settings.assume(vocab_size=151_936, num_hidden_layers=48, norm_topk_prob=True)
    settings.assume(num_experts=512, num_experts_per_tok=10)
    settings.require("decoder_sparse_step", 1)
    settings.require("mlp_only_layers", [])
    return _stack(settings, _mixture(settings), by_key_head=True)
