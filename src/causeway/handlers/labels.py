"""Classification as a dialect, which `causeway batch` calls for --choices or a trained head."""

from collections.abc import Sequence
from typing import Any

from causeway.handlers.dialect import Dialect
from causeway.handlers.payload import Payload
from causeway.handlers.preset import Preset
from causeway.service.exchange import Exchange
from causeway.service.view import ModelView
from causeway.tasks.heads import classify


class LabelDialect(Dialect):
    def __init__(self, model: ModelView, preset: Preset, labels: Sequence[str] | None) -> None:
        """With no `labels`, the model's trained head answers."""
        super().__init__(model, preset)
        self._labels = labels
        head = None if labels else model.head(preset.parameters.get("adapter_id"))
        kind = "score" if head and head.activation == "none" else "probability"
        names = head.labels if head else labels or ()
        self.columns = ("label", *(f"{kind}_{label}" for label in names))

    def exchange(self, data: object) -> Exchange[Any]:
        payload = Payload.parse(data, self.extras, lenient=False)
        prompts = list(map(self.preset.instruct, payload.prompts(prefer_messages=True)[0]))
        found = yield from classify(self._model, prompts, self._labels, payload.parameters)
        rows = ((one.label, *one.probabilities.values()) for one in found)
        return [dict(zip(self.columns, row, strict=True)) for row in rows]
