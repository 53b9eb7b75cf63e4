"""An episode that the user's agent plays through the endpoint, as a generator of futures."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from nemo_rl_moe.chat.template import Chat
from nemo_rl_moe.config.interactions import AGENT, interactions
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.endpoint.server import Endpoint
from nemo_rl_moe.envs.agents import AgentPools
from nemo_rl_moe.rewards.calls import Sample
from nemo_rl_moe.rewards.results import Score, optional_score
from nemo_rl_moe.rewards.totals import Total, Verdict, Verdicts, total
from nemo_rl_moe.rollout.branching import EpisodeBuilder
from nemo_rl_moe.rollout.sessions import OUT_OF_TOKENS, OUT_OF_TURNS, Session, SessionRules, Turn
from nemo_rl_moe.rollout.turns import Send, Steps, acquire
from nemo_rl_moe.types import Episode, Message, Prompt, Request, Tokens, Transcript
from nemo_rl_moe.usercode.overlapping import OverlappingPool
from nemo_rl_moe.usercode.protocol import Call, Outcome

# Each is also the recipe's key, which the refusal's message names.
_STOP_REASONS = {OUT_OF_TURNS: "max_rollout_turns", OUT_OF_TOKENS: "max_total_sequence_length"}
_NO_REPLY = (
    "it got no reply from the model under the key that it was given. Make its client from each "
    "episode's base_url and api_key"
)
_NO_REWARD = "it returned None, and its source has no env_name or rewards"


class Agents:
    """A run's endpoint, and the processes of its agents."""

    def __init__(
        self, recipe: LoadedRecipe, rules: SessionRules, decode: Callable[[Tokens], str]
    ) -> None:
        """`decode` gives a turn's text as rewards see it."""
        self.rules, self.decode = rules, decode
        with contextlib.ExitStack() as stack:
            self.endpoint = stack.enter_context(contextlib.closing(Endpoint(recipe)))
            environment = self.endpoint.client_environment()
            self.pools = {
                each: stack.enter_context(contextlib.closing(AgentPools(recipe, each, environment)))
                for each in interactions(recipe)
                if each.agent
            }
            self.close = stack.pop_all().close


class AgentEpisode:
    """One call of an agent, and the turns that it asked for."""

    judge = AGENT

    def __init__(self, agents: Agents, prompt: Prompt, request: Request, send: Send) -> None:
        """`request` has the episode's random stream, its one sample and its group."""
        self.agents, self.prompt, self.request, self.send = agents, prompt, request, send

    def play(self, on_ended: Callable[[], None]) -> Steps:
        assert self.prompt.interaction is not None
        pools = self.agents.pools[self.prompt.interaction]
        if is_shared := pools.can_share:
            yield from self._attempt(pools.shared)
        if not is_shared or pools.must_run_alone(self.outcome):
            yield from self._attempt(pools.isolated())
        self._conclude()
        on_ended()

    def _attempt(self, pool: OverlappingPool) -> Steps:
        """Call the agent with a new key. Nothing remains of an earlier attempt."""
        prompt, endpoint = self.prompt, self.agents.endpoint
        self.turns: list[Turn] = []
        self.builder = EpisodeBuilder()
        self.refusals_before_the_last_reply = 0
        slot = yield from acquire(pool)
        row = Chat(prompt.messages, template_kwargs=prompt.template_kwargs)
        session = Session(self.agents.rules, row, self.request, self.send, self._add)
        key, self.refusals = endpoint.admit(session.inbox), session.inbox.refusals
        call = Call(optional_score, (prompt.row, endpoint.base_url, key), method="__call__")
        ended = slot.call(call, session.inbox.idle_seconds)
        ended.add_done_callback(lambda _: endpoint.revoke(key))
        ended.add_done_callback(lambda _: slot.release())
        yield from session.answer_until(ended)
        self.outcome: Outcome = ended.result()
        self.masked = session.masked

    def _add(self, turn: Turn) -> None:
        self.turns.append(turn)
        self.refusals_before_the_last_reply = len(self.refusals)
        self.builder.add(np.concatenate(turn.context()), turn.sampled)

    def _conclude(self) -> None:
        """Decide why the episode ended, and whether the agent failed."""
        last = next(reversed(self.refusals[self.refusals_before_the_last_reply :]), None)
        limit = _STOP_REASONS.get(last.code or "") if last else None
        # An agent that only passes on our refusal has not failed: it was cut off, as ours can be.
        raised = self.outcome.summary + self.outcome.causes
        if limit and self.turns and self.prompt.rewards and limit in raised:
            self.outcome = Outcome()
        if not self.outcome.failure:
            if not self.turns:
                self.outcome = Outcome(None, "error", str(last or _NO_REPLY))
            elif self.outcome.value is None and not self.prompt.rewards:
                self.outcome = Outcome(None, "error", _NO_REWARD)
        is_cut = bool(self.turns and self.turns[-1].sampled.truncated)
        self.stop_reason = limit or ("error" if self.failure else "length" if is_cut else "stop")

    @property
    def failure(self) -> Outcome | None:
        return self.outcome if self.outcome.failure else None

    @property
    def failures(self) -> list[tuple[str, Outcome]]:
        """The first refusal and the agent's failure, each with its metric."""
        found = [
            ("refused_requests", Outcome(None, "error", str(each))) for each in self.refusals[:1]
        ]
        return found + ([("agent_errors", self.failure)] if self.failure else [])

    @cached_property
    def episode(self) -> Episode:
        return self.builder.episode(self.stop_reason in ("length", "max_total_sequence_length"))

    @cached_property
    def messages(self) -> list[Message]:
        """What follows the first request: each later one's new messages, and each reply."""
        messages: list[Message] = []
        for turn in self.turns:
            messages += _news(turn.messages) if messages else []
            messages.append(
                {"role": "assistant", "content": self.agents.decode(turn.sampled.tokens)}
            )
            if turn.calls:
                messages[-1]["tool_calls"] = [call.as_recorded() for call in turn.calls.values()]
        return messages

    def sample(self, step: int) -> Sample:
        """The episode as the source's rewards see it. They judge it only if the agent did not."""
        rewards = self.prompt.rewards if self.outcome == Outcome() else ()
        if not self.turns:
            return Sample(replace(self.prompt, rewards=rewards), "", self.episode.tokens[:0])
        first, last = self.turns[0], self.turns[-1]
        return Sample(
            replace(self.prompt, rewards=rewards, messages=first.messages),
            self.messages[-1]["content"],
            np.concatenate([last.context()[1], last.sampled.tokens]),
            self.episode.truncated,
            step,
            self.messages,
            last.dialogue.before,
        )

    def total(self, verdicts: Verdicts) -> Total:
        outcome, own = self.outcome, None
        if outcome != Outcome():
            own = Verdict(outcome.value or Score(None), outcome.failure, outcome.detail)
        return total(verdicts, self.prompt.failure_score, own, AGENT)

    @property
    def transcript(self) -> Transcript:
        opening = self.turns[0].messages if self.turns else self.prompt.messages
        counts = Counter(
            tool_calls=sum(len(turn.calls) + turn.malformed_calls for turn in self.turns),
            tool_errors=sum(turn.malformed_calls for turn in self.turns),
            agent_errors=int(bool(self.failure)),
            refused_requests=len(self.refusals),
            branches=len(self.episode.branches),
        )
        shown = [] if opening == self.prompt.messages else _news(opening)
        return Transcript([*shown, *self.messages], self.stop_reason, dict(counts))


def _news(messages: Sequence[Message]) -> list[Message]:
    """A request's messages without the history that it repeats, up to the assistant's last turn."""
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    start = turns[-1] + 1 if turns else 0
    return [each for at, each in enumerate(messages) if at >= start or each["role"] == "system"]
