"""The maths rewards. They can hang on what a model writes, so only scoring processes import this."""

import logging
import re

from math_verify import parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeout is off


def hf_math_verify(completion: str, answer: str) -> float:
    """Whether the completion's final answer, boxed or else its last expression, equals `answer` mathematically."""
    answer = answer.rpartition("####")[2].strip()  # GSM8K's worked solutions end so
    # Its own timeouts look like wrong answers, so the pool's deadline takes their place.
    gold = parse(answer if re.search(r"\\boxed|^\$.*\$$", answer) else f"\\boxed{{{answer}}}", parsing_timeout=None)
    return float(verify(gold, parse(completion, parsing_timeout=None), timeout_seconds=None))


def dapo_math_verify(completion: str, answer: str) -> float:
    """As `hf_math_verify`, on what follows the completion's last `Answer:` only."""
    given = re.findall(r"(?i)answer\s*:[\s*]*(.+)", completion)
    if not given:
        return 0.0
    text = given[-1].strip(" *.$")
    return hf_math_verify(text if "\\boxed" in text else f"\\boxed{{{text}}}", answer)
