"""Loading a checkpoint into the kernels, and stepping it."""

from collections.abc import Sequence

from causeway.base import machine
from causeway.base.errors import UnsupportedError
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.config import context_length
from causeway.checkpoint.tensors import read_tensors
from causeway.models.families import describe
from causeway.models.lora import Lora, check_plain
from causeway.models.program import Program
from causeway.models.weights import Weights
from causeway.runners.base import Capacity, Chunk, Pick
from causeway.runners.budget import Needs, plan_cache, require_room
from causeway.runners.cpu.assembly import Assembler
from causeway.runners.cpu.kernels import load_kernels
from causeway.runners.cpu.packing import Packer, bytes_per_weight

_STORED = {"bfloat16": "BF16", "float16": "F16"}
# Roughly how many rows take as long to multiply as the weights take to read.
_FREE_ROWS = {"avx512_bf16": 7, "portable": 1}
_USUAL_FREE_ROWS = 4
_LOGIT_ROWS = 96  # computed at a time, so that a long text's logits never exist all at once


def survey(checkpoint: Checkpoint, options: Options, stored: str | None = None) -> Needs:
    """Whether the native runner can serve a checkpoint, and in how much memory. Reads no weights.

    `stored` is the dtype of the weights, where that is known better than the config says.
    """
    program, kernels = describe(checkpoint.config), load_kernels()[1]
    shape = program.shape
    if shape.head_size > kernels.MAX_HEAD_SIZE:
        raise UnsupportedError(f"its attention heads are {shape.head_size} wide")
    for adapter in checkpoint.adapters.values():
        check_plain(adapter.config)
    stored = stored or _STORED.get(str(checkpoint.config.get("torch_dtype")), "F32")
    exact = options.dtype == "float32"
    return Needs(
        int(program.count_weights() * bytes_per_weight(kernels, options, stored)),
        kernels.Cache.block_bytes(shape.layers, shape.key_heads, shape.head_size, exact),
        context_length(checkpoint.config, shape.context),
    )


class NativeRunner:
    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        survey(checkpoint, options)  # before any weights are downloaded
        alone = list(checkpoint.adapters) == [0]
        loras = {number: Lora(adapter, alone) for number, adapter in checkpoint.adapters.items()}
        weights = Weights(read_tensors(checkpoint.base))
        program = _fit_weights(checkpoint, weights, loras)
        shape, exact = program.shape, options.dtype == "float32"

        needs = survey(checkpoint, options, weights.main_dtype())
        spare = require_room(needs.weight_bytes, machine.free_memory())
        context, blocks = plan_cache(options, needs, spare)

        threads = options.threads or machine.usable_cores()
        instruction_set, kernels = load_kernels()
        self._kernels = kernels
        self._pool = kernels.Pool(threads)
        packer = Packer(kernels, self._pool, options)
        cache = kernels.Cache(shape.layers, blocks, shape.key_heads, shape.head_size, exact)
        self._model = Assembler(kernels, program, weights, loras, packer).model(self._pool, cache)
        free_rows = _FREE_ROWS.get(instruction_set, _USUAL_FREE_ROWS) if options.speculate else 0
        self.capacity = Capacity(shape.vocabulary, context, blocks, free_rows=free_rows)
        self.description = (
            f"native runner, {instruction_set}, {threads} thread{'s' * (threads > 1)}, "
            f"{' and '.join(sorted(packer.formats))} weights"
            + (", float32 arithmetic" if exact else "")
        )

    def step(self, chunks: Sequence[Chunk]) -> list[Pick]:
        self._model.forward(chunks)
        queries = [query for chunk in chunks for query in chunk.queries]
        picks = []
        for first in range(0, len(queries), _LOGIT_ROWS):
            asked = queries[first : first + _LOGIT_ROWS]
            logits = self._model.logits(first, len(asked))
            for row, found in enumerate(self._kernels.pick(self._pool, logits, asked)):
                kept = logits[row].copy() if asked[row].keep_logits else None
                picks.append(Pick._make((*found, kept)))
        return picks


def _fit_weights(checkpoint: Checkpoint, weights: Weights, loras: dict[int, Lora]) -> Program:
    """Tie the head, and put in the tensors that an adapter saved whole, which may add tokens."""
    program = describe(checkpoint.config)
    embedding, head = f"{program.embedding.name}.weight", "lm_head.weight"
    if program.tied:
        weights.tie(embedding, head)
    if 0 in loras and (saved := loras[0].replacements):
        weights.replace(saved)
        sizes = {weights.tensors[name].shape[0] for name in (embedding, head)}
        if len(sizes) > 1:
            raise UnsupportedError("its adapter resizes only one of the embeddings and the head")
        program = describe({**checkpoint.config, "vocab_size": sizes.pop()})
    for lora in loras.values():
        lora.check_fits(program)
    return program
