"""Format sample episodes for samples.jsonl, `eval --out` and the terminal."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nemo_rl_moe.redaction import scrub_document
from nemo_rl_moe.types import Advantage, Group

logger = logging.getLogger(__name__)


def sample_record(group: Group, index: int) -> dict[str, Any]:
    record: dict[str, Any] = {
        "prompt": group.prompt.text,
        "completion": group.texts[index],
        "answer": group.prompt.answer,
        "reward": float(group.rewards[index]) if group.is_scored[index] else None,
        "rewards": dict(group.parts[index]) if group.parts else {},
        "stop_reason": "length" if group.episodes[index].truncated else "stop",
    }
    if group.transcripts:
        transcript = group.transcripts[index]
        record |= {"stop_reason": transcript.stop_reason, "turns": list(transcript.messages)}
    if index in group.unscored:
        record["unscored"] = group.unscored[index]
    return scrub_document(record)


def samples_of(
    groups: Sequence[Group], count: int, advantages: Mapping[int, Sequence[Advantage]]
) -> list[dict[str, Any]]:
    """Pick `count` samples: the best and worst episodes of the groups whose rewards differ most.

    The first unscored episode, if there is one, follows them as an extra sample.
    `advantages` is by the `id` of each group that was trained on.
    """
    scored = [group for group in groups if group.is_scored.any()]
    telling = sorted(scored, key=lambda group: -np.ptp(group.rewards[group.is_scored]))[:count]
    picks = [
        (g, int(at))
        for g in telling
        for at in dict.fromkeys([np.nanargmax(g.rewards), np.nanargmin(g.rewards)])
    ]
    unscored = [(group, index) for group in groups for index in group.unscored]
    return [
        sample_record(group, index) | _mean_advantage(group, index, advantages.get(id(group)))
        for group, index in picks[:count] + unscored[: min(count, 1)]
    ]


def episode_records(
    groups: Sequence[Group], advantages: Mapping[int, Sequence[Advantage]]
) -> list[dict[str, Any]]:
    """Every episode as `samples_of` gives it, with its origin and a copy of its tokens."""
    return [
        sample_record(group, index)
        | _mean_advantage(group, index, advantages.get(id(group)))
        | {"group": number, "source": group.prompt.data_source, "place": group.prompt.place}
        | {name: getattr(episode, name).copy() for name in ("tokens", "loss_mask", "logprobs")}
        for number, group in enumerate(groups)
        for index, episode in enumerate(group.episodes)
    ]


def log_samples(groups: Sequence[Group]) -> None:
    for group in groups:
        text = group.texts[0]
        if group.transcripts:
            turns = group.transcripts[0].messages
            text = "".join(f"\n[{turn['role']}] {turn['content']}" for turn in turns)
        reason = group.unscored.get(0)
        result = f"unscored: {reason}" if reason else f"reward {group.rewards[0]:.3g}"
        logger.info(f"--- {group.prompt.text}{text}\n--- {result}")


def _mean_advantage(
    group: Group, index: int, advantages: Sequence[Advantage] | None
) -> dict[str, float]:
    """The episode's advantage if it was trained on. Where each token has its own, their mean."""
    if advantages is None:
        return {}
    own = advantages[index]
    if isinstance(own, np.ndarray):
        episode = group.episodes[index]
        own = own[episode.loss_mask].sum() / max(episode.num_loss_tokens, 1)
    return {"advantage": float(own)}
