"""Keeping the engine full of a job's rows."""

import json

import pytest

from causeway import CompletionHandler, MathHandler
from causeway.handlers.base import deployment_of
from causeway.jobs.driver import Driver
from causeway.jobs.payloads import Payloads
from causeway.jobs.source import Source
from causeway.jobs.tasks import HandlerTask
from causeway.runners.base import BLOCK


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


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_rows_that_share_less_than_a_block_reuse_it_and_keep_their_bits(
    tiny_folder, tmp_path, dtype
):
    rows = [{"inputs": f"Say whether it is kind: {n} cats"} for n in range(150)]
    (path := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    handler = CompletionHandler(tiny_folder, dtype=dtype)
    parameters = {"max_new_tokens": 2, "do_sample": False, "details": True}
    deployment, source, firsts = deployment_of(handler), Source(path), []
    runner = deployment.service.runner
    open_slot = runner.open
    runner.open = lambda *given: firsts.append(len(given[2])) or open_slot(*given)

    records = list(Driver(HandlerTask(deployment, Payloads(source, parameters))).records(source, 0))
    assert any(first % BLOCK for first in firsts)
    runner.copy_block = lambda *_: pytest.fail("a handler's call must not match single tokens")
    for row, record in zip(rows, records, strict=True):
        (alone,) = handler(row | {"parameters": parameters})
        assert record["details"]["tokens"] == alone["details"]["tokens"]
