"""Classifiers, reward models and rerankers, against transformers in float32."""

import json

import numpy as np
import pytest

import causeway
from causeway import LLM, EndpointHandler, RequestError
from testbed import tokenizers
from tests.support import command, oracle
from tests.support.server import serving

torch, transformers = oracle.torch, oracle.transformers
TEXTS = ["The cat sat on the mat.", "Hello", "one, two, three</s>"]
KINDS = {
    "single": {"id2label": {0: "bad", 1: "fair", 2: "good"}},
    "multi": {"num_labels": 4, "problem_type": "multi_label_classification"},
    "regression": {"num_labels": 1, "problem_type": "regression"},
    "reward": {"num_labels": 1},
}


def build(folder, kind, family="llama"):
    sizes = oracle.AWKWARD | {"vocab_size": 331, "pad_token_id": 2, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(family, **sizes, **KINDS[kind])
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizers.save(tokenizers.byte_level(bos=True), folder, pad_token="</s>")
    return transformers.pipeline("text-classification", str(folder))


def assert_same(ours, theirs):
    assert (
        json.loads(json.dumps(ours), parse_float=lambda x: pytest.approx(float(x), abs=1e-3))
        == theirs
    )


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_head_on_every_runner(kind, tmp_path, options):
    pipe, llm = build(tmp_path, kind), LLM(tmp_path, **options)
    for found, expected in zip(llm.classify(TEXTS), pipe(TEXTS, top_k=None), strict=True):
        assert found.label == expected[0]["label"]
        assert_same(found.probabilities, {one["label"]: one["score"] for one in expected})
    with pytest.raises(RequestError, match="no language-model head: use it to classify"):
        llm.generate("Hello")


def test_the_standard_handler_and_the_pipeline_reply_as_transformers_does(tmp_path):
    theirs = build(tmp_path, "single", "qwen2")
    ours = causeway.pipeline("text-classification", str(tmp_path), torch_dtype="float32")
    handler = EndpointHandler(tmp_path, dtype="float32")
    for inputs in (TEXTS[0], TEXTS):
        for parameters in ({}, {"top_k": None}, {"top_k": 2, "function_to_apply": "none"}):
            expected = theirs(inputs, **parameters)
            assert_same(ours(inputs, **parameters), expected)
            assert_same(handler({"inputs": inputs, "parameters": parameters}), expected)


def test_a_lora_brings_its_own_head(tmp_path, options):
    peft = pytest.importorskip("peft")
    base = oracle.build(tmp_path / "base", "llama", **oracle.AWKWARD)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    config.task_type = "SEQ_CLS"
    tuned = peft.get_peft_model(model, config).eval()
    tuned.save_pretrained(tmp_path / "lora")
    tokens = torch.tensor([oracle.random_tokens(9)])
    with torch.no_grad():
        expected = tuned(input_ids=tokens).logits
    shared = LLM(base, adapters={"judge": tmp_path / "lora"}, **options)
    for llm, chosen in ((LLM(tmp_path / "lora", **options), None), (shared, "judge")):
        found = llm.classify(tokens[0].tolist(), adapter_id=chosen)
        np.testing.assert_allclose([*found.logits.values()], expected[0], atol=1e-3)
    assert shared.generate("Hello", max_new_tokens=2).finish_reason == "length"
    ours = causeway.AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=3, **options
    )
    ours = causeway.PeftModel.from_pretrained(ours, tmp_path / "lora")
    torch.testing.assert_close(ours(tokens).logits, expected, atol=1e-3, rtol=0)


def test_a_batch_job_writes_the_heads_labels(tmp_path):
    expected = build(tmp_path / "model", "single")(TEXTS[0])[0]
    (tmp_path / "in.csv").write_text(f"text\n{TEXTS[0]}\n")
    done = command("batch", "model", "--input", "in.csv", "--output", "out.jsonl", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert row[f"probability_{row['label']}"] == pytest.approx(expected["score"], abs=0.01)


def test_the_routes(tmp_path):
    pipe = build(tmp_path, "reward")
    pairs = pipe([{"text": "Who sat?", "text_pair": text} for text in TEXTS])
    with serving(EndpointHandler(tmp_path, dtype="float32")) as server:
        classes = server.post("/classify", json={"input": TEXTS}).json()["data"]
        ranked = server.post("/v1/rerank", json={"query": "Who sat?", "documents": TEXTS}).json()
    assert_same([one["probs"][0] for one in classes], [one["score"] for one in pipe(TEXTS)])
    best = sorted(enumerate(one["score"] for one in pairs), key=lambda one: -one[1])
    assert_same([[r["index"], r["relevance_score"]] for r in ranked["results"]], [*map(list, best)])


def test_a_generator_reranks_by_yes_against_no(tiny_llm):
    (best,) = tiny_llm.rerank("Who sat?", TEXTS[:1], instruction="Find it")
    seen = []
    tiny_llm._service.complete = lambda exchange: seen.append(next(exchange)) or []
    try:
        tiny_llm.rerank("Who sat?", TEXTS[:1], instruction="Find it")
    finally:
        del tiny_llm._service.complete
    no, yes = (tiny_llm.score(list(tokens)) for tokens in seen[0].prompts)
    text = "".join(token.text for token in yes.tokens)
    assert text.endswith(f"Find it\n<Query>: Who sat?\n<Document>: {TEXTS[0]}<|end|>[assistant]yes")
    assert best.score == pytest.approx(1 / (1 + np.exp(no.logprob - yes.logprob)), rel=1e-3)
