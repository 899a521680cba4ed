"""The operations that a family describes a model with. They name tensors, and hold none.

Each operation names the values that it reads and writes, and has its own sizes.
"""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Value:
    """An activation: [tokens, width]. Operations that name the same one share its buffer."""

    name: str
    width: int


@dataclass(frozen=True)
class Norm:
    name: str
    width: int
    epsilon: float
    centred: bool = False  # a layer norm, with a bias; otherwise an RMS norm
    offset: float = 0.0  # added to the stored weight


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float = 1.0
    # LongRoPE: every position of a sequence longer than `short_length` uses these instead.
    long_frequencies: tuple[float, ...] = ()
    short_length: int | None = None


@dataclass(frozen=True)
class Embed:
    """target (+)= scale * table[token or position]"""

    target: Value
    name: str
    rows: int
    scale: float = 1.0
    by_position: bool = False
    accumulate: bool = False


@dataclass(frozen=True)
class Linear:
    """target (+)= scale * cap(activation(norm(source) @ weight.T + bias))"""

    source: Value
    target: Value
    parts: dict[str, int]  # the matrices that are fused, with their numbers of outputs
    norm: Norm | None = None
    bias: bool = False
    activation: str = "NONE"
    gated: bool = False  # the activated first half of the outputs multiplies the second
    cap: float = 0.0
    transposed: bool = False  # stored as [inputs, outputs]
    scale: float = 1.0
    accumulate: bool = False


@dataclass(frozen=True)
class Attend:
    """Causal attention over a KV cache of its own. It uses up its source: queries, keys, values."""

    source: Value
    target: Value
    heads: int
    key_heads: int
    head_size: int
    scale: float
    window: int = 0  # 0 sees the whole text
    cap: float = 0.0
    rope: Rope | None = None
    query_norm: Norm | None = None  # as wide as one head, or as all of them
    key_norm: Norm | None = None
    accumulate = False


@dataclass(frozen=True)
class AddNorm:
    """target += norm(source)"""

    source: Value
    target: Value
    norm: Norm
    accumulate = True


@dataclass(frozen=True)
class Experts:
    """target += the experts that a router chooses for norm(source), weighted by its softmax"""

    source: Value
    target: Value
    norm: Norm
    router: str
    experts: list[tuple[Linear, Linear]]  # each one's up and down projections
    chosen: int
    normalised: bool  # the chosen ones' weights are made to add up to 1
    accumulate = True


Operation = Embed | Linear | Attend | AddNorm | Experts


@dataclass(frozen=True)
class Program:
    """The operations leave their result in `output`, and `norm` makes it the last hidden state."""

    operations: list[Operation]
    output: Value
    norm: Norm
    head: Linear | None  # from `output`, through `norm`, to logits
    context: int
    tied: bool = False  # the head is the embedding table

    @property
    def embedding(self) -> Embed:
        return next(op for op in self.operations if isinstance(op, Embed))

    @property
    def vocabulary(self) -> int:
        return self.embedding.rows

    @property
    def attention(self) -> list[Attend]:
        return [op for op in self.operations if isinstance(op, Attend)]

    @property
    def has_experts(self) -> bool:
        return any(isinstance(op, Experts) for op in self.operations)

    @property
    def short_length(self) -> int | None:
        """The length beyond which a sequence must be computed again, with LongRoPE."""
        return next((op.rope.short_length for op in self.attention if op.rope), None)

    def token_bytes(self, value_bytes: int, head_multiple: int = 1) -> int:
        """Return the KV cache's bytes for each token. A runner may pad a head to a multiple."""
        sizes = (
            (op.key_heads, op.head_size + -op.head_size % head_multiple) for op in self.attention
        )
        return sum(2 * heads * size * value_bytes for heads, size in sizes)

    @property
    def last_mixer(self) -> int:
        """The index of the last operation that reads other tokens' rows.

        After it, a runner needs only the rows whose outputs were asked for.
        """
        return max(n for n, op in enumerate(self.operations) if n == 0 or isinstance(op, Attend))

    def live_values(self) -> list[set[Value]]:
        """Return, for each operation, the values that are still read after it."""
        live = [{self.output}]
        for op in self.operations[:0:-1]:
            earlier = live[-1] | {op.target} if op.accumulate else live[-1] - {op.target}
            live.append(earlier if isinstance(op, Embed) else earlier | {op.source})
        return live[::-1]

    def linears(self) -> Iterator[Linear]:
        """Yield every product, with those of the experts and the head."""
        for op in (*self.operations, self.head):
            if isinstance(op, Linear):
                yield op
            elif isinstance(op, Experts):
                yield from (linear for expert in op.experts for linear in expert)

    def tensors(self) -> set[str]:
        """Return the name of every tensor that the program reads."""
        modules = {name: op.bias for op in self.linears() for name in op.parts}
        for op in (*self.operations, self):
            modules |= {n.name: n.centred for n in vars(op).values() if isinstance(n, Norm)}
            if isinstance(op, Embed | Experts):
                modules[op.name if isinstance(op, Embed) else op.router] = False
        weights = {f"{name}.weight" for name in modules}
        return weights | {f"{name}.bias" for name, has_bias in modules.items() if has_bias}

    def count_weights(self) -> int:
        """Return the number of weights in the matrices. The others are too few to matter."""
        tables = sum(op.rows * op.target.width for op in self.operations if isinstance(op, Embed))
        products = (op for op in self.linears() if not (self.tied and op is self.head))
        return tables + sum(sum(op.parts.values()) * op.source.width for op in products)

    def weight_bytes(self, quantize: str | None, size: float) -> int:
        """`size` is the bytes of a weight that is not quantised. Tables stay at 8 bits or more."""
        if not quantize:
            return int(self.count_weights() * size)
        tables = self.vocabulary * self.output.width * (2 if self.head and not self.tied else 1)
        bits = {"int8": 8.5, "int4": 4.5}[quantize]  # with their groups' scales
        return int((tables * 8.5 + (self.count_weights() - tables) * bits) / 8)
