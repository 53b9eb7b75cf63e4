"""NeMo RL's penalties for turns with invalid tool calls or malformed reasoning.

`reward_penalties` take an episode's reward away. `grpo.invalid_tool_call_advantage` and
`malformed_thinking_advantage` replace the advantage of the faulty turn's own tokens.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nemo_rl_moe.chat.episodes import Dialogue
from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.chat.replies import read_turn
from nemo_rl_moe.chat.template import SAMPLE_TOOL, USER, Chat
from nemo_rl_moe.config.reasoning import KNOWN_TAGS, Tags
from nemo_rl_moe.config.schema.algorithm import REWARD_PENALTIES
from nemo_rl_moe.errors import RecipeError
from nemo_rl_moe.types import Episode, Group, Metrics, Prompt, Tokens, TrainGroup

# In a turn that made no call, these show an attempt at one, whatever the model's format.
_CALL_MARKUP = ("<tool_call>", "</tool_call>", "<function_call>", "</function_call>")
_CONTEXT_TOKENS = 16  # enough to see whether the text before a turn opened its reasoning


@dataclass(frozen=True)
class Turn:
    """A sampled turn, and what is wrong with it."""

    span: slice  # in its episode
    invalid_tool_call: bool
    malformed_thinking: bool  # a tag in its answer, or a second one in reasoning that never ends
    wrong_tags: bool  # it does not have exactly the reasoning tags that its context calls for
    answer_repeats_reasoning: bool
    is_empty: bool  # it has neither an answer nor a call


class Penalties:
    """Reads the turns of a run's episodes, and applies the penalties that its recipe states."""

    def __init__(self, chat_format: ChatFormat, stop_tokens: Collection[int]) -> None:
        self.chat_format, self.stop_tokens = chat_format, stop_tokens
        self.cfg = chat_format.recipe.settings["reward_penalties"]

    @cached_property
    def tags(self) -> Tags:
        """The reasoning tags: those whose tokens the recipe states, or else the template's."""
        ids, decode = self.cfg["token_ids"], self.chat_format.observations.backend.id_to_token
        usual = self.chat_format.template.reasoning_tags or KNOWN_TAGS[0]
        stated = zip(usual, (ids["think_open"], ids["think_close"]), strict=True)
        return Tags(*(tag if token is None else decode(token) or tag for tag, token in stated))

    @cached_property
    def tag_ids(self) -> list[int | None] | None:
        """The tags' tokens, if each is a single one."""
        ids = list(map(self.chat_format.observations.backend.token_to_id, self.tags))
        return None if None in ids else ids

    def on_rewards(self, group: Group) -> Group:
        """Give a faulty episode a reward of at most 0, and note each penalty among its parts."""
        stated = {key: name for key, name in REWARD_PENALTIES.items() if self.cfg.get(key)}
        if not stated:
            return group
        rewards, parts = group.rewards.copy(), list(group.parts)
        for index in np.flatnonzero(group.is_scored).tolist():
            faults = self._faults(group.prompt, group.episodes[index])
            parts[index] = {
                **parts[index],
                **{name: float(faults[k]) for k, name in stated.items()},
            }
            if any(faults[key] for key in stated):
                rewards[index] = min(rewards[index], 0.0)
        return replace(group, rewards=rewards, parts=parts)

    def _faults(self, prompt: Prompt, episode: Episode) -> dict[str, bool]:
        turns, sampled = list(self.turns(prompt, episode)), episode.tokens[episode.loss_mask]
        unwanted = self.cfg["token_ids"]["unwanted"] or []
        return {
            "penalize_duplicated_reasoning": any(each.answer_repeats_reasoning for each in turns),
            "penalize_empty_final_answer": not turns or turns[-1].is_empty,
            "penalize_unwanted_tokens": bool(np.isin(sampled, unwanted).any()),
            "penalize_malformed_think_tag": any(
                t.malformed_thinking or t.wrong_tags for t in turns
            ),
        }

    def on_advantages(
        self, groups: Sequence[Group], trained: Sequence[TrainGroup]
    ) -> tuple[list[TrainGroup], Metrics]:
        """Give each faulty turn its stated advantage, and return the shares of such turns."""
        grpo = self.chat_format.recipe.settings["grpo"]
        low, high = grpo["advantage_clip_low"], grpo["advantage_clip_high"]
        low, high = -np.inf if low is None else low, np.inf if high is None else high
        values = {  # a turn with both faults gets the first
            "invalid_tool_call": grpo["invalid_tool_call_advantage"],
            "malformed_thinking": grpo["malformed_thinking_advantage"],
        }
        stated = {name: np.clip(v, low, high) for name, v in values.items() if v is not None}
        if not stated:
            return list(trained), {}
        penalised, counts = [], Counter[str | None]()
        for group, own in zip(groups, trained, strict=True):
            advantages = list(own.advantages)
            for index, episode in enumerate(group.episodes):
                for turn in self.turns(group.prompt, episode):
                    fault = next((name for name in stated if getattr(turn, name)), None)
                    counts[fault] += 1
                    if fault:
                        by_token = np.full(len(episode.tokens), advantages[index], np.float32)
                        by_token[turn.span] = stated[fault]
                        advantages[index] = by_token
            penalised.append(replace(own, advantages=advantages))
        return penalised, {f"{name}_rate": counts[name] / max(counts.total(), 1) for name in stated}

    def turns(self, prompt: Prompt, episode: Episode) -> Iterator[Turn]:
        chat_format, parser, tools = self.chat_format, None, prompt.tools
        if prompt.interaction and prompt.interaction.agent:
            tools = [SAMPLE_TOOL]  # its requests had the real ones
        with contextlib.suppress(RecipeError):  # an agent may do without a format for calls
            parser = chat_format.parser if tools else None
        template, encoder = chat_format.template, chat_format.observations
        chat = Chat([USER], tools)
        for span, context in _spans(prompt, episode):
            before = encoder.backend.decode(context, skip_special_tokens=False)
            dialogue = Dialogue(template, encoder, parser, chat, before, self.stop_tokens)
            yield self._read(dialogue, episode.tokens[span], span)

    def _read(self, dialogue: Dialogue, tokens: Tokens, span: slice) -> Turn:
        reasoning, answer, calls = read_turn(dialogue, tokens)
        reasoning, answer = reasoning.strip(), answer.strip()
        is_a_call = bool(calls) and not any(call.fault for call in calls)
        shown, tags_allowed = (answer, 0) if answer else (reasoning, 1)
        return Turn(
            span,
            not is_a_call and (bool(calls) or any(markup in shown for markup in _CALL_MARKUP)),
            not is_a_call and any(shown.count(tag) > tags_allowed for tag in self.tags),
            self._has_wrong_tags(dialogue, tokens),
            answer_repeats_reasoning=bool(answer) and answer == reasoning,
            is_empty=not (answer or calls),
        )

    def _has_wrong_tags(self, dialogue: Dialogue, tokens: Tokens) -> bool:
        """Open reasoning must be closed once. The turn may open it if its template has not."""
        (opening, closing), text = self.tags, dialogue.text_of(tokens)
        before = dialogue.before.rstrip()
        may_open = bool(dialogue.template.reasoning_tags) and not before.endswith(self.tags)
        opens = int(may_open and text.lstrip().startswith(opening))
        expected = [opens, int(opens or before.endswith(opening))]
        if self.tag_ids and [np.count_nonzero(tokens == tag) for tag in self.tag_ids] != expected:
            return True
        return text.count(opening) > opens or text.count(closing) > 1


def _spans(prompt: Prompt, episode: Episode) -> Iterator[tuple[slice, list[int]]]:
    """Each run of sampled tokens within a branch, and the last few tokens of its context."""
    parents = {0: None, **dict(episode.branches)}
    edges = np.flatnonzero(np.diff(episode.loss_mask, prepend=False, append=False)).tolist()
    cuts = sorted({*edges, *parents})
    for start, stop in itertools.pairwise(cuts):
        if not episode.loss_mask[start]:
            continue
        backwards, at = list[int](), parents.get(start, start - 1)
        while at is not None and len(backwards) < _CONTEXT_TOKENS:
            backwards.append(int(episode.tokens[at]))
            at = parents.get(at, at - 1)
        opening = prompt.tokens[-_CONTEXT_TOKENS:] if at is None and not episode.branches else ()
        yield slice(start, stop), [*map(int, opening), *reversed(backwards)]
