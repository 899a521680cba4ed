"""The payload grammar, and its errors."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from causeway import (
    ChatHandler,
    CompletionHandler,
    EndpointHandler,
    LikelihoodHandler,
    MathHandler,
    PlainHandler,
    RequestError,
)
from causeway.base.sampling import Sampling
from causeway.handlers import HANDLERS
from causeway.service.parameters import KNOWN
from testbed import tiny

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def standard(tiny_folder, runner):
    return EndpointHandler(tiny_folder)


@pytest.mark.parametrize(
    ("payload", "new_tokens"),
    [
        ({"max_new_tokens": 5}, 5),
        ({"max_tokens": "5"}, 5),
        ({"max_new_tokens": 5, "parameters": {"max_tokens": 6}}, 6),
        ({"max_new_tokens": 5, "parameters": {"max_new_tokens": None}}, 5),
        ({"parameters": None, "request_id": 7}, 256),
        ({"max_length": 10}, 7),
        ({"max_length": 10, "max_new_tokens": 20}, 20),
        ({"max_new_tokens": 10**30}, 2045),
    ],
)
def test_where_the_length_comes_from(tiny_folder, params_of, payload, new_tokens):
    _, params = params_of(ChatHandler(tiny_folder), {"inputs": [5, 6, 7], **payload})
    assert params.max_new_tokens == new_tokens


@pytest.mark.parametrize(
    ("parameters", "sampling"),
    [
        ({"temperature": "0.5"}, Sampling(temperature=0.5, top_k=50)),
        ({"do_sample": "true"}, Sampling(top_k=50)),
        ({"top_k": -1, "top_p": 1}, Sampling(top_k=0)),
        ({"top_k": 0, "min_p": 0.1, "typical_p": 0.5}, Sampling(top_k=0, min_p=0.1, typical_p=0.5)),
        ({"top_p": 0.5, "do_sample": "false"}, Sampling(temperature=0, top_k=0)),
        ({"temperature": 0, "do_sample": True}, Sampling(temperature=0, top_k=0)),
        ({"temperature": 1e-30}, Sampling(temperature=0, top_k=0)),
        (
            {"repetition_penalty": 1.2, "seed": 1},
            Sampling(repetition_penalty=1.2, temperature=0, top_k=0),
        ),
    ],
)
def test_when_a_request_samples(standard, params_of, parameters, sampling):
    assert params_of(standard, {"inputs": "x", "parameters": parameters})[1].sampling == sampling


def test_request_then_handler_then_checkpoint(tmp_path, params_of):
    folder = tiny.random_model(tmp_path)
    own = {"do_sample": True, "temperature": 0.3, "top_k": 7, "top_p": 0.5, "max_new_tokens": 11}
    tiny.edit_json(folder / "generation_config.json", **own, length_penalty=2.0)
    _, params = params_of(EndpointHandler(folder), {"inputs": "x"})
    assert (params.max_new_tokens, params.sampling) == (
        11,
        Sampling(temperature=0.3, top_k=7, top_p=0.5),
    )
    _, params = params_of(ChatHandler(folder), {"inputs": "x", "top_p": 0.6})
    assert (params.max_new_tokens, params.sampling) == (
        256,
        Sampling(temperature=0.7, top_k=7, top_p=0.6),
    )


def test_each_parameter_reaches_the_engine(standard, params_of):
    parameters = {"min_new_tokens": 2, "max_time": 3, "no_repeat_ngram_size": 4, "seed": 5}
    parameters |= {"presence_penalty": 0.5, "frequency_penalty": -0.5}
    lists = {"logit_bias": {"8": 1}, "suppress_tokens": [9], "eos_token_id": 6}
    _, params = params_of(
        standard, {"inputs": "x", **parameters, **lists, "bad_words_ids": [[6], [7]]}
    )
    assert {
        **params.sampling.model_dump(),
        "max_time": params.max_time,
        "seed": params.seed,
    }.items() >= parameters.items()
    assert params.sampling.biases() == {8: 1.0, 9: -math.inf, 7: -math.inf}
    assert (params.end_tokens, params.sampling.bad_words_ids) == ({6}, [[7]])


@pytest.mark.parametrize(
    "payload",
    [
        {"inputs": "", "messages": HI},
        {"inputs": HI},
        {"inputs": HI, "messages": []},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
    ],
)
def test_ways_to_send_a_chat(standard, params_of, payload):
    assert params_of(standard, payload)[0] == "<s>[user]Hi<|end|>[assistant]"


def test_template_variables_reach_the_template(tiny_folder, params_of):
    handler = ChatHandler(tiny_folder, chat_template="{{ mood }}{{ messages[0].content }}")
    assert (
        params_of(handler, {"inputs": HI, "chat_template_kwargs": {"mood": "calm"}})[0] == "calmHi"
    )


def test_neutral_settings_are_accepted(standard):
    neutral = {"use_cache": False, "pad_token_id": 0, "num_beams": "1", "watermark": False}
    neutral |= {"best_of": 1, "grammar": None, "length_penalty": 1.0, "stop": []}
    payload = {"inputs": "x", "max_tokens": 4}
    assert standard({**payload, "options": {"x": 1}, "parameters": neutral}) == standard(payload)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({"top_p": 1.5}, r"^top_p must be above 0 and at most 1, got 1\.5$"),
        ({"max_tokens": -1}, "^max_tokens must be a whole number, 0 or more, got -1$"),
        ({"max_tokens": True}, "got True"),
        ({"max_tokens": 1, "max_new_tokens": 2}, "one parameter"),
        ({"max_length": 1}, "max_length must be above the prompt's"),
        ({"temperature": math.nan}, "temperature must be"),
        ({"temperature": "inf"}, "temperature must be"),
        ({"logit_bias": {"cat": 1}}, "logit_bias must be a map from token ids"),
        ({"logit_bias": {"5": math.inf}}, "logit_bias must be"),
        ({"logit_bias": {"300": 1}}, "logit_bias must be made of token ids from 0 to 299, got 300"),
        ({"eos_token_id": -1}, "eos_token_id must be"),
        ({"bad_words_ids": [[5, 999]]}, "bad_words_ids must be"),
        ({"bad_words_ids": [[]]}, "bad_words_ids must be"),
        ({"suppress_tokens": [999]}, "suppress_tokens must be"),
        ({"stop": [""]}, "stop must be a non-empty string"),
        ({"num_beams": 4}, "num_beams is not supported, got 4"),
        ({"parameters": {"temprature": 1}}, "'temprature'; did you mean 'temperature'"),
        ({"parameters": [1]}, "parameters must be an object"),
        ({"inputs": None}, "needs inputs"),
        ({"inputs": ""}, "empty"),
        ({"inputs": [""]}, "empty"),
        ({"inputs": []}, "inputs must be"),
        ({"inputs": 7}, "inputs must be"),
        ({"inputs": [5, -1]}, "token ids from 0 to 299, got -1"),
        ({"inputs": [2**70]}, "token ids from 0 to 299"),
        ({"inputs": "a\ud83d"}, "surrogate"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "surrogate"),
        ({"messages": "Hi"}, "messages must be a non-empty list"),
        ({"messages": [{"content": "Hi"}]}, r"messages\[0\].role must be"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "must be an image part"),
    ],
)
def test_a_bad_request_is_explained(standard, payload, message):
    with pytest.raises(RequestError, match=message) as raised:
        standard({"inputs": "a cat", **payload})
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize("handler", [ChatHandler, CompletionHandler, PlainHandler])
def test_lenient_dialects_warn_once_of_an_unknown_parameter(tiny_folder, handler, runner, caplog):
    name, handler = f"novel_{runner}_{handler.__name__}", handler(tiny_folder)
    for _ in range(2):
        handler({"inputs": "x", "parameters": {name: 1, "max_tokens": 1}})
    assert caplog.text.count(name) == 1


@pytest.mark.parametrize("payload", [{}, {"inputs": None}, {"inputs": ""}, {"inputs": " "}])
def test_maths_fixed_wording(tiny_folder, payload):
    with pytest.raises(RequestError, match=r"^Input prompt is missing\.$"):
        MathHandler(tiny_folder)(payload)


@pytest.mark.parametrize("payload", [{}, {"inputs": None}])
def test_completions_fixed_wording(tiny_folder, payload):
    expected = [{"error": "Missing 'inputs' field in payload."}]
    assert CompletionHandler(tiny_folder)(payload) == expected


@pytest.mark.parametrize("handler", [EndpointHandler, PlainHandler, LikelihoodHandler])
def test_an_overlong_prompt_is_refused_unless_truncate_is_given(tiny_folder, params_of, handler):
    handler = handler(tiny_folder, max_context=64)
    with pytest.raises(RequestError, match=r"has 70 tokens.*context of 64.*truncate"):
        handler({"inputs": "#" * 70})
    assert params_of(handler, {"inputs": "#" * 70 + "?", "truncate": 3})[0] == "##?"


def test_generation_ends_at_the_edge_of_the_context(scripted):
    (reply,) = EndpointHandler(scripted("a1", "b2"), max_context=64)({"inputs": "#" * 61})
    assert reply == {"generated_text": "a1b2a1", "finish_reason": "length"}


scalars = st.none() | st.booleans() | st.integers(-3, 3) | st.floats() | st.text(max_size=3)
values = st.recursive(
    scalars | st.just(HI),
    lambda v: st.lists(v, max_size=3) | st.dictionaries(st.text("12"), v),
    max_leaves=4,
)
names = st.sampled_from(sorted(KNOWN - {"n", "num_return_sequences"} | {"inputs", "messages"}))


@settings(max_examples=400)
@given(st.sampled_from(list(HANDLERS.values())), st.dictionaries(names, values, max_size=2))
def test_any_payload_is_answered_or_refused(standard, handler, payload):
    try:
        reply = handler(standard.llm)({"inputs": "a cat", "max_new_tokens": 2, **payload})
    except RequestError:
        return
    assert "failed" not in str(reply)
