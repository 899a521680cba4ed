"""Speculative decoding saves steps and changes nothing."""

import numpy as np
import pytest

from causeway import LLM
from causeway.engine.proposers.lookup import Repetition
from tests.support import SMOLLM2, watch_steps

TEXT = "The ferry leaves the north pier at seven, and returns before the tide turns at noon."
COPY = [{"role": "user", "content": f"Repeat this exactly, twice:\n{TEXT}"}]


def count_rows(llm):
    rows = []
    watch_steps(llm, lambda chunks: rows.append(sum(len(c.tokens) for c in chunks)))
    return rows


@pytest.fixture(scope="module")
def models():
    llms = [LLM(SMOLLM2, speculate=speculate) for speculate in (True, False)]
    return [(llm, count_rows(llm)) for llm in llms]


@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": 0},
        {"temperature": 0.5, "seed": 1, "n": 2},
        {"temperature": 0.3, "seed": 2, "repetition_penalty": 1.02, "frequency_penalty": 0.05},
        {"temperature": 0, "no_repeat_ngram_size": 12},
        {"temperature": 0, "stop": "before the"},
    ],
)
def test_a_reply_is_the_same_in_fewer_steps(models, parameters, untimed):
    replies = []
    for llm, rows in models:
        rows.clear()
        found = llm.chat([COPY], max_new_tokens=30, details=True, **parameters)
        replies.append([(reply.tokens, reply.text) for reply in found])
    assert replies[0] == replies[1]
    assert len(models[0][1]) < len(models[1][1])


def test_guesses_stop_at_the_limit_and_at_an_end_token(scripted):
    llm = LLM(scripted("a1", "b2", "c3", "</s>"))
    cycle = [token.id for token in llm.generate("Go").tokens]
    assert llm.generate(cycle * 9).text == "a1b2c3"
    assert len(llm.generate(cycle * 9, max_new_tokens=50, eos_token_id=[]).tokens) == 50


def test_it_backs_off_where_matches_mislead():
    text = np.random.default_rng(0).integers(0, 30, 3000).tolist()  # every pair recurs, by chance
    lookup, guessed = Repetition(tokens := text[:2000]), 0
    for token in text[2000:]:
        guessed += len(lookup.propose(min_chance=0.15).tokens)
        tokens.append(token)
    assert guessed < 50
