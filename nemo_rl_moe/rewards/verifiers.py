"""The math-verify reward.

It can hang on what a model writes, so only scoring processes import this module.
"""

import logging
import re
from typing import Any

import sympy
from math_verify import grader, parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeout is off

_DECIMALS_AGREE = 1e-4  # relative
_within_absolute_rounding = grader.sympy_numeric_eq


def hf_math_verify(completion: str, answer: str) -> float:
    """Whether the completion's final answer equals `answer` mathematically.

    The final answer is the boxed one, or else the last expression.
    """
    answer = answer.rpartition("####")[2].strip()  # GSM8K's worked solutions end so
    # Its own timeouts look like wrong answers, so the pool's deadline takes their place.
    gold = parse(
        answer if re.search(r"\\boxed|^\$.*\$$", answer) else f"\\boxed{{{answer}}}",
        parsing_timeout=None,
    )
    return float(verify(gold, parse(completion, parsing_timeout=None), timeout_seconds=None))


def _numerically_equal(a: Any, b: Any, *options: Any, **more: Any) -> bool:
    """math-verify's verdict, less the pairs that it accepts only because their gap is small."""
    if not _within_absolute_rounding(a, b, *options, **more):
        return False
    if not (isinstance(a, sympy.Expr) and isinstance(b, sympy.Expr)) or a.is_Matrix or a == b:
        return True
    exact = not (a.has(sympy.Float) or b.has(sympy.Float))
    if exact and a.has(sympy.UnevaluatedExpr) != b.has(sympy.UnevaluatedExpr):
        return True  # its rule that 10% is 10, which compares whole numbers exactly
    # Any point will do for the variables: the library has found the two close everywhere.
    point = {
        name: sympy.Rational(at + 10, 7)
        for at, name in enumerate(sorted(a.free_symbols | b.free_symbols, key=str))
    }
    a, b = (each.doit().subs(point) for each in (a, b))
    if exact:
        return (a - b).is_zero is not False
    gap, size = abs((a - b).evalf(30)), sympy.Max(abs(a.evalf(30)), abs(b.evalf(30)))
    return not (gap.is_Number and size.is_Number) or bool(gap <= _DECIMALS_AGREE * size)


# Every comparison of numbers goes through this name, also inside tuples, sets, intervals, matrices
# and equations.
grader.sympy_numeric_eq = _numerically_equal
