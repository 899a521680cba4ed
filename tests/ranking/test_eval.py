"""`causeway eval`, against TRL's loss and PEFT's replies."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from causeway import CausewayError
from causeway.cli.main import make_app
from causeway.jobs.references import Example
from causeway.ranking import metrics, statistics
from testbed import tokenizers
from tests.support import oracle
from tests.support.adapters import train

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("eval")]
PAIRS = [
    ("The cat sat", " on the mat."),
    ("What is the answer?", " 45"),
    ("Hello", " world, hello"),
]


def turns(role, text):
    return [{"role": role, "content": text}]


SHAPES = {
    "plain": [{"prompt": a, "completion": b} for a, b in PAIRS],
    "chat": [{"prompt": turns("user", a), "completion": turns("assistant", b)} for a, b in PAIRS],
    "text": [{"text": a + b} for a, b in PAIRS],
}
AS_CHAT = {
    "messages": [{"messages": turns("user", a) + turns("assistant", b)} for a, b in PAIRS],
    "alpaca": [{"instruction": a, "input": "", "output": b} for a, b in PAIRS],
    "sharegpt": [
        {"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]}
        for a, b in PAIRS
    ],
    "preference": [
        {"chosen": turns("user", a) + turns("assistant", b)}
        | {"rejected": turns("user", a) + turns("assistant", "No.")}
        for a, b in PAIRS
    ],
    "table": [{"question": a, "answer": b} for a, b in PAIRS],
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    base = oracle.build(tmp_path_factory.mktemp("base"), "llama", **oracle.AWKWARD)
    for step in (5, 10):
        train(base, folder / f"checkpoint-{step}", target_modules=["q_proj", "down_proj"])
        tokenizers.save(tokenizers.byte_level(), folder / f"checkpoint-{step}")
    shutil.copytree(folder / "checkpoint-10", folder, dirs_exist_ok=True)  # as `save_model` does
    return folder


@pytest.fixture
def invoke(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(rows, *flags, command=("eval", str(run), "--json"), status=0):
        (tmp_path / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        arguments = [*command, "--input", "test.jsonl", "--dtype", "float32", *flags]
        done = CliRunner().invoke(make_app(), arguments, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return json.loads(done.stdout or "null")

    return invoke


def by_step(found, key="loss"):
    return {one["step"]: one[key]["value"] for one in found["ranking"]}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_loss_is_trls(shape, run, invoke, tmp_path):
    trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
    found = invoke(SHAPES[shape])
    assert sorted(by_step(found)) == [0, 5, 10]
    folder, rows = run / "checkpoint-5", datasets.Dataset.from_list(SHAPES[shape])
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    config = trl.SFTConfig(str(tmp_path / "out"), bf16=False, report_to="none", use_cpu=True)
    tokenizer = oracle.transformers.AutoTokenizer.from_pretrained(folder)
    trainer = trl.SFTTrainer(model, config, None, rows, rows, tokenizer)
    assert by_step(found)[5] == pytest.approx(trainer.evaluate()["eval_loss"], abs=1e-3)


@pytest.mark.parametrize("shape", AS_CHAT)
def test_other_shapes_of_the_same_rows_have_the_same_loss(shape, run, invoke, tmp_path):
    expected = by_step(invoke(SHAPES["chat"], "--metric", "loss"))
    assert by_step(invoke(AS_CHAT[shape], "--max-new-tokens", "2")) == expected
    if shape != "table":
        invoke(AS_CHAT[shape], "--output", "out.jsonl", command=("score", str(run)))
        rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
        total, count = (sum(row[key] for row in rows) for key in ("logprob", "scored_tokens"))
        assert -total / count == pytest.approx(expected[10])


def test_a_users_metric_sees_greedy_replies_and_a_gate_fails(run, invoke, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run / "checkpoint-5")
    tokenizer = oracle.transformers.AutoTokenizer.from_pretrained(run)
    replies = [tokenizer.decode(oracle.greedy(model, tokenizer.encode(a), 4)) for a, _ in PAIRS]
    rows = [row | {"wanted": reply} for row, reply in zip(SHAPES["plain"], replies, strict=True)]
    (tmp_path / "own.py").write_text("def same(reply, _, row):\n    return reply == row['wanted']")
    flags = ("--metric", "own.py:same", "--max-new-tokens", "4")
    found = invoke(rows, *flags, "--fail-under", "1")
    assert (found["best"], by_step(found, "accuracy")[5]) == (str(run / "checkpoint-5"), 1)
    assert "too close to call on 3 rows" in found["ranking"][1]["verdict"]
    rows.append({"prompt": "<script>", "completion": "x", "wanted": "never"})
    invoke(rows, *flags, "--fail-under", "0.9", status=3)


def test_a_second_run_computes_nothing_and_its_page_keeps_text_as_text(
    invoke, tmp_path, monkeypatch
):
    rows = [{"ticket": f"<b>{n}", "team": "<i>" + "ab"[n % 2]} for n in range(4)] + [
        {"ticket": "?"}
    ]
    flags = ("--template", "Route {ticket}", "--reference", "team")
    first = invoke(rows, *flags, status=3)
    assert (first["metric"], first["failed_rows"]) == ("labels", 1)
    monkeypatch.setattr("causeway.ranking.task.EvalTask.run", None)
    assert invoke(rows, *flags, status=3) == first
    page = (tmp_path / "eval.html").read_text()
    assert "<i>" not in page
    assert all(part in page for part in ("&lt;i&gt;a", "<svg", "line 5: this row has no"))
    with pytest.raises(CausewayError, match="must not be in the prompt"):
        invoke(rows, "--template", "{ticket} {team}", "--reference", "team")


def test_a_reply_that_the_scores_foretell_is_the_one_that_generating_gives(scripted, invoke):
    folder = scripted("Yes", "</s>")
    rows = [{"prompt": "Is it?", "completion": text} for text in ("Yes", "No")]
    found = invoke(rows, "--metric", "exact", command=("eval", str(folder), "--json"))
    assert found["ranking"][0]["accuracy"]["value"] == 0.5


def call(**arguments):
    return {"function": {"name": "tide", "arguments": arguments}}


@pytest.mark.parametrize(
    ("kind", "references", "right", "wrong"),
    [
        ("labels", ["Spam", "ham", "spam", "ham"], "spam.", "spammy"),
        ("json", ['{"a": 1, "b": [2]}'], '```json\n{"b":[2],"a":1.0}\n```', '{"a":true,"b":[2]}'),
        ("math", ["Add them.\n#### 1,000"], "So the answer is \\boxed{1000}.", "It is 100."),
        ("exact", ["Dear Sam, hello."], " Dear Sam, hello.\n", "Dear sam, hello."),
    ],
)
def test_each_kind_of_accuracy_is_chosen_and_marks(kind, references, right, wrong):
    examples = [Example("?", reference) for reference in references]
    assert metrics.suitable(examples) == kind
    mark = metrics.METRICS[kind].mark
    assert [mark(examples[0], {"reply": reply}, None) for reply in (right, wrong)] == [True, False]


def test_tool_calls_are_equal_in_any_order():
    reply = [{"role": "assistant", "tool_calls": [call(port="A"), call(port="B")]}]
    example = Example(turns("user", "?"), reply)
    assert metrics.suitable([example]) == "tools"
    made = [{"name": "tide", "arguments": json.dumps({"port": port})} for port in "BA"]
    mark = metrics.METRICS["tools"].mark
    assert [mark(example, {"tool_calls": c}, None) for c in (made, made[:1])] == [True, False]


def test_intervals_and_tests_give_the_textbooks_figures():
    right = np.arange(40) < 30
    assert statistics.mean(right * 1.0) == pytest.approx((0.75, 0.598, 0.858), abs=1e-3)
    assert statistics.p_value(right * 1.0, (np.arange(40) < 24) * 1.0) == pytest.approx(2 / 2**6)
    found = statistics.ratio(np.array([2.0, 4, 6]), np.array([2.0, 2, 2]))
    assert found == pytest.approx((2, 2 - 2.484, 2 + 2.484), abs=1e-3)
