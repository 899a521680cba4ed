"""Each handler's prompt, defaults and reply."""

import importlib.util

import numpy as np
import orjson
import pytest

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
from testbed import tiny
from tests.support import python

HI = [{"role": "user", "content": "Hi"}]
SYSTEM = (
    "Please reason step by step, and put your final answer within \\boxed{}. Then, give your "
    "confidence level in percentage regarding your answer."
)


@pytest.mark.parametrize(
    ("handler", "new_tokens", "sampling"),
    [
        (EndpointHandler, 256, Sampling(temperature=0, top_k=0)),
        (ChatHandler, 256, Sampling(temperature=0.7, top_k=50, top_p=0.9)),
        (
            CompletionHandler,
            256,
            Sampling(repetition_penalty=1.05, temperature=0.7, top_k=50, top_p=0.9),
        ),
        (PlainHandler, 512, Sampling(temperature=0.7, top_k=50, top_p=0.9)),
        (MathHandler, 1024, Sampling(temperature=1.0, top_k=50, top_p=0.9)),
    ],
)
def test_defaults(tiny_folder, params_of, handler, new_tokens, sampling):
    _, params = params_of(handler(tiny_folder), {"inputs": "x"})
    assert (params.max_new_tokens, params.sampling) == (new_tokens, sampling)


@pytest.mark.parametrize(
    ("handler", "prompt"),
    [
        (EndpointHandler, "<s>[user]Hi<|end|>[assistant]"),
        (ChatHandler, "<s>[user]Hi<|end|>[assistant]"),
        (CompletionHandler, "text"),
        (PlainHandler, "text"),
        (LikelihoodHandler, "text"),
        (MathHandler, f"<s>[system]{SYSTEM}<|end|>[user]text<|end|>[assistant]"),
    ],
)
def test_prompt(tiny_folder, params_of, handler, prompt):
    assert params_of(handler(tiny_folder), {"inputs": "text", "messages": HI})[0] == prompt


@pytest.mark.parametrize(
    ("handler", "reply"),
    [
        (EndpointHandler, [{"generated_text": "\n Hello you \n", "finish_reason": "stop"}]),
        (ChatHandler, [{"generated_text": "Hello you"}]),
        (CompletionHandler, [{"generated_text": "Hello you \n", "finish_reason": "stop"}]),
        (PlainHandler, {"generated_text": "\n Hello you \n"}),
    ],
)
def test_reply(scripted, handler, reply):
    handler = handler(scripted("\n ", "Hello", " you \n", "</s>"))
    assert handler({"inputs": "Go"}) == reply
    one = reply if isinstance(reply, list) else [reply]
    assert handler({"inputs": ["Go"]}) == one
    assert handler({"inputs": "Go", "n": 3}) == one * 3


def test_several_replies_come_prompt_by_prompt(tiny_folder):
    handler, parameters = CompletionHandler(tiny_folder), {"n": 2, "seed": 1, "max_tokens": 8}
    apart = [reply for text in "ab" for reply in handler({"inputs": text, **parameters})]
    assert handler({"inputs": ["a", "b"], **parameters}) == apart


def test_full_text_keeps_the_space_after_the_prompt(scripted):
    handler = CompletionHandler(scripted(" world", "</s>"))
    assert (
        handler({"inputs": "Hello", "return_full_text": True})[0]["generated_text"] == "Hello world"
    )


def test_completion_strips_before_it_looks_for_stops(scripted):
    handler = CompletionHandler(scripted("\n\n", "One line", "\nAnother"))
    assert handler({"inputs": "Go", "stop": "\n"})[0]["generated_text"] == "One line"


def test_a_broken_generation_returns_its_text_so_far(scripted):
    handler = EndpointHandler(scripted("Hello", " you"))
    hello = handler.llm.generate("Go", max_new_tokens=1).tokens[0].id
    everything = [[hello, token] for token in range(handler._service.capacity.vocabulary)]
    (reply,) = handler({"inputs": "Go", "bad_words_ids": everything})
    assert (reply["generated_text"], reply["finish_reason"]) == ("Hello", "error")
    assert "no token allowed" in reply["error"]


def test_details(scripted):
    (reply,) = EndpointHandler(scripted("Hello", "</s>"))(
        {"inputs": "Go", "details": True, "seed": 4}
    )
    found = reply["details"]
    assert (found["finish_reason"], found["generated_tokens"], found["seed"]) == ("eos_token", 2, 4)
    assert [(t["text"], t["special"], round(t["logprob"], 3)) for t in found["tokens"]] == [
        ("Hello", False, 0),
        ("</s>", True, 0),
    ]


def test_math_reply(scripted):
    handler = MathHandler(scripted(r"So \boxed{\frac{1}{2}}.", " Confidence: 90%", "</s>"))
    reply = handler({"inputs": "Halve one."})
    assert reply.pop("speed") > 0
    assert (
        reply.items()
        >= {
            "answer": r"So \boxed{\frac{1}{2}}. Confidence: 90%",
            "num_new_tokens": 3,
            "final_answer": r"\frac{1}{2}",
            "stated_confidence": 0.9,
            "finish_reason": "stop",
        }.items()
    )
    assert len(handler({"inputs": ["a", "b"]})) == 2


def test_math_takes_a_fresh_seed_each_call(tiny_folder):
    handler = MathHandler(tiny_folder)
    assert len({handler({"inputs": "x", "max_tokens": 20})["answer"] for _ in range(3)}) == 3


@pytest.mark.parametrize("on_system", ["{{ raise_exception('no') }}", ""])
def test_math_instructs_the_user_turn_if_the_template_takes_no_system(
    tiny_folder, params_of, on_system
):
    template = (
        f"{{% for m in messages %}}{{% if m.role == 'system' %}}{on_system}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    handler = MathHandler(tiny_folder, chat_template=template)
    assert params_of(handler, {"inputs": "1+1"})[0] == f"{SYSTEM}\n\n1+1"


def test_a_missing_template_names_the_option_that_supplies_one(tmp_path, params_of):
    folder = tiny.random_model(tmp_path)
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=...)
    with pytest.raises(RequestError, match=r"no chat template.*chat_template option"):
        ChatHandler(folder)({"messages": HI})
    (file := tmp_path / "mine.j2").write_text("Q: {{ messages[0].content }}")
    assert params_of(ChatHandler(folder, chat_template=str(file)), {"messages": HI})[0] == "Q: Hi"


def test_likelihood_reply(tiny_folder):
    handler, tokens = LikelihoodHandler(tiny_folder), list(range(10, 210))
    inert = {"no_generation": True, "function_to_apply": "none", "return_text": False}
    reply = handler({"inputs": tokens, "parameters": inert})
    logits, likelihood = reply
    assert isinstance(reply, tuple)
    assert (logits.shape, logits.dtype, likelihood.dtype) == ((1, 200, 300), np.float32, np.float32)
    logprobs = logits[0] - np.log(np.exp(logits[0]).sum(-1, keepdims=True))
    np.testing.assert_allclose(likelihood, logprobs[range(199), tokens[1:]], atol=1e-4)
    np.testing.assert_allclose(handler({"inputs": [*tokens, 5]})[0][:, :200], logits, atol=1e-4)

    none, same = handler({"inputs": tokens, "parameters": {"return_logits": False}})
    assert none is None
    np.testing.assert_allclose(same, likelihood, atol=1e-4)


def test_likelihood_gives_torch_tensors_on_request(tiny_folder):
    payload = {"inputs": "a cat", "parameters": {"return_tensors": "pt"}}
    if not importlib.util.find_spec("torch"):
        with pytest.raises(RequestError, match="pip install"):
            LikelihoodHandler(tiny_folder)(payload)
        return
    for tensor in LikelihoodHandler(tiny_folder)(payload):
        assert (str(tensor.dtype), tensor.requires_grad) == ("torch.float32", False)


@pytest.mark.parametrize("name", HANDLERS)
def test_the_hosting_runtime_can_encode_every_reply(tiny_folder, name):
    parameters = {"max_new_tokens": 3, "details": True}
    reply = HANDLERS[name](tiny_folder)({"inputs": "Two and two", "parameters": parameters})
    assert len(orjson.loads(orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY))) == len(reply)


@pytest.mark.slow
def test_a_one_line_handler_file_needs_neither_torch_nor_transformers(smollm2, tmp_path):
    (tmp_path / "handler.py").write_text("from causeway import ChatHandler as EndpointHandler\n")
    for file in smollm2._service.checkpoint.folder.path.iterdir():
        (tmp_path / file.name).symlink_to(file)
    script = """
import sys
from handler import EndpointHandler
messages = [{"role": "user", "content": "What is the capital of France?"}]
print(EndpointHandler()({"inputs": "", "messages": messages, "temperature": 0}))
print({"torch", "transformers"} & sys.modules.keys())
"""
    printed = python(
        "-c", script, cwd=tmp_path, CAUSEWAY_RUNNER="auto", CUDA_VISIBLE_DEVICES=""
    ).stdout
    assert printed == "[{'generated_text': 'The capital of France is Paris.'}]\nset()\n"
