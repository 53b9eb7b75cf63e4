"""Combine an episode's rewards into one number, or decide that the episode is unscored."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from nemo_rl_moe.config.rewards import ENVIRONMENT, Reward
from nemo_rl_moe.redaction import scrub
from nemo_rl_moe.rewards.results import Score

NO_REWARD_APPLIES = "every reward returned None"


class Verdict(NamedTuple):
    """The outcome of one reward on one episode: a score, or a failure."""

    score: Score  # its value is None if the call failed
    failure: str | None = None  # "error" or "timeout"
    detail: str = ""


Verdicts = dict[Reward, Verdict]


class Total(NamedTuple):
    """An episode's reward. It is NaN where the episode is unscored, and `unscored` says why."""

    reward: float
    parts: Mapping[str, float]  # each reward's unweighted value, and its extras as NAME/EXTRA
    unscored: str = ""

    @classmethod
    def none(cls, reason: str) -> "Total":
        return cls(math.nan, {}, reason)


def total(
    verdicts: Verdicts,
    failure_score: float | None = None,
    own: Verdict | None = None,
    judge: str = ENVIRONMENT,
) -> Total:
    """Compute the weighted sum of an episode's rewards. `failure_score` is its source's.

    `own` is the reward that the episode got as it was played, from its environment or its agent.
    Without a stated score, a failure leaves the episode unscored. Any fixed number would be a good
    score under some rewards, and the model would learn to cause the failure.
    """
    terms = [(judge, 1.0, f"the {judge}", own)] if own else []
    terms += [
        (reward.name, reward.weight, f"the reward {reward.function}", verdict)
        for reward, verdict in _with_failures_scored(verdicts, failure_score).items()
    ]
    parts, weighted, has_failed = {}, [], False
    for name, weight, title, verdict in terms:
        if verdict.failure:
            if failure_score is None:
                return Total.none(f"{title} failed: {verdict.detail:.1000}")
            parts[name], has_failed = failure_score, True
        elif (value := verdict.score.value) is not None:
            parts[name] = value
            weighted.append(weight * value)
        extras = verdict.score.extras.items()
        parts |= {f"{name}/{scrub(extra)}": each for extra, each in extras if math.isfinite(each)}
    if has_failed and failure_score is not None:
        return Total(failure_score, parts)
    return Total(sum(weighted), parts) if weighted else Total.none(NO_REWARD_APPLIES)


def _with_failures_scored(verdicts: Verdicts, source_failure_score: float | None) -> Verdicts:
    """Give a failed call its reward's own `failure_score`.

    If neither the reward nor the source states one, a built-in verifier's failure scores 0.
    """
    scored = dict(verdicts)
    for reward, verdict in verdicts.items():
        if verdict.failure and reward.failure_score is not None:
            scored[reward] = Verdict(Score(reward.failure_score))
        elif verdict.failure and reward.is_verifier and source_failure_score is None:
            scored[reward] = Verdict(Score(0.0))
    return scored
