"""The operations that a family describes a model with. They name tensors, and hold none.

Each operation names the values that it reads and writes, and has its own sizes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Value:
    """An activation: [tokens, width]. Operations that name the same one share its buffer."""

    name: str
    width: int
    part_of: "Value | None" = None  # if it is only some columns of that one, from `first` on
    first: int = 0

    @property
    def whole(self) -> "Value":
        return self.part_of or self

    def split(self, *widths: int) -> list["Value"]:
        firsts = accumulate(widths, initial=0)
        return [Value(self.name, n, self, first) for n, first in zip(widths, firsts, strict=False)]


@dataclass(frozen=True)
class Norm:
    name: str | None  # None if it has no weight
    width: int
    epsilon: float
    centred: bool = False  # a layer norm, with a bias; otherwise an RMS norm
    offset: float = 0.0  # added to the stored weight


@dataclass(frozen=True)
class Vector:
    """A small tensor of any shape, which is read as a flat list of numbers."""

    name: str
    size: int


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float = 1.0
    # LongRoPE: every position of a sequence longer than `short_length` uses these instead.
    long_frequencies: tuple[float, ...] = ()
    short_length: int | None = None
    # M-RoPE: whether each frequency turns with an image's time, height or width, as 0, 1 or 2.
    parts: tuple[int, ...] = ()


@dataclass(frozen=True)
class Embed:
    """target (+)= scale * table[token or position]"""

    target: Value
    name: str
    rows: int
    scale: float = 1.0
    by_position: bool = False
    accumulate: bool = False
    in_file: bool = False  # it is so large that a runner should read only the rows that it needs
    image_scale: float = 0.0  # of the embeddings that an image's tokens have instead, if they do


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
    order: tuple[range, ...] = ()  # the fused outputs as the target has them, if not as stored
    exact: bool = False  # kept in float32, as rounding a router would choose other experts


@dataclass(frozen=True)
class Attend:
    """Causal attention over a KV cache. It uses up its source: queries, keys, values."""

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
    value_norm: Norm | None = None
    sinks: Vector | None = None  # for each head, a score that has no value
    # The number of an earlier attention, whose cache it reads. Its source is then only queries.
    shares: int | None = None
    accumulate = False


@dataclass(frozen=True)
class Convolve:
    """A causal convolution of each channel by itself. Its state is the last few inputs."""

    source: Value
    target: Value
    weight: Vector  # [channels, taps]
    bias: Vector | None = None
    activation: str = "NONE"
    accumulate = False

    @property
    def state_size(self) -> int:
        return self.weight.size - self.source.width


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule. For each head, with a state S of [key_size, value_size]:

    S = exp(-exp(log_rates) * softplus(a + time_bias)) * S
    S += outer(key, sigmoid(b) * (value - key @ S))
    target = query @ S

    Keys are scaled to length 1 first, and queries to 1 / sqrt(key_size).
    """

    source: Value  # queries, keys, values
    target: Value
    gates: Value  # each head's b, and then each head's a
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    log_rates: Vector
    time_bias: Vector
    accumulate = False

    @property
    def state_size(self) -> int:
        return self.heads * self.key_size * self.value_size


@dataclass(frozen=True)
class Elementwise:
    """target (+)= scale * factor * norm(source) * activation(gate)"""

    source: Value
    target: Value
    norm: Norm | None = None  # of each run of its own width
    gate: Value | None = None  # as wide as the source, or one number
    activation: str = "NONE"
    scale: float = 1.0
    factor: Vector | None = None  # one learnt number
    accumulate: bool = False


@dataclass(frozen=True)
class Experts:
    """target (+)= the experts that score highest, each applied to the source and weighted"""

    source: Value
    target: Value
    scores: Value
    experts: list[tuple[Linear, Linear]]  # each one's up and down projections
    chosen: int
    normalised: bool  # the chosen ones' weights are made to add up to 1
    sigmoid: bool = False  # weights are the scores' sigmoid, and otherwise their softmax
    preferences: Vector | None = None  # added to the weights, only to choose among them
    scales: Vector | None = None  # of each expert's weight, last of all
    accumulate: bool = True


Operation = Embed | Linear | Attend | Convolve | DeltaRule | Elementwise | Experts


@dataclass(frozen=True)
class WeightSizes:
    """The bytes of one weight of each kind, with its share of any scales."""

    tables: float
    matrices: float
    experts: float
    in_file: bool = False  # the tables that may stay in their files do

    @classmethod
    def of(
        cls, size: float, quantize: str | None, four_bit: str = "", in_file: bool = False
    ) -> "WeightSizes":
        """`size` is that of a plain weight. `four_bit` names the kinds stored in 4 bits."""
        size, tables = {"int8": (8.5 / 8,) * 2, "int4": (4.5 / 8, 8.5 / 8), None: (size, size)}[
            quantize
        ]
        matrices, experts = (
            4.5 / 8 if kind in four_bit else size for kind in ("matrices", "experts")
        )
        return cls(tables, matrices, experts, in_file)


@dataclass(frozen=True)
class Program:
    """The operations leave their result in `output`, and `norm` makes it the last hidden state."""

    operations: list[Operation]
    output: Value
    norm: Norm
    head: Linear | None  # from `output`, through `norm`, to logits
    context: int
    tied: bool = False  # the head is the embedding table
    idle: tuple[str, ...] = ()  # modules that checkpoints may hold, and that the model never runs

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

    @property
    def window(self) -> int:
        """How far back sliding layers see, or 0 if their caches must keep the whole text."""
        return 0 if self.recurrences else max((op.window for op in self.attention), default=0)

    def token_bytes(self, value_bytes: int, head_multiple: int = 1, sliding: bool = False) -> int:
        """Return the KV cache's bytes for each token, or only those of the `sliding` layers.

        A runner may pad a head to a multiple.
        """
        stored = (op for op in self.attention if op.shares is None and op.window >= sliding)
        sizes = ((op.key_heads, op.head_size + -op.head_size % head_multiple) for op in stored)
        return sum(2 * heads * size * value_bytes for heads, size in sizes)

    @property
    def recurrences(self) -> list[Convolve | DeltaRule]:
        return [op for op in self.operations if isinstance(op, Convolve | DeltaRule)]

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent state, which is held in float32."""
        return 4 * sum(op.state_size for op in self.recurrences)

    def last_mixer(self, counting_shared: bool = True) -> int:
        """Return the index of the operation after which only the rows with outputs are needed.

        Attention that shares a cache stores nothing, so a runner may give it only those rows too.
        """
        return max(
            index
            for index, op in enumerate(self.operations)
            if isinstance(op, Embed | Convolve | DeltaRule)
            or (isinstance(op, Attend) and (counting_shared or op.shares is None))
        )

    def live_values(self) -> list[set[Value]]:
        """Return, for each operation, the values that are still read after it."""
        live = [{self.output}]
        for op in self.operations[:0:-1]:
            named = (v for key, v in vars(op).items() if key != "target" or op.accumulate)
            live.append(live[-1] - {op.target} | {v.whole for v in named if isinstance(v, Value)})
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
        vectors = set()
        for op in (*self.operations, self):
            held = vars(op).values()
            modules |= {n.name: n.centred for n in held if isinstance(n, Norm) and n.name}
            modules |= {op.name: False} if isinstance(op, Embed) else {}
            vectors |= {vector.name for vector in held if isinstance(vector, Vector)}
        weights = {f"{name}.weight" for name in modules}
        return (
            vectors
            | weights
            | modules.keys()
            | {f"{name}.bias" for name, has_bias in modules.items() if has_bias}
        )

    def count_weights(self) -> int:
        """Return the number of weights in the layers' matrices, without the tables."""
        return _count(op for op in self.linears() if op is not self.head)

    def weight_bytes(self, sizes: WeightSizes) -> int:
        embeds = (op for op in self.operations if isinstance(op, Embed))
        tables = sum(
            op.rows * op.target.width for op in embeds if not (sizes.in_file and op.in_file)
        )
        tables += self.head.target.width * self.output.width if self.head and not self.tied else 0
        others = _count(op for op in self.operations if isinstance(op, Linear))
        experts = self.count_weights() - others
        return int(tables * sizes.tables + others * sizes.matrices + experts * sizes.experts)


def _count(linears: Iterable[Linear]) -> int:
    return sum(op.target.width * op.source.width * (1 + op.gated) for op in linears)
