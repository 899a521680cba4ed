"""Whatever breaks, each caller hears of it, and health tells whether the model still works."""

import numpy as np
import pytest

from causeway import LLM, RequestError
from causeway.service.reply import Reply
from causeway.text.guides import Guide
from testbed import tiny
from tests.support import eventually

FAULTS = [MemoryError, KeyboardInterrupt, SystemExit]


def raising(fault):
    def broken(*_):
        raise fault("planted")

    return broken


def trouble(llm):
    eventually(lambda: not llm._service.engines.loops[0].engine.busy)
    return llm._service.engines.trouble(60)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "place", ["launch", "add", "next_batch", "remove", "generated", "_last_delta", "observer"]
)
def test_a_fault_anywhere_is_reported_and_the_next_request_is_served(tiny_folder, place, fault):
    llm = LLM(tiny_folder)
    loop = llm._service.engines.loops[0]
    owners = {"launch": loop.engine.runner, "generated": Reply, "_last_delta": Reply}
    with pytest.MonkeyPatch.context() as patch:
        if place == "observer":
            patch.setattr(loop, "observers", [raising(fault)])
        else:
            patch.setattr(owners.get(place, loop.engine.scheduler), place, raising(fault))
        replies = llm.generate(["a", "b"], max_new_tokens=3, eos_token_id=[])
        trouble(llm)
    # A reply that is whole by the time of the fault is still delivered.
    assert {"remove": False, "observer": False}.get(place, True) == (
        "planted" in str(replies[0].error)
    )
    assert llm.generate("Hi", max_new_tokens=2).error is None
    assert trouble(llm) is None


def test_a_runner_that_fails_every_step_is_unhealthy(tiny_folder):
    llm = LLM(tiny_folder)
    llm._service.runner.launch = raising(RuntimeError)
    llm.generate("Hi")
    eventually(lambda: "fails even on one token" in str(trouble(llm)))


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_broken_token_inside_a_prompt_fails_its_request_alone(isa, dtype, value, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][77] = value

    llm = LLM(tiny.random_model(tmp_path, changes=spoil), dtype=dtype)
    for _ in range(2):  # the second time, nothing of it may be in the prefix cache
        bad, good = llm.generate([[5, 77] + [6] * 70, [5] * 9], max_new_tokens=1)
        assert "not finite" in bad.error
        assert good.error is None
    assert trouble(llm) is None


@pytest.mark.parametrize("method", ["allowed", "forced", "consume"])
def test_a_failing_grammar_ends_only_its_own_request(tiny_llm, monkeypatch, method):
    settings = {"max_new_tokens": 400, "eos_token_id": [], "seed": 1}
    expected = tiny_llm.generate("Hi", **settings).text
    monkeypatch.setattr(Guide, method, raising(KeyboardInterrupt))
    neighbour = tiny_llm.stream("Hi", **settings)
    first = next(neighbour)
    with pytest.raises(RequestError, match=r"could not be followed \(planted"):
        tiny_llm.generate("Hi", grammar={"type": "regex", "value": "[ab]{9}"}).raise_error()
    assert first + "".join(neighbour) == expected
