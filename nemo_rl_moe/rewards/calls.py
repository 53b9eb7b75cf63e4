"""Build a reward function's arguments in each calling convention: ours, verl's and TRL's."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from nemo_rl_moe.config.rewards import Convention
from nemo_rl_moe.rewards.results import GroupScores, one_score
from nemo_rl_moe.types import Message, Prompt, Tokens
from nemo_rl_moe.usercode.loading import InvalidUserCode
from nemo_rl_moe.usercode.overlapping import Slot
from nemo_rl_moe.usercode.protocol import Call


@dataclass(frozen=True)
class Sample:
    """An episode, as rewards see it."""

    prompt: Prompt
    text: str  # the text of its last turn
    tokens: Tokens
    truncated: bool = False
    step: int = 0
    turns: Sequence[Message] = ()  # every message after the prompt, with tools or an environment
    before_last_turn: str | None = None  # the rendered text before it, if not the prompt's
    environment: Slot | None = None  # its instance, until the rewards have been started

    @property
    def context(self) -> str:
        """The text that the last turn follows."""
        return self.prompt.text if self.before_last_turn is None else self.before_last_turn

    @property
    def prefill(self) -> str:
        """The start of the last turn, if the data supplied it as a prefill."""
        begun = self.prompt.messages[-1:] if len(self.turns) < 2 else ()
        return "".join(each["content"] for each in begun if each["role"] == "assistant")

    @property
    def messages(self) -> list[Message]:
        """The episode's messages after the prompt."""
        return list(self.turns) or [{"role": "assistant", "content": self.text}]


def plain_call(convention: Convention, sample: Sample) -> Call:
    prompt, kwargs = sample.prompt, {}
    if convention.keywords:
        offered = {
            "messages": [*prompt.messages, *sample.messages],
            "tokens": sample.tokens.tolist(),
            "truncated": sample.truncated,
            "step": sample.step,
        }
        kwargs = _chosen(offered, convention)
    return Call(one_score, (prompt.question, sample.text, prompt.row), kwargs)


def verl_call(convention: Convention, sample: Sample) -> Call:
    prompt = sample.prompt
    extra_info = prompt.row.get("extra_info")
    offered = {
        "data_source": prompt.row.get("data_source") or prompt.data_source,
        "solution_str": sample.text,
        "ground_truth": prompt.answer if prompt.ground_truth is None else prompt.ground_truth,
        "extra_info": prompt.row if extra_info is None else extra_info,
    }
    return Call(one_score, (), _chosen(offered, convention))


def trl_call(convention: Convention, group: Sequence[Sample], max_steps: int) -> Call:
    """Build one call for a whole group. As in TRL, a chat's texts are lists of messages."""
    prompt, count, scores = group[0].prompt, len(group), GroupScores(len(group))
    offered = {name: [value] * count for name, value in prompt.row.items() if name != "prompt"}
    of_trl = {
        "prompts": [list(prompt.messages) if prompt.is_chat else prompt.question] * count,
        "completions": [each.messages if prompt.is_chat else each.text for each in group],
        "completion_ids": [each.tokens.tolist() for each in group],
        "trainer_state": SimpleNamespace(
            global_step=max(group[0].step - 1, 0), max_steps=max_steps
        ),
        "log_metric": scores.log_metric,
        "log_extra": scores.log_extra,
    }
    if prompt.interaction and prompt.interaction.environment:
        of_trl["environments"] = _Unnamed()
    return Call(scores, (), _chosen({**offered, **of_trl}, convention))


class _Unnamed:
    """Stands for `environments` in a reward's `**kwargs`, where the instances are out of reach."""

    def __getitem__(self, _index: object = None) -> Any:
        raise InvalidUserCode("it takes `environments` from **kwargs. Name it as a parameter")

    __len__ = __getitem__


def _chosen(offered: dict[str, Any], convention: Convention) -> dict[str, Any]:
    wanted = offered if convention.keywords is None else convention.keywords
    return {name: offered[name] for name in wanted if name in offered}
