"""The rollouts in a checkpoint: sampled, and not yet trained on.

Each is `pending/step_N.json` with `pending/step_N.safetensors`. Of a prompt only the tokens are
kept: the rest is drawn from the data again.
"""

import copy
import dataclasses
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from nemo_rl_moe.checkpoint import migrations
from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.data.prompts import PromptStream
from nemo_rl_moe.types import Branch, DataPosition, Episode, Group, Prompt, Rollout, Transcript

# Version 2 had no branches and no named columns; version 1 no unscored episodes and no `tool_runs`.
FORMAT_VERSION = 3
_FOLDER = "pending"
_FIELDS = ("tokens", "loss_mask", "logprobs", "weight_versions", "routes")

Arrays = dict[str, NDArray[Any]]


def write_rollout(rollout: Rollout, checkpoint: Path) -> None:
    arrays: Arrays = {}
    for g, group in enumerate(rollout.generated):
        arrays[f"{g}.prompt"] = group.prompt.tokens
        for s, episode in enumerate(group.episodes):
            own = {name: getattr(episode, name) for name in _FIELDS}
            own |= {f"columns.{name}": column for name, column in episode.columns.items()}
            for name, array in own.items():
                if array is not None:
                    arrays[f"{g}.{s}.{name}"] = np.ascontiguousarray(array)
    kept = {id(group) for group in rollout.groups}
    content = {
        "format_version": FORMAT_VERSION,
        "position": rollout.position.stored(),
        "dropped": rollout.dropped,
        "reward_failures": dict(rollout.reward_failures),
        "seconds": dict(rollout.seconds),
        "groups": [
            {
                "kept": id(group) in kept,
                "texts": list(group.texts),
                "truncated": [bool(episode.truncated) for episode in group.episodes],
                "branches": [episode.branches for episode in group.episodes],
                "columns": [list(episode.columns) for episode in group.episodes],
                "rewards": [None if math.isnan(each) else each for each in group.rewards.tolist()],
                "unscored": group.unscored,
                "parts": [dict(parts) for parts in group.parts],
                "transcripts": list(map(dataclasses.asdict, group.transcripts)),
            }
            for group in rollout.generated
        ],
    }
    path = checkpoint / _name(rollout.step)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")
    path.with_suffix(".safetensors").write_bytes(safetensors.numpy.save(arrays))


def stored_steps(checkpoint: Checkpoint) -> list[int]:
    steps = itertools.count(checkpoint.manifest.step + 1)
    return list(itertools.takewhile(lambda step: _name(step) in checkpoint.manifest.files, steps))


def defaults_when_stored(checkpoint: Checkpoint) -> dict[str, Any]:
    """The keys whose default was another when the checkpoint's rollouts were sampled."""
    content = json.loads((checkpoint.folder / _name(checkpoint.manifest.step + 1)).read_bytes())
    return migrations.defaults_of_rollout(content["format_version"])


def read_rollouts(checkpoint: Checkpoint, prompts: PromptStream) -> Iterator[Rollout]:
    """Yield the stored rollouts, for as long as `prompts` gives the prompts behind them."""
    prompts = copy.copy(prompts)
    prompts.position = DataPosition(**checkpoint.manifest.position)
    for step in stored_steps(checkpoint):
        path = checkpoint.folder / _name(step)
        content = json.loads(path.read_bytes())
        is_newer = content["format_version"] > FORMAT_VERSION
        if is_newer or migrations.scores_failures_as_zero(content):
            return
        arrays = safetensors.numpy.load_file(path.with_suffix(".safetensors"))
        stored, after = content["groups"], DataPosition(**content["position"])
        prompts.position = dataclasses.replace(prompts.position, resting=after.resting)
        drawn = prompts.draw(len(stored))
        if len(drawn) < len(stored) or not all(
            np.array_equal(prompt.tokens, arrays[f"{g}.prompt"]) for g, prompt in enumerate(drawn)
        ):
            return
        groups = [_group(g, prompt, stored[g], arrays) for g, prompt in enumerate(drawn)]
        prompts.position = after
        yield Rollout(
            step=step,
            groups=tuple(group for g, group in enumerate(groups) if stored[g]["kept"]),
            generated=tuple(groups),
            dropped=content["dropped"],
            position=prompts.position,
            reward_failures=content["reward_failures"],
            seconds=content["seconds"],
        )


def _group(g: int, prompt: Prompt, stored: dict[str, Any], arrays: Arrays) -> Group:
    nothing: list[Any] = [()] * len(stored["truncated"])
    branches, columns = stored.get("branches", nothing), stored.get("columns", nothing)
    episodes = [
        Episode(
            tokens=arrays[f"{g}.{s}.tokens"],
            loss_mask=arrays[f"{g}.{s}.loss_mask"],
            logprobs=arrays[f"{g}.{s}.logprobs"],
            weight_versions=arrays[f"{g}.{s}.weight_versions"],
            truncated=truncated,
            routes=arrays.get(f"{g}.{s}.routes"),
            columns={name: arrays[f"{g}.{s}.columns.{name}"] for name in columns[s]},
            branches=tuple(Branch(*each) for each in branches[s]),
        )
        for s, truncated in enumerate(stored["truncated"])
    ]
    transcripts = [Transcript(**each) for each in stored.get("transcripts", ())]
    rewards = np.array(stored["rewards"], float)  # null becomes NaN
    unscored = {int(index): reason for index, reason in stored.get("unscored", {}).items()}
    return Group(prompt, episodes, stored["texts"], rewards, stored["parts"], transcripts, unscored)


def _name(step: int) -> str:
    return f"{_FOLDER}/step_{step}.json"
