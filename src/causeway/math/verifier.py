"""A script that reads pairs of answers, a line each, and prints Math-Verify's verdicts."""

import faulthandler
import json
import logging
import sys

_LAST_RESORT = 150  # seconds, after which it ends itself: its parent may be gone


def _equal(a: str, b: str) -> bool:
    import math_verify
    import sympy

    first, second = (
        math_verify.parse(f"\\boxed{{{text}}}", parsing_timeout=None) for text in (a, b)
    )
    if not math_verify.verify(first, second, timeout_seconds=None):
        return False
    x = first[0]
    y = second[0]
    if all(
        isinstance(value, sympy.Expr) and value.is_number and value.is_finite for value in (x, y)
    ):
        # Its tolerance is absolute, so it finds any two tiny numbers equal.
        return bool(abs(sympy.N(x - y)) <= 1e-4 * abs(sympy.N(x)))
    return True


def _main() -> None:
    logging.disable()
    try:
        import math_verify  # noqa: F401
    except Exception as error:
        print(ascii(error))
        return
    for line in sys.stdin:
        faulthandler.dump_traceback_later(_LAST_RESORT, exit=True)
        try:
            verdict = _equal(*json.loads(line))
        except Exception:
            verdict = False
        faulthandler.cancel_dump_traceback_later()
        print(verdict, flush=True)


if __name__ == "__main__":
    _main()
