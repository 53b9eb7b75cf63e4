"""Score each episode with its source's rewards, concurrently with generation."""

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from nemo_rl_moe.config.datasets import sources
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.reasoning import Reasoning
from nemo_rl_moe.config.rewards import MATH, REWARD_MODEL, Convention, Reward, rewards_of
from nemo_rl_moe.errors import RecipeError, RunError
from nemo_rl_moe.rewards import builtin as built_in
from nemo_rl_moe.rewards.calls import Sample, plain_call, trl_call, verl_call
from nemo_rl_moe.rewards.results import Score, one_score
from nemo_rl_moe.rewards.totals import Verdict, Verdicts
from nemo_rl_moe.usercode.loading import InvalidUserCode, UserCode
from nemo_rl_moe.usercode.overlapping import OverlappingPool
from nemo_rl_moe.usercode.pool import Limits, Pool
from nemo_rl_moe.usercode.process import UserProcess
from nemo_rl_moe.usercode.protocol import Call, Interface, LoadFailure, Outcome, Setup
from nemo_rl_moe.usercode.serial import SerialPool

logger = logging.getLogger(__name__)

_VERIFIERS = {
    "hf_math_verify": UserCode("nemo_rl_moe.rewards.verifiers", "hf_math_verify"),
    "dapo_math_verify": UserCode("nemo_rl_moe.rewards.dapo", "dapo_math_verify"),
}
_MIN_FAILED_BATCH = 4  # in a smaller batch, every call may fail by chance
_ASYNC_CONCURRENCY = 64
_GROUP_FAILURE_HINT = (
    "\n  It scores a whole group in one call, so one exception fails them all. Catch it, and "
    "return None or a number for that completion."
)


class _PendingScore(NamedTuple):
    """A reward call under way, and one episode's index in its results."""

    future: Future[Outcome]
    place: int = 0

    def verdict(self) -> Verdict:
        outcome = self.future.result()
        if outcome.failure:
            return Verdict(Score(None), outcome.failure, outcome.detail)
        return Verdict(outcome.value[self.place])


Pending = dict[Reward, _PendingScore | Verdict]


class CompletionReader(Protocol):
    """What the built-in rewards need to know of the chat format."""

    reasoning: Reasoning

    def without_special_tokens(self, text: str) -> str: ...


class Scorer:
    """Calls the rewards of a recipe's sources. Any thread may use it."""

    def __init__(self, recipe: LoadedRecipe, chat_format: CompletionReader) -> None:
        self.recipe, self.chat_format = recipe, chat_format
        self.failures: Counter[str] = Counter()  # by kind
        self.warned: set[tuple[str, str]] = set()
        self.pools: dict[Reward, Pool] = {}
        self.conventions: dict[Reward, Convention] = {}
        # Scores a batch with the reward model. It is set each time that model's workers start.
        self.by_the_model: Callable[[Sequence[Sample]], list[Verdict]] = _without_the_model
        every = sources(recipe, "train") + sources(recipe, "validation")
        rewards = [reward for source in every for reward in rewards_of(source)]
        in_processes = [reward for reward in rewards if reward.is_own or reward.function == MATH]
        starting: dict[str, UserProcess] = {}
        opened: dict[str, Pool] = {}
        try:
            for reward in in_processes:
                if (key := _pool_key(reward)) not in starting:
                    setup = Setup(self._code(reward), reward.timeout, factory_kwargs=reward.kwargs)
                    starting[key] = UserProcess(setup)
            for reward in in_processes:
                key = _pool_key(reward)
                is_async = reward.is_own and self._inspect(reward, starting[key]).is_async
                opened[key] = opened.get(key) or _pool(reward, starting[key], is_async)
                self.pools[reward] = opened[key]
        except BaseException:
            self.close()
            for process in starting.values():
                process.end()
            raise

    def _code(self, reward: Reward) -> UserCode:
        verifier = self.recipe.settings["env"]["math"]["math_verify_impl"]
        return reward.code() if reward.is_own else _VERIFIERS[verifier]

    def _inspect(self, reward: Reward, process: UserProcess) -> Interface:
        """Wait until the user's function has loaded, and find out how it is called."""
        try:
            if isinstance(loaded := process.await_start(), LoadFailure):
                raise InvalidUserCode(loaded.reason)
            self.conventions[reward] = Convention.of(loaded, reward.style)
        except InvalidUserCode as error:
            message = f"The reward {reward.function} could not be started: {error}"
            raise RecipeError([self.recipe.finding("error", reward.key, message)]) from None
        return loaded

    def takes_the_answer(self, reward: Reward) -> bool:
        """Whether a reward of the user's is given the row's answer, as verl's `ground_truth`."""
        convention = self.conventions.get(reward)
        if convention is None or convention.style != "verl":
            return False
        return "ground_truth" in (convention.keywords or ())

    def begin(self, sample: Sample) -> Pending:
        """Start the rewards that take one episode at a time, and return at once."""
        pending: Pending = {}
        for reward in sample.prompt.rewards:
            if reward.function == REWARD_MODEL:
                continue  # `accept` gives it the whole batch
            if reward.is_verifier:
                pending[reward] = self._begin_built_in(reward, sample)
            elif (convention := self.conventions[reward]).style != "trl":
                call = (verl_call if convention.style == "verl" else plain_call)(convention, sample)
                pending[reward] = _PendingScore(self.pools[reward].submit(call))
            elif self._runs_in_the_environment(reward, sample):
                pending[reward] = self._begin_in_the_environment(reward, sample)
        return pending

    def _runs_in_the_environment(self, reward: Reward, sample: Sample) -> bool:
        interaction = sample.prompt.interaction
        has_one = bool(interaction and interaction.environment)
        return has_one and self.conventions[reward].takes_environments

    def _begin_in_the_environment(self, reward: Reward, sample: Sample) -> _PendingScore | Verdict:
        """Call a reward in the process of the episode's instance, which cannot leave it."""
        if sample.environment is None:
            return Verdict(Score(None))
        call = trl_call(self.conventions[reward], [sample], self.recipe.algorithm.max_num_steps)
        arguments = (self.pools[reward].setup.code, reward.kwargs, call.kwargs)
        return _PendingScore(sample.environment.call(Call(call.convert, arguments, {}, "judge")))

    def begin_group(self, group: Sequence[Sample]) -> list[Pending]:
        """Start the rewards that take a whole group."""
        pending: list[Pending] = [{} for _ in group]
        for reward in group[0].prompt.rewards:
            if not reward.is_own or self._runs_in_the_environment(reward, group[0]):
                continue
            if (convention := self.conventions[reward]).style == "trl":
                call = trl_call(convention, group, self.recipe.algorithm.max_num_steps)
                future = self.pools[reward].submit(call)
                for place, own in enumerate(pending):
                    own[reward] = _PendingScore(future, place)
        return pending

    def _begin_built_in(self, reward: Reward, sample: Sample) -> _PendingScore | Verdict:
        answer = sample.prompt.answer
        text = self.chat_format.reasoning.answer(sample.text, sample.context, sample.prefill)
        if text is None:
            return Verdict(Score(0.0))
        # Built-in rewards score the visible text, and must not find a number in <|reserved_7|>.
        text = self.chat_format.without_special_tokens(text)
        if reward.function == MATH:
            return _PendingScore(self.pools[reward].submit(Call(one_score, (text, answer))))
        return Verdict(Score(getattr(built_in, reward.function)(text, answer)))

    def accept(
        self,
        samples: Sequence[Sample],
        pending: Sequence[Pending],
        all_failed: Callable[[RunError], None] | None = None,
    ) -> list[Verdicts]:
        """Wait for a batch's verdicts.

        If a reward failed on the whole batch, `all_failed` gets a RunError, or else it is raised.
        """
        pending = self._with_the_models_verdicts(samples, pending)
        # Wait for the last call first, or this thread would be woken for every call.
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
                sample, verdict = judged[0]
                by_group = reward.is_own and self.conventions[reward].style == "trl"
                error = RunError(
                    f"The reward {reward.function} failed on all {len(judged)} completions of a "
                    f"batch, first for {sample.prompt.place}: {verdict.detail}"
                    f"{_GROUP_FAILURE_HINT if by_group else ''}"
                )
                if all_failed is None:
                    raise error
                all_failed(error)
        return verdicts

    def _with_the_models_verdicts(
        self, samples: Sequence[Sample], pending: Sequence[Pending]
    ) -> list[Pending]:
        """Run the reward model, once for the whole batch, while the other rewards finish."""
        asking = [
            (index, reward)
            for index, sample in enumerate(samples)
            for reward in sample.prompt.rewards
            if reward.function == REWARD_MODEL
        ]
        completed = list(map(dict, pending))
        verdicts = self.by_the_model([samples[index] for index, _ in asking]) if asking else []
        for (index, reward), verdict in zip(asking, verdicts, strict=True):
            completed[index][reward] = verdict
        return completed

    def _check(self, reward: Reward, verdict: Verdict, sample: Sample) -> None:
        place = sample.prompt.place
        if not math.isfinite(verdict.score.value or 0.0):
            raise RunError(
                f"The reward {reward.function} is {verdict.score.value} for {place}, "
                f"on {sample.text[:200]!r}. Return a finite number, or raise to leave it unscored."
            )
        if verdict.failure:
            self.failures[verdict.failure] += 1
            if (reward.function, verdict.failure) not in self.warned:
                self.warned.add((reward.function, verdict.failure))
                logger.warning(
                    f"the reward {reward.function} failed for {place}: {verdict.detail:.500}. "
                    f"{_consequence(reward, sample)}; "
                    f"train/reward_{verdict.failure}s counts further cases."
                )

    def close(self) -> None:
        for pool in set(self.pools.values()):
            pool.close()


def _without_the_model(samples: Sequence[Sample]) -> list[Verdict]:
    failed = Verdict(Score(None), "error", "only `train` and `eval` start that model")
    return [failed] * len(samples)


def _pool_key(reward: Reward) -> str:
    """Return a key that is equal for rewards which can share a process pool."""
    limits = reward.workers, reward.timeout, reward.max_concurrency
    return repr((reward.function, reward.file, reward.kwargs, limits))


def _pool(reward: Reward, first: UserProcess, is_async: bool) -> Pool:
    processes = min(reward.workers, os.cpu_count() or 1)
    concurrency = reward.max_concurrency or (_ASYNC_CONCURRENCY if is_async else processes)
    kind = OverlappingPool if is_async else SerialPool
    return kind(f"The reward {reward.function}", first, Limits(processes, concurrency, True))


def _consequence(reward: Reward, sample: Sample) -> str:
    """Describe how an episode is scored when this reward fails, for the warning."""
    if reward.failure_score is not None:
        return f"The call scores {reward.failure_score:g}"
    if sample.prompt.failure_score is not None:
        return f"The episode scores {sample.prompt.failure_score:g}"
    return "The call scores 0" if reward.is_verifier else "The episode is unscored"


def _awaited(pending: _PendingScore | Verdict) -> Verdict:
    return pending if isinstance(pending, Verdict) else pending.verdict()
