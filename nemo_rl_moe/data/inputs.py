"""Checksum a run's data, rewards and tokenizer, so that a resume can tell if they changed."""

import hashlib
import json
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.config.functions import CodeRef
from nemo_rl_moe.config.keys import key_at, lookup
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.reasoning import AUTO
from nemo_rl_moe.config.rewards import MATH, Reward
from nemo_rl_moe.config.sampling_keys import may_change_sampling
from nemo_rl_moe.data.held_out import seed_of
from nemo_rl_moe.data.prompts import Data
from nemo_rl_moe.data.sources import Examples

# By role, such as train.0.rows: a `name` for messages, and a `sha256`.
Inputs = dict[str, dict[str, str]]
FROM_THE_ENVIRONMENT = "sampling"  # the only role that `changed_inputs` ignores


def inputs_of(data: Data, chat_format: ChatFormat) -> Inputs:
    """Checksum each input by its content, so that a file that has only moved is the same input."""
    inputs = {
        "tokenizer": {"name": "the tokenizer or its chat template", "sha256": chat_format.digest()}
    }
    for role, listed in (("train", data.train), ("validation", data.validation)):
        for index, examples in enumerate(listed):
            for part, name, content in _parts(data.recipe, examples):
                sha256 = hashlib.sha256(json.dumps(content).encode()).hexdigest()
                inputs[f"{role}.{index}.{part}"] = {"name": name, "sha256": sha256}
    if settings := _settings_from_the_environment(data.recipe):
        sha256 = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
        inputs[FROM_THE_ENVIRONMENT] = {"name": "settings from the environment", "sha256": sha256}
    return inputs


def _settings_from_the_environment(recipe: LoadedRecipe) -> list[tuple[str, Any]]:
    """List the numeric and boolean sampling settings that come from environment variables.

    A saved recipe has only their `${oc.env:...}` references, so it cannot show that they changed.
    """
    honoured = [key for key in sorted(recipe.secrets) if key_at(key) and may_change_sampling(key)]
    values = [(key, lookup(recipe.values, key)) for key in honoured]
    return [(key, value) for key, value in values if isinstance(value, int | float)]


def changed_inputs(then: Inputs, now: Inputs) -> dict[str, str]:
    """Describe each input that was added, removed or changed, by its role."""
    changes = {}
    for role in (role for role in then | now if role != FROM_THE_ENVIRONMENT):
        old, new = then.get(role), now.get(role)
        if not (old and new):
            changes[role] = (
                f"{then[role]['name']} is gone" if old else f"{now[role]['name']} is new"
            )
        elif old["sha256"] != new["sha256"]:
            how = "has changed" if old["name"] == new["name"] else f"is now {new['name']}"
            changes[role] = f"{old['name']} {how}"
    return changes


def _parts(recipe: LoadedRecipe, examples: Examples) -> Iterator[tuple[str, str, Any]]:
    source, config = examples.source, examples.source.config

    def shown(key: str) -> str:
        return str(lookup(recipe.shown, key) or "")

    yield "rows", shown(source.key("data_path")) or source.name, examples.rows_digest()
    yield (
        "columns",
        f"the choice of columns in {source.path}",
        [*examples.column_choices, config.get("last_assistant_turn") == "prefill"],
    )
    if (share := config.get("split_validation_size")) and source.path.startswith("data.train"):
        yield "split", f"the validation split of {source.path}", [share, seed_of(examples)]
    if most := config.get("max_samples"):
        yield "sample", f"the max_samples of {source.path}", [most, seed_of(examples)]
    for name, text in (("prompt_file", examples.template), ("system_prompt_file", examples.system)):
        if text is not None:
            yield name, shown(source.key(name)), text
    for index, reward in enumerate(examples.rewards):
        yield (
            f"reward.{index}",
            f"the reward {shown(reward.key) or reward.function}",
            _reward_identity(recipe, reward),
        )
    if interaction := examples.interaction:
        for index, tool in enumerate(interaction.tools):
            yield f"tool.{index}", f"the tool {shown(tool.key)}", _code_identity(tool)
        if agent := interaction.agent:
            yield "agent", f"the agent {shown(agent.key)}", _code_identity(agent)
        if environment := interaction.environment:
            key = source.key("environment_kwargs")
            options = lookup(recipe.shown, key, lookup(recipe.values, key))  # a fold may supply it
            name = f"the environment {shown(environment.key)}"
            yield "environment", name, [*_code_identity(environment), options]


def _code_identity(named: CodeRef) -> list[str]:
    """Identify user code by its name and its file's checksum. Its imports are not covered."""
    file = named.file or _file_of_module(named.module)
    if file and file.is_file():
        return [named.attribute, hashlib.sha256(file.read_bytes()).hexdigest()]
    return [named.attribute, named.module]


def _reward_identity(recipe: LoadedRecipe, reward: Reward) -> list[Any]:
    if reward.is_own:
        kwargs = lookup(recipe.shown, f"{reward.key.rpartition('.')[0]}.kwargs")
        return [reward.weight, *_code_identity(reward), *([kwargs] if kwargs else [])]
    verifier = recipe.settings["env"]["math"]
    kind = verifier["math_verify_impl"] if reward.function == MATH else reward.function
    delimiter = verifier["reasoning_delimiter"]
    return [reward.weight, kind, None if delimiter == AUTO else delimiter]


def _file_of_module(module: str) -> Path | None:
    """Find a module's file without importing it, or the packages around it."""
    folders, origin = sys.path, None
    for name in module.split("."):
        if (spec := PathFinder.find_spec(name, folders)) is None:
            return None
        folders, origin = list(spec.submodule_search_locations or ()), spec.origin
    return Path(origin) if origin else None
