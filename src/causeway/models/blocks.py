"""The mixers and MLPs that most families compose. Each reads its usual keys from a config."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, Literal

from causeway.base.errors import LoadError
from causeway.checkpoint.config import FULL, SLIDING
from causeway.models.decoder import Branch, Decoder
from causeway.models.program import (
    Attend,
    Elementwise,
    Experts,
    Linear,
    Norm,
    Operation,
    Rope,
    Value,
    Vector,
)
from causeway.models.rope import read_rope
from causeway.models.settings import Settings


@dataclass(frozen=True)
class Attention:
    heads: int
    key_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    window: int = 0
    cap: float = 0.0
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    fused: bool = False  # stored as qkv_proj
    gated: bool = False  # each head of q_proj is a query and then a gate on the head's output
    sinks: bool = False
    value_norm: bool = False  # with no weight
    values_are_keys: bool = False  # before their norm and RoPE
    shares: int | None = None  # the earlier attention whose keys and values it reads
    names: tuple[str, str, str] = ("o_proj", "q_norm", "k_norm")

    @classmethod
    def read(
        cls, settings: Settings, decoder: Decoder, partial_rope: bool = False, **differences: Any
    ) -> "Attention":
        settings.assume(num_attention_heads=32)
        if not partial_rope:
            settings.require("partial_rotary_factor", 1)
        heads = settings.size("num_attention_heads")
        key_heads = settings.size("num_key_value_heads", heads)
        if heads % key_heads:
            raise LoadError("num_key_value_heads in config.json must divide num_attention_heads")
        size = settings.size("head_dim", decoder.stream.width // heads)
        usual = cls(heads, key_heads, size, size**-0.5, read_rope(settings, size, decoder.context))
        return replace(usual, **differences)

    def biased(self, settings: Settings) -> "Attention":
        """Give every projection a bias, if the config's `attention_bias` says so."""
        has_bias = bool(settings.get("attention_bias"))
        return replace(self, qkv_bias=has_bias, out_bias=has_bias)

    def by_layer(
        self, settings: Settings, window: int | None, sliding: Sequence[bool]
    ) -> list["Attention"]:
        """Give a window to the layers that `layer_types` names, or else to those in `sliding`."""
        usual = [SLIDING if slides else FULL for slides in sliding]
        kinds = layer_kinds(settings, usual, (FULL, SLIDING))
        return [replace(self, window=window or 0) if kind == SLIDING else self for kind in kinds]

    def operations(self, branch: Branch) -> Iterator[Operation]:
        at = f"{branch.layer}.self_attn"
        size = self.head_size
        queries = self.heads * size
        keys = self.key_heads * size * (self.shares is None)
        projected = Value("qkv", queries * (1 + self.gated) + 2 * keys)
        qkv, gate = (
            projected.split(queries + 2 * keys, queries) if self.gated else (projected, None)
        )
        attended = Value("attended", queries)
        parts = {f"{at}.q_proj": queries * (1 + self.gated)}
        parts |= {f"{at}.{x}_proj": keys for x in ("k" if self.values_are_keys else "kv") if keys}
        order: tuple[range, ...] = ()
        if self.values_are_keys and keys:
            order = (range(queries + keys), range(queries, queries + keys))
        if self.gated:
            own, gates = interleaved(self.heads, size, size)
            order = (*own, range(2 * queries, projected.width), *gates)
        if self.fused:
            parts = {f"{at}.qkv_proj": qkv.width}
        yield branch.read(projected, parts, bias=self.qkv_bias, order=order)

        out, query_norm, key_norm = (f"{at}.{name}" for name in self.names)
        widths = (queries, keys) if self.qk_norm == "all heads" else (size, size)
        yield Attend(
            *(qkv, attended, self.heads, self.key_heads, size),
            *(self.scale, self.window, self.cap, self.rope),
            branch.decoder.norm(query_norm, widths[0]) if self.qk_norm else None,
            branch.decoder.norm(key_norm, widths[1]) if self.qk_norm and keys else None,
            Norm(None, size, branch.decoder.epsilon) if self.value_norm and keys else None,
            Vector(f"{at}.sinks", self.heads) if self.sinks else None,
            self.shares,
        )
        if gate:
            yield Elementwise(attended, attended, gate=gate, activation="SIGMOID")
        yield branch.write(attended, out, self.out_bias)


def interleaved(groups: int, *widths: int, first: int = 0) -> list[list[range]]:
    """Return the rows of each kind, in a matrix whose groups each have one run of every kind."""
    starts = range(first, first + groups * sum(widths), sum(widths))
    offsets = zip(accumulate(widths, initial=0), widths, strict=False)
    return [[range(at + offset, at + offset + width) for at in starts] for offset, width in offsets]


@dataclass(frozen=True)
class GatedMlp:
    inner: int
    activation: str
    bias: bool = False
    fused: bool = False  # stored as gate_up_proj
    module: str = "mlp"
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # As in gpt-oss: the matrices are stored transposed, and gates and values alternate.
    alternating: bool = False

    @classmethod
    def read(cls, settings: Settings, key: str = "hidden_act", **differences: Any) -> "GatedMlp":
        settings.assume(hidden_act="silu")
        return cls(settings.size("intermediate_size"), settings.activation(key), **differences)

    def linears(self, at: str, source: Value, target: Value) -> tuple[Linear, Linear]:
        inner = Value("inner", self.inner)
        gate, up, down = (f"{at}.{name}" for name in self.names)
        both = 2 * self.inner
        parts = {f"{at}.gate_up_proj": both} if self.fused else {gate: self.inner, up: self.inner}
        order = (range(0, both, 2), range(1, both, 2)) if self.alternating else ()
        linear = partial(Linear, bias=self.bias, transposed=self.alternating)
        return (
            linear(source, inner, parts, activation=self.activation, gated=True, order=order),
            linear(inner, target, {down: target.width}),
        )

    def operations(self, branch: Branch) -> Iterator[Operation]:
        at = f"{branch.layer}.{self.module}"
        widen, narrow = self.linears(at, branch.decoder.stream, branch.result)
        yield replace(widen, norm=branch.norm)
        yield replace(narrow, scale=branch.decoder.branch_scale, accumulate=branch.adds)


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts, each a gated MLP."""

    expert: GatedMlp
    count: int
    chosen: int
    normalised: bool
    router: str = "gate"
    sigmoid: bool = False
    preferences: str | None = None  # the tensor that biases the choice of experts
    scale: float = 1.0
    shared: GatedMlp | None = None  # an expert for every token, with a gate of its own

    @classmethod
    def read(cls, settings: Settings, expert: GatedMlp, **differences: Any) -> "Mixture":
        count = settings.size("num_local_experts", settings.size("num_experts"))
        chosen = settings.size("num_experts_per_tok")
        if chosen > count:
            raise LoadError(f"num_experts_per_tok in config.json must be at most {count}")
        usual = cls(expert, count, chosen, bool(settings.get("norm_topk_prob")))
        return replace(usual, **differences)

    def experts(self, at: str, source: Value, target: Value, scores: Value) -> Experts:
        routed = Value("routed", source.width)
        pairs = (
            self.expert.linears(f"{at}.experts.{n}", routed, routed) for n in range(self.count)
        )
        experts = [(widen, replace(narrow, scale=self.scale)) for widen, narrow in pairs]
        preferences = Vector(f"{at}.{self.preferences}", self.count) if self.preferences else None
        choice = (self.chosen, self.normalised, self.sigmoid, preferences)
        return Experts(source, target, scores, experts, *choice)

    def operations(self, branch: Branch) -> Iterator[Operation]:
        at = f"{branch.layer}.{self.expert.module}"
        stream, scale = branch.decoder.stream, branch.decoder.branch_scale
        normed = Value("normed", stream.width)
        routers = {f"{at}.{self.router}": self.count}
        routers |= {f"{at}.shared_expert_gate": 1} if self.shared else {}
        routed = Value("scores", sum(routers.values()))
        scores, gate = routed.split(self.count, 1)
        yield Elementwise(stream, normed, branch.norm)
        yield Linear(normed, routed, routers, bias=self.expert.bias, exact=True)
        experts = replace(self, scale=self.scale * scale).experts(at, normed, branch.result, scores)
        yield replace(experts, accumulate=branch.adds)
        if self.shared:
            shared = Value("shared", stream.width)
            yield from self.shared.linears(f"{at}.shared_expert", normed, shared)
            yield Elementwise(shared, branch.result, None, gate, "SIGMOID", scale, accumulate=True)


def layer_kinds(settings: Settings, usual: Sequence[str], known: Collection[str]) -> list[str]:
    """Return each layer's entry of `layer_types`, or else `usual`."""
    kinds = list(settings.get("layer_types") or usual)
    if len(kinds) != len(usual) or not all(kind in known for kind in kinds):
        raise settings.unsupported("layer_types")
    return kinds
