import pytest

from causeway.reasoning.answers import final_answer, stated_confidence


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        (r"\boxed{1}, no: \boxed{\frac{1}{2}}.", r"\frac{1}{2}"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        (r"\boxed{\left\{ x \right.}", r"\left\{ x \right."),
        (r"\boxed{7} or \boxed{8", "7"),
        ("I cannot tell.", None),
    ],
)
def test_final_answer(solution, answer):
    assert final_answer(solution) == answer


@pytest.mark.parametrize(
    ("solution", "confidence"),
    [("Confidence: 95%", 0.95), (r"My confidence is 99.5\%.", 0.995), (r"\boxed{20\%}", None)],
)
def test_stated_confidence(solution, confidence):
    assert stated_confidence(solution) == confidence
