"""The Python API."""

import numpy as np
import pytest

from causeway import LLM, CausewayError, RequestError
from testbed import tiny
from tests.support import ids

HI = [{"role": "user", "content": "Hi"}]


def test_a_real_model_answers_a_question(smollm2):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = smollm2.chat(question, temperature=0)
    assert (reply.text, reply.finish_reason) == ("The capital of France is Paris.", "stop")


def test_a_list_in_gives_a_list_out(tiny_llm):
    one = tiny_llm.generate("b", max_new_tokens=5)
    assert ids(tiny_llm.generate(["a", "b"], max_new_tokens=5)[1]) == ids(one)
    assert ids(tiny_llm.chat([HI, HI], max_tokens=5)[1]) == ids(tiny_llm.chat(HI, max_tokens=5))
    assert tiny_llm.score(["a b", "c d"])[1] == tiny_llm.score("c d")


def test_samples_differ_and_the_first_is_the_single_reply(tiny_llm):
    parameters = {"temperature": 1, "seed": 3, "max_new_tokens": 12}
    samples = [tuple(ids(reply)) for reply in tiny_llm.generate("a", n=4, **parameters)]
    assert len(set(samples)) == 4
    assert list(samples[0]) == ids(tiny_llm.generate("a", **parameters))


def test_an_unseeded_reply_reports_the_seed_that_repeats_it(tiny_llm):
    first, second = (tiny_llm.generate("a", temperature=1, seed=seed) for seed in (None, -1))
    assert first.seed != second.seed
    assert ids(tiny_llm.generate("a", temperature=1, seed=first.seed)) == ids(first)


@pytest.mark.parametrize("prompt", ["Hello", HI])
@pytest.mark.parametrize("seed", range(8))
def test_streamed_pieces_add_up_to_the_whole_reply(tiny_llm, prompt, seed):
    parameters = {"temperature": 1.5, "seed": seed, "max_new_tokens": 60, "stop": ["e ", "the"]}
    whole = (tiny_llm.chat if prompt is HI else tiny_llm.generate)(prompt, **parameters)
    assert "".join(tiny_llm.stream(prompt, **parameters)) == whole.text


def test_a_stream_refuses_a_bad_request_before_it_is_read(tiny_llm):
    with pytest.raises(RequestError, match="one reply"):
        tiny_llm.stream("a", n=2)
    with pytest.raises(RequestError, match="empty"):
        tiny_llm.stream("")


def test_stop_string_inside_a_token_keeps_what_precedes_it(scripted):
    assert list(LLM(scripted("Why", "?\n", "Next")).stream("Go", stop="\n")) == ["Why", "?"]


def test_stop_string_across_tokens_is_cut(scripted):
    reply = LLM(scripted("one E", "ND two", "three")).generate("Go", stop="END")
    assert (reply.text, reply.stop, len(reply.tokens)) == ("one ", "END", 2)


@pytest.mark.parametrize("limit", [1, 9])
def test_held_back_text_is_released_at_the_end(scripted, limit):
    llm = LLM(scripted("one EN", "</s>"))
    assert "".join(llm.stream("Go", stop="END", max_new_tokens=limit)) == "one EN"


def test_stop_string_in_the_prompt_does_not_count(scripted):
    assert LLM(scripted("D one", "</s>")).generate("END EN", stop="END").text == "D one"


def test_a_special_token_can_be_a_stop_string(scripted):
    llm = LLM(scripted("one", "<|end|>", "two", "</s>"))
    assert llm.generate("Go").text == "onetwo"
    assert llm.generate("Go", stop="<|end|>").text == "one"


def test_max_time_ends_a_reply(tiny_llm):
    reply = tiny_llm.generate("a", max_time=1e-9, eos_token_id=[])
    assert (len(reply.tokens), reply.finish_reason) == (1, "length")


def test_no_new_tokens_and_a_single_token_are_fine(tiny_llm):
    assert tiny_llm.generate("a b", max_new_tokens=0).tokens == []
    assert tiny_llm.score([5]).logprobs.shape == (0,)


def test_tokens_that_the_tokenizer_lacks_have_no_text(tmp_path):
    llm = LLM(tiny.random_model(tmp_path, spare_rows=20))
    reply = llm.generate("a", max_new_tokens=3, logit_bias={310: 100})
    assert (ids(reply), reply.text) == ([310] * 3, "")


def test_broken_numbers_fail_one_request_and_leave_no_trace(tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][77] = np.nan

    llm = LLM(tiny.random_model(tmp_path, changes=poison))
    alone = llm.generate([5, 6], max_new_tokens=3)
    broken, sound = llm.generate([[5] + [77] * 20, [5, 6]], max_new_tokens=3)
    assert "not finite" in broken.error
    assert ids(sound) == ids(llm.generate([5, 6], max_new_tokens=3)) == ids(alone)
    with pytest.raises(CausewayError, match="not finite"):
        llm.score([77, 5])
