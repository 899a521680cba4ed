"""Embeddings, against transformers' last hidden state."""

import json

import numpy as np
import pytest

from causeway import LLM, EndpointHandler, RequestError
from testbed import tokenizers
from tests.support import command, oracle
from tests.support.clients import client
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
    save_modules(folder, {"pooling_mode": "mean"}, "LSTM")
    with pytest.raises(RequestError, match="need a LSTM module"):
        LLM(folder).embed("a")


def test_a_model_without_a_head_only_embeds(folder):
    oracle.load(folder).model.save_pretrained(folder)
    save_modules(folder, {"pooling_mode": "lasttoken"})
    llm = LLM(folder)
    assert llm.embed("a").shape == (90,)
    for call in (llm.generate, llm.score):
        with pytest.raises(RequestError, match="has no language-model head"):
            call("a b")


@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.parametrize("mode", ["mean", "lasttoken", "weightedmean"])
def test_what_sentence_transformers_saved_gives_its_vectors(folder, has_template, mode):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    template = tokenizers.TEMPLATE if has_template else None
    tokenizers.save(
        tokenizers.byte_level(bos=True), folder, chat_template=template, pad_token="</s>"
    )
    layers = [
        modules.Transformer(str(folder), max_seq_length=45),
        modules.Pooling(90, mode, include_prompt=mode == "mean"),
        modules.Dense(90, 20),
        modules.Dense(20, 12, bias=False, activation_function=oracle.torch.nn.GELU()),
        modules.Normalize(),
    ]
    prompts = {
        "prompts": {"query": "Ask: ", "document": "Text: "},
        "default_prompt_name": "document",
    }
    library.SentenceTransformer(modules=layers, truncate_dim=8, **prompts).save(str(folder / "st"))
    theirs = library.SentenceTransformer(str(folder / "st"))
    ours = LLM(folder / "st", dtype="float32")
    texts = ["The cat", "The cat sat on the mat, and what is the answer? " * 4]
    for asked in ({}, {"prompt_name": "query"}, {"prompt": ""}):
        np.testing.assert_allclose(
            ours.embed(texts, **asked), theirs.encode(texts, **asked), atol=1e-4
        )
    with pytest.raises(RequestError, match="prompt_name must be one of"):
        ours.embed("a", prompt_name="qery")


def test_a_batch_job_of_embeddings(tiny_folder, tiny_llm, tmp_path):
    body = {"input": "one two three", "truncate_prompt_tokens": 2}
    row = {"custom_id": "a", "url": "/v1/embeddings", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    command("batch", tiny_folder, "--input", "in.jsonl", "--output", "out.jsonl", cwd=tmp_path)
    (found,) = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["data"]
    assert found["embedding"] == tiny_llm.embed("one two three", truncate=2).tolist()


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])  # its default is base64
def test_openais_client(tiny_llm, encoding):
    with serving(EndpointHandler(tiny_llm)) as server:
        reply = client(server).embeddings.create(model="", input=["#", "###"], **encoding)
    found = np.array([item.embedding for item in reply.data], np.float32)
    assert (found.tolist(), reply.usage.prompt_tokens) == (tiny_llm.embed(["#", "###"]).tolist(), 4)
