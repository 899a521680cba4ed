"""Adapters on every runner, against PEFT."""

import json

import pytest

from causeway import LLM, EndpointHandler, LoadError, RequestError
from testbed import tiny, tokenizers
from tests.support import command, eventually, ids, oracle, watch_steps
from tests.support.adapters import KINDS, train

peft = pytest.importorskip("peft")
torch = oracle.torch
PROMPTS = [oracle.random_tokens(length, seed=length) for length in (5, 70)]
BEYOND_NATIVE = ("dora", "embedding")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return oracle.build(tmp_path_factory.mktemp("base"), "llama", **oracle.AWKWARD)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_folder_is_a_model(base, tmp_path, options, kind):
    model, llm = train(base, tmp_path, **KINDS[kind]), LLM(tmp_path, **options)
    native = options["runner"] == "auto" and kind not in BEYOND_NATIVE
    assert llm._service.runner.description.startswith("native" if native else "torch")
    oracle.assert_matches(llm, model, [*PROMPTS, [KINDS[kind].get("rows", 9) - 1]])


def test_an_adapter_of_gpt2(tmp_path, options):
    base = oracle.build(tmp_path / "base", "gpt2", n_embd=48, n_head=4, n_layer=2)
    model = train(base, tmp_path / "tuned", target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    oracle.assert_matches(LLM(tmp_path / "tuned", **options), model, PROMPTS)


@pytest.mark.parametrize("second", ["rslora", "saved modules", "dora"])
def test_several_adapters_share_a_batch_and_no_prefix(base, tmp_path, options, second):
    models = {
        "a": train(base, tmp_path / "a", **KINDS["plain"]),
        None: oracle.load(base),
        "bb": train(base, tmp_path / "bb", **KINDS[second]),
    }
    llm = LLM(base, adapters={name: tmp_path / name for name in models if name}, **options)
    service, mixes = llm._service, []
    running = service.engines.loops[0].engine.scheduler.running
    watch_steps(
        llm, lambda chunks: mixes.append({s.params.adapter for s in running[: len(chunks)]})
    )
    payload = {"inputs": PROMPTS, "max_new_tokens": 5, "eos_token_id": []}
    requests = [
        EndpointHandler(llm)._dialect.parse(payload | {"adapter_id": name}).request
        for name in models
    ]
    generations = [service.prepare(request) for request in requests]
    # Submitted as one, so that they are sure to meet.
    service.engines.loops[0].submit([s for generation in generations for s in generation.sequences])
    eventually(lambda: all(s.ending for generation in generations for s in generation.sequences))
    assert mixes[0] == {0, 1, 2}
    for generation, model in zip(generations, models.values(), strict=True):
        made = [sequence.tokens[-5:] for sequence in generation.sequences]
        assert made == [oracle.greedy(model, prompt, 5) for prompt in PROMPTS]
    for name, model in models.items():
        oracle.assert_matches(llm, model, PROMPTS, adapter_id=name)
    with pytest.raises(RequestError, match="adapter_id must be one of a, bb, got 'c'"):
        llm.generate("Hi", adapter_id="c")


def test_an_adapter_that_changes_the_base_cannot_share_it(base, tmp_path, options):
    train(base, tmp_path, **KINDS["added tokens"])
    with pytest.raises(LoadError, match="changes the base model itself"):
        LLM(base, adapters={"a": tmp_path}, **options)


def test_an_adapter_of_another_model_is_refused(base, tmp_path, options):
    deeper = oracle.build(tmp_path / "deeper", "llama", **oracle.AWKWARD | {"num_hidden_layers": 3})
    train(deeper, tmp_path / "tuned", **KINDS["plain"])
    with pytest.raises(LoadError, match=r"does not fit this model at .*layers\.2"):
        LLM(tmp_path / "tuned", base_model=base, **options)


def test_a_base_that_has_moved_can_be_named(base, tmp_path):
    train(base, tmp_path, **KINDS["plain"])
    expected = ids(LLM(tmp_path).generate("Hi", max_new_tokens=5))
    tiny.edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/old/machine/base")
    with pytest.raises(LoadError, match="base_model option"):
        LLM(tmp_path)
    assert ids(LLM(tmp_path, base_model=base).generate("Hi", max_new_tokens=5)) == expected


def test_an_adapters_own_tokenizer_is_used(base, tmp_path):
    train(base, tmp_path, **KINDS["added tokens"])
    tokenizers.save(tokenizers.byte_level(), tmp_path, additional_special_tokens=["<new>"])
    assert [token.id for token in LLM(tmp_path).score("<new>").tokens] == [300]


def test_the_adapter_flag(base, tmp_path):
    train(base, tmp_path, **KINDS["rslora"])
    payload = {"inputs": "Hi", "max_tokens": 5}
    flags = ["--adapter", f"x={tmp_path}", "--payload", "-"]
    result = command("run", base, *flags, stdin=json.dumps(payload | {"adapter_id": "x"}))
    assert json.loads(result.stdout) == EndpointHandler(tmp_path)(payload)
