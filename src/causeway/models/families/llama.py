"""Llama, and the decoder that its relatives vary."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from causeway.base.errors import LoadError
from causeway.checkpoint.config import FULL, SLIDING
from causeway.models.program import (
    AddNorm,
    Attend,
    Embed,
    Experts,
    Linear,
    Norm,
    Operation,
    Program,
    Register,
    Rope,
    Shape,
)
from causeway.models.rope import ORIGINAL, make_rope
from causeway.models.settings import Settings

HIDDEN, QKV, ATTENDED, INNER, BRANCH = Register


@dataclass(frozen=True)
class Mixture:
    """Experts in the place of each MLP."""

    experts: int
    chosen: int
    normalised: bool
    module: str = "mlp"
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    @classmethod
    def read(cls, settings: Settings, normalised: bool) -> "Mixture":
        experts = settings.size("num_local_experts", settings.size("num_experts"))
        chosen = settings.size("num_experts_per_tok")
        if chosen > experts:
            raise LoadError(f"num_experts_per_tok in config.json must be at most {experts}")
        return cls(experts, chosen, normalised)


@dataclass
class Decoder:
    """Pre-norm layers of rotary attention and a gated MLP. A family sets what differs."""

    shape: Shape
    epsilon: float
    activation: str
    tied: bool
    ropes: Sequence[Rope | None]  # by layer
    windows: Sequence[int]  # by layer; 0 sees everything
    attention_scale: float
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # on each query and key
    norms_span_heads: bool = False
    input_norms: bool = True  # on what each branch reads
    branch_norms: bool = False  # on each branch's result
    fused: bool = False  # stored as qkv_proj and gate_up_proj
    mixture: Mixture | None = None
    branch_scale: float = 1.0
    logit_scale: float = 1.0
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    attention_cap: float = 0.0
    logit_cap: float = 0.0

    @classmethod
    def read(
        cls, settings: Settings, activation_key: str = "hidden_act", may_rotate_part: bool = False
    ) -> "Decoder":
        settings.assume(hidden_act="silu", rms_norm_eps=1e-6, rope_theta=10_000.0)
        settings.assume(hidden_size=4096, num_hidden_layers=32, num_attention_heads=32)
        if not may_rotate_part:
            settings.require("partial_rotary_factor", 1)
        width = settings.size("hidden_size")
        heads = settings.size("num_attention_heads")
        shape = Shape(
            vocabulary=settings.size("vocab_size"),
            context=settings.size("max_position_embeddings"),
            layers=settings.size("num_hidden_layers"),
            width=width,
            inner=settings.size("intermediate_size"),
            heads=heads,
            key_heads=settings.size("num_key_value_heads", heads),
            head_size=settings.size("head_dim", width // heads),
        )
        if heads % shape.key_heads:
            raise LoadError("num_key_value_heads in config.json must divide num_attention_heads")
        scaling = settings.get("rope_scaling")
        if scaling and (original := settings.get(ORIGINAL)):  # it overrules the scaling's own
            scaling = {**scaling, ORIGINAL: original}
        share = settings.number("partial_rotary_factor", 1)
        rope = make_rope(settings.number("rope_theta"), scaling, shape, share)
        return cls(
            shape,
            settings.number("rms_norm_eps"),
            settings.activation(activation_key),
            tied=bool(settings.get("tie_word_embeddings")),
            ropes=[rope] * shape.layers,
            windows=[0] * shape.layers,
            attention_scale=shape.head_size**-0.5,
        )

    def slide(self, settings: Settings, window: int | None, sliding: Sequence[bool]) -> None:
        """Give a window to the layers that `layer_types` names, or else to those in `sliding`."""
        kinds = settings.get("layer_types") or [SLIDING if slides else FULL for slides in sliding]
        if len(kinds) != self.shape.layers or not {FULL, SLIDING}.issuperset(kinds):
            raise settings.unsupported("layer_types")
        self.windows = [window or 0 if kind == SLIDING else 0 for kind in kinds]

    def program(self) -> Program:
        vocabulary = self.shape.vocabulary
        operations: list[Operation] = [Embed("embed_tokens", vocabulary, self.embedding_scale)]
        for layer in range(self.shape.layers):
            operations += [*self._attention(layer), *self._mlp(layer)]
        head = Linear(
            HIDDEN,
            HIDDEN,
            {"lm_head": vocabulary},
            self._norm("norm"),
            cap=self.logit_cap,
            scale=self.logit_scale,
        )
        return Program(self.shape, operations, head, self.tied)

    def _attention(self, layer: int) -> Iterator[Operation]:
        at = f"layers.{layer}.self_attn"
        size = self.shape.head_size
        queries = self.shape.heads * size
        keys = self.shape.key_heads * size
        parts = {f"{at}.q_proj": queries, f"{at}.k_proj": keys, f"{at}.v_proj": keys}
        if self.fused:
            parts = {f"{at}.qkv_proj": queries + 2 * keys}
        before = self._norm(f"layers.{layer}.input_layernorm") if self.input_norms else None
        yield Linear(HIDDEN, QKV, parts, before, self.qkv_bias)
        yield Attend(
            layer,
            self.attention_scale,
            self.windows[layer],
            self.attention_cap,
            self.ropes[layer],
            query_norm=self._norm(f"{at}.q_norm") if self.head_norms else None,
            key_norm=self._norm(f"{at}.k_norm") if self.head_norms else None,
            norms_span_heads=self.norms_span_heads,
        )
        norm = f"layers.{layer}.post_attention_layernorm"
        yield from self._project_out(ATTENDED, f"{at}.o_proj", self.out_bias, norm)

    def _mlp(self, layer: int) -> Iterator[Operation]:
        at = f"layers.{layer}"
        before = "pre_feedforward_layernorm" if self.branch_norms else "post_attention_layernorm"
        parts = dict.fromkeys((f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj"), self.shape.inner)
        if self.fused:
            parts = {f"{at}.mlp.gate_up_proj": 2 * self.shape.inner}
        norm = self._norm(f"{at}.{before}") if self.input_norms else None
        if self.mixture and norm:
            yield self._experts(f"{at}.{self.mixture.module}", norm, self.mixture)
            return
        yield Linear(HIDDEN, INNER, parts, norm, self.mlp_bias, self.activation, gated=True)
        after = f"{at}.post_feedforward_layernorm"
        yield from self._project_out(INNER, f"{at}.mlp.down_proj", self.mlp_bias, after)

    def _experts(self, at: str, norm: Norm, mixture: Mixture) -> Experts:
        experts = []
        for number in range(mixture.experts):
            gate, up, down = (f"{at}.experts.{number}.{name}" for name in mixture.matrices)
            parts = dict.fromkeys((gate, up), self.shape.inner)
            widen = Linear(BRANCH, INNER, parts, activation=self.activation, gated=True)
            narrow = Linear(INNER, BRANCH, {down: self.shape.width}, scale=self.branch_scale)
            experts.append((widen, narrow))
        return Experts(norm, f"{at}.gate", experts, mixture.chosen, mixture.normalised)

    def _project_out(
        self, source: Register, name: str, bias: bool, norm: str
    ) -> Iterator[Operation]:
        """A branch's output projection, added to the residual stream."""
        target = BRANCH if self.branch_norms else HIDDEN
        yield Linear(source, target, {name: self.shape.width}, bias=bias, scale=self.branch_scale)
        if self.branch_norms:
            yield AddNorm(self._norm(norm))

    def _norm(self, name: str) -> Norm:
        return Norm(name, self.epsilon, offset=self.norm_offset)


def llama(settings: Settings) -> Program:
    settings.assume(vocab_size=32_000, intermediate_size=11_008, max_position_embeddings=2048)
    decoder = Decoder.read(settings)
    decoder.qkv_bias = decoder.out_bias = bool(settings.get("attention_bias"))
    decoder.mlp_bias = bool(settings.get("mlp_bias"))
    return decoder.program()
