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


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float = 1.0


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
    gated: bool = False  # the activated first part multiplies the second
    cap: float = 0.0
    transposed: bool = False  # stored as [inputs, outputs]


@dataclass(frozen=True)
class Attend:
    layer: int
    scale: float
    window: int = 0
    cap: float = 0.0
    rope: Rope | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class AddNorm:
    norm: Norm


Operation = Embed | Linear | Attend | AddNorm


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
        linears = (op for op in operations if isinstance(op, Linear))
        return tables + sum(sum(op.parts.values()) * shape.width_of(op.source) for op in linears)
