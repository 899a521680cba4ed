"""The mixers and MLPs that families compose. Each reads its usual keys from a config."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from causeway.base.errors import LoadError, UnsupportedError
from causeway.checkpoint.config import FULL, SLIDING
from causeway.models.decoder import Branch, Decoder
from causeway.models.program import Attend, Experts, Linear, Operation, Rope, Value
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
        kinds = settings.get("layer_types") or [SLIDING if slides else FULL for slides in sliding]
        if len(kinds) != len(sliding) or not {FULL, SLIDING}.issuperset(kinds):
            raise settings.unsupported("layer_types")
        return [replace(self, window=window or 0) if kind == SLIDING else self for kind in kinds]

    def operations(self, branch: Branch) -> Iterator[Operation]:
        at = f"{branch.layer}.self_attn"
        queries = self.heads * self.head_size
        keys = self.key_heads * self.head_size
        qkv = Value("qkv", queries + 2 * keys)
        attended = Value("attended", queries)
        parts = {f"{at}.q_proj": queries, f"{at}.k_proj": keys, f"{at}.v_proj": keys}
        norms: dict[str, Any] = {}
        if self.qk_norm:
            widths = (queries, keys) if self.qk_norm == "all heads" else (self.head_size,) * 2
            norms["query_norm"] = branch.decoder.norm(f"{at}.q_norm", widths[0])
            norms["key_norm"] = branch.decoder.norm(f"{at}.k_norm", widths[1])
        sizes = (self.heads, self.key_heads, self.head_size)
        yield branch.read(
            qkv, {f"{at}.qkv_proj": qkv.width} if self.fused else parts, bias=self.qkv_bias
        )
        yield Attend(qkv, attended, *sizes, self.scale, self.window, self.cap, self.rope, **norms)
        yield branch.write(attended, f"{at}.o_proj", self.out_bias)


@dataclass(frozen=True)
class GatedMlp:
    inner: int
    activation: str
    bias: bool = False
    fused: bool = False  # stored as gate_up_proj

    @classmethod
    def read(cls, settings: Settings, key: str = "hidden_act", **differences: Any) -> "GatedMlp":
        settings.assume(hidden_act="silu")
        return cls(settings.size("intermediate_size"), settings.activation(key), **differences)

    def operations(self, branch: Branch) -> Iterator[Operation]:
        at = f"{branch.layer}.mlp"
        inner = Value("inner", self.inner)
        parts = dict.fromkeys((f"{at}.gate_proj", f"{at}.up_proj"), self.inner)
        if self.fused:
            parts = {f"{at}.gate_up_proj": 2 * self.inner}
        yield branch.read(inner, parts, bias=self.bias, activation=self.activation, gated=True)
        yield branch.write(inner, f"{at}.down_proj", self.bias)


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts, each a gated MLP."""

    expert: GatedMlp
    count: int
    chosen: int
    normalised: bool
    module: str = "mlp"
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    @classmethod
    def read(cls, settings: Settings, expert: GatedMlp, **differences: Any) -> "Mixture":
        count = settings.size("num_local_experts", settings.size("num_experts"))
        chosen = settings.size("num_experts_per_tok")
        if chosen > count:
            raise LoadError(f"num_experts_per_tok in config.json must be at most {count}")
        usual = cls(expert, count, chosen, bool(settings.get("norm_topk_prob")))
        return replace(usual, **differences)

    def operations(self, branch: Branch) -> Iterator[Operation]:
        at = f"{branch.layer}.{self.module}"
        stream = branch.decoder.stream
        if branch.norm is None or branch.result != stream:
            raise UnsupportedError(
                "its experts do not stand between a norm and the residual stream"
            )
        routed = Value("routed", stream.width)
        inner = Value("inner", self.expert.inner)
        experts = []
        for number in range(self.count):
            gate, up, down = (f"{at}.experts.{number}.{name}" for name in self.matrices)
            parts = dict.fromkeys((gate, up), inner.width)
            widen = Linear(routed, inner, parts, activation=self.expert.activation, gated=True)
            narrow = Linear(inner, routed, {down: stream.width}, scale=branch.decoder.branch_scale)
            experts.append((widen, narrow))
        yield Experts(
            stream, stream, branch.norm, f"{at}.gate", experts, self.chosen, self.normalised
        )
