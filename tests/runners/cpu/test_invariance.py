"""Batch invariance: a request's result is the same bits in any batch."""

import dataclasses

import numpy as np
import pytest

from causeway import LLM
from causeway.engine.loop import Loop
from testbed import tiny
from tests.support import SMOLLM2, watch_steps

SEEDED = {"seed": 7, "temperature": 0.9, "top_p": 0.95, "top_n_tokens": 2, "eos_token_id": []}


def prompts(*lengths):
    return [np.random.default_rng(n).integers(4, 300, n).tolist() for n in lengths]


def with_capacity(llm, **changes):
    service = llm._service
    service.runner.capacity = dataclasses.replace(service.capacity, **changes)
    service.engines.loops[0] = Loop(service.runner)
    return service.engines.loops[0].engine.scheduler


def check_invariance(folder, length, new_tokens, **options):
    (ours,), others = prompts(length), prompts(*range(2, 33))
    parameters = SEEDED | {"max_new_tokens": new_tokens}
    llm = LLM(folder, threads=2, **options)
    alone = llm.generate(ours, **parameters)
    assert alone.cached_length == 0

    warm = llm.generate(ours, **parameters)
    margin = 16 * llm._service.capacity.has_state  # a chat's next turn may rewrite that much
    assert warm.cached_length == (length - 1 - margin) // 32 * 32
    assert warm.tokens == alone.tokens

    with_capacity(llm)
    assert llm.generate([*others[:9], ours, *others[9:]], **parameters)[9].tokens == alone.tokens

    with_capacity(llm, step_tokens=13)
    assert llm.generate([others[0], ours], **parameters)[1].tokens == alone.tokens

    scheduler = with_capacity(llm, blocks=-(-length // 32) + 2)
    assert llm.generate([*others[-2:], ours], **parameters)[2].tokens == alone.tokens
    assert scheduler.preemptions > 0

    for threads in (1, 5):
        other = LLM(folder, threads=threads, **options)
        assert other.generate(ours, **parameters).tokens == alone.tokens


@pytest.mark.parametrize("dtype", ["auto", "float32", "bfloat16", "float16"])
@pytest.mark.parametrize("window", [None, 300])
def test_tiny_model(isa, dtype, window, tmp_path):
    folder = tiny.random_model(tmp_path, model_type="mistral", sliding_window=window)
    check_invariance(folder, 750, 40, dtype=dtype)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantised_model(isa, quantize, tiny_folder):
    check_invariance(tiny_folder, 250, 40, quantize=quantize)


@pytest.mark.slow
def test_smollm2():
    check_invariance(SMOLLM2, 250, 12)


def test_scores_are_the_same_cold_and_warm(tiny_folder):
    llm, (tokens,), rows = LLM(tiny_folder), prompts(200), []
    watch_steps(llm, lambda chunks: rows.append(sum(len(chunk.tokens) for chunk in chunks)))
    cold = llm.score(tokens)
    after_context = llm.score(tokens[130:], context=tokens[:130])
    assert rows == [199, 199 - 128]  # the prefix cache supplied four blocks
    assert after_context.logprobs.tolist() == cold.logprobs[129:].tolist()
    assert llm.score(tokens) == cold  # logits are not cached, so this takes no block
    assert rows[2:] == [199]


def test_a_reply_scores_as_it_was_generated(isa, tiny_folder):
    llm, (prompt,) = LLM(tiny_folder, dtype="bfloat16"), prompts(250)
    made = llm.generate(prompt, max_new_tokens=30, **SEEDED).tokens
    scored = llm.score(prompt + [token.id for token in made]).tokens[-30:]
    assert [token.logprob for token in scored] == [token.logprob for token in made]


OTHERS = ["phi4-mini", "granite", "olmo2", "mixtral", "qwen3-moe", "olmoe", "gpt-oss"]
OTHERS += ["lfm2", "lfm2-moe", "qwen3.5", "qwen3.5-moe", "qwen3-next", "gemma4", "gemma4-moe"]


@pytest.mark.parametrize("case", OTHERS)
def test_other_families(case, tmp_path):
    pytest.importorskip("transformers")
    from tests.support.cases import build_case

    check_invariance(build_case(tmp_path, case), 150, 40)  # LongRoPE changes on the way
