"""Putting each candidate through the test set, as a batch job of its own that can resume."""

import gc
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from causeway.checkpoint.folder import Folder
from causeway.jobs.driver import Driver
from causeway.jobs.formats import read_records
from causeway.jobs.job import run_job
from causeway.jobs.references import Example, Examples
from causeway.ranking.candidates import Candidate
from causeway.ranking.metrics import Result
from causeway.ranking.task import EvalTask
from causeway.service.service import Service

_ADAPTER = "candidate"


def run_candidates(
    candidates: Sequence[Candidate],
    examples: Examples,
    options: Mapping[str, Any],
    new_tokens: Callable[[Service], int],
    settings: Mapping[str, Any],
    folder: Path,
    announce: Callable[[Candidate], None],
) -> dict[Candidate, list[Result]]:
    """A job's file is named after all that shapes it, so a changed run never meets a stale one."""
    source, results = examples.payloads.source, {}
    folder.mkdir(exist_ok=True)
    for (model, tokenizer), group in groupby(candidates, lambda one: (one.model, one.tokenizer)):
        own = {"tokenizer": tokenizer} if tokenizer else {}
        is_adapter = Folder.find(model).has("adapter_config.json")
        given = {k: v for k, v in options.items() if k != "base_model" or is_adapter}
        service = Service.load(model, {"draft_model": "none", **own, **given})
        chat = examples.payloads.chat and service.prompter.template.exists
        rows = Examples(replace(examples.payloads, chat=chat))
        most = new_tokens(service)
        for candidate in group:
            announce(candidate)
            if candidate.adapter:
                service.load_adapter(_ADAPTER, candidate.adapter)
            driver = Driver(EvalTask(service, rows, candidate.adapter and _ADAPTER, most))
            job = {**settings, "length of a reply": most, "chat": chat}
            job["adapter"] = candidate.adapter and Folder.find(candidate.adapter).fingerprint()
            outline = driver.outline()
            shaping = [job, source.digest(), source.column, outline.fingerprint, outline.options]
            path = folder / f"{hashlib.sha256(json.dumps(shaping).encode()).hexdigest()[:16]}.jsonl"
            run_job(driver, source, path, job, overwrite=False)
            results[candidate] = list[Result](read_records(path))
        service.engines.close()
        del service, driver
        gc.collect()  # the next model needs its memory
    return results


def reply_length(service: Service, examples: Sequence[Example], least: int | None) -> int:
    """Allow a reply half as much again as the longest reference."""
    if least is None:
        return 0
    longest = max((one.text + json.dumps(one.calls) * bool(one.calls) for one in examples), key=len)
    return max(least, len(service.vocabulary.encode(longest)) * 3 // 2)
