"""Episodes as people read them: in samples.jsonl, in `eval --out`, and on the terminal."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nemo_rl_moe.types import Group

logger = logging.getLogger(__name__)


def sample_record(group: Group, index: int) -> dict[str, Any]:
    record = {
        "prompt": group.prompt.text,
        "completion": group.texts[index],
        "answer": group.prompt.answer,
        "reward": float(group.rewards[index]),
        "rewards": dict(group.parts[index]) if group.parts else {},
        "stop_reason": "length" if group.episodes[index].truncated else "stop",
    }
    if group.transcripts:
        transcript = group.transcripts[index]
        record |= {"stop_reason": transcript.stop_reason, "turns": list(transcript.messages)}
    return record


def samples_of(
    groups: Sequence[Group], count: int, advantages: Mapping[int, Sequence[float]]
) -> list[dict[str, Any]]:
    """The best and the worst episode of the groups whose rewards differ most.

    `advantages` is by the `id` of each group that was trained on.
    """
    telling = sorted(groups, key=lambda group: -np.ptp(group.rewards))[:count]
    picks = [
        (g, int(at))
        for g in telling
        for at in dict.fromkeys([g.rewards.argmax(), g.rewards.argmin()])
    ]
    return [
        sample_record(group, index)
        | ({"advantage": advantages[id(group)][index]} if id(group) in advantages else {})
        for group, index in picks[:count]
    ]


def log_samples(groups: Sequence[Group]) -> None:
    for group in groups:
        text = group.texts[0]
        if group.transcripts:
            turns = group.transcripts[0].messages
            text = "".join(f"\n[{turn['role']}] {turn['content']}" for turn in turns)
        logger.info(f"--- {group.prompt.text}{text}\n--- reward {group.rewards[0]:.3g}")
