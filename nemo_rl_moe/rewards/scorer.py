"""Give each episode the rewards that its prompt's source names, while generation goes on."""

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from nemo_rl_moe.config.datasets import sources
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.rewards import MATH, Convention, Reward, rewards_of
from nemo_rl_moe.errors import RecipeError, RunError
from nemo_rl_moe.rewards import builtin as built_in
from nemo_rl_moe.rewards.calls import Sample, plain_call, trl_call, verl_call
from nemo_rl_moe.rewards.results import Score, one_score
from nemo_rl_moe.usercode.loading import Unfit, UserCode
from nemo_rl_moe.usercode.overlapping import OverlappingPool
from nemo_rl_moe.usercode.pool import Limits, Pool
from nemo_rl_moe.usercode.process import UserProcess
from nemo_rl_moe.usercode.protocol import Call, LoadFailure, Outcome, Setup
from nemo_rl_moe.usercode.serial import SerialPool

logger = logging.getLogger(__name__)

_VERIFIERS = {
    "hf_math_verify": UserCode("nemo_rl_moe.rewards.verifiers", "hf_math_verify"),
    "dapo_math_verify": UserCode("nemo_rl_moe.rewards.dapo", "dapo_math_verify"),
}
_MIN_FAILED_BATCH = 4  # a smaller batch may fail whole by chance
_ASYNC_CONCURRENCY = 64


class Verdict(NamedTuple):
    """One reward of one episode. A failed call scores 0."""

    score: Score
    failure: str | None = None
    detail: str = ""


class _Share(NamedTuple):
    """An episode's place in a call."""

    future: Future[Outcome]
    place: int = 0

    def verdict(self) -> Verdict:
        outcome = self.future.result()
        if outcome.failure:
            return Verdict(Score(0.0), outcome.failure, outcome.detail)
        return Verdict(outcome.value[self.place])


Pending = dict[Reward, _Share | Verdict]
Verdicts = dict[Reward, Verdict]


class Scorer:
    """Any thread may use it."""

    def __init__(self, recipe: LoadedRecipe) -> None:
        self.recipe = recipe
        self.failures: Counter[str] = Counter()  # by kind
        self.warned: set[tuple[str, str]] = set()
        self.delimiter = recipe.settings["env"]["math"]["reasoning_delimiter"]
        self.pools: dict[str, Pool] = {}  # by function
        self.conventions: dict[Reward, Convention] = {}
        every = sources(recipe, "train") + sources(recipe, "validation")
        rewards = [reward for source in every for reward in rewards_of(source)]
        starting: dict[str, UserProcess] = {}
        try:
            for reward in rewards:
                if (reward.is_own or reward.function == MATH) and reward.function not in starting:
                    starting[reward.function] = UserProcess(
                        Setup(self._code(reward), reward.timeout)
                    )
            for reward in rewards:
                if reward.function in starting:
                    self._open(reward, starting[reward.function])
        except BaseException:
            self.close()
            for process in starting.values():
                process.end()
            raise

    def _code(self, reward: Reward) -> UserCode:
        verifier = self.recipe.settings["env"]["math"]["math_verify_impl"]
        return reward.code() if reward.is_own else _VERIFIERS[verifier]

    def _open(self, reward: Reward, first: UserProcess) -> None:
        title, is_async = f"The reward {reward.function}", False
        if reward.is_own:
            try:
                if isinstance(loaded := first.await_start(), LoadFailure):
                    raise Unfit(loaded.reason)
                self.conventions[reward] = Convention.of(loaded.signature, reward.style)
            except Unfit as error:
                message = f"{title} could not be started: {error}"
                raise RecipeError([self.recipe.finding("error", reward.key, message)]) from None
            is_async = loaded.is_async
        if reward.function in self.pools:
            return
        processes = min(reward.workers, os.cpu_count() or 1)
        concurrency = reward.max_concurrency or (_ASYNC_CONCURRENCY if is_async else processes)
        kind = OverlappingPool if is_async else SerialPool
        self.pools[reward.function] = kind(title, first, Limits(processes, concurrency, True))

    def begin(self, sample: Sample) -> Pending:
        """Start the rewards that take one episode at a time, and return at once."""
        pending: Pending = {}
        for reward in sample.prompt.rewards:
            if not reward.is_own:
                pending[reward] = self._begin_built_in(reward, sample)
            elif (convention := self.conventions[reward]).style != "trl":
                call = (verl_call if convention.style == "verl" else plain_call)(convention, sample)
                pending[reward] = _Share(self.pools[reward.function].submit(call))
        return pending

    def begin_group(self, group: Sequence[Sample]) -> list[Pending]:
        """Start the rewards that take a whole group."""
        pending: list[Pending] = [{} for _ in group]
        for reward in group[0].prompt.rewards:
            if reward.is_own and (convention := self.conventions[reward]).style == "trl":
                call = trl_call(convention, group, self.recipe.settings["grpo"]["max_num_steps"])
                future = self.pools[reward.function].submit(call)
                for place, own in enumerate(pending):
                    own[reward] = _Share(future, place)
        return pending

    def _begin_built_in(self, reward: Reward, sample: Sample) -> _Share | Verdict:
        text, answer = sample.text, sample.prompt.answer
        if self.delimiter:
            _, has_left_its_reasoning, text = text.rpartition(self.delimiter)
            if not has_left_its_reasoning:
                return Verdict(Score(0.0))
        if reward.function == MATH:
            return _Share(self.pools[MATH].submit(Call(one_score, (text, answer))))
        return Verdict(Score(getattr(built_in, reward.function)(text, answer)))

    def accept(self, samples: Sequence[Sample], pending: Sequence[Pending]) -> list[Verdicts]:
        """Wait for a whole batch. Raises RunError rather than let a broken reward's zeros train."""
        # The last one first, or this thread would be woken for every call.
        for each in pending[-1].values() if pending else ():
            _awaited(each)
        verdicts = [
            {reward: _awaited(own[reward]) for reward in sample.prompt.rewards}
            for sample, own in zip(samples, pending, strict=True)
        ]
        by_reward = defaultdict(list)
        for sample, own in zip(samples, verdicts, strict=True):
            for reward, verdict in own.items():
                self._check(reward, verdict, sample)
                by_reward[reward].append((sample, verdict))
        for reward, judged in by_reward.items():
            if len(judged) >= _MIN_FAILED_BATCH and all(verdict.failure for _, verdict in judged):
                sample, verdict = judged[-1]
                raise RunError(
                    f"The reward {reward.function} failed on all {len(judged)} completions of a "
                    f"batch, last for {sample.prompt.place}: {verdict.detail}"
                )
        return verdicts

    def _check(self, reward: Reward, verdict: Verdict, sample: Sample) -> None:
        place = sample.prompt.place
        if not math.isfinite(verdict.score.value or 0.0):
            raise RunError(
                f"The reward {reward.function} is {verdict.score.value} for {place}, "
                f"on {sample.text[:200]!r}."
            )
        if verdict.failure:
            self.failures[verdict.failure] += 1
            if (reward.function, verdict.failure) not in self.warned:
                self.warned.add((reward.function, verdict.failure))
                logger.warning(
                    f"the reward {reward.function} failed for {place}: {verdict.detail}. "
                    f"That scores 0; train/reward_{verdict.failure}s counts further cases."
                )

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()


def _awaited(pending: _Share | Verdict) -> Verdict:
    return pending if isinstance(pending, Verdict) else pending.verdict()


def total(verdicts: Verdicts) -> float:
    return sum(reward.weight * (each.score.value or 0.0) for reward, each in verdicts.items())


def parts(verdicts: Verdicts) -> dict[str, float]:
    """Each reward that applies, unweighted, by name; and its finite extras as NAME/EXTRA."""
    found = {}
    for reward, verdict in verdicts.items():
        if verdict.score.value is not None:
            found[reward.name] = verdict.score.value
        for name, value in verdict.score.extras.items():
            if math.isfinite(value):
                found[f"{reward.name}/{name}"] = value
    return found
