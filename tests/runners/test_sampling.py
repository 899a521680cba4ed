"""Each sampling option, against transformers' processor for it."""

import math

import numpy as np
import pytest

from causeway.engine.rules import Rules, uniform
from causeway.runners.base import NONE_ALLOWED, NOT_FINITE, Draw, Pick, Query, Sampling
from causeway.runners.cpu.kernels import instruction_sets, load_kernels
from tests.support.oracle import torch, transformers

from causeway.runners.torch.sampler import Answers  # isort: skip
from causeway.runners.torch.transfer import Upload, download  # isort: skip

stats = pytest.importorskip("scipy.stats")
SIZE = 203
LOGITS = np.random.default_rng(0).normal(0, 1.2, SIZE).astype(np.float32)
HISTORY = [5, 9, 14, 5, 9, 77, 3, 5, 9]
EVENLY = (np.arange(20_000) + 0.5) / 20_000


def torch_pick(queries, logits=LOGITS):
    answers = Answers(queries, upload := Upload())
    upload.send(torch.device("cpu"))
    return answers.read(download(answers.compute(torch.tensor(logits).repeat(len(queries), 1))))


@pytest.fixture(params=[*instruction_sets(), "torch"])
def pick(request, monkeypatch):
    if request.param == "torch":
        return torch_pick
    monkeypatch.setenv("CAUSEWAY_ISA", request.param)
    kernels = load_kernels()[1]

    def native(queries, logits=LOGITS):
        padded = np.zeros((len(queries), len(logits) + 32), np.float32)
        padded[:, : len(logits)] = logits
        found = kernels.pick(kernels.Pool(2), padded[:, : len(logits)], queries)
        return [Pick(*fields) for fields in found]

    return native


def shares(pick, draw, uniforms):
    tokens = [found.token for found in pick([Query(draw._replace(uniform=u)) for u in uniforms])]
    return np.bincount(tokens, minlength=SIZE) / len(tokens)


def sampling(**options):
    return {"sampling": Sampling(**options)}


t = transformers
OPTIONS = {
    "plain": ({}, []),
    "temperature": (sampling(temperature=1.7), [t.TemperatureLogitsWarper(1.7)]),
    "top_k": (sampling(top_k=17), [t.TopKLogitsWarper(17)]),
    "top_p": (sampling(top_p=0.8), [t.TopPLogitsWarper(0.8)]),
    "top_p tiny": (sampling(top_p=1e-9), [t.TopPLogitsWarper(1e-9)]),
    "min_p": (sampling(min_p=0.2), [t.MinPLogitsWarper(0.2)]),
    "typical_p": (sampling(typical_p=0.4), [t.TypicalLogitsWarper(0.4)]),
    "repetition": (sampling(repetition_penalty=1.6), [t.RepetitionPenaltyLogitsProcessor(1.6)]),
    "ngram 1": ({"no_repeat_ngram_size": 1}, [t.NoRepeatNGramLogitsProcessor(1)]),
    "ngram 3": ({"no_repeat_ngram_size": 3}, [t.NoRepeatNGramLogitsProcessor(3)]),
    "bad words": (
        {"bad_words": ([20], [5, 9, 21], [4, 9, 22])},
        [t.NoBadWordsLogitsProcessor([[20], [5, 9, 21], [4, 9, 22]], 2)],
    ),
    "suppress": ({"biases": ((8, -math.inf),)}, [t.SuppressTokensLogitsProcessor([8])]),
    "bias": ({"biases": ((8, 3.0),)}, [t.SequenceBiasLogitsProcessor([[[8], 3.0]])]),
    "min_new_tokens": (
        {"min_new_tokens": 7, "end_tokens": frozenset({2, 6})},
        [t.MinNewTokensLengthLogitsProcessor(3, 7, [2, 6])],
    ),
    "nucleus, then typical": (
        sampling(top_p=0.7, typical_p=0.6),
        [t.TopPLogitsWarper(0.7), t.TypicalLogitsWarper(0.6)],
    ),
    "all": (
        {"sampling": Sampling(1.3, 0.8, 60, 0.9, 0.05, 0.8)},
        [
            t.RepetitionPenaltyLogitsProcessor(1.3),
            t.TemperatureLogitsWarper(0.8),
            t.TopKLogitsWarper(60),
            t.TopPLogitsWarper(0.9),
            t.MinPLogitsWarper(0.05),
            t.TypicalLogitsWarper(0.8),
        ],
    ),
}


def expected(processors):
    scores = t.LogitsProcessorList(processors)(torch.tensor([HISTORY]), torch.tensor(LOGITS)[None])
    return scores[0].double().softmax(-1).numpy()


@pytest.mark.parametrize("name", OPTIONS)
def test_option_gives_transformers_distribution(pick, name):
    rules, processors = OPTIONS[name]
    found, wanted = shares(pick, Rules(9, **rules).draw(HISTORY, 3), EVENLY), expected(processors)
    np.testing.assert_array_equal(found > 0, wanted > 0)
    np.testing.assert_allclose(found, wanted, atol=1.1 / len(EVENLY))


@pytest.mark.parametrize("varied", range(3), ids=["seed", "sample", "position"])
def test_drawn_frequencies_fit_the_probabilities(pick, varied):
    uniforms = [uniform(*np.roll([n, 1, 1], varied).tolist()) for n in range(8000)]
    found = shares(pick, Draw(Sampling(top_k=30), 0), uniforms) * len(uniforms)
    wanted = expected([t.TopKLogitsWarper(30)]) * len(uniforms)
    assert stats.chisquare(found[wanted > 0], wanted[wanted > 0]).pvalue > 0.001


def test_openai_penalties_count_the_reply_alone(pick):
    draw = Rules(9, presence_penalty=0.5, frequency_penalty=0.25).draw(HISTORY, 3)
    logits = LOGITS.astype(float)
    logits[[5, 9, 77, 3]] -= [1.0, 1.0, 0.75, 0.75]
    wanted = np.exp(logits) / np.exp(logits).sum()
    np.testing.assert_allclose(shares(pick, draw, EVENLY), wanted, atol=1.1 / len(EVENLY))


def test_scores_ignore_filters_and_penalties(pick):
    draw = Draw(Sampling(temperature=0), 0, biases=[(7, 50.0)])
    logprobs = torch.tensor(LOGITS).log_softmax(-1).numpy()
    order = np.argsort(-LOGITS).tolist()
    for found in pick([Query(draw, alternatives=4), Query(None, 7, alternatives=4)]):
        assert (found.token, found.rank) == (7, order.index(7) + 1)
        assert found.logprob == pytest.approx(logprobs[7], abs=1e-5)
        assert dict(found.alternatives) == pytest.approx(
            {i: logprobs[i] for i in order[:4]}, abs=1e-5
        )


def test_ties_survive_top_k_and_greedy_takes_the_first(pick):
    logits = np.array([0, 3, 1, 3, 3, 0], np.float32)
    draws = [Query(Draw(Sampling(top_k=2), u)) for u in (0.0, 0.5, 1 - 2**-53)]
    assert {found.token for found in pick(draws, logits)} == {1, 3, 4}
    assert pick([Query(Draw(Sampling(temperature=0), 0.9))], logits)[0].token == 1


def test_an_impossible_draw_says_why(pick):
    banned = Draw(Sampling(), 0.5, biases=[(token, -math.inf) for token in range(SIZE)])
    assert pick([Query(banned)])[0].token == NONE_ALLOWED
    broken = np.where(np.arange(SIZE) == 99, np.nan, LOGITS).astype(np.float32)
    assert pick([Query(Draw(Sampling(), 0.5))], broken)[0].token == NOT_FINITE
