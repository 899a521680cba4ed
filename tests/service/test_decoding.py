"""Defaults, seeds and logits processors, against transformers' `generate`."""

import pytest

import causeway
from causeway import LLM, ChatHandler, LoadError
from testbed import tiny
from tests.support import ids, oracle

PROMPT = oracle.random_tokens(9)


@pytest.fixture
def folder(tmp_path):
    return oracle.build(tmp_path, "llama", **oracle.AWKWARD)


def generated(model, prompt=PROMPT, **arguments):
    output = model.generate(oracle.torch.tensor([prompt]), max_new_tokens=8, **arguments)
    return getattr(output, "sequences", output)[0, len(prompt) :].tolist()


SETTINGS = {
    "begin": lambda usual: {"begin_suppress_tokens": usual[:1]},
    "bias": lambda usual: {"sequence_bias": [[[usual[1], 7], 50.0], [[usual[0]], -0.5]]},
    "bias before the penalty": lambda _: {"sequence_bias": [[[9], 9.0]], "repetition_penalty": 2.0},
    "forced end": lambda _: {"forced_eos_token_id": 2},
    "min_length": lambda usual: {"eos_token_id": usual[1], "min_length": len(PROMPT) + 4},
}


@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize("name", SETTINGS)
def test_the_generation_config_is_applied(folder, name, runner):
    settings = SETTINGS[name](usual := generated(oracle.load(folder)))
    tiny.edit_json(folder / "generation_config.json", **settings, _from_model_config=False)
    wanted = generated(oracle.load(folder))
    assert wanted != usual
    llm = LLM(folder, dtype="float32", runner=runner)
    assert ids(llm.generate(PROMPT, max_new_tokens=8)) == wanted
    assert ids(llm.generate(PROMPT, max_new_tokens=8, prediction="a" * 9, details=True)) == wanted
    ours = causeway.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", runner=runner)
    assert generated(ours) == generated(ours, logits_processor=[lambda _, x: x]) == wanted


def test_a_forced_first_token_and_a_reply_that_was_cut_off(tiny_llm):
    reply = tiny_llm.generate([9], max_new_tokens=3, forced_bos_token_id=7, forced_eos_token_id=2)
    assert (ids(reply)[::2], reply.finish_reason) == ([7, 2], "length")


@pytest.mark.parametrize("setting", [{"num_beams": 4}, {"eta_cutoff": 0.1}, {"top_p": 7}])
def test_a_default_that_cannot_be_applied_stops_the_load(tmp_path, setting):
    tiny.edit_json(tiny.random_model(tmp_path) / "generation_config.json", **setting)
    with pytest.raises(LoadError, match=f"{min(setting)} .*override_generation_config"):
        LLM(tmp_path)
    llm = LLM(tmp_path, override_generation_config=dict.fromkeys(setting) | {"max_new_tokens": 2})
    assert len(llm.generate("Hi", ignore_eos=True).tokens) == 2


def test_copies_of_a_prompt_get_replies_of_their_own_which_their_seeds_repeat(tiny_llm):
    asked = {"max_new_tokens": 12, "temperature": 1}
    replies = tiny_llm.generate(["Hi"] * 3, **asked)
    assert len({reply.text for reply in replies}) == 3
    assert ids(tiny_llm.generate("Hi", seed=replies[2].seed, **asked)) == ids(replies[2])


def test_a_pipelines_stop_sequence_is_a_string_beside_the_end_token(scripted):
    def reply(*script):
        generator = causeway.pipeline("text-generation", model=str(scripted(*script)))
        found = generator("x", stop_sequence="#?", do_sample=False, return_full_text=False)
        return found[0]["generated_text"]

    assert reply("a", "#", "b", "</s>", "next turn") == "a#b"
    assert reply("a", "#", "?", "b", "</s>") == "a#?"


def test_trimming_keeps_instructions_and_says_how_much_went(tiny_folder):
    params = [{"role": "developer", "content": "D"}, {"role": "system", "content": "S"}]
    old = [{"role": role, "content": "#" * 90} for role in ("user", "assistant")]
    last = {"role": "user", "content": "Why?"}
    whole, kept = [params[0], *old, params[1], last], [*params, last]
    llm = LLM(tiny_folder)
    lengths = [llm.chat(chat, max_new_tokens=1).prompt_length for chat in (whole, kept)]
    handler = ChatHandler(tiny_folder, max_context=100, max_new_tokens=1)
    assert handler({"messages": whole})[0]["trimmed_tokens"] == lengths[0] - lengths[1]
    assert "trimmed_tokens" not in handler({"messages": kept})[0]
