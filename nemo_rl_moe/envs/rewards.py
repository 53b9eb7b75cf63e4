"""The rewards that are safe to run on the driver. Each takes a completion and the row's answer."""


def exact_match(completion: str, answer: str) -> float:
    return float(completion.strip() == answer)


def position_match(completion: str, answer: str) -> float:
    """The share of the answer's characters that the completion has in the same place."""
    return sum(a == b for a, b in zip(completion.strip(), answer, strict=False)) / max(len(answer), 1)
