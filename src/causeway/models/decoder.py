"""A stack of layers, each a mixer and an MLP, on one residual stream."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from causeway.models.program import Elementwise, Embed, Linear, Norm, Operation, Program, Value
from causeway.models.settings import Settings


class Norms(NamedTuple):
    """The names of the norms before and after a branch, where it has them."""

    before: str | None
    after: str | None = None


@dataclass(frozen=True)
class Branch:
    """Where a block stands: its layer, and how it reads and writes the residual stream."""

    decoder: "Decoder"
    layer: str  # the prefix of its tensors' names
    norm: Norm | None
    result: Value  # the stream itself, or a value on its way to a norm

    def read(self, target: Value, parts: dict[str, int], **settings: Any) -> Linear:
        return Linear(self.decoder.stream, target, parts, self.norm, **settings)

    @property
    def adds(self) -> bool:
        return self.result == self.decoder.stream

    def write(self, source: Value, name: str, bias: bool = False) -> Linear:
        scale = self.decoder.branch_scale
        parts = {name: self.result.width}
        return Linear(source, self.result, parts, bias=bias, scale=scale, accumulate=self.adds)


class Block(Protocol):
    """A mixer or an MLP."""

    def operations(self, branch: Branch) -> Iterable[Operation]: ...


@dataclass(frozen=True)
class Decoder:
    """What lies around the blocks. The defaults are Llama's."""

    stream: Value
    layers: int
    vocabulary: int
    context: int
    epsilon: float
    tied: bool
    # Around each of a layer's blocks in turn.
    norms: tuple[Norms, ...] = (Norms("input_layernorm"), Norms("post_attention_layernorm"))
    last_norm: str = "norm"
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    image_scale: float = 1.0
    branch_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0

    @classmethod
    def read(
        cls, settings: Settings, epsilon: str = "rms_norm_eps", **differences: Any
    ) -> "Decoder":
        settings.assume(hidden_size=4096, num_hidden_layers=32, rms_norm_eps=1e-6)
        return cls(
            Value("hidden", settings.size("hidden_size")),
            settings.size("num_hidden_layers"),
            settings.size("vocab_size"),
            settings.size("max_position_embeddings"),
            settings.number(epsilon),
            bool(settings.get("tie_word_embeddings")),
            **differences,
        )

    def norm(self, name: str, width: int | None = None) -> Norm:
        return Norm(name, width or self.stream.width, self.epsilon, offset=self.norm_offset)

    def program(self, layers: Iterable[Sequence[Block | None]], *opening: Operation) -> Program:
        """`layers` has each layer's mixer and MLP. The `opening` follows the embedding."""
        operations: list[Operation] = [
            Embed(
                self.stream,
                "embed_tokens",
                self.vocabulary,
                self.embedding_scale,
                image_scale=self.image_scale,
            ),
            *opening,
        ]
        for number, blocks in enumerate(layers):
            for block, norms in zip(blocks, self.norms, strict=True):
                operations += self._branch(block, f"layers.{number}", norms) if block else ()
        norm = self.norm(self.last_norm)
        logits = Value("logits", self.vocabulary)
        parts = {"lm_head": self.vocabulary}
        head = Linear(self.stream, logits, parts, norm, cap=self.logit_cap, scale=self.logit_scale)
        return Program(operations, self.stream, norm, head, self.context, self.tied)

    def _branch(self, block: Block, layer: str, norms: Norms) -> Iterator[Operation]:
        before, after = (self.norm(f"{layer}.{name}") if name else None for name in norms)
        result = Value("branch", self.stream.width) if after else self.stream
        yield from block.operations(Branch(self, layer, before, result))
        if after:
            yield Elementwise(result, self.stream, after, accumulate=True)
