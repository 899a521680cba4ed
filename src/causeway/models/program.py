"""The operations that a family describes a model with. They name tensors, and hold none.

csrc/model.h says what each computes.
"""

from dataclasses import dataclass
from enum import IntEnum


class Register(IntEnum):
    HIDDEN = 0  # the residual stream
    QKV = 1
    ATTENDED = 2
    INNER = 3  # inside the MLP
    BRANCH = 4  # a branch's result, on its way to a norm


@dataclass(frozen=True)
class Norm:
    name: str
    epsilon: float
    centred: bool = False  # a layer norm, with a bias; otherwise an RMS norm
    offset: float = 0.0  # added to the stored weight

    def tensors(self) -> set[str]:
        return {f"{self.name}.{kind}" for kind in ("weight", "bias")[: 1 + self.centred]}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float = 1.0
    # LongRoPE: every position of a sequence longer than `short_length` uses these instead.
    long_frequencies: tuple[float, ...] = ()
    short_length: int | None = None


@dataclass(frozen=True)
class Embed:
    name: str
    rows: int
    scale: float = 1.0
    by_position: bool = False


@dataclass(frozen=True)
class Linear:
    source: Register
    target: Register
    parts: dict[str, int]  # the matrices that are fused, with their numbers of outputs
    norm: Norm | None = None
    bias: bool = False
    activation: str = "NONE"
    gated: bool = False  # the activated first half of the outputs multiplies the second
    cap: float = 0.0
    transposed: bool = False  # stored as [inputs, outputs]
    scale: float = 1.0  # of the result

    def tensors(self) -> set[str]:
        kinds = ("weight", "bias")[: 1 + self.bias]
        own = {f"{name}.{kind}" for name in self.parts for kind in kinds}
        return own | (self.norm.tensors() if self.norm else set())


@dataclass(frozen=True)
class Attend:
    layer: int
    scale: float
    window: int = 0
    cap: float = 0.0
    rope: Rope | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    norms_span_heads: bool = False  # otherwise each head is normalised by itself


@dataclass(frozen=True)
class AddNorm:
    norm: Norm


@dataclass(frozen=True)
class Experts:
    """Adds to HIDDEN the MLPs that a router chooses for each row, weighted by its softmax."""

    norm: Norm
    router: str
    experts: list[tuple[Linear, Linear]]  # each one's way to INNER, and back
    chosen: int
    normalised: bool  # the chosen ones' weights are made to add up to 1


Operation = Embed | Linear | Attend | AddNorm | Experts


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    context: int
    layers: int
    width: int
    inner: int
    heads: int
    key_heads: int
    head_size: int

    def width_of(self, register: Register) -> int:
        return {
            Register.QKV: (self.heads + 2 * self.key_heads) * self.head_size,
            Register.ATTENDED: self.heads * self.head_size,
            Register.INNER: self.inner,
        }.get(register, self.width)

    def norm_widths(self, op: Attend) -> tuple[int, int]:
        """Of its norms on queries and on keys."""
        heads, key_heads = (self.heads, self.key_heads) if op.norms_span_heads else (1, 1)
        return heads * self.head_size, key_heads * self.head_size


@dataclass(frozen=True)
class Program:
    """A Linear whose target is HIDDEN adds to it. The first operation embeds the tokens."""

    shape: Shape
    operations: list[Operation]
    head: Linear
    tied: bool  # the head is the embedding table

    @property
    def embedding(self) -> Embed:
        return next(op for op in self.operations if isinstance(op, Embed))

    @property
    def has_experts(self) -> bool:
        return any(isinstance(op, Experts) for op in self.operations)

    @property
    def short_rope_length(self) -> int | None:
        ropes = (op.rope for op in self.operations if isinstance(op, Attend) and op.rope)
        return next((rope.short_length for rope in ropes), None)

    def tensors(self) -> set[str]:
        """Return the name of every tensor that the program reads."""
        names = set()
        for op in (*self.operations, self.head):
            match op:
                case Embed():
                    names.add(f"{op.name}.weight")
                case Linear():
                    names |= op.tensors()
                case Attend():
                    norms = filter(None, (op.query_norm, op.key_norm))
                    names |= {name for norm in norms for name in norm.tensors()}
                case AddNorm():
                    names |= op.norm.tensors()
                case Experts():
                    names |= {f"{op.router}.weight", *op.norm.tensors()}
                    names |= {n for expert in op.experts for one in expert for n in one.tensors()}
        return names

    def weight_bytes(self, quantize: str | None, size: float) -> int:
        """`size` is the bytes of a weight that is not quantised. Tables stay at 8 bits or more."""
        if not quantize:
            return int(self.count_weights() * size)
        tables = self.shape.vocabulary * self.shape.width * (1 if self.tied else 2)
        bits = {"int8": 8.5, "int4": 4.5}[quantize]  # with their groups' scales
        return int((tables * 8.5 + (self.count_weights() - tables) * bits) / 8)

    def count_weights(self) -> int:
        """Those of the matrices. The rest are too few to matter."""
        shape = self.shape
        operations = [*self.operations, *([] if self.tied else [self.head])]
        tables = sum(op.rows * shape.width for op in operations if isinstance(op, Embed))
        linears = [op for op in operations if isinstance(op, Linear)]
        for mixture in (op for op in operations if isinstance(op, Experts)):
            linears += [op for expert in mixture.experts for op in expert]
        return tables + sum(sum(op.parts.values()) * shape.width_of(op.source) for op in linears)
