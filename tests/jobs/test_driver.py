"""Keeping the engine full of a job's rows."""

import json

import pytest

from causeway import MathHandler
from causeway.handlers.base import deployment_of
from causeway.jobs.driver import Driver
from causeway.jobs.payloads import Payloads
from causeway.jobs.source import Source
from causeway.jobs.tasks import HandlerTask


@pytest.mark.slow
def test_a_rows_samples_are_still_cached_when_their_answers_are_forced(tiny_folder, tmp_path):
    problems = (json.dumps({"inputs": f"{n} plus 3?"}) for n in range(48))
    (path := tmp_path / "in.jsonl").write_text("\n".join(problems))
    parameters = {"samples": 8, "force_answer": True, "max_new_tokens": 128, "seed": 0}

    def tokens_computed(**options):
        handler = MathHandler(tiny_folder, speculate=False, **options)
        deployment, source, counts = deployment_of(handler), Source(path), []
        runner = deployment.service.runner
        launch = runner.launch
        runner.launch = lambda chunks: (
            counts.extend(len(c.tokens) for c in chunks) or launch(chunks)
        )
        driver = Driver(HandlerTask(deployment, Payloads(source, parameters)))
        assert not any("error" in record for record in driver.records(source, 0))
        return sum(counts)

    ample = tokens_computed(prefix_cache_memory="200MB")
    assert tokens_computed(prefix_cache_memory="6MB") < 1.05 * ample
