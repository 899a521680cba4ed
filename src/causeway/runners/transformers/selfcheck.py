"""What a model may use, found at load by comparing each way of running it with the plain one."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from causeway.base.errors import LoadError, UnsupportedError, first_line
from causeway.models.families import describe
from causeway.runners.base import BLOCK, Capacity, Chunk, Query, SequenceParams
from causeway.runners.gpu.backends import KernelBackend, Trial, best_backend
from causeway.runners.gpu.loading import fastest_backend
from causeway.runners.gpu.operations import REFERENCE, triton_operations
from causeway.runners.transformers import experts
from causeway.runners.transformers.batching import BATCHINGS
from causeway.runners.transformers.forward import Forward
from causeway.runners.transformers.kernels import Kernels
from causeway.runners.transformers.passes import Passes, Way

logger = logging.getLogger("causeway")

_LENGTHS = (13, 8)
_IN_CHUNKS = (0, 3, -2, -1, None)  # where the texts are cut
_PROMPT_WHOLE = (0, -2, -1, None)
_CAPACITY = Capacity(0, BLOCK, len(_LENGTHS), sequences=len(_LENGTHS), has_state=True)


@dataclass(frozen=True)
class Findings:
    way: Way
    obstacle: str | None  # why it runs alone
    takes_chunks: bool  # of a prompt, when it does
    block_bytes: dict[torch.device, int]
    state_bytes: int
    vocabulary: int


class SelfCheck:
    """Runs two short texts in pieces, and compares with the model's plain forward pass."""

    def __init__(self, model: Any, forward: Forward, kernels: Kernels) -> None:
        self._model = model
        self._forward = forward
        self._kernels = kernels
        size = len(model.get_input_embeddings().weight)
        self._texts = [[(7 * n + 13 * at * at) % size for at in range(n)] for n in _LENGTHS]
        self._tolerance = 1e-3 if kernels.exact else 0.1
        # It warns of slow functions, which only this plain pass uses.
        logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
        self._expected = list(map(forward.plain, self._texts))
        if not any(logits.isfinite().any() for logits in self._expected):
            raise LoadError(
                f"the model's results are not finite in {str(kernels.dtype)[6:]}: "
                "set dtype to bfloat16 or float32, or check its weights"
            )

    def try_experts(self) -> None:
        """Leave the experts on our grouped products, if those give what their own code does."""
        self._forward.use_experts(experts.IMPLEMENTATION)
        try:
            self._compare(self._forward.plain(self._texts[0]), self._expected[0])
        except Exception as error:
            logger.warning("the experts run one by one, as %s", _reason(error))
            self._forward.use_experts("eager")

    def find(self, needs_private_cache: bool) -> Findings:
        vocabulary = self._expected[0].shape[1]
        obstacle = "it has code of its own"
        is_builtin = type(self._model).__module__.startswith("transformers.")
        for batching in BATCHINGS if is_builtin else ():
            try:
                passes, _ = self._run(Way(batching), _IN_CHUNKS)
            except Exception as error:
                is_known = isinstance(error, UnsupportedError)
                obstacle = str(error) if is_known else "its code does not run on our cache"
                logger.debug("%s fails, as %s", batching.__name__, _reason(error), exc_info=True)
                continue
            if needs_private_cache:
                self._alone()
            layers = passes.layers
            way = self._with_triton(passes) or passes.way
            return Findings(way, None, True, layers.block_bytes(), layers.state_bytes, vocabulary)
        takes_chunks, token_bytes, state_bytes = self._alone()
        block_bytes = {self._kernels.device: BLOCK * token_bytes}
        return Findings(Way(None), obstacle, takes_chunks, block_bytes, state_bytes, vocabulary)

    def _alone(self) -> tuple[bool, int, int]:
        """Return whether its own cache takes chunks, and its bytes for each token and beside."""
        try:
            if not self._forward.cache_name:
                raise UnsupportedError("it has none")
            passes, noise = self._run(Way(None), _PROMPT_WHOLE)
        except Exception as error:
            logger.warning("each token rereads the text, as its cache fails: %s", _reason(error))
            self._forward.cache_name = None
            return False, 0, 0
        more, fewer = (sum(_sizes(slot.private_cache, set())) for slot in passes.slots.values())
        token_bytes = (more - fewer) // (_LENGTHS[0] - _LENGTHS[1])
        try:  # some caches forget a recurrent state when they are given several tokens
            takes_chunks = self._run(Way(None), _IN_CHUNKS)[1] <= 3 * noise + 1e-6
        except Exception:
            takes_chunks = False
        return takes_chunks, token_bytes, more - token_bytes * _LENGTHS[0]

    def _run(self, way: Way, cuts: tuple[int | None, ...]) -> tuple[Passes, float]:
        """Also return the largest error."""
        passes, errors = Passes(self._forward, self._kernels, way, _CAPACITY, None), []
        for slot, text in enumerate(self._texts):
            passes.open(slot, SequenceParams(len(text), 0, keep_logits=True), (), ())
        for start, end in pairwise(cuts):
            chunks = [
                Chunk(slot, (start or 0) % len(text), tuple(text[start:end]), (slot,), (Query(0),))
                for slot, text in enumerate(self._texts)
            ]
            found = [torch.tensor(one.logits) for one in passes.launch(chunks).collect()]
            expected = [logits[:end][-1].cpu() for logits in self._expected]
            errors.append(self._compare(torch.stack(found), torch.stack(expected)))
        return passes, max(errors)

    def _compare(self, found: Tensor, expected: Tensor) -> float:
        counts = expected.abs() < 1e4  # a model may rule tokens out with the lowest number
        error = float((found - expected)[counts].std() / expected[counts].std().clamp(min=1e-20))
        if not error <= self._tolerance:
            raise UnsupportedError("its results would differ from a plain forward pass")
        return error

    def _with_triton(self, plain: Passes) -> Way | None:
        """Switch to Triton's kernels, if they pass the GPU runner's probe and then this check."""
        kernels, layers = self._kernels, plain.layers
        if len(layers.block_bytes()) > 1 or not can_run_triton(kernels.device):
            return None
        heads, key_heads, size, _ = max(layers.shapes, default=(1, 1, 64, 64))
        family = "qwen3_moe" if experts.has_interface(self._model) else "llama"
        config = {"model_type": "qwen3_next" if layers.state_bytes else family}
        config |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": size}  # type: ignore[dict-item]
        config |= {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4}  # type: ignore[dict-item]
        dtype = str(kernels.dtype).removeprefix("torch.")
        best = KernelBackend.TRITON
        trial = Trial(describe(config), str(kernels.device), dtype, kernels.quantize, best)
        if best_backend(trial) is not best:
            return None
        kernels.run = triton_operations(fast_dot=True)
        if any(key != value or key > 512 for _, _, key, value in layers.shapes):
            kernels.run = replace(
                kernels.run, attention=REFERENCE.attention, tile_tokens=REFERENCE.tile_tokens
            )
        tiles = (kernels.run.tile_tokens(h // k, size) for h, k, size, _ in layers.shapes)
        way = Way(plain.way.batching, min(filter(None, tiles), default=None))
        try:
            return self._run(way, _IN_CHUNKS)[0].way
        except Exception as error:
            logger.warning("Triton's kernels fail their self-check, as %s", _reason(error))
            kernels.run = REFERENCE
            return None


def can_run_triton(device: torch.device) -> bool:
    return not torch.version.hip and fastest_backend(device) is KernelBackend.GRAPHS


def _reason(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return str(error)
    return f"it raises {type(error).__name__}: {first_line(error)}"


def _sizes(held: Any, seen: set[int]) -> Iterator[int]:
    """Yield the bytes of each tensor in a cache of any class."""
    if isinstance(held, Tensor):
        yield held.nbytes
    elif id(held) not in seen and not isinstance(held, type):
        seen.add(id(held))
        named = held if isinstance(held, dict) else getattr(held, "__dict__", {})
        for part in held if isinstance(held, list | tuple) else named.values():
            yield from _sizes(part, seen)
