"""A checkpoint as the native runners see it: a program, its tensors and its adapters."""

from dataclasses import dataclass

from causeway.base.errors import UnsupportedError
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.formats import read_tensors
from causeway.checkpoint.tensors import Resized
from causeway.models.families import describe
from causeway.models.lora import Lora, check_plain
from causeway.models.program import Program
from causeway.models.weights import Weights


def program_of(checkpoint: Checkpoint) -> Program:
    """From configs alone. Raises UnsupportedError if no native runner could be exact."""
    program = describe(checkpoint.config)
    for adapter in checkpoint.adapters.values():
        check_plain(adapter.config)
    return program


@dataclass(frozen=True)
class Model:
    program: Program
    weights: Weights
    loras: dict[int, Lora]  # by adapter number

    @classmethod
    def open(cls, checkpoint: Checkpoint) -> "Model":
        """Tie the head, and put in any tensors that an adapter saved whole, with added tokens."""
        alone = list(checkpoint.adapters) == [0]
        loras = {number: Lora(adapter, alone) for number, adapter in checkpoint.adapters.items()}
        weights = Weights(read_tensors(checkpoint.base))
        program = program_of(checkpoint)
        embedding = f"{program.embedding.name}.weight"
        head = "lm_head.weight"
        if program.tied:
            weights.tie(embedding, head)
        tables = (embedding, head)
        if rows := checkpoint.edits.vocabulary:
            weights.replace({name: Resized.of(weights.tensors[name], rows) for name in tables})
        saved = loras[0].replacements if 0 in loras else {}
        weights.replace(saved)
        if rows or saved:
            sizes = {weights.tensors[name].shape[0] for name in tables}
            if len(sizes) > 1:
                raise UnsupportedError(
                    "its adapter resizes only one of the embeddings and the head"
                )
            program = describe({**checkpoint.config, "vocab_size": sizes.pop()})
        for lora in loras.values():
            lora.check_fits(program)
        return cls(program, weights, loras)
