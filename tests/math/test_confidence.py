"""Voting and calibration, through the handler and the commands."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from causeway import LoadError, MathHandler, RequestError
from causeway.math import report
from causeway.math.calibration import FILE_NAME, Calibration
from testbed import tiny
from testbed.tiny import guesser
from tests.support import command


@pytest.fixture(scope="module")
def handler(tmp_path_factory):
    return MathHandler(guesser(tmp_path_factory.mktemp("guesser")))


def test_a_vote_counts_the_samples_that_n_would_give(handler):
    answers = [reply["final_answer"] for reply in handler({"inputs": "?", "n": 8, "seed": 3})]
    reply = handler({"inputs": "?", "samples": 8, "seed": 3, "min_confidence": 0.99})
    assert {v["answer"]: v["count"] for v in reply["votes"]} == {
        a: answers.count(a) for a in answers
    }
    assert reply["answer"] == f"\\boxed{{{max(answers, key=answers.count)}}}"
    assert reply["confidence"] == reply["agreement"] == reply["votes"][0]["count"] / 8
    assert (reply["confidence_source"], reply["abstained"], reply["total_new_tokens"]) == (
        "agreement",
        True,
        16,
    )
    assert reply["answer_probability"] == pytest.approx(
        0.53 if reply["final_answer"] == "1" else 0.24, abs=0.01
    )


def test_a_tie_goes_to_the_likeliest_answer_unless_that_is_turned_off(handler):
    def winner(seed, **more):
        return handler({"inputs": "?", "samples": 3, "seed": seed, **more})["final_answer"]

    kinds = set()
    for seed in range(40):
        drawn = [reply["final_answer"] for reply in handler({"inputs": "?", "n": 3, "seed": seed})]
        plain = max(drawn, key=drawn.count)
        tied = len(set(drawn)) == 3
        assert winner(seed, break_ties=False) == plain
        assert winner(seed) == ("1" if tied else plain)
        if "1" in drawn and plain != "1":
            kinds.add("tied" if tied else "outvoted")
    assert kinds == {"tied", "outvoted"}


@pytest.mark.parametrize("made_with", [{}, {"break_ties": True}])
def test_a_calibration_holds_however_ties_are_broken(handler, monkeypatch, made_with):
    body = {"inputs": "?", "samples": 8, "seed": 3}
    dialect = handler._dialect
    settings = dialect.settings(dialect.parse(body)) | made_with
    fit = Calibration.fit([{"agreement": 0.1}, {"agreement": 0.9}], [False, True], "", settings)
    monkeypatch.setattr(dialect, "calibration", fit)
    for asked in (False, True):
        source = handler(body | {"break_ties": asked})["confidence_source"]
        assert source == "calibrated"


def test_waves_stop_early_and_repeat_under_load(handler):
    def votes(seed, inputs="?"):
        return handler({"inputs": inputs, "samples": 40, "samples_per_wave": 4, "seed": seed})

    alone = [votes(seed)["votes"] for seed in range(8)]
    with ThreadPoolExecutor(8) as threads:
        assert [r[1]["votes"] for r in threads.map(votes, range(8), [["!", "?"]] * 8)] == alone
    drawn = {sum(vote["count"] for vote in one) for one in alone}
    assert min(drawn) < 40
    assert all(count % 4 == 0 for count in drawn)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.01}])
def test_agreement_among_copies_is_no_confidence(handler, settings):
    reply = handler({"inputs": "?", "samples": 8, "min_confidence": 0.5, **settings})
    assert (reply["confidence"], reply["confidence_source"], reply["abstained"]) == (
        None,
        None,
        True,
    )


def test_every_solution_can_be_returned(handler):
    reply = handler({"inputs": "?", "samples": 8, "seed": 3, "return_solutions": True})
    solutions = reply["solutions"]
    for vote in reply["votes"]:
        assert {solutions[n]["final_answer"] for n in vote["samples"]} == {vote["answer"]}


@pytest.mark.parametrize(
    "asked",
    [{"samples": 2}, {"return_solutions": True}, {"break_ties": False, "min_confidence": 0}],
)
def test_a_stream_names_the_fields_that_it_cannot_honour(handler, asked):
    with pytest.raises(RequestError, match=f"leave out stream, or else {', '.join(asked)}$"):
        handler._dialect.stream_request({"inputs": "?", "force_answer": False, **asked})


def test_force_answer_opens_a_box(scripted):
    folder = scripted("Hmm", "</s>", "{", "42", "}. More")
    plain = MathHandler(folder)({"inputs": "?", "min_confidence": 0.5})
    assert (plain["final_answer"], plain["confidence_source"], plain["abstained"]) == (
        None,
        None,
        True,
    )
    forced = MathHandler(folder)({"inputs": "?", "force_answer": True})
    assert forced["answer"] == "Hmm\n\nThe final answer is \\boxed{42}"
    assert (forced["final_answer"], forced["num_new_tokens"]) == ("42", 4)


def test_a_stated_confidence_is_the_last_resort_and_the_prompt_is_not_read(scripted):
    handler = MathHandler(scripted("\\boxed{1}", " Confidence: 70%", "</s>"))
    reply = handler({"inputs": "?"})
    assert (reply["confidence"], reply["confidence_source"]) == (0.7, "stated")
    assert (
        handler({"inputs": "9%", "return_full_text": True, "max_tokens": 1})["confidence"] is None
    )
    with pytest.raises(RequestError, match="give one"):
        handler({"inputs": "?", "samples": 2, "n": 2})


def problems(path, count, answer):
    path.write_text(
        "".join(
            json.dumps({"question": f"Q{n}", "answer": f"So.\n#### {answer}"}) + "\n"
            for n in range(count)
        )
    )
    return path


def test_calibrate_writes_a_fit_that_the_handler_uses_only_where_it_holds(tmp_path, caplog):
    folder, source = guesser(tmp_path / "<b>"), problems(tmp_path / "in.jsonl", 300, 1)
    result = command("calibrate", folder, "--input", source, "--samples", 3, "--seed", 0)
    brier = dict(re.findall(r"^(.+?) +Brier score ([\d.]+)", result.stdout, re.M))
    assert float(brier["calibrated"]) < 0.05 < float(brier["agreement"])  # probability tells all
    page = (folder / "causeway_calibration.html").read_text()
    assert ("&lt;b&gt;" in page, "<b>" in page, page.count("<svg")) == (True, False, 2)

    handler = MathHandler(folder)
    for reply in (handler({"inputs": "?", "samples": 3, "seed": seed}) for seed in range(6)):
        assert reply["confidence_source"] == "calibrated"
        assert (reply["confidence"] > 0.5) == (reply["final_answer"] == "1")
    assert handler({"inputs": "?", "samples": 3, "top_p": 0.95})["confidence_source"] == "agreement"
    assert "it was made with top_p=0.9" in caplog.text
    MathHandler(tiny.random_model(tmp_path / "other"), calibration=folder / FILE_NAME)
    assert "another model" in caplog.text

    shown = command("solve", folder, "?", "--samples", 3, "--seed", 1).stdout
    assert re.search(r"answer +\d\nvotes +\d for \d.*\nconfidence +\d+% \(calibrated\)", shown)


@pytest.mark.parametrize(
    ("count", "message"), [(10, "too few"), (60, "got 0 of 60 problems right")]
)
def test_calibrate_declines_what_it_cannot_fit(tmp_path, count, message):
    result = command(
        "calibrate", guesser(tmp_path), "--input", problems(tmp_path / "in.jsonl", count, 9)
    )
    assert (result.returncode, message in result.stderr) == (1, True)
    assert not (tmp_path / FILE_NAME).exists()


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_solve_reports_a_files_accuracy(scripted, tmp_path, output):
    (source := tmp_path / "in.csv").write_text("problem,target\na,7.0\nb,8\nc,\n")
    result = command(
        "solve", scripted("\\boxed{7}", "</s>"), "--input", source, "--output", tmp_path / output
    )
    assert result.stdout == "accuracy 33.3%: 1 of 3; 1 failed, and count as wrong\n"
    assert result.returncode == 3


def test_the_fit_and_its_metrics_match_scikit_learn():
    linear, metrics = (
        pytest.importorskip(f"sklearn.{name}") for name in ("linear_model", "metrics")
    )
    generator = np.random.default_rng(0)
    agreement = generator.integers(1, 9, 400) / 8
    right = (generator.random(400) < agreement**2).astype(float)
    replies = [{"agreement": value} for value in agreement]
    ours = Calibration.fit(replies, right, "", {}).predict(replies)
    standard = ((agreement - agreement.mean()) / agreement.std())[:, None]
    theirs = linear.LogisticRegression(tol=1e-9).fit(standard, right).predict_proba(standard)[:, 1]
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert report.auroc(agreement, right) == pytest.approx(metrics.roc_auc_score(right, agreement))
    assert report.brier(ours, right) == pytest.approx(metrics.brier_score_loss(right, ours))
    assert report.calibration_error(
        np.array([0.25, 0.25, 1.0]), np.array([0, 1, 1])
    ) == pytest.approx(1 / 6)


def test_a_version_1_file_opens_and_others_are_explained(tmp_path):
    stored = Path(__file__).with_name("calibration-1.json")
    assert Calibration.read(stored).predict([{"agreement": 0.5}]) == pytest.approx(0.5)
    for text, message in (('{"version": 2}', "newer Causeway"), ("[]", "not a calibration")):
        (tmp_path / "c.json").write_text(text)
        with pytest.raises(LoadError, match=message):
            Calibration.read(tmp_path / "c.json")


def test_copies_of_a_problem_get_their_own_samples_unless_seeded(handler):
    def votes(**more):
        replies = handler({"inputs": ["?"] * 8, "samples": 8, **more})
        return {str(reply["votes"]) for reply in replies}

    assert (len(votes()) > 1, len(votes(seed=1))) == (True, 1)
