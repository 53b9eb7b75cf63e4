"""The `windowed` and `ready_first` samplers: a step trains on whichever groups are ready.

Each group is sampled on a thread of its own, so a slow episode holds up only its group. With
`ready_first` that group joins a later step. With `windowed` it is dropped once it is too old.
"""

import copy
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from nemo_rl_moe.errors import InputError, RunError
from nemo_rl_moe.rollout.collector import Tally
from nemo_rl_moe.rollout.continuous import ContinuousEngine
from nemo_rl_moe.rollout.engine import OnFinished, WeightSource
from nemo_rl_moe.rollout.sampler import StepSampler
from nemo_rl_moe.spec.asynchrony import OutOfOrder
from nemo_rl_moe.types import Episode, Group, Metrics, Prompt, Request, Rollout, Sampling


class GroupEngine:
    """The `Engine` of one group: a single replica, on which all its requests can be aborted."""

    replicas = 1

    def __init__(self, engine: ContinuousEngine, replica: int) -> None:
        self.engine, self.replica = engine, replica
        self.lock = threading.Lock()
        self.futures: list[Future[list[Episode]]] = []
        self.unended: dict[tuple[int, int], Request] = {}  # episodes that may hold a KV cache
        self.is_aborted = False

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_finished: OnFinished | None = None
    ) -> list[list[Episode]]:
        return [future.result() for future in [self.send(0, sampling, each) for each in requests]]

    def send(self, replica: int, sampling: Sampling, request: Request) -> Future[list[Episode]]:
        with self.lock:
            if self.is_aborted:
                raise CancelledError
            if (group := request.group) is not None:
                self.unended |= {(group, sample): request for sample in request.samples}
                for sample in request.ends:
                    self.unended.pop((group, sample), None)
            self.futures.append(self.engine.send(self.replica, sampling, request))
            return self.futures[-1]

    def work(self) -> bool:
        return False

    def update_weights(self, policy: WeightSource) -> None:
        self.engine.update_weights(policy)

    def abort(self) -> None:
        """Cancel the requests, and refuse further ones. `futures` then has what was sampled."""
        with self.lock:
            self.is_aborted = True
            self.futures = self.engine.abort(self.futures)
            for (_, sample), request in self.unended.items():
                ending = replace(request, samples=range(0), ends=range(sample, sample + 1))
                self.futures.append(self.engine.send(self.replica, self.engine.sampling, ending))


@dataclass
class _GroupTally(Tally):
    """One group is too few to call its reward or environment broken, so the step decides that."""

    error: RunError | None = None

    def all_failed(self, error: RunError) -> None:
        self.error = error


@dataclass(eq=False)
class _Dispatched:
    """A prompt whose group is under way, or is ready and waits for a step."""

    prompt: Prompt
    version: int  # of the weights with which it began
    engine: GroupEngine
    tally: _GroupTally = field(default_factory=_GroupTally)
    future: Future[list[Group]] = field(init=False)


class ReadyBuffer:
    """Yields the rollouts that follow step `after`, each made of the groups that are ready."""

    def __init__(self, sampler: StepSampler, after: int, rules: OutOfOrder) -> None:
        assert isinstance(sampler.collector.engine, ContinuousEngine)
        self.sampler, self.engine, self.rules = sampler, sampler.collector.engine, rules
        self.after, self.busy_when_asked = after, 0.0
        self.threads = ThreadPoolExecutor(sys.maxsize, "group")

        self.lock = threading.RLock()  # guards what follows
        self.version = self.taken = after  # the engine's weights, and the last step handed out
        self.dispatched_at_this_version = 0
        self.held: list[_Dispatched] = []  # oldest first
        self.dropped: list[_Dispatched] = []  # and not yet counted in a step
        self.is_paused = True
        self.a_group_ended = Future[None]()
        self.data_error: InputError | None = None

    def __iter__(self) -> Iterator[Rollout]:
        for step in range(self.after + 1, self.sampler.algorithm.max_num_steps + 1):
            asked, self.busy_when_asked = time.perf_counter(), self.sampler.collector.clock.busy()
            with self.lock:
                self.version, self.dispatched_at_this_version, self.is_paused = step - 1, 0, False
            while (rollout := self._take(step)) is None:
                if self._is_out_of_data():
                    return self.settle(for_validation=True)
                self.engine.wait(self.a_group_ended)
            seconds = {**rollout.seconds, "exposed_generation": time.perf_counter() - asked}
            yield replace(rollout, seconds=seconds, started=asked)

    def settle(self, for_validation: bool) -> None:
        """Drop what the next weight update makes too old. Validation needs an idle engine."""
        with self.lock:
            self.is_paused = True
            if self.rules.drops_stale:
                self._drop_older_than(self.taken - self.rules.max_age)
            futures: list[Future[Any]] = [each.future for each in self.held]
            futures += [future for each in self.dropped for future in each.engine.futures]
        for future in futures if for_validation else ():
            self.engine.wait(future)

    def generating_seconds(self) -> float:
        return self.sampler.collector.clock.busy() - self.busy_when_asked

    def finished(self, after: int) -> list[Rollout]:
        """None: a checkpoint names the rows that are held, and a resumed run samples them again."""
        return []

    def close(self) -> None:
        with self.lock:
            self.is_paused = True
        self.threads.shutdown(wait=False, cancel_futures=True)

    def _dispatch(self) -> None:
        """Start groups until a limit is reached, each on the replica that has the fewest."""
        rules, sampler = self.rules, self.sampler
        # Without a stated size, the buffer holds the steps that these weights may still train.
        steps = self.version + 1 + rules.max_age - self.taken
        capacity = max(rules.max_buffered or steps * sampler.wanted, sampler.wanted)
        load = Counter(each.engine.replica for each in self.held if not each.future.done())
        room = min(capacity - len(self.held), (rules.max_in_flight or capacity) - load.total())
        if self.is_paused or self.data_error or room <= 0:
            return
        try:
            prompts = sampler.draw(room, sampler.resting.rows)
        except InputError as error:
            self.data_error = error
            return
        for prompt in prompts:
            replica = min(range(self.engine.replicas), key=load.__getitem__)
            load[replica] += 1
            self._start(_Dispatched(prompt, self.version, GroupEngine(self.engine, replica)))

    def _start(self, new: _Dispatched) -> None:
        collector, number = copy.copy(self.sampler.collector), self.dispatched_at_this_version
        collector.engine, new.future = new.engine, Future()
        self.dispatched_at_this_version += 1
        self.held.append(new)

        def sample() -> None:
            try:
                groups = collector.groups([new.prompt], new.version + 1, number, new.tally)
            except Exception as error:
                new.future.set_exception(error)
            else:
                new.future.set_result(groups)
            with self.lock:
                if not self.a_group_ended.done():
                    self.a_group_ended.set_result(None)
                self._dispatch()

        self.threads.submit(sample)

    def _take(self, step: int) -> Rollout | None:
        """Make a step's rollout if enough groups are ready. Raises any group's error."""
        with self.lock:
            self.a_group_ended = Future()
            self._dispatch()
            if self.data_error:
                raise self.data_error
            ready = [each for each in self.held if each.future.done() and each.future.result()]
            if len(ready) < self.sampler.wanted:
                return None
            if self.rules.freshest_first:
                ready.sort(key=lambda each: -each.version)
            chosen = dict.fromkeys(ready[: self.sampler.wanted])
            self.held, self.taken = [each for each in self.held if each not in chosen], step
            rollout = self.sampler.resting.after(self._rollout(step, list(chosen)))
            self._dispatch()
            return rollout

    def _is_out_of_data(self) -> bool:
        with self.lock:
            prompts = self.sampler.prompts
            return not prompts.has(self.sampler.wanted - len(self.held), prompts.position)

    def _rollout(self, step: int, chosen: list[_Dispatched]) -> Rollout:
        tallies = [each.tally for each in chosen]
        if tallies[0].error and all(each.error for each in tallies):
            raise tallies[0].error
        groups = tuple(each.future.result()[0] for each in chosen)
        position = self.sampler.prompts.position
        untrained = (*(each.prompt.index for each in self.held), *position.untrained)
        return Rollout(
            step=step,
            groups=groups,
            generated=groups,
            dropped=0,
            position=replace(position, untrained=untrained),
            reward_failures=sum((each.reward_failures for each in tallies), Counter()),
            seconds={
                "generation": sum(each.generation_seconds for each in tallies),
                "reward_calculation": max(each.reward_seconds for each in tallies),
            },
            metrics=self._count_dropped() if self.rules.drops_stale else {},
        )

    def _drop_older_than(self, version: int) -> None:
        stale = [each for each in self.held if each.version < version]
        self.held = [each for each in self.held if each.version >= version]
        self.dropped += stale
        for each in stale:
            if each.future.done():
                each.future.result()  # its error is not dropped with it
            else:
                each.engine.abort()

    def _count_dropped(self) -> Metrics:
        """Count the dropped groups of which the engine has by now said how far they came."""
        stopped = [each for each in self.dropped if all(map(Future.done, each.engine.futures))]
        self.dropped = [each for each in self.dropped if each not in stopped]
        turns = (future.result() for each in stopped for future in each.engine.futures)
        tokens = sum(len(episode.tokens) for episodes in turns for episode in episodes)
        aborted = sum(each.engine.is_aborted for each in stopped)
        metrics: Metrics = {
            "aborted_stale_inflight_groups": aborted,
            "evicted_stale_prompt_groups": len(stopped) - aborted,
            "stale_gen_tokens": tokens,
        }
        if stopped:
            episodes = len(stopped) * self.sampler.algorithm.sequences_per_row
            metrics["stale_gen_tokens_per_sample"] = tokens / episodes
        return metrics
