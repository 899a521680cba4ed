import math

import numpy as np
import pytest

from causeway import LLM, EndpointHandler, RequestError
from causeway.cli.score import coloured
from testbed import tiny, tokenizers
from tests.support import command, watch_steps

TOKENS = np.random.default_rng(1).integers(4, 300, 150).tolist()


def test_tokens_have_offsets_ranks_and_alternatives(smollm2):
    text = "Paris is the capital of France 🦙."
    scored = smollm2.score(text, top_n_tokens=2)
    france = next(token for token in scored.tokens if token.text == " France")
    assert (text[france.start : france.end], france.rank) == (" France", 1)
    assert (france.alternatives[0].id, france.alternatives[0].logprob) == (
        france.id,
        france.logprob,
    )
    assert [text[t.start : t.end] for t in scored.tokens[-3:]] == ["🦙", "🦙", "."]
    assert scored.logprob == pytest.approx(scored.logprobs.sum(), rel=1e-5)
    assert scored.perplexity == pytest.approx(math.exp(-scored.logprobs.mean()), rel=1e-4)
    size = len(text.encode()) - len("Paris")
    assert scored.bits_per_byte == pytest.approx(-scored.logprob / math.log(2) / size)


def test_offsets_under_sentencepiece(tmp_path):
    scored = LLM(tiny.random_model(tmp_path, tokenizers.sentencepiece())).score("the cat")
    assert (scored.tokens[0].text, scored.tokens[0].end) == ("<s>", 0)
    assert "".join("the cat"[t.start : t.end] for t in scored.tokens) == "the cat"


def test_a_trailing_space_in_the_context_changes_nothing(smollm2):
    whole = smollm2.score("The capital is Paris.")
    for context, text in (("The capital is", " Paris."), ("The capital is ", "Paris.")):
        scored = smollm2.score(text, context=context)
        np.testing.assert_array_equal(scored.logprobs, whole.logprobs[-2:])
        assert [text[t.start : t.end].strip() for t in scored.tokens] == ["Paris", "."]


def test_continuations_share_their_context_cold_or_warm(tiny_folder):
    llm, rows = LLM(tiny_folder), []
    context, texts = TOKENS[:129], [[5, 6], [7, 8], [9, 5], [6, 6]]
    watch_steps(llm, lambda chunks: rows.extend(len(c.tokens) for c in chunks))
    cold = llm.score(texts, context=context)
    assert sum(rows) == 128 + 4 * 2
    assert llm.score(texts, context=context) == cold
    for text, scored in zip(texts, cold, strict=True):
        np.testing.assert_array_equal(scored.logprobs, llm.score(context + text).logprobs[-2:])


@pytest.mark.parametrize("stride", [1, 20, 63])
def test_a_long_text_slides(tiny_folder, stride):
    llm = LLM(tiny_folder, max_context=64)
    found = llm.score(TOKENS, stride=stride).logprobs
    assert len(found) == 149
    np.testing.assert_array_equal(found[:63], llm.score(TOKENS[:64]).logprobs)
    second = llm.score(TOKENS[stride : 64 + stride]).logprobs[-stride:]
    np.testing.assert_array_equal(found[63 : 63 + stride], second)
    assert found[-1] == llm.score(TOKENS[-64:]).logprobs[-1]


def test_logits_come_in_tiles(tiny_folder):
    llm, asked = LLM(tiny_folder), []
    model = llm._service.runner._model

    class Watched:
        forward = model.forward

        def logits(self, first, count, panels):
            asked.append(count)
            return model.logits(first, count, panels)

    llm._service.runner._model = Watched()
    llm.score(TOKENS * 10)
    assert (sum(asked), max(asked)) == (1499, 96)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "empty"),
        ("a", {"stride": 5000}, "stride must be below"),
        (["a", "b", "c"], {"context": ["x", "y"]}, "2 contexts for 3 texts"),
        ("a", {"context": [5]}, "both be strings"),
        ([5], {"context": [999]}, "token ids"),
        ("a", {"strid": 2}, "did you mean 'stride'"),
    ],
)
def test_a_bad_request_is_explained(tiny_llm, text, options, message):
    with pytest.raises(RequestError, match=message):
        tiny_llm.score(text, **options)


def test_the_route(tiny_llm):
    from tests.support.server import serving

    with serving(EndpointHandler(tiny_llm)) as server:
        replies = server.post(
            "/score", json={"inputs": ["a", "b c"], "context": "the ", "top_n_tokens": 1}
        ).json()
        assert server.post("/score", json={"inputs": ""}).status_code == 400
    expected = tiny_llm.score("b c", context="the ")
    assert (replies[1]["logprob"], replies[1]["perplexity"]) == (
        expected.logprob,
        expected.perplexity,
    )
    assert [token["rank"] for token in replies[1]["tokens"]] == [
        token.rank for token in expected.tokens
    ]
    assert len(replies[0]["tokens"][0]["top_tokens"]) == 1


def test_the_command_colours_by_surprise_and_keeps_text_as_text(scripted):
    folder, text = scripted("#", "%"), "!#%[red]\x1b"
    shown = coloured(text, LLM(folder).score(text))
    assert [span.style[-7:] for span in shown.spans[:3]] == ["#ffffff", "#ffffff", "#ff6b6b"]
    first, summary = command("score", folder, text).stdout.splitlines()
    assert first == "!#%[red]\\x1b"
    assert "perplexity" in summary
