"""A copy of a model for transformers' own code to run, apart from the engine."""

from dataclasses import dataclass, replace

from causeway.base import machine
from causeway.base.options import Options
from causeway.checkpoint.adapter import Adapter
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.runners import transformers as torch_runner
from causeway.runners.transformers import packed
from causeway.runners.transformers.loading import Loaded, explained, load_model


@dataclass(frozen=True)
class Apart:
    """On a CPU its matrices stay in their files until each is first used."""

    loaded: Loaded
    checkpoint: Checkpoint
    options: Options

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, options: Options, device: str, adapter: Adapter | None
    ) -> "Apart":
        adapters = {0: adapter} if adapter else {}
        plan = torch_runner.plan(replace(checkpoint, adapters=adapters), options, device)
        loaded = load_model(plan, options.threads or machine.usable_cores())
        if rows := checkpoint.edits.vocabulary:
            loaded.model.resize_token_embeddings(rows)
        if adapters:
            from causeway.runners.transformers.adapters import Adapters

            Adapters(loaded.model, adapters)
        return cls(loaded, checkpoint, options)

    def pack(self) -> None:
        if self.loaded.is_ours:
            rounding = self.checkpoint.rounding(self.options.dtype == "float32")
            with explained(self.checkpoint.folder.name):
                packed.pack(self.loaded.model, self.loaded.kernels, rounding)

    def read(self) -> None:
        """Give it plain weights instead, which can be changed."""
        if self.loaded.is_ours:
            for weight in self.loaded.model.parameters():
                _ = weight.data  # which reads a `Deferred`
            self.loaded.model.to(self.loaded.kernels.device)
