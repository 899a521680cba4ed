"""`LLM.classify`, against transformers."""

import numpy as np
import pytest

from causeway import LLM, RequestError
from tests.support import oracle, watch_steps

LABELS = ["good", "bad", "so-so"]
CHAT = [{"role": "user", "content": "Is it good?"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return oracle.build(tmp_path_factory.mktemp("model"), "llama", **oracle.AWKWARD)


def chances(folder, opening, labels):
    tokenizer, model = (
        oracle.transformers.AutoTokenizer.from_pretrained(folder),
        oracle.load(folder),
    )
    texts = (tokenizer.encode(opening + label, add_special_tokens=False) for label in labels)
    logprobs = np.array([oracle.logprobs(model, text).sum(dtype=float) for text in texts])
    return np.exp(logprobs - logprobs.max())


@pytest.mark.parametrize("prompt", ["It was", "It was ", CHAT])
def test_probabilities_are_the_labels_likelihoods(folder, prompt):
    llm = LLM(folder, dtype="float32")
    opening = llm._service.prompter.template.render(CHAT, {}) if prompt is CHAT else "It was "
    expected = chances(folder, opening, LABELS)
    found = llm.classify(prompt, LABELS)
    logs = np.log(list(found.probabilities.values()))
    np.testing.assert_allclose(logs, np.log(expected / expected.sum()), atol=5e-3)
    assert found.label == LABELS[expected.argmax()]
    assert llm.classify([prompt, prompt], LABELS) == [found, found]


def test_a_label_that_begins_another_does_not_count_it(scripted):
    llm = LLM(scripted("a", "b", "</s>"))
    assert (
        llm.classify(
            "x",
            ["a", "a b"],
        ).label
        == "a"
    )
    assert llm.classify(CHAT, ["a", "ab"]).label == "ab"


def test_labels_share_their_prompt(folder):
    llm, tokens = LLM(folder), []
    watch_steps(llm, lambda chunks: tokens.extend(len(chunk.tokens) for chunk in chunks))
    llm.classify("~" * 320, LABELS)
    assert sum(tokens) < 320 + len(LABELS) * 40


@pytest.mark.parametrize(
    ("labels", "parameters", "message"),
    [
        ("good,bad", {}, "two or more different texts"),
        (["a", "a"], {}, "two or more different texts"),
        (["a", " a"], {}, "the same tokens"),
        (LABELS, {"temperature": 1}, "leave out temperature"),
    ],
)
def test_mistakes(tiny_llm, labels, parameters, message):
    with pytest.raises(RequestError, match=message):
        tiny_llm.classify("It was", labels, **parameters)
