"""A checkpoint as the native runners see it: a program, its tensors and its adapters."""

from dataclasses import dataclass, replace

from causeway.base.errors import UnsupportedError, brief
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.formats.quantized import read_weights
from causeway.checkpoint.names import refuse_unused
from causeway.checkpoint.tensors import Patched, Resized
from causeway.models.families import describe, text_config
from causeway.models.lora import Lora
from causeway.models.program import Program
from causeway.models.weights import Weights

_TRAINED_ROWS = ".trainable_tokens_delta"


def program_of(checkpoint: Checkpoint) -> Program:
    """Describe a checkpoint from its configs. Raise UnsupportedError if no program is exact."""
    program = describe(checkpoint.config)
    for adapter in checkpoint.adapters.values():
        for key, value in adapter.variants():
            raise UnsupportedError(f"its adapter sets {key} to {brief(value)}")
    return program


@dataclass(frozen=True)
class Model:
    program: Program
    weights: Weights
    loras: dict[int, Lora]  # by adapter number

    @classmethod
    def open(cls, checkpoint: Checkpoint, exact: bool = False) -> "Model":
        """If `exact`, weights that were saved quantised are widened to float32."""
        alone = list(checkpoint.adapters) == [0]
        loras = {number: Lora(adapter, alone) for number, adapter in checkpoint.adapters.items()}
        program = program_of(checkpoint)
        tensors = read_weights(checkpoint.base, checkpoint.config, exact)
        weights = Weights(tensors, checkpoint.rounding(exact))
        weights.split_experts(program)
        unused = checkpoint.without_own_head(weights.tensors.keys() - program.tensors())
        refuse_unused(checkpoint.base.name, (n for n in unused if not n.startswith(program.idle)))
        tables = (f"{program.embedding.name}.weight", "lm_head.weight")
        lacks_head = tables[1] not in weights.tensors and not program.tied
        only_embeds = checkpoint.is_classifier or (lacks_head and checkpoint.needs_no_head)
        # A wrapper's two configs may disagree on the tie.
        if program.tied or only_embeds or (lacks_head and "text_config" in checkpoint.config):
            weights.tie(*tables)
        if rows := checkpoint.edits.vocabulary:
            weights.tensors |= {name: Resized.of(weights.tensors[name], rows) for name in tables}
        if (0 in loras and _put_in(loras[0], weights, tables)) or rows:
            sizes = {weights.tensors[name].shape[0] for name in tables}
            if len(sizes) > 1:
                raise UnsupportedError("its adapter resizes only the embeddings, or only the head")
            program = describe({**text_config(checkpoint.config), "vocab_size": sizes.pop()})
        for lora in loras.values():
            lora.check_fits(program)
        return cls(replace(program, head=None) if only_embeds else program, weights, loras)


def _put_in(lora: Lora, weights: Weights, tables: tuple[str, str]) -> bool:
    """Apply the tensors and rows that an adapter saved whole. Return False if it saved none."""
    saved = dict(lora.replacements)
    trained = {name: saved.pop(name) for name in list(saved) if name.endswith(_TRAINED_ROWS)}
    is_tied = weights.tensors.get(tables[0]) is weights.tensors.get(tables[1])
    refuse_unused(lora.adapter.folder.name, saved.keys() - weights.tensors.keys())
    weights.tensors |= saved
    if not trained:
        return bool(saved)
    size = max(lora.adapter.least_vocabulary, *(weights.tensors[n].shape[0] for n in tables))
    weights.tensors |= {name: Resized.of(weights.tensors[name], size) for name in tables}
    for name, rows in trained.items():
        module = name.removesuffix(_TRAINED_ROWS)
        indices = tuple(lora.adapter.trained_tokens(module))
        if (name := f"{module}.weight") not in tables or len(indices) != rows.shape[0]:
            raise UnsupportedError(f"its adapter trains rows of {module}")
        table = weights.tensors[name]
        patched = Patched(table.dtype, table.shape, table, indices, rows)
        weights.tensors |= {name: patched}
    # In PEFT a tied head follows the embeddings' rows, but the embeddings never follow the head's.
    if is_tied and f"lm_head{_TRAINED_ROWS}" not in trained:
        weights.tensors |= {tables[1]: weights.tensors[tables[0]]}
    return True
