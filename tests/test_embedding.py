"""Embeddings, against transformers' last hidden state."""

import json

import numpy as np
import pytest

from causeway import LLM, EndpointHandler, RequestError
from tests.server.test_openai import client
from tests.support import oracle
from tests.support.server import serving

TEXTS = [oracle.random_tokens(length, seed=length) for length in (1, 70, 70)]


@pytest.fixture
def folder(tmp_path):
    return oracle.build(tmp_path, "llama", **oracle.AWKWARD)


def states(folder):
    model = oracle.load(folder).model
    return [model(oracle.torch.tensor([text])).last_hidden_state[0].detach() for text in TEXTS]


def save_modules(folder, pooling, *more):
    kinds = {"Transformer": "", "Pooling": "1_Pooling", **dict.fromkeys(more, "2")}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_the_last_token_by_default_with_the_cache_cold_or_warm(folder, runner):
    llm, expected = LLM(folder, dtype="float32", runner=runner), [one[-1] for one in states(folder)]
    for _ in range(2):
        np.testing.assert_allclose(llm.embed(TEXTS), expected, atol=1e-3)
    np.testing.assert_allclose(llm.embed(TEXTS[1], dimensions=8), expected[1][:8], atol=1e-3)


@pytest.mark.parametrize("pooling", [{"pooling_mode_mean_tokens": True}, {"pooling_mode": "mean"}])
def test_the_checkpoints_own_pooling(folder, pooling):
    save_modules(folder, pooling, "Normalize")
    expected = [one.mean(0) / one.mean(0).norm() for one in states(folder)]
    np.testing.assert_allclose(LLM(folder, dtype="float32").embed(TEXTS), expected, atol=1e-4)


def test_a_module_that_is_not_run_is_named(folder):
    save_modules(folder, {"pooling_mode": "mean"}, "Dense")
    with pytest.raises(RequestError, match="need a Dense module"):
        LLM(folder).embed("a")


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])  # its default is base64
def test_openais_client(tiny_llm, encoding):
    with serving(EndpointHandler(tiny_llm)) as server:
        reply = client(server).embeddings.create(model="", input=["#", "###"], **encoding)
    found = np.array([item.embedding for item in reply.data], np.float32)
    assert (found.tolist(), reply.usage.prompt_tokens) == (tiny_llm.embed(["#", "###"]).tolist(), 4)
