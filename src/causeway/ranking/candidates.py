"""The models and adapters to rank, grouped so that each base is read once."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from causeway.base.options import read_options
from causeway.checkpoint.checkpoint import Checkpoint

_STEP = re.compile(r"checkpoint-(\d+)")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "chat_template.jinja")


@dataclass(frozen=True)
class Candidate:
    name: str
    step: int | None  # of training
    model: str  # to load
    tokenizer: str | None = None  # that it was trained with, if that is not the model's
    adapter: str | None = None  # to add to it
    is_base: bool = False


def find_candidates(paths: Sequence[str], options: Mapping[str, Any]) -> list[Candidate]:
    """Return them in order of training, after their base. Those of one model are neighbours."""
    groups: dict[object, list[Candidate]] = {}
    for name, path, step in (one for given in paths for one in _expanded(given, len(paths) > 1)):
        checkpoint = Checkpoint.open(path, read_options(options))
        adapter = checkpoint.adapters.get(0)
        if adapter is None:
            groups[path] = [Candidate(name, step, path)]
            continue
        base, tokenizer = str(checkpoint.base.path), checkpoint.tokenizer_folder.path
        files = (tokenizer / one for one in _TOKENIZER_FILES)
        key = (base, *(file.read_bytes() for file in files if file.exists()))
        own = None if adapter.changes_base else str(tokenizer)
        is_new = not any(one.model == base for group in groups.values() for one in group)
        title = f"base ({checkpoint.base.name})"
        group = groups.setdefault(key, [Candidate(title, 0, base, own, is_base=True)] * is_new)
        if adapter.changes_base or adapter.variants():
            groups[path] = [Candidate(name, step, path)]
        else:
            shared = group[0].tokenizer if group else own
            group.append(Candidate(name, step, base, shared, str(adapter.folder.path)))
    return [candidate for group in groups.values() for candidate in group]


def _expanded(given: str, among_others: bool) -> list[tuple[str, str, int | None]]:
    """A Trainer's output folder stands for its checkpoints, and any final model that differs."""
    folder = Path(given)
    saved = [path for path in folder.glob("checkpoint-*") if _STEP.fullmatch(path.name)]
    saved = sorted((path for path in saved if any(path.glob("*config.json"))), key=_step_of)
    found = [(str(p) if among_others else p.name, str(p), _step_of(p) or None) for p in saved]
    is_repeated = bool(saved) and _weights_of(folder) in ([], _weights_of(saved[-1]))
    return found if is_repeated else [*found, (given, given, _step_of(folder) or None)]


def _step_of(path: Path) -> int:
    return int(found[1]) if (found := _STEP.fullmatch(path.name)) else 0


def _weights_of(folder: Path) -> list[bytes]:
    """Return a sample from the middle of each file of weights."""
    samples = []
    for path in sorted([*folder.glob("*model*.safetensors"), *folder.glob("*model*.bin")]):
        with path.open("rb") as file:
            file.seek(path.stat().st_size // 2)
            samples.append(file.read(2**20))
    return samples
