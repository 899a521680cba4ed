"""Whether a model gives its own results when paged, or with a private cache: tried at load."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from causeway.base.errors import UnsupportedError, first_line
from causeway.checkpoint.config import FULL, SLIDING
from causeway.models.families import describe
from causeway.runners.base import BLOCK, Chunk, Query, SequenceParams
from causeway.runners.gpu.backends import KernelBackend, Trial, best_backend
from causeway.runners.gpu.loading import fastest_backend
from causeway.runners.gpu.operations import triton_operations
from causeway.runners.torch.layout import Layout, StagedLayout
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Upload
from causeway.runners.transformers.attention import PagedAttention
from causeway.runners.transformers.forward import Forward

logger = logging.getLogger("causeway")


def paging_obstacle(model: Any) -> str | None:
    """What the model's description alone says against paging."""
    config = model.config.get_text_config()
    if not type(model).__module__.startswith("transformers."):
        return "it has code of its own"
    kinds = set(getattr(config, "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or not kinds <= {FULL, SLIDING}:
        return "some of its layers are not plain attention"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "index_topk", None):
        return "its attention changes in long texts"
    return None


class SelfCheck:
    """Runs two short texts in pieces, and compares with the model's plain forward pass."""

    def __init__(self, model: Any, forward: Forward, device: torch.device, vocabulary: int) -> None:
        self._forward = forward
        self._device = device
        self._texts = [[(7 * n + 13 * at * at) % vocabulary for at in range(n)] for n in (11, 6)]
        is_exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
        self._tolerance = 1e-3 if is_exact else 0.1
        self._expected = [
            model(input_ids=torch.tensor([text], device=device), use_cache=False, return_dict=True)
            .logits[0, -2:]
            .float()
            .to(device)
            for text in self._texts
        ]
        self.vocabulary = self._expected[0].shape[1]

    def try_paging(self, attention: PagedAttention) -> str | None:
        """Leaves the forward pass paged, or says why not."""
        self._forward.use(attention)
        if obstacle := self._problem(self._paged, attention.tile_tokens()):
            self._forward.use(None)
        return obstacle

    def try_private_cache(self) -> None:
        if problem := self._problem(self._unpaged) if self._forward.cache_name else "it has none":
            logger.warning(
                "this model's cache is unusable, so each token rereads the text: %s", problem
            )
            self._forward.cache_name = None

    def _problem(
        self,
        run: Callable[[Slots, list[Chunk], Layout], torch.Tensor],
        tile_tokens: int | None = None,
    ) -> str | None:
        slots = Slots(len(self._texts), BLOCK, self._device)
        for slot, text in enumerate(self._texts):
            slots.open(slot, SequenceParams(len(text), 0), (), ())
        try:
            for row, (start, end) in enumerate([(0, -1), (-1, None)]):
                chunks = [
                    Chunk(slot, start % len(text), tuple(text[start:end]), (slot,), (Query(),))
                    for slot, text in enumerate(self._texts)
                ]
                staged = StagedLayout(slots, chunks, upload := Upload(), tile_tokens)
                upload.send(self._device)
                expected = torch.stack([logits[row] for logits in self._expected]).nan_to_num(
                    0, 0, 0
                )
                error = (
                    run(slots, chunks, staged.arrive()).float().nan_to_num(0, 0, 0) - expected
                ).std()
                if not error <= self._tolerance * expected.std():
                    logger.warning(
                        "a way of running this model fails its self-check, and is not used"
                    )
                    return "its results differ from a plain forward pass"
        except UnsupportedError as reason:
            return str(reason)
        except Exception as error:
            return f"it raises {type(error).__name__}: {first_line(error)}"
        return None

    def _paged(self, slots: Slots, chunks: list[Chunk], layout: Layout) -> torch.Tensor:
        return self._forward.paged(layout)

    def _unpaged(self, slots: Slots, chunks: list[Chunk], layout: Layout) -> torch.Tensor:
        return torch.cat([self._forward.unpaged(slots, chunk) for chunk in chunks])


def with_triton(model: Any, check: SelfCheck, plain: PagedAttention) -> PagedAttention | None:
    """Attention by the Triton kernel, if it passes the GPU runner's probe and then this check."""
    device, *others = plain.block_bytes()
    shape, *other_shapes = plain.shapes
    heads, key_heads, size, value_size = shape
    if others or other_shapes or size != value_size or size > 256 or not can_run_triton(device):
        return None
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": size}
    small = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    program = describe({"model_type": "llama", **sizes, **small})
    dtype = str(model.dtype).removeprefix("torch.")
    if (
        best_backend(Trial(program, str(device), dtype, None, KernelBackend.TRITON))
        is not KernelBackend.TRITON
    ):
        return None
    attention = PagedAttention(2, triton_operations(fast_dot=True), heads // key_heads)
    return None if check.try_paging(attention) else attention


def can_run_triton(device: torch.device) -> bool:
    return not torch.version.hip and fastest_backend(device) is KernelBackend.GRAPHS
