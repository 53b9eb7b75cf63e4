"""Rewards that make a run fail in one way. Each pays for the digit 1, which is soon learned."""


def ones(prompt, completion, row):
    return completion.count("1") / 3


def flaky(prompt, completion, row):
    if row["input"][2] in "012":
        raise ConnectionError("the judge is away")
    return ones(prompt, completion, row)


def outlying(prompt, completion, row, step):
    return ones(prompt, completion, row) * (1000 if step == 6 else 1)


def fading(prompt, completion, row, step):
    return (0.8 if step <= 12 else 0.0) + ones(prompt, completion, row) / 10


def only_if_ended(prompt, completion, row, truncated):
    return 0.0 if truncated else ones(prompt, completion, row)


def constant(prompt, completion, row):
    return 0.5


def without_ones(prompt, completion, row):
    return "1" not in completion
