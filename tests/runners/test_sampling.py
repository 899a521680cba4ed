"""Each sampling option, against transformers' processor for it."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from causeway.base.sampling import Sampling, random_key
from causeway.engine.processors import NoRepeatNgram, SequenceBias
from causeway.engine.sequence import Sequence
from causeway.runners.base import NONE_ALLOWED, NOT_FINITE, Query, SequenceParams, TokenOutput
from causeway.runners.cpu.kernels import instruction_sets, load_kernels
from tests.support.gpu import DEVICE
from tests.support.oracle import torch, transformers

from causeway.runners.torch.processors import Row  # isort: skip
from causeway.runners.torch.sampler import Answers, DeviceStep  # isort: skip
from causeway.runners.torch.slots import Slots  # isort: skip
from causeway.runners.torch.transfer import Upload  # isort: skip

stats = pytest.importorskip("scipy.stats")
SIZE = 203
LOGITS = np.random.default_rng(0).normal(0, 1.2, SIZE).astype(np.float32)
HISTORY = [5, 9, 14, 5, 9, 77, 3, 5, 9]
KEYS = [random_key(0, 0, n) for n in range(20_000)]


def params(end_tokens=(), alternatives=None, **sampling):
    """Of a sequence whose prompt is the first three tokens of HISTORY."""
    sampling = Sampling(**{"top_k": 0} | sampling)
    return SequenceParams(
        3, 9, sampling, end_tokens=frozenset(end_tokens), alternatives=alternatives
    )


def query_for(params):
    words = params.sampling.bad_words_ids
    processors = [SequenceBias((word, -np.inf) for word in words if word[1:])]
    if size := params.sampling.no_repeat_ngram_size:
        processors.append(NoRepeatNgram(size))
    sequence = Sequence(HISTORY, params, None, processors=processors)
    return sequence.chunk(len(HISTORY)).queries[-1]


@dataclasses.dataclass
class GivenKey:
    params: SequenceParams
    value: tuple

    def key(self, length):
        return self.value

    def __getattr__(self, name):
        return getattr(self.params, name)


def torch_sample(params, keys, logits=LOGITS, query=None, kernel=None):
    slots, upload, query = Slots(2, 64, torch.device("cpu")), Upload(), query or query_for(params)
    slots.draw_from_nucleus = kernel
    slots.open(1, params, [*HISTORY, 100], [0])  # with a draft token that must not count
    rows = [Row(1, GivenKey(params, key), len(HISTORY), query) for key in keys]
    answers = Answers(slots, rows, upload)
    upload.send(torch.device("cpu"))
    results = answers.compute(torch.tensor(logits).repeat(len(rows), 1), torch.empty(len(rows), 0))
    return DeviceStep(slots.device, [answers], [results]).collect()


def native_sample(params, keys, logits=LOGITS, query=None):
    kernels = load_kernels()[1]
    padded = np.zeros((len(keys), len(logits) + 32), np.float32)
    padded[:, : len(logits)] = logits
    sequence, query = kernels.Sequence(params, [*HISTORY, 100], ()), query or query_for(params)
    rows = [(sequence, len(HISTORY), key, query) for key in keys]
    found = kernels.answer(kernels.Pool(2), padded, len(logits), rows)
    return [TokenOutput(*fields) for fields in found]


@pytest.fixture(params=[*instruction_sets(), "torch"])
def output(request, monkeypatch):
    """Picks a token after HISTORY for each random key."""
    if request.param == "torch":
        return torch_sample
    monkeypatch.setenv("CAUSEWAY_ISA", request.param)
    return native_sample


def shares(output, params, keys):
    tokens = [found.token for found in output(params, keys)]
    return np.bincount(tokens, minlength=SIZE) / len(tokens)


t = transformers
OPTIONS = {
    "plain": ({}, []),
    "temperature": ({"temperature": 1.7}, [t.TemperatureLogitsWarper(1.7)]),
    "top_k": ({"top_k": 17}, [t.TopKLogitsWarper(17)]),
    "top_p": ({"top_p": 0.8}, [t.TopPLogitsWarper(0.8)]),
    "top_p tiny": ({"top_p": 1e-9}, [t.TopPLogitsWarper(1e-9)]),
    "min_p": ({"min_p": 0.2}, [t.MinPLogitsWarper(0.2)]),
    "typical_p": ({"typical_p": 0.4}, [t.TypicalLogitsWarper(0.4)]),
    "repetition": ({"repetition_penalty": 1.6}, [t.RepetitionPenaltyLogitsProcessor(1.6)]),
    "ngram 1": ({"no_repeat_ngram_size": 1}, [t.NoRepeatNGramLogitsProcessor(1)]),
    "ngram 3": ({"no_repeat_ngram_size": 3}, [t.NoRepeatNGramLogitsProcessor(3)]),
    "bad words": (
        {"bad_words_ids": [[20], [5, 9, 21], [4, 9, 22]]},
        [t.NoBadWordsLogitsProcessor([[20], [5, 9, 21], [4, 9, 22]], 2)],
    ),
    "suppress": ({"suppress_tokens": [8]}, [t.SuppressTokensLogitsProcessor([8])]),
    "bias": ({"logit_bias": {8: 3.0}}, [t.SequenceBiasLogitsProcessor([[[8], 3.0]])]),
    "min_new_tokens": (
        {"min_new_tokens": 7, "end_tokens": frozenset({2, 6})},
        [t.MinNewTokensLengthLogitsProcessor(3, 7, [2, 6])],
    ),
    "min_new_tokens reached": ({"min_new_tokens": 6, "end_tokens": frozenset({2, 6})}, []),
    "nucleus, then typical": (
        {"top_p": 0.7, "typical_p": 0.6},
        [t.TopPLogitsWarper(0.7), t.TypicalLogitsWarper(0.6)],
    ),
    "all": (
        {
            "repetition_penalty": 1.3,
            "temperature": 0.8,
            "top_k": 60,
            "top_p": 0.9,
            "min_p": 0.05,
            "typical_p": 0.8,
        },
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


def assert_fits(found, wanted):
    """No token that was filtered out, each likely one, and frequencies that chance explains."""
    found, wanted = found * len(KEYS), wanted * len(KEYS)
    assert not found[wanted == 0].any()
    assert found[wanted > 15].all()
    if (wanted > 0).sum() > 1:
        assert stats.chisquare(found[wanted > 0], wanted[wanted > 0]).pvalue > 1e-4


@pytest.mark.parametrize("name", OPTIONS)
def test_a_key_draws_the_same_token_on_every_runner(name):
    one, keys = params(**OPTIONS[name][0]), KEYS[:200]
    assert [o.token for o in native_sample(one, keys)] == [o.token for o in torch_sample(one, keys)]


@pytest.mark.parametrize("name", ["temperature", "top_p", "top_p tiny", "min_p", "suppress"])
def test_the_gpus_kernel_draws_it_too(name):
    pytest.importorskip("triton")
    from causeway.runners.gpu.kernels.sampling import draw_from_nucleus

    def kernel(*tensors):
        return draw_from_nucleus(*(tensor.to(DEVICE) for tensor in tensors)).cpu()

    one, keys = params(**OPTIONS[name][0]), KEYS[:25]
    found = torch_sample(one, keys, kernel=kernel)
    assert [o.token for o in found] == [o.token for o in native_sample(one, keys)]
    banned = params(suppress_tokens=list(range(SIZE)), **OPTIONS["top_p"][0])
    assert torch_sample(banned, keys[:1], kernel=kernel)[0].token == NONE_ALLOWED


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.slow
def test_option_gives_transformers_distribution(output, name):
    options, processors = OPTIONS[name]
    assert_fits(shares(output, params(**options), KEYS), expected(processors))


@pytest.mark.parametrize("varied", range(3), ids=["seed", "sample", "position"])
def test_drawn_frequencies_fit_the_probabilities(output, varied):
    keys = [random_key(*np.roll([n, 1, 1], varied).tolist()) for n in range(8000)]
    found = shares(output, params(top_k=30), keys) * len(keys)
    wanted = expected([t.TopKLogitsWarper(30)]) * len(keys)
    assert stats.chisquare(found[wanted > 0], wanted[wanted > 0]).pvalue > 0.001


def test_openai_penalties_count_the_reply_alone(output):
    penalties = params(presence_penalty=0.5, frequency_penalty=0.25)
    logits = LOGITS.astype(float)
    logits[[5, 9, 77, 3]] -= [1.0, 1.0, 0.75, 0.75]
    wanted = np.exp(logits) / np.exp(logits).sum()
    assert_fits(shares(output, penalties, KEYS), wanted)


def test_scores_ignore_filters_and_penalties(output):
    biased = params(temperature=0, logit_bias={7: 50.0}, alternatives=4)
    logprobs = torch.tensor(LOGITS).log_softmax(-1).numpy()
    order = np.argsort(-LOGITS).tolist()
    for found in (*output(biased, KEYS[:1]), *output(biased, KEYS[:1], query=Query(7))):
        assert (found.token, found.rank) == (7, order.index(7) + 1)
        assert found.logprob == pytest.approx(logprobs[7], abs=1e-5)
        assert dict(found.alternatives) == pytest.approx(
            {i: logprobs[i] for i in order[:4]}, abs=1e-5
        )


def test_ties_survive_top_k_and_greedy_takes_the_first(output):
    logits = np.array([0, 3, 1, 3, 3, *[0] * 100], np.float32)
    assert {found.token for found in output(params(top_k=2), KEYS[:50], logits)} == {
        1,
        3,
        4,
    }
    assert output(params(temperature=0), KEYS[:1], logits)[0].token == 1


def test_min_p_of_1_keeps_the_likeliest(output):
    assert {found.token for found in output(params(min_p=1), KEYS[:50])} == {LOGITS.argmax()}


def test_an_impossible_draw_says_why(output):
    assert output(params(suppress_tokens=list(range(SIZE))), KEYS[:1])[0].token == NONE_ALLOWED
    broken = np.where(np.arange(SIZE) == 99, np.nan, LOGITS).astype(np.float32)
    assert output(params(), KEYS[:1], broken)[0].token == NOT_FINITE


tokens = st.lists(st.integers(0, 3), min_size=1, max_size=14)


@given(tokens, st.integers(1, 14), st.integers(1, 4), st.lists(tokens.map(lambda w: [1, *w[:2]])))
def test_bans_see_draft_tokens_as_transformers_sees_real_ones(text, known, size, words):
    def banned_by(processor):
        return set(
            processor(torch.tensor([text]), torch.zeros(1, 4))[0].isinf().nonzero().T[0].tolist()
        )

    def ours(processor):
        return {token for token, _ in processor(text[:known], text[known:], Query()).biases}

    ngrams = NoRepeatNgram(size)
    ngrams(text[:1], (), Query())  # it indexes the text in two parts
    assert ours(ngrams) == banned_by(t.NoRepeatNGramLogitsProcessor(size))
    if words and len(text) >= 3:
        bad_words = SequenceBias((word, -np.inf) for word in words)
        assert ours(bad_words) == banned_by(t.NoBadWordsLogitsProcessor(words))
