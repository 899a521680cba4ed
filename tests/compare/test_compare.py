"""`causeway compare`."""

import math
import re
import subprocess
import sys

import pytest

from causeway import LLM
from causeway.compare.results import Answer, Trace
from causeway.compare.verdicts import Judge, Kind
from testbed import tiny
from tests.support import command, eventually, oracle

HANDLER = """
from transformers import AutoTokenizer
from {library} import AutoModelForCausalLM

class EndpointHandler:
    def __init__(self, path):
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.model = AutoModelForCausalLM.from_pretrained(path)

    def __call__(self, data):
        text = data.pop("inputs")
        if text == "fault":
            text += "{suffix}"
        ids = self.tokenizer(text, return_tensors="pt").input_ids
        made = self.model.generate(ids, max_new_tokens=8, **data.get("parameters", {{}}))
        return [{{"generated_text": str(made[0].tolist())}}]
"""


@pytest.mark.slow
def test_a_handler_before_and_after_its_import_changes(tmp_path):
    folder = oracle.build(tmp_path / "model", "llama", **oracle.AWKWARD)
    (folder / "old.py").write_text(HANDLER.format(library="transformers", suffix=""))
    (folder / "new.py").write_text(HANDLER.format(library="causeway", suffix="!"))
    (tmp_path / "in.jsonl").write_text(
        '{"inputs": "<script>", "parameters": {"repetition_penalty": 1.3}}\n'
        '{"inputs": "Hi", "parameters": {"do_sample": true}}\n{"inputs": "fault"}\n'
    )
    sides = (folder / "old.py", folder / "new.py")
    result = command("compare", *sides, "--input", "in.jsonl", "--dtype", "float32", cwd=tmp_path)
    assert result.returncode == 3, result.stderr
    for said in ("2 of 3 equal", "line 3: different", "and B has '!'"):
        assert said in result.stdout
    assert re.search(r"tokens a second +[\d.]+ +[\d.]+\npeak memory", result.stdout)
    page = (tmp_path / "compare.html").read_text()
    assert ("<script>" in page, "&lt;script&gt;" in page) == (False, True)


@pytest.mark.slow
def test_a_base_and_another_model(tiny_folder, tiny_llm, tmp_path):
    other = tiny.random_model(tmp_path / "other", seed=1)
    (tmp_path / "in.csv").write_text("prompt,answer\nHello,Good day\n")
    flags = ("--input", "in.csv", "--reference", "answer", "--max-new-tokens", 4)
    result = command("compare", tiny_folder, other, *flags, cwd=tmp_path)
    models = (tiny_llm, LLM(other))
    perplexities = (f"{llm.score(' Good day', context='Hello').perplexity:.3f}" for llm in models)
    assert re.search("perplexity +" + " +".join(perplexities), result.stdout), result.stderr
    first = tiny_llm.generate("Hello", max_new_tokens=1, details=True).tokens[0]
    assert f"log-probabilities {first.logprob:.3f} and" in result.stdout
    sampling = (*flags, "--handler", "chat")
    assert command("compare", other, other, *sampling, cwd=tmp_path).returncode == 0
    assert command("compare", tiny_folder, other, *sampling, cwd=tmp_path).returncode == 3


WARM = {"temperature": 0.7}


def answer(reply, token=5, other=-9.0, sampling=None):
    likeliest = [{token: -0.7, 11 - token: other}]
    return Answer(reply, None, 1.0, [Trace([1], [token], sampling or {}, 1.0, likeliest)])


@pytest.mark.parametrize(
    ("a", "b", "kind"),
    [
        (answer({"p": 0.5, "took": 1}), answer({"p": 0.5004, "took": 2}), Kind.EQUAL),
        (answer({"p": 0.5}), answer({"p": 0.6}), Kind.DIFFERENT),
        (answer("a", 5, -0.75), answer("b", 6, -0.8), Kind.TIE),
        (answer("a", 5, -0.75), answer("b", 6, -3), Kind.DIFFERENT),
        (answer("a", 5, -math.inf), answer("b", 6, -0.8), Kind.DIFFERENT),
        (answer(["a"], 5, -0.75), answer({"text": "b"}, 6, -0.8), Kind.SHAPE),
        (answer({"text": "a"}, 5, -0.75), answer({"text": None}, 6, -0.8), Kind.SHAPE),
        (answer({"all": ["a"]}, 5, -0.75), answer({"all": []}, 6, -0.8), Kind.SHAPE),
        (answer({"all": ["a"]}, 5, -0.75), answer({"all": ["b", "c"]}, 6, -0.8), Kind.TIE),
        (answer("a", sampling=WARM), answer("a", sampling=WARM), Kind.EQUAL),
        (answer("a", sampling=WARM), answer("b", sampling=WARM), Kind.DIFFERENT),
        (answer("a", sampling=WARM), answer("a", sampling={"temperature": 2}), Kind.DIFFERENT),
        (answer("a", sampling=WARM), answer("a"), Kind.DIFFERENT),
        (answer(True), answer(1), Kind.SHAPE),
        (Answer(None, "no", 0, []), Answer(None, "no", 0, []), Kind.FAILED),
    ],
)
def test_verdicts(a, b, kind):
    assert Judge(({}, {}), ["took"], 0.001)(a, b).kind is kind


@pytest.mark.parametrize(
    ("texts", "note"),
    [
        ({2: "It"}, "the tokenizers differ: 'It' is 1 to A, and 2 to B"),
        ({1: "We", 2: "I"}, "A has 'It', and B has 'I'"),
        ({}, "A has 'It', and B has 'So'"),
    ],
)
def test_a_token_is_named_by_its_own_sides_tokenizer(texts, note):
    a, b = (Answer(n, None, 0, [Trace([n], [], {}, 1)]) for n in (1, 2))
    assert Judge(({1: "It", 2: "So"}, texts), [], 0)(a, b).details[1].endswith(note)


TROUBLED = """
import os, pathlib, threading, time
class EndpointHandler:
    def __init__(self, path):
        threading.Thread(target=time.sleep, args=[600]).start()
    def __call__(self, data):
        if data["inputs"] == "b":
            pathlib.Path("pid").write_text(str(os.getpid()))
            {}
        return {}
"""


def troubled(folder, trouble):
    (folder / "a.py").write_text(TROUBLED.format("pass", "'same'"))
    (folder / "b.py").write_text(
        TROUBLED.format(trouble, "['same'] if data['inputs'] == 'a' else 'same'")
    )
    (folder / "rows.txt").write_text("z\na\nb\nc\n")
    return ["compare", "a.py", "b.py", "--input", "rows.txt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "said"), [("time.sleep(600)", "silent for 6 s"), ("os._exit(7)", "status 7")]
)
def test_a_side_that_hangs_or_dies_still_gets_a_report(tmp_path, trouble, said):
    result = command(*troubled(tmp_path, trouble), "--timeout", 6, cwd=tmp_path)
    assert (result.returncode, said in result.stdout) == (3, True)
    assert "1 of 4 equal\n1 of 4 different in shape\n2 of 4 failed" in result.stdout
    equal, shape = (tmp_path / "compare.html").read_text().split("<details")[1:3]
    assert "<mark>" not in equal
    assert "<mark>[" in shape


@pytest.mark.slow
def test_a_side_ends_with_the_command(tmp_path):
    psutil = pytest.importorskip("psutil")
    _, _, hangs, *rest = troubled(tmp_path, "time.sleep(600)")
    arguments = [sys.executable, "-m", "causeway", "compare", hangs, hangs, *rest]
    with subprocess.Popen(arguments, cwd=tmp_path) as parent:
        eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        worker = psutil.Process(int((tmp_path / "pid").read_text()))
        parent.terminate()
    eventually(lambda: not worker.is_running() or worker.status() == "zombie")
