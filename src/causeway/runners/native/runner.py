"""Loading a checkpoint into the kernels, and stepping it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from causeway import machine
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.tensors import read_tensors
from causeway.errors import UnsupportedError
from causeway.options import Options
from causeway.runners.base import Capacity, Chunk, Pick
from causeway.runners.budget import plan_cache, require_room
from causeway.runners.native.assembly import Assembler
from causeway.runners.native.families import describe
from causeway.runners.native.kernels import load_kernels
from causeway.runners.native.packing import Packer
from causeway.runners.native.weights import Weights

_ROUNDED_TO = {"bfloat16": "BF16", "float16": "F16"}
_LOGIT_ROWS = 96  # computed at a time, so that a long text's logits never exist all at once


class NativeRunner:
    def __init__(self, folder: Folder, config: Mapping[str, Any], options: Options) -> None:
        program = describe(config)
        shape = program.shape
        instruction_set, kernels = load_kernels()
        if shape.head_size > kernels.MAX_HEAD_SIZE:
            raise UnsupportedError(f"its attention heads are {shape.head_size} wide")
        tensors = read_tensors(folder)

        exact, rounded_to = options.dtype == "float32", _ROUNDED_TO.get(options.dtype)
        weight_bytes = sum(
            math.prod(tensor.shape) * (4 if (rounded_to or tensor.dtype) == "F32" else 2)
            for tensor in tensors.values()
        )
        spare = require_room(weight_bytes, machine.free_memory())
        layers, heads, size = shape.layers, shape.key_heads, shape.head_size
        block_bytes = kernels.Cache.block_bytes(layers, heads, size, exact)
        context, blocks = plan_cache(options, shape.context, block_bytes, spare)

        threads = options.threads or machine.usable_cores()
        self._kernels = kernels
        self._pool = kernels.Pool(threads)
        packer = Packer(kernels, self._pool, rounded_to)
        cache = kernels.Cache(layers, blocks, heads, size, exact)
        self._model = Assembler(kernels, program, Weights(tensors), packer).model(self._pool, cache)
        self.capacity = Capacity(shape.vocabulary, context, blocks)
        self.description = (
            f"native runner, {instruction_set}, {threads} thread{'s' * (threads > 1)}, "
            f"{' and '.join(sorted(packer.formats)).lower()} weights"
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
