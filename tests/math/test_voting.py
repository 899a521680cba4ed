import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from causeway.math import verifying
from causeway.math.equality import equal
from causeway.math.voting import Vote

symbolic = pytest.mark.skipif(not importlib.util.find_spec("math_verify"), reason="no math extra")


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
        ("1/0", "2", False),
        ("1/2^{99}", "1/2^{98}", False),
        (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}", False),
        pytest.param(r"\frac{1}{2^{99}}", "2^{-99}", True, marks=symbolic),
        pytest.param(r"\frac{\sqrt2}{2}", r"\frac{1}{\sqrt{2}}", True, marks=symbolic),
        pytest.param("(x+1)^2", "x^2+2x+1", True, marks=symbolic),
    ],
)
def test_equality(a, b, same):
    assert equal(a, b) is same


def vote_of(*answers):
    vote = Vote()
    for answer in answers:
        vote.add(answer)
    return vote


@symbolic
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
