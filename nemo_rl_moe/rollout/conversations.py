"""Run many multi-turn episodes concurrently, so that none waits for another's turn."""

import functools
import itertools
import logging
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from nemo_rl_moe.config.interactions import AGENT
from nemo_rl_moe.config.rewards import ENVIRONMENT
from nemo_rl_moe.errors import RunError
from nemo_rl_moe.metrics.trace import Trace, Track, add_span
from nemo_rl_moe.rollout.agents import AgentEpisode, Agents
from nemo_rl_moe.rollout.engine import Engine, shard_requests
from nemo_rl_moe.rollout.turns import Conversation, Rules, Send, Steps
from nemo_rl_moe.types import Episode, Prompt, Request, Sampling

logger = logging.getLogger(__name__)

_MIN_FAILED_BATCH = 4  # a smaller batch may fail whole by chance
_CONSEQUENCES = {
    "tool_errors": "a tool call failed for {}: {:.500}. The model is told so",
    "environment_errors": "the environment failed for {}: {:.500}. That ends the episode, which "
    "is unscored unless its source has a failure_score",
    "agent_errors": "the agent failed for {}: {:.500}. The episode is unscored unless its source "
    "has a failure_score",
    "refused_requests": "a request was refused for {}: {:.500} The agent is told so",
}
_group_numbers = itertools.count()

Played = Conversation | AgentEpisode


class Conversations:
    """Runs batches of multi-turn episodes. It is thread-safe if its engine is."""

    def __init__(self, rules: Rules, agents: Agents | None = None) -> None:
        self.rules, self.agents = rules, agents
        self.warned: set[tuple[str, str | None]] = set()

    def play(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        requests: Sequence[Request],
        sampling: Sampling,
        on_ended: Callable[[int, int, Played], None],
    ) -> list[list[Played]]:
        """Run each request's episodes. `on_ended` gets each one's prompt and sample index."""
        groups: list[list[Played]] = [[] for _ in prompts]
        for p, replica, shard in shard_requests(requests, engine.replicas):
            send, group = functools.partial(engine.send, replica, sampling), next(_group_numbers)
            for s in shard.samples:
                request = Request(shard.prompt, shard.stream, range(s, s + 1), group=group)
                groups[p].append(self._episode(prompts[p], request, _with_spans(send, request)))

        def steps(p: int, s: int) -> Steps:
            yield from groups[p][s].play(functools.partial(on_ended, p, s, groups[p][s]))
            self._warn(groups[p][s])

        run_all([steps(p, s) for p, each in enumerate(requests) for s in each.samples], engine.work)
        return groups

    def _episode(self, prompt: Prompt, request: Request, send: Send) -> Played:
        if self.agents and prompt.interaction in self.agents.pools:
            return AgentEpisode(self.agents, prompt, request, send)
        return Conversation(self.rules, prompt, request, send)

    def _warn(self, conversation: Played) -> None:
        if conversation.masked and ("secret", None) not in self.warned:
            self.warned.add(("secret", None))
            logger.warning(
                f"for {conversation.prompt.place}, the model was shown a reference in the place of "
                f"a secret: {conversation.masked!r}. If that value is part of the task, type it "
                "into the recipe under a name that does not suggest a credential."
            )
        for metric, outcome in conversation.failures:
            if (metric, outcome.failure) not in self.warned:
                self.warned.add((metric, outcome.failure))
                what = _CONSEQUENCES[metric].format(conversation.prompt.place, outcome.detail)
                logger.warning(f"{what}; train/{metric} counts further cases.")


def _with_spans(send: Send, first: Request) -> Send:
    """Make an episode's `send` record its turns. One that overlaps another gets its own row."""
    latest: list[Future[list[Episode]]] = []  # by row

    def send_and_record(request: Request) -> Future[list[Episode]]:
        start, future = time.time_ns(), send(request)
        if Trace.recording and request.samples:
            row = next((at for at, each in enumerate(latest) if each.done()), len(latest))
            latest[row : row + 1] = [future]
            track = Track.of_episode(first.stream, first.samples[0], row)
            future.add_done_callback(lambda _: add_span("turn", start, track))
        return future

    return send_and_record


def run_all(generators: Sequence[Steps], work: Callable[[], bool]) -> None:
    """Resume each generator when its future is done. While all of them wait, call `work`."""
    ready: queue.SimpleQueue[tuple[Steps, Future[Any] | None]] = queue.SimpleQueue()
    for generator in generators:
        ready.put((generator, None))

    def wake(generator: Steps, done: Future[Any]) -> None:
        ready.put((generator, done))

    left = len(generators)
    try:
        while left:
            if ready.empty() and work():
                continue
            generator, done = ready.get()
            try:
                awaited = generator.send(done.result() if done else None)
            except StopIteration:
                left -= 1
            else:
                awaited.add_done_callback(functools.partial(wake, generator))
    finally:
        for generator in generators:  # after a failure, an agent must not go on waiting for one
            generator.close()


def why_broken(episodes: Sequence[Played]) -> RunError | None:
    """The error to raise if an environment or an agent has failed in all of its episodes."""
    for judge in (ENVIRONMENT, AGENT):
        played = [each for each in episodes if each.judge == judge]
        if len(played) >= _MIN_FAILED_BATCH and all(each.failure for each in played):
            return RunError(
                f"The {judge} failed in all {len(played)} episodes of a batch, first for "
                f"{played[0].prompt.place}: {played[0].failures[-1][1].detail}"
            )
    return None
