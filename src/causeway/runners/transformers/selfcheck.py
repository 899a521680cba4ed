"""Whether a model gives its own results when paged, or with a private cache: tried at load."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from causeway.base.errors import UnsupportedError, first_line
from causeway.checkpoint.config import FULL, SLIDING
from causeway.runners.base import Chunk, Query, Rules
from causeway.runners.torch.slots import NewTokens, Slots
from causeway.runners.torch.transfer import Upload
from causeway.runners.transformers.attention import Layout, PagedAttention
from causeway.runners.transformers.forward import Forward, Unpaged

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
        self._tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
        self._expected = [
            model(input_ids=torch.tensor([text], device=device), use_cache=False, return_dict=True)
            .logits[0, -2:]
            .float()
            .to(device)
            for text in self._texts
        ]
        self.vocabulary = self._expected[0].shape[1]

    def try_paging(self) -> str | None:
        """Leaves the forward pass paged, or says why not."""
        self._forward.use(PagedAttention(blocks=2))
        if obstacle := self._problem(self._paged):
            self._forward.use(None)
        return obstacle

    def try_private_cache(self) -> None:
        if problem := self._problem(self._unpaged) if self._forward.cache_name else "it has none":
            logger.warning(
                "this model's cache is unusable, so each token rereads the text: %s", problem
            )
            self._forward.cache_name = None

    def _problem(self, run: Callable[[Slots, list[Chunk], Upload], torch.Tensor]) -> str | None:
        slots = Slots(len(self._texts), self._device)
        for slot, text in enumerate(self._texts):
            slots.open(slot, Rules(len(text), 0), (), ())
        try:
            for row, (start, end) in enumerate([(0, -1), (-1, None)]):
                chunks = [
                    Chunk(slot, start % len(text), tuple(text[start:end]), (slot,), (Query(),))
                    for slot, text in enumerate(self._texts)
                ]
                NewTokens(slots, chunks, upload := Upload())
                expected = torch.stack([logits[row] for logits in self._expected]).nan_to_num(
                    0, 0, 0
                )
                error = (run(slots, chunks, upload).float().nan_to_num(0, 0, 0) - expected).std()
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

    def _paged(self, slots: Slots, chunks: list[Chunk], upload: Upload) -> torch.Tensor:
        layout = Layout(slots, chunks, upload)
        upload.send(self._device)
        return self._forward.paged(layout)

    def _unpaged(self, slots: Slots, chunks: list[Chunk], upload: Upload) -> torch.Tensor:
        inputs = [Unpaged(slots[chunk.slot], chunk, upload) for chunk in chunks]
        upload.send(self._device)
        return torch.cat([self._forward.unpaged(one) for one in inputs])
