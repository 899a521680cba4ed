import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from causeway.math import verifying
from causeway.math.equality import equal
from causeway.math.voting import Vote

HAS_VERIFIER = bool(importlib.util.find_spec("math_verify"))
symbolic = pytest.mark.skipif(not HAS_VERIFIER, reason="no math extra")


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("004", "4", True),
        ("**73**", "73", True),
        ("840", "840,840", False),
        ("2 2/3", "2", False),
        ("2 2/3", r"\frac{8}{3}", True),
        (r"-\dfrac{1}{2}", "-0.5", True),
        (r"\$1,200.", "1200.0", True),
        (r"14 \text{ bottle caps}", "14.0", True),
        ("2 million", "2", False),
        (r"\text{Listen}", "silent", False),
        (r"\left( 1, x \right)", "(1,x)", True),
        (r"3 \times 3 = 6 + 3 = 9", "9", True),
        ("6 + 3 = 9", "6", False),
        ("3 squared", "3", False),
        ("2 thirds", "2", False),
        (r"5 \text{ dozen}", "5", False),
        (r"3 \text{ pm}", r"3 \text{ am}", False),
        ("1 1/2", "11/2", False),
        (r"3+2\mathrm{i}", "5", False),
        (r"2\text{e}", "2", False),
        (r"3\sqrt(5)", r"3\sqrt{5}", True),
        ("2π", r"2\pi", True),
        pytest.param(r"\mathrm{e}^{2}+3", "3+e^2", True, marks=symbolic),
        pytest.param("pi/3", r"\frac{\pi}{3}", True, marks=symbolic),
        pytest.param("2**10", "1024", True, marks=symbolic),
        ("2 hours", "2 minutes", False),
        (r"2\text{ cm}", r"2\text{ m}", False),
        (r"5 \text{ cm}^2", r"5 \text{ cm}^3", False),
        (r"\$5", "5 cents", False),
        ("5 apples", "5 oranges", False),
        ("2 hours", r"2 \text{ hrs}", True),
        (r"\$18", "18 dollars per day", True),
        (r"5,10,\ldots,80", r"5,20,\ldots,80", False),
        (r"1+2+\cdots+9", r"1+3+\cdots+9", False),
        (r"5, 10, \dots, 80", r"5,10,\ldots,80", True),
        ("1e-05", "0.00001", True),
        ("0.25", r"25\%", True),
        ("25", r"25\%", True),
        (r"0.25\%", r"25\%", False),
        ("1 200 000", "1200000", True),
        ("1 2", "12", False),
        pytest.param(r"2-5\mathrm{i}", "-5i+2", True, marks=symbolic),
        pytest.param("exp(1)", "e", True, marks=symbolic),
        pytest.param("2xyz", "2zyx", True, marks=symbolic),
        pytest.param("1/0", "2", False, marks=symbolic),
        pytest.param("1/2^{99}", "1/2^{98}", False, marks=symbolic),
        pytest.param(r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}", False, marks=symbolic),
        pytest.param(r"\frac{1}{2^{99}}", "2^{-99}", True, marks=symbolic),
        pytest.param(r"\frac{\sqrt2}{2}", r"\frac{1}{\sqrt{2}}", True, marks=symbolic),
        pytest.param("(x+1)^2", "x^2+2x+1", True, marks=symbolic),
    ],
)
def test_equality(a, b, same):
    verdicts = {equal(a, b), equal(b, a)}
    assert verdicts == {same} or (verdicts == {None} and not same and not HAS_VERIFIER)


def vote_of(*answers):
    vote = Vote()
    for answer in answers:
        vote.add(answer)
    return vote


@symbolic
@pytest.mark.slow
def test_a_tower_of_powers_times_out_on_a_worker_thread():
    with ThreadPoolExecutor() as threads:
        vote = threads.submit(vote_of, "9^{9^{9^9}}", "1").result()
    assert (len(vote.groups), vote.timeouts) == (2, 1)
    assert equal("2x", "x+x")


@pytest.mark.parametrize(
    ("script", "said"),
    [("print('ImportError')", "cannot start (ImportError)"), ("input(); print(True)", "died")],
)
def test_a_verifier_that_fails_says_so(script, said, monkeypatch, caplog):
    monkeypatch.setattr(verifying, "_COMMAND", [sys.executable, "-c", script])
    assert verifying.Verifier().equal("x", "y") is None
    assert said in caplog.text


def test_the_largest_group_wins_and_the_earliest_of_equals():
    vote = vote_of("3", "4", None, "4.0", "03")
    assert (vote.winners, vote.agreement) == ([0, 4], 0.4)


@pytest.mark.parametrize(
    ("answers", "most", "settled"),
    [
        ("1111", 16, True),
        ("1112", 16, False),
        ("1112", 5, True),
        ("1234", 4, True),
        ("11", 16, False),
    ],
)
def test_when_a_vote_is_settled(answers, most, settled):
    assert vote_of(*answers).is_settled(most) is settled
