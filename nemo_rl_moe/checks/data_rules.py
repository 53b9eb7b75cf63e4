"""Rules on what a run reads and where it reports: the data, the rewards and the trackers."""

import importlib.util
import os
from collections.abc import Iterator

from nemo_rl_moe.config.catalog import is_glob
from nemo_rl_moe.config.datasets import (
    ARITHMETIC,
    CHATS,
    DATASETS,
    DIGIT_REVERSAL,
    OWN_DATA,
    Source,
    sources,
    validation_labels,
)
from nemo_rl_moe.config.keys import lookup
from nemo_rl_moe.config.reasoning import AUTO, KNOWN_TAGS
from nemo_rl_moe.config.rewards import BUILT_IN, rewards_of
from nemo_rl_moe.config.schema.run import TRACKER_OPTIONS
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import Finding, did_you_mean
from nemo_rl_moe.models.source import is_hub_name
from nemo_rl_moe.spec.plan import Plan

_FILE_ENDINGS = (
    ".jsonl",
    ".json",
    ".ndjson",
    ".csv",
    ".tsv",
    ".parquet",
    ".txt",
    ".gz",
    ".arrow",
    ".xlsx",
)
_OF_SFT = ("chat_key", "tool_key", "system_key", "system_prompt")
_OF_RL = ("env_name", "rewards", "tools", "environment", "last_assistant_turn", "failure_score")


def data(plan: Plan) -> Iterator[Finding]:
    recipe = plan.recipe
    train, validation = sources(recipe, "train"), sources(recipe, "validation")
    if not train and not any(finding.key.startswith("data") for finding in recipe.findings):
        yield recipe.finding(
            "error", "data.train", "data.train is required: give it a dataset_name or a data_path."
        )
    seen: list[Finding] = []
    for source in train + validation:
        seen += [finding for finding in _source(plan, source) if finding not in seen]
    yield from seen
    yield from _validation_sources(plan, train + validation)
    for name in ("dataset_name", "prompt_file", "system_prompt_file"):
        if train and (stated := lookup(recipe.values, f"data.{name}", ...)) is not ...:
            yield _misplaced(plan, name, stated, train[0])
    if not validation and not any(source.config.get("split_validation_size") for source in train):
        for name in ("val_period", "val_at_start", "val_at_end"):
            if plan.stated(key := f"{recipe.section}.{name}") and plan.get(key) > 0:
                advice = "Set data.validation, or data.train.split_validation_size."
                yield plan.at(
                    key, f"has no effect: there is no validation data. {advice}", "warning"
                )


def _misplaced(plan: Plan, name: str, stated: object, source: Source) -> Finding:
    used, key = source.config.get(name), source.key(name)
    place = plan.recipe.source(key) or "not stated"
    return plan.recipe.finding(
        "note" if used == stated else "warning",
        f"data.{name}",
        f"data.{name} = {show(stated)} has no effect, as nothing reads it there.\n"
        f"  The run would use {key} = {show(used)} ({place}). State it under that key.",
    )


def _source(plan: Plan, source: Source) -> Iterator[Finding]:
    config = source.config
    if source.name not in DATASETS:
        hint = (
            did_you_mean(source.name, DATASETS)
            or f" For your own, use {OWN_DATA} with a data_path."
        )
        yield plan.at(
            source.key("dataset_name"), f"is not one of {', '.join(DATASETS)}.{hint}", "unsupported"
        )
    yield from _rewards(plan, source)
    is_supervised = plan.recipe.is_supervised
    for name in (
        name
        for name in (_OF_RL if is_supervised else _OF_SFT)
        if config.get(name) not in (None, "", [])
    ):
        why = "`sft` samples nothing" if is_supervised else "it configures supervised data"
        yield plan.at(source.key(name), f"has no effect: {why}.", "warning")
    if source.name == "squad" and not is_supervised:
        yield plan.at(source.key("dataset_name"), "is only read for `sft`.", "unsupported")
    path = config.get("data_path")
    if source.name in (OWN_DATA, CHATS) and not path:
        key = source.key("data_path")
        yield plan.recipe.finding(
            "error", key, f"{key} is required for {source.name}: name a file or a hub data set."
        )
    if source.name in (DIGIT_REVERSAL, ARITHMETIC) and path:
        yield plan.at(
            source.key("data_path"),
            f"is not read by {source.name}. Set dataset_name={OWN_DATA} too.",
        )
    for name in ("prompt_file", "system_prompt_file"):
        if config.get(name) and not os.path.isfile(plan.recipe.find_file(source.key(name)) or ""):
            yield plan.at(
                source.key(name), "is not a file, from the working folder or from the recipe's."
            )
    local = source.local_paths()
    on_hub = path and "/" in path and is_hub_name(path) and not path.lower().endswith(_FILE_ENDINGS)
    if path and not local and not on_hub:
        what = "matches no file" if is_glob(path) else "is not a file or a folder"
        yield plan.at(
            source.key("data_path"), f"{what}, from the working folder or from the recipe's."
        )
    for name in ("split", "subset") if local and local[0].is_file() else ():
        if config.get(name):
            yield plan.at(
                source.key(name),
                f"has no effect for {source.path}: every row of a file is read.",
                "note",
            )
    if config.get("split_validation_size") and source.path.startswith("data.validation"):
        yield plan.at(
            source.key("split_validation_size"), f"has no effect for {source.path}.", "note"
        )


def _validation_sources(plan: Plan, every: list[Source]) -> Iterator[Finding]:
    labels = validation_labels(plan.recipe)
    for source in every:
        if (label := labels.get(source.path, source.label)) != source.label:
            message = (
                f"{source.path} is called {label} in the metrics, as {source.label} is taken. "
                "Give it a `name`."
            )
            yield plan.recipe.finding("warning", source.path, message)
    if 0 < (plan.get("grpo.max_val_samples") or 0) < len(labels):
        yield plan.at(
            "grpo.max_val_samples",
            f"leaves out some of the {len(labels)} validation sources.",
            "warning",
        )


def reasoning(plan: Plan) -> Iterator[Finding]:
    """Report a stated delimiter that does nothing, or that no completion would have."""
    key = "env.math.reasoning_delimiter"
    if (delimiter := plan.get(key)) in (None, AUTO):
        return
    every = sources(plan.recipe, "train") + sources(plan.recipe, "validation")
    built_in = any(reward.function in BUILT_IN for source in every for reward in rewards_of(source))
    options = plan.get("policy.tokenizer.chat_template_kwargs") or {}
    thinks = options.get("enable_thinking", options.get("thinking")) is not False
    if not built_in:
        yield plan.at(key, "has no effect: your own rewards get the whole completion.", "note")
    elif not thinks and any(delimiter == tags.closing for tags in KNOWN_TAGS):
        yield plan.at(
            key,
            "gives 0 to a completion without it, and chat_template_kwargs turns thinking off. "
            f"Set it to {AUTO}.",
        )


def _rewards(plan: Plan, source: Source) -> Iterator[Finding]:
    rewards = rewards_of(source)
    if source.config.get("rewards") and source.config.get("env_name"):
        yield plan.at(
            source.key("env_name"), f"has no effect for {source.path}: its `rewards` win.", "note"
        )
    for index, reward in enumerate(rewards):
        if not reward.function:
            yield plan.recipe.finding("error", reward.key, f"{reward.key} is required.")
        elif not reward.is_own and reward.function not in BUILT_IN:
            advice = (
                f"The rewards are {', '.join(BUILT_IN)}, "
                "and your own FILE.py:function or package.module:function."
            )
            yield plan.at(
                reward.key,
                f"is not built.{did_you_mean(reward.function, BUILT_IN)} {advice}",
                "unsupported",
            )
        elif reward.kwargs is not None and not reward.is_own:
            yield plan.at(reward.key, "is built in, and takes no `kwargs`. Remove them.")
        elif reward.lacks_its_file:
            yield plan.at(
                reward.key,
                f"needs {reward.module}, which is not in the working folder or the recipe's.",
            )
        elif reward.name in (earlier.name for earlier in rewards[:index]):
            yield plan.at(
                reward.key,
                f"is the second reward called {reward.name}. Give one of them another `name`.",
            )


def trackers(plan: Plan) -> Iterator[Finding]:
    for name, known in TRACKER_OPTIONS.items():
        if not plan.get(f"logger.{name}_enabled"):
            continue
        if importlib.util.find_spec(name) is None:
            advice = (
                f"needs this package's [{name}] extra where it trains, "
                "and that is not installed here."
            )
            yield plan.at(f"logger.{name}_enabled", advice, "warning")
        for option in (
            option for option in plan.get(f"logger.{name}") or {} if option not in known
        ):
            advice = did_you_mean(option, known) or f" It takes {', '.join(known)}."
            yield plan.at(f"logger.{name}.{option}", f"has no effect.{advice}", "warning")
