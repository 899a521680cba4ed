import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from causeway.text.reasoning import USUAL
from causeway.text.stops import AnswerStopChecker, StopChecker

letters = st.text("ab \n", min_size=1, max_size=4)


@settings(max_examples=500)
@given(st.lists(letters), st.lists(letters, max_size=3), st.sampled_from(["none", "left", "both"]))
def test_pieces_add_up_to_the_text_before_the_first_stop(pieces, stops, strip):
    checker, seen, sent = StopChecker(stops, strip), "", ""
    for piece in pieces:
        seen += piece
        sent += checker.add(piece)
        if checker.stop:
            break
        assert not any(stop in (seen if strip == "none" else seen.lstrip()) for stop in stops)
    seen = seen if strip == "none" else seen.lstrip()
    expected = seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]
    assert sent + checker.flush() == (expected.rstrip() if strip == "both" else expected)


def test_only_a_possible_start_of_a_stop_is_held_back():
    checker = StopChecker(["END"])
    assert [checker.add(piece) for piece in ("an E", "N", "E", "gg")] == ["an ", "", "EN", "Egg"]


@pytest.mark.parametrize(
    ("opened", "text", "kept"),
    [
        (None, " <think>Q: a</think>b Q: c", " <think>Q: a</think>b "),
        (USUAL, "Q: a</think>Q:", "Q: a</think>"),
        (None, "<th Q: a", "<th "),
        (None, "<th", "<th"),
    ],
)
def test_a_stop_string_is_for_the_answer(opened, text, kept):
    for pieces in (text, [text]):
        checker = AnswerStopChecker(["Q:"], "none", False, [USUAL], opened)
        found = "".join(checker.add(piece) for piece in pieces if not checker.stop)
        assert found + checker.flush() == kept
