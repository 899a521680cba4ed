"""lm-evaluation-harness, in-process and over HTTP, against its own transformers back end."""

import json

import pytest

from causeway import EndpointHandler
from tests.support import DISTILGPT2
from tests.support.server import serving

lm_eval = pytest.importorskip("lm_eval")
pytest.importorskip("lm_eval.tasks")
TEXTS = ["The United States of America", "He poured himself a cup of sand", "New York is a city"]
SPLIT = {
    "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
    "doc_to_target": "{{' '+text.split(' ')[-1]}}",
}
KINDS = {
    "loglikelihood": SPLIT | {"metric_list": [{"metric": "acc"}]},
    "loglikelihood_rolling": {
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "generate_until": SPLIT
    | {
        "generation_kwargs": {"until": ["."], "max_gen_toks": 5},
        "metric_list": [{"metric": "exact_match"}],
    },
}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    (folder / "data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    data = {"dataset_path": "json", "test_split": "test"}
    data["dataset_kwargs"] = {
        "data_files": {"test": str(folder / "data.jsonl")},
        "cache_dir": str(folder),
    }
    manager = lm_eval.tasks.TaskManager(include_defaults=False)

    def run(model, kinds, /, **arguments):
        tasks = [{"task": kind, "output_type": kind, **data, **KINDS[kind]} for kind in kinds]
        found = lm_eval.simple_evaluate(
            model,
            arguments,
            tasks,
            task_manager=manager,
            bootstrap_iters=0,
            device="cpu" if model == "hf" else None,
        )
        return {kind: [s["filtered_resps"][0] for s in found["samples"][kind]] for kind in kinds}

    return run, run("hf", KINDS, pretrained=DISTILGPT2, dtype="float32")


def assert_same_likelihoods(ours, theirs):
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    assert {greedy for _, greedy in ours} == {True, False}
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in theirs], abs=1e-3)


def test_in_process(answers):
    import causeway.evaluation  # noqa: F401

    run, theirs = answers
    ours = run("causeway", KINDS, pretrained=DISTILGPT2, dtype="float32")
    assert_same_likelihoods(ours["loglikelihood"], theirs["loglikelihood"])
    assert ours["loglikelihood_rolling"] == pytest.approx(theirs["loglikelihood_rolling"], abs=1e-3)
    assert ours["generate_until"] == theirs["generate_until"]


def test_through_local_completions(answers):
    run, theirs = answers
    with serving(EndpointHandler(DISTILGPT2, dtype="float32")) as server:
        where = {"base_url": f"{server.url}/v1/completions", "model": DISTILGPT2, "batch_size": 2}
        ours = run("local-completions", ["loglikelihood", "generate_until"], **where)
    assert_same_likelihoods(ours["loglikelihood"], theirs["loglikelihood"])
    assert ours["generate_until"] == theirs["generate_until"]
