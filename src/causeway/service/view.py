"""What handlers and protocols may know of a loaded model. None of it needs the weights."""

from pathlib import Path
from typing import Protocol

from causeway.checkpoint.heads import Head
from causeway.checkpoint.pooling import Pooling
from causeway.service.defaults import ModelDefaults
from causeway.text.prompts import Prompter


class ModelView(Protocol):
    prompter: Prompter  # with the vocabulary, the chat template and the context
    defaults: ModelDefaults
    public_name: str  # a Hub id, or a folder's name without its path
    commit: str | None  # of a Hub model
    path: Path

    @property
    def adapters(self) -> list[str]: ...

    @property
    def has_named_adapters(self) -> bool:
        """Whether any adapter has had a name, even if it has been unloaded since."""

    @property
    def fingerprint(self) -> str: ...

    @property
    def pooling(self) -> Pooling: ...

    def head(self, adapter_id: str | None = None) -> Head | None: ...
