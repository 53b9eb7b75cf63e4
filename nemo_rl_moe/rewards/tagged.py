"""The three rewards of `math_multi_reward`, for a completion with `<think>` and `<answer>` tags.

They take verl's arguments, so that they get the whole completion, with its reasoning.
"""

_OPENING, _CLOSING = "<answer>", "</answer>"


def correctness(solution_str: str, ground_truth: object) -> float:
    """Whether the tagged answer is the expected text."""
    return float(_answer(solution_str) == str(ground_truth))


def integer(solution_str: str, ground_truth: object) -> float:
    """Whether the tagged answer has only digits."""
    return float(_answer(solution_str).isdigit())


def well_formed(solution_str: str, ground_truth: object) -> float:
    """Whether the completion is one reasoning, and on the next line its only answer."""
    text = solution_str.removesuffix("\n")
    has_one_answer = text.count(_OPENING) == text.count(_CLOSING) == 1 and text.endswith(_CLOSING)
    return float(has_one_answer and text.startswith("<think>") and f"</think>\n{_OPENING}" in text)


def _answer(text: str) -> str:
    """The text of the last answer. Where a tag is missing, the completion's edge stands for it."""
    return text.rpartition(_OPENING)[2].partition(_CLOSING)[0].strip()
