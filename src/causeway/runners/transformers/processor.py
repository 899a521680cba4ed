"""A checkpoint's own processor, from transformers: an image to pixel values and prompt text."""

from collections.abc import Mapping
from typing import Any

import transformers

from causeway.base.errors import LoadError, UnsupportedError, first_line, install_hint
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.runners.transformers import openmp
from causeway.runners.transformers.loading import explained

_FILES = ("preprocessor_config.json", "processor_config.json")


class Processor:
    """For one thread at a time."""

    def __init__(self, checkpoint: Checkpoint, trusted: bool, sample: str) -> None:
        """`sample` is a prompt with one image, as the chat template writes it."""
        own = checkpoint.folder if any(map(checkpoint.folder.has, _FILES)) else checkpoint.base
        with explained(f"the processor of {own.name}"):
            try:
                load: Any = transformers.AutoProcessor.from_pretrained
                self._processor = load(own.path, trust_remote_code=trusted)
            except ImportError as error:
                lack = first_line(error).partition(" but ")[0]
                raise LoadError(f"{lack} ({install_hint('vision')})") from None
        named = (getattr(self._processor, key, None) for key in ("boi_token", "image_token"))
        tokens = [str(token) for token in named if token]
        if not tokens:
            raise UnsupportedError("its processor has no token for an image")
        self.placeholder = next((one for one in tokens if sample.count(one) == 1), tokens[0])
        self._sample = sample if sample.count(self.placeholder) == 1 else f"a{self.placeholder}a"
        # No interface says what a processor makes of the placeholder, so its tokenizer tells us.
        tokenizer = self._processor.tokenizer
        kind = type(tokenizer)
        self._tokenised = ""

        def tokenize(own: Any, text: Any, *others: Any, **named: Any) -> Any:
            self._tokenised = text if isinstance(text, str) else text[0]
            return kind.__call__(own, text, *others, **named)

        tokenizer.__class__ = type(kind.__name__, (kind,), {"__call__": tokenize})

    def process(self, image: Any) -> tuple[str, Mapping[str, Any]]:
        """Return the text that takes the placeholder's place, and the model's inputs."""
        if not getattr(self._processor.image_processor, "do_convert_rgb", False):
            image = image.convert("RGB")
        inputs = self._processor(text=[self._sample], images=[[image]], return_tensors="pt")
        openmp.dismiss_workers()
        before, after = self._sample.split(self.placeholder)
        if not (self._tokenised.startswith(before) and self._tokenised.endswith(after)):
            raise UnsupportedError("its processor rewrites the text around an image")
        return self._tokenised[len(before) : len(self._tokenised) - len(after)], dict(inputs)
