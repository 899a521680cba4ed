import pytest

from causeway.math.answers import read_solution


@pytest.mark.parametrize(
    ("solution", "answer", "confidence"),
    [
        (r"\boxed{1}, no: \boxed{\frac{1}{2}}.", r"\frac{1}{2}", None),
        (r"\fbox{\{1, 2\}}", r"\{1, 2\}", None),
        (r"\boxed{\left\{ x \right.}", r"\left\{ x \right.", None),
        (r"\boxed{7} or \boxed{8", "7", None),
        (r"\boxed{840}, so \boxed{840}", "840", None),
        ("I cannot tell.", None, None),
        ("So the answer is **73**.", "73", None),
        ("The final answer is: $3.5$. Done.", "3.5", None),
        (r"\boxed{4} Confidence: 95%", "4", 0.95),
        (r"\boxed{4}. My confidence in this answer is 99.5\%.", "4", 0.995),
        ("\\boxed{4}\n**Confidence:** 0.95", "4", 0.95),
        (r"\boxed{4}. I am 95 percent confident.", "4", 0.95),
        (r"\boxed{4}. Confidence level: 9/10", "4", 0.9),
        (r"\boxed{4}. Confidence: \(\boxed{95\%}\)", "4", 0.95),
        (r"\boxed{4} \boxed{\text{Confidence: } 80\%}", "4", 0.8),
        ("\\boxed{4}\n\n\\boxed{95\\%}", "4", 0.95),
        ("The answer is 5. My confidence in this answer is 90%.", "5", 0.9),
        (r"\boxed{20\%}", r"20\%", None),
        (r"\boxed{0.25} or \boxed{25\%}", r"25\%", None),
        (r"I am confident that the answer is \boxed{20\%}", r"20\%", None),
        (r"I say with confidence that it is \boxed{20\%}", r"20\%", None),
        (r"The 95% confidence interval has width \boxed{3\%}", r"3\%", None),
        (r"\boxed{20\%}. Confidence: 90%", r"20\%", 0.9),
        (r"\boxed{4} Confidence: 250%", "4", None),
    ],
)
def test_reading(solution, answer, confidence):
    reading = read_solution(solution)
    assert (reading.answer, reading.confidence) == (answer, confidence)
