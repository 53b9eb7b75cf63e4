"""A multi-turn episode, as a generator that yields each future that it waits for."""

from collections import Counter
from collections.abc import Callable, Collection, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from nemo_rl_moe.chat.episodes import Dialogue
from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.chat.template import Chat
from nemo_rl_moe.chat.tool_calls import ToolCall
from nemo_rl_moe.config.rewards import ENVIRONMENT
from nemo_rl_moe.envs import results
from nemo_rl_moe.envs.pools import InteractionPools
from nemo_rl_moe.redaction import scrub
from nemo_rl_moe.rewards.calls import Sample
from nemo_rl_moe.rewards.results import Score, optional_score
from nemo_rl_moe.rewards.totals import Total, Verdict, Verdicts, total
from nemo_rl_moe.types import Episode, Message, Prompt, Request, Tokens, Transcript
from nemo_rl_moe.usercode.environments import EnvironmentInterface
from nemo_rl_moe.usercode.overlapping import OverlappingPool, Slot
from nemo_rl_moe.usercode.protocol import CLOSE, DIED, Call, Outcome

Steps = Generator[Future[Any], Any, Any]
Send = Callable[[Request], Future[list[Episode]]]
_NO_REWARD_YET = Score(0.0)
_KEPT_CHARACTERS = 4096  # in the transcript, of an observation that the model never saw


@dataclass(frozen=True)
class Rules:
    """The settings and resources that all of a run's multi-turn episodes share."""

    chat_format: ChatFormat
    stop_tokens: Collection[int]
    decode: Callable[[Tokens], str]  # as rewards see a turn
    pools: InteractionPools
    max_turns: int
    max_tokens: int  # of a prompt and its episode


def around_the_mask(scrubbed: str) -> str:
    """Quote the place where the first secret was taken out of a text."""
    at = scrubbed.find("${oc.env:")
    return scrubbed[max(at - 30, 0) : at + 60]


def acquire(pool: OverlappingPool) -> Steps:
    """Wait for a slot. If the episode is given up meanwhile, the slot is released when it comes."""
    acquired = pool.acquire()
    try:
        return (yield acquired)
    except BaseException:
        acquired.add_done_callback(lambda it: None if it.exception() else it.result().release())
        raise


class _EnvironmentFailed(Exception):
    pass


@dataclass
class Conversation:
    """One multi-turn episode and its state. `play` fills in the fields that follow `send`."""

    rules: Rules
    prompt: Prompt
    request: Request  # of its first turn, with one sample
    send: Send

    parts: list[Episode] = field(default_factory=list)  # turns, and the tokens between them
    history: Tokens = field(default_factory=lambda: np.empty(0, np.int32))  # their tokens
    routed: int = 0  # the positions that their routes cover
    messages: list[Message] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    text: str = ""  # of the last turn
    before: str = ""  # the rendered text between the last turn and what came before it
    score: Score = _NO_REWARD_YET  # from the environment
    stop_reason: str = ""
    failures: list[tuple[str, Outcome]] = field(default_factory=list)  # each with its metric
    tool_runs: list[tuple[str, str]] = field(default_factory=list)  # as `Transcript` has them
    masked: str = ""  # the text around the first secret that was taken out of an observation
    slot: Slot | None = None  # holds its environment's instance
    interface: EnvironmentInterface | None = None

    @property
    def judge(self) -> str | None:
        return ENVIRONMENT if self.slot else None

    @property
    def failure(self) -> Outcome | None:
        """The failed call of the environment that ended the episode, if one did."""
        return self.failures[-1][1] if self.stop_reason == "error" else None

    def play(self, on_ended: Callable[[], None]) -> Steps:
        """Play the episode. `on_ended` starts its rewards, which may need its environment."""
        interaction, closed = self.prompt.interaction, None
        if interaction and interaction.environment:
            self.interface = self.rules.pools.interfaces[interaction]
            self.slot = yield from acquire(self.rules.pools.environments[interaction])
        try:
            try:
                self.stop_reason = yield from self._take_turns()
                yield from self._ask_for_the_reward()
            except _EnvironmentFailed:
                self.stop_reason = "error"
            on_ended()
        finally:
            if slot := self.slot:
                closed = slot.call(Call(results.nothing, method=CLOSE))
                closed.add_done_callback(lambda _: slot.release())
        yield self.send(replace(self.request, samples=range(0), ends=self.request.samples))
        if closed:
            yield closed

    def _ask_for_the_reward(self) -> Steps:
        if self.interface and not self.interface.takes_steps:
            call = Call(optional_score, ("get_reward", {}), {}, "call")
            score = (yield from self._ask(call)) if self.interface.has_a_reward else None
            self.score = score or Score(None)

    def _take_turns(self) -> Steps:
        """Alternate model turns with tool or environment replies, and return the stop reason."""
        rules, prompt = self.rules, self.prompt
        chat = Chat(prompt.messages, prompt.tools, prompt.template_kwargs, prompt.place)
        dialogue = rules.chat_format.dialogue(chat, prompt.text, rules.stop_tokens)
        if interface := self.interface:
            convert = results.first_observation if interface.takes_steps else results.first_content
            first = yield from self._ask(Call(convert, (prompt.row,), {}, "reset"))
            first = self._for_the_model(first)
            observations = [{"role": "user", "content": first}] if first else []
            if not self._observe(observations, dialogue.open(first, interface.separator)):
                return "max_total_sequence_length"

        for number in range(rules.max_turns):
            turn, self.before = (yield from self._sample(number)), dialogue.before
            is_last = number == rules.max_turns - 1
            if calls := self._tool_calls(dialogue, turn):
                if is_last:  # no call is run, but one that cannot be read is still an error
                    yield from self._run_tools([call for call in calls if call.fault])
                    break
                observations = yield from self._run_tools(calls)
            elif interface and interface.takes_steps:
                action = Call(results.transition, (self.text,), {}, "step")
                observation, reward, done = yield from self._ask(action)
                self.score = Score((self.score.value or 0.0) + reward)
                observations = [{"role": "user", "content": self._for_the_model(observation)}]
                if done or is_last:
                    self.messages += observations if observation else []
                    return "done" if done else "max_rollout_turns"
            elif turn.truncated:
                return "length" if self._has_room(0) else "max_total_sequence_length"
            else:
                return "stop"
            if not self._observe(observations, dialogue.observe(turn.tokens, calls, observations)):
                return "max_total_sequence_length"
        return "max_rollout_turns"

    def _sample(self, number: int) -> Steps:
        stream = (*self.request.stream, number) if number else self.request.stream
        (turn,) = yield self.send(
            replace(self.request, stream=stream, history=self.history, routes_from=self.routed)
        )
        self._append(turn)
        self.text = self.rules.decode(turn.tokens)
        self.messages.append({"role": "assistant", "content": self.text})
        return turn

    def _tool_calls(self, dialogue: Dialogue, turn: Episode) -> list[ToolCall]:
        calls = dialogue.calls_in(turn.tokens)
        if whole := [call for call in calls if not call.fault]:
            self.messages[-1]["tool_calls"] = [call.as_recorded() for call in whole]
        return calls

    def _run_tools(self, calls: list[ToolCall]) -> Steps:
        pools, interaction = self.rules.pools, self.prompt.interaction
        assert interaction is not None
        futures = [pools.call_tool(interaction, call, self.slot) for call in calls]
        observations = []
        for call, future in zip(calls, futures, strict=True):
            outcome = yield future
            self.counts["tool_calls"] += 1
            is_lost = outcome.failure == "timeout" or outcome == DIED
            if is_lost and call.name in pools.methods(interaction):  # and the state with it
                self._note_failure("environment_errors", outcome)
                raise _EnvironmentFailed
            if outcome.failure:
                self._note_failure("tool_errors", outcome)
                self.counts["tool_timeouts"] += outcome.failure == "timeout"
            if pools.is_well_formed(interaction, call):
                error = outcome.detail[:_KEPT_CHARACTERS] if outcome.failure else ""
                self.tool_runs.append((call.name, error))
            error = results.as_text(f"Error: {outcome.summary}")
            content = self._for_the_model(error if outcome.failure else outcome.value)
            observations.append({"role": "tool", "name": call.name, "content": content})
        return observations

    def _for_the_model(self, observation: str) -> str:
        """An observation without secrets, and without what lies far past the token limit."""
        scrubbed = scrub(observation)
        if scrubbed != observation and not self.masked:
            self.masked = around_the_mask(scrubbed)
        return self.rules.chat_format.observations.cut(scrubbed, self.rules.max_tokens)

    def _ask(self, call: Call) -> Steps:
        assert self.slot is not None
        outcome = yield self.slot.call(call)
        if outcome.failure:
            self._note_failure("environment_errors", outcome)
            raise _EnvironmentFailed
        return outcome.value

    def _note_failure(self, metric: str, outcome: Outcome) -> None:
        self.counts[metric] += 1
        self.failures.append((metric, outcome))

    def _has_room(self, more: int) -> bool:
        """Whether `more` tokens, and one sampled token after them, fit in the sequence."""
        return len(self.prompt.tokens) + len(self.history) + more < self.rules.max_tokens

    def _append(self, part: Episode) -> None:
        self.parts.append(part)
        self.history = np.concatenate([self.history, part.tokens])
        self.routed += 0 if part.routes is None else len(part.routes)

    def _observe(self, observations: list[Message], tokens: Tokens) -> bool:
        """Append the observations to the episode. Returns False if their tokens do not fit."""
        if not self._has_room(len(tokens)):
            self.messages += [
                {**each, "content": each["content"][:_KEPT_CHARACTERS]} for each in observations
            ]
            return False
        self.messages += observations
        self._append(Episode.given(tokens, has_loss=False))
        return True

    @cached_property
    def episode(self) -> Episode:
        """All the parts joined as one Episode. With no parts, it is one token without loss."""
        parts = self.parts or [Episode.given(self.prompt.tokens[-1:], has_loss=False)]
        joined = Episode.joined(parts, self.stop_reason in ("length", "max_total_sequence_length"))
        routes = [part.routes for part in parts if part.routes is not None]
        return replace(joined, routes=np.concatenate(routes)) if routes else joined

    def sample(self, step: int) -> Sample:
        tokens, truncated = self.episode.tokens, self.episode.truncated
        instance = None if self.failure else self.slot
        return Sample(
            self.prompt, self.text, tokens, truncated, step, self.messages, self.before, instance
        )

    def total(self, verdicts: Verdicts) -> Total:
        own = Verdict(self.score) if self.slot else None
        if self.failure:
            own = Verdict(Score(None), "error", self.failure.detail)
        elif self.slot and not self.parts:
            return Total.none(
                "the environment's first observation left the model no room for a turn"
            )
        return total(verdicts, self.prompt.failure_score, own)

    @property
    def transcript(self) -> Transcript:
        return Transcript(self.messages, self.stop_reason, dict(+self.counts), self.tool_runs)
