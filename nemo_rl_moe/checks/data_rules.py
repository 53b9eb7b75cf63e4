"""Rules on what a run reads and where it reports: the data, the rewards and the trackers."""

import importlib.util
import os
from collections.abc import Iterator

from nemo_rl_moe.config.catalog import is_glob
from nemo_rl_moe.config.datasets import (
    DATASETS,
    GENERATED,
    NEED_A_PATH,
    OWN_DATA,
    Source,
    sources,
    validation_labels,
)
from nemo_rl_moe.config.keys import lookup
from nemo_rl_moe.config.merging import COMMAND_LINE
from nemo_rl_moe.config.reasoning import AUTO, KNOWN_TAGS
from nemo_rl_moe.config.rewards import BUILT_IN, MATH, MULTI_REWARD, REWARD_MODEL, rewards_of
from nemo_rl_moe.config.schema.algorithm import REWARD_PENALTIES
from nemo_rl_moe.config.schema.run import TRACKER_OPTIONS
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import Finding, Level, did_you_mean
from nemo_rl_moe.models.source import is_hub_name
from nemo_rl_moe.spec.resolved import ResolvedConfig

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
_OF_CHATS = ("tool_key", "system_key", "system_prompt")
_OF_PAIRS = ("prompt_key", "chosen_key", "rejected_key")
_OF_RL = (
    "env_name",
    "rewards",
    "tools",
    "environment",
    "agent",
    "last_assistant_turn",
    "failure_score",
)
# By the kind of rows: a source's keys that it does not read.
_NOT_READ = {
    "prompts": ("chat_key", *_OF_CHATS, *_OF_PAIRS),
    "chats": (*_OF_RL, *_OF_PAIRS),
    "pairs": (*_OF_RL, "chat_key", "input_key", "output_key"),
}
_NAME_THE_COLUMNS = {
    "prompts": "Name columns in input_key and output_key.",
    "chats": "Name columns in chat_key, or in input_key and output_key.",
    "pairs": "Name columns in prompt_key, chosen_key and rejected_key.",
}
_NAME_A_COLUMN = ("chat_key", "input_key", "output_key", *_OF_PAIRS)
# Other keys that change what the model is shown, and what to do where they are not read.
_CHANGE_THE_PROMPT = {
    "system_key": "Put the system message in the prompt's chat, or in a system_prompt_file.",
    "system_prompt": "Put it in a file, and name that in system_prompt_file.",
    "tools": "Put the tools' schemas in the column that tool_key names.",
}
# NeMo RL's processors that do what we do with every row: apply the prompt files and the template.
_PLAIN_PROCESSORS = (
    "default",
    "math_data_processor",
    "math_hf_data_processor",
    "sft_processor",
    "preference_preprocessor",
)
# A source's keys that are also accepted directly under `data`, where nothing reads them.
MISPLACED = ("dataset_name", "prompt_file", "system_prompt_file", "split", "env_name", "repeat")


def data(resolved: ResolvedConfig) -> Iterator[Finding]:
    recipe = resolved.recipe
    train, validation = sources(recipe, "train"), sources(recipe, "validation")
    if not train and not any(finding.key.startswith("data") for finding in recipe.findings):
        yield recipe.finding(
            "error", "data.train", "data.train is required: give it a dataset_name or a data_path."
        )
    seen: list[Finding] = []
    for source in train + validation:
        seen += [finding for finding in _source(resolved, source) if finding not in seen]
    yield from seen
    yield from _validation_sources(resolved, train + validation)
    yield from _mixture(resolved, train, validation)
    yield from _penalties(resolved)
    for source in validation:
        yield from _validates_on_training_rows(resolved, source, train)
    for name in MISPLACED if train else ():
        stated = lookup(recipe.values, f"data.{name}", ...)
        # A null asks for something only where it would drop a file from the prompt.
        if stated is not ... and (stated is not None or name.endswith("_file")):
            yield _misplaced(resolved, name, stated, train)
    if not validation and not any(source.config.get("split_validation_size") for source in train):
        for name in ("val_period", "val_at_start", "val_at_end"):
            if (
                resolved.stated(key := f"{recipe.algorithm.section}.{name}")
                and resolved.get(key) > 0
            ):
                advice = "Set data.validation, or data.train.split_validation_size."
                yield resolved.at(
                    key, f"has no effect: there is no validation data. {advice}", "warning"
                )


def _mixture(
    resolved: ResolvedConfig, train: list[Source], validation: list[Source]
) -> Iterator[Finding]:
    for key in (f"{source.path}.weight" for source in validation):
        if lookup(resolved.recipe.values, key):
            yield resolved.at(key, "has no effect: validation sources count evenly.", "warning")
    if len(train) == 1 and train[0].config.get("weight"):
        advice = "To weight a reward, state that under the source's `rewards`."
        message = f"has no effect: there is only one training source. {advice}"
        yield resolved.at(train[0].key("weight"), message, "warning")
    if resolved.get("data.rest.epochs") and resolved.algorithm.sequences_per_row == 1:
        key = resolved.algorithm.key("num_generations_per_prompt")
        message = f"cannot judge a prompt by a single episode. Raise {key}, or set it to 0."
        yield resolved.at("data.rest.epochs", message)
    if resolved.get("data.rest.solved_at") is not None and not resolved.get("data.rest.epochs"):
        yield resolved.at("data.rest.solved_at", "has no effect: data.rest.epochs is 0.", "warning")


def _penalties(resolved: ResolvedConfig) -> Iterator[Finding]:
    cfg = resolved.settings["reward_penalties"]
    for key in (f"reward_penalties.{name}" for name in REWARD_PENALTIES if cfg.get(name)):
        if resolved.get("grpo.adv_estimator.name") == "gdpo":
            why = "gdpo takes each reward by itself, and this only changes their sum"
            yield resolved.at(key, f"would penalise nothing: {why}. Set it to false.")
    if cfg["penalize_unwanted_tokens"] and not cfg["token_ids"]["unwanted"]:
        message = "needs their ids. List them in reward_penalties.token_ids.unwanted."
        yield resolved.at("reward_penalties.penalize_unwanted_tokens", message)
    for name in ("unwanted", "think_open", "think_close") if resolved.source else ():
        stated = resolved.get(key := f"reward_penalties.token_ids.{name}") or 0
        if max(stated if isinstance(stated, list) else [stated]) >= resolved.model.vocab_size:
            yield resolved.at(key, f"is past the model's {resolved.model.vocab_size:,} tokens.")


def _misplaced(resolved: ResolvedConfig, name: str, stated: object, train: list[Source]) -> Finding:
    """Report a source's key directly under `data`. Only files may have one, as NeMo RL's do."""
    source = next((each for each in train if _in_use(each, name) != stated), train[0])
    used, key = _in_use(source, name), source.key(name)
    level: Level = "error" if resolved.recipe.source(f"data.{name}") == COMMAND_LINE else "warning"
    if stated in (used, source.config.get(name)):
        level = "note"
    return resolved.recipe.finding(
        level,
        f"data.{name}",
        f"data.{name} = {show(stated)} has no effect, as nothing reads it there.\n"
        f"  The run would use {key} = {show(used)} "
        f"({resolved.recipe.source(key) or 'not stated'}). "
        "State it under that key.",
    )


def _in_use(source: Source, name: str) -> object:
    """The value of a source's key, or its default."""
    defaults = {"dataset_name": OWN_DATA, "split": _split(source), "env_name": MATH, "repeat": 1}
    return source.config.get(name) or defaults.get(name)


def _split(source: Source) -> str:
    return source.config.get("split") or DATASETS.get(source.name, DATASETS[OWN_DATA]).split


def _validates_on_training_rows(
    resolved: ResolvedConfig, validation: Source, train: list[Source]
) -> Iterator[Finding]:
    """Refuse a validation source that looks held out, but would read the training rows."""
    if validation.name in GENERATED:
        return
    instead = "or remove it and set split_validation_size on the training source"
    for source in (each for each in train if _origin(each) == _origin(validation)):
        differing = [
            name
            for name in ("split", "subset")
            if validation.config.get(name) not in (None, source.config.get(name))
        ]
        if local := validation.local_paths():
            # `save_to_disk` of one data set writes a state.json, and has no splits either.
            if differing and (local[0].is_file() or (local[0] / "state.json").is_file()):
                yield resolved.at(
                    validation.key(differing[0]),
                    f"chooses no rows, so {validation.path} would validate on the rows that "
                    f"{source.path} trains on. Give it a file of its own, {instead}.",
                )
                return
        elif "subset" not in differing and _falls_back_on_the_split_of(validation, source):
            yield resolved.recipe.finding(
                "error",
                validation.path,
                f"{validation.path} would validate on the split {_split(validation)}, which "
                f"{source.path} trains on. Set {validation.path}.split, {instead}.",
            )
            return


def _falls_back_on_the_split_of(validation: Source, train: Source) -> bool:
    """Whether a hub source names no split, and so gets the training one, or a slice of it."""
    if lookup(validation.recipe.values, f"{validation.path}.split"):
        return False
    return _split(validation).partition("[")[0] == _split(train).partition("[")[0]


def _origin(source: Source) -> tuple[object, str | None]:
    """Where a source's prompts come from: its files or its name on the hub, and their column."""
    dataset = DATASETS.get(source.name, DATASETS[OWN_DATA])
    files = [path.resolve() for path in source.local_paths()]
    hub_name = source.config.get("data_path") or dataset.hub_name or source.path
    return files or hub_name, source.config.get("input_key") or dataset.input_key


def _source(resolved: ResolvedConfig, source: Source) -> Iterator[Finding]:
    config = source.config
    if source.name not in DATASETS:
        hint = (
            did_you_mean(source.name, DATASETS)
            or f" For your own, use {OWN_DATA} with a data_path."
        )
        yield resolved.at(
            source.key("dataset_name"), f"is not one of {', '.join(DATASETS)}.{hint}", "unsupported"
        )
    if config.get("processor") not in (None, *_PLAIN_PROCESSORS):
        text = "is not built. Prepare the rows beforehand or use a prompt_file, and set it to null."
        yield resolved.at(source.key("processor"), text, "unsupported")
    yield from _rewards(resolved, source)
    yield from _for_another_kind_of_rows(resolved, source)
    path = config.get("data_path")
    if source.name in NEED_A_PATH and not path:
        key = source.key("data_path")
        yield resolved.recipe.finding(
            "error", key, f"{key} is required for {source.name}: name a file or a hub data set."
        )
    if source.name in GENERATED and path:
        yield resolved.at(
            source.key("data_path"),
            f"is not read by {source.name}. Set dataset_name={OWN_DATA} too.",
        )
    for name in ("prompt_file", "system_prompt_file"):
        if config.get(name) and not os.path.isfile(
            resolved.recipe.find_file(source.key(name)) or ""
        ):
            yield resolved.at(
                source.key(name), "is not a file, from the working folder or from the recipe's."
            )
    local = source.local_paths()
    on_hub = path and "/" in path and is_hub_name(path) and not path.lower().endswith(_FILE_ENDINGS)
    if path and not local and not on_hub:
        what = "matches no file" if is_glob(path) else "is not a file or a folder"
        yield resolved.at(
            source.key("data_path"), f"{what}, from the working folder or from the recipe's."
        )
    for name in ("split", "subset") if local and local[0].is_file() else ():
        if config.get(name):
            yield resolved.at(
                source.key(name),
                f"has no effect for {source.path}: every row of a file is read.",
                "note",
            )
    if config.get("split_validation_size") and source.path.startswith("data.validation"):
        yield resolved.at(
            source.key("split_validation_size"), f"has no effect for {source.path}.", "note"
        )


def _for_another_kind_of_rows(resolved: ResolvedConfig, source: Source) -> Iterator[Finding]:
    """Report a data set or a key that is for other rows than the algorithm's."""
    rows, section = resolved.algorithm.rows, resolved.algorithm.section
    why = f"`{section}` reads its rows as {rows}"
    for name in _NOT_READ[rows]:
        if source.config.get(name) in (None, "", []):
            continue
        advice = _NAME_THE_COLUMNS[rows] if name in _NAME_A_COLUMN else _CHANGE_THE_PROMPT.get(name)
        if advice:
            yield resolved.at(source.key(name), f"would never reach the model: {why}. {advice}")
        else:
            yield resolved.at(source.key(name), f"has no effect: {why}.", "warning")
    key = source.key("dataset_name")
    if source.name == "squad" and rows == "prompts":
        yield resolved.at(key, "is only read for `sft`.", "unsupported")
    if rows == "pairs" and source.name in DATASETS and not DATASETS[source.name].pair_keys:
        with_pairs = ", ".join(name for name, known in DATASETS.items() if known.pair_keys)
        yield resolved.at(key, f"has no preference pairs. Use one of {with_pairs}.")


def _validation_sources(resolved: ResolvedConfig, every: list[Source]) -> Iterator[Finding]:
    labels = validation_labels(resolved.recipe)
    for source in every:
        if (label := labels.get(source.path, source.label)) != source.label:
            message = (
                f"{source.path} is called {label} in the metrics, as {source.label} is taken. "
                "Give it a `name`."
            )
            yield resolved.recipe.finding("warning", source.path, message)
    if 0 < (resolved.algorithm.max_val_rows or 0) < len(labels):
        yield resolved.at(
            resolved.algorithm.key(
                "max_val_samples" if resolved.algorithm.generates else "val_batches"
            ),
            f"leaves out some of the {len(labels)} validation sources.",
            "warning",
        )


def reasoning(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Report a stated delimiter that does nothing, or that no completion would have."""
    key = "env.math.reasoning_delimiter"
    if (delimiter := resolved.get(key)) in (None, AUTO):
        return
    every = sources(resolved.recipe, "train") + sources(resolved.recipe, "validation")
    built_in = any(reward.is_verifier for source in every for reward in rewards_of(source))
    options = resolved.get("policy.tokenizer.chat_template_kwargs") or {}
    thinks = options.get("enable_thinking", options.get("thinking")) is not False
    if not built_in:
        yield resolved.at(key, "has no effect: your own rewards get the whole completion.", "note")
    elif not thinks and any(delimiter == tags.closing for tags in KNOWN_TAGS):
        yield resolved.at(
            key,
            "gives 0 to a completion without it, and chat_template_kwargs turns thinking off. "
            f"Set it to {AUTO}.",
        )


def _rewards(resolved: ResolvedConfig, source: Source) -> Iterator[Finding]:
    rewards = rewards_of(source)
    if source.config.get("rewards") and source.config.get("env_name"):
        yield resolved.at(
            source.key("env_name"), f"has no effect for {source.path}: its `rewards` win.", "note"
        )
    for index, reward in enumerate(rewards):
        if not reward.function:
            yield resolved.recipe.finding("error", reward.key, f"{reward.key} is required.")
        elif not (reward.is_own or reward.is_verifier or reward.function == REWARD_MODEL):
            advice = (
                f"The rewards are {', '.join(BUILT_IN)}, {MULTI_REWARD}, {REWARD_MODEL}, "
                "and your own FILE.py:function or package.module:function."
            )
            yield resolved.at(
                reward.key,
                f"is not built.{did_you_mean(reward.function, (*BUILT_IN, REWARD_MODEL))} {advice}",
                "unsupported",
            )
        elif reward.kwargs is not None and not reward.is_own:
            yield resolved.at(reward.key, "is built in, and takes no `kwargs`. Remove them.")
        elif reward.lacks_its_file:
            yield resolved.at(
                reward.key,
                f"needs {reward.module}, which is not in the working folder or the recipe's.",
            )
        elif reward.name in (earlier.name for earlier in rewards[:index]):
            yield resolved.at(
                reward.key,
                f"is the second reward called {reward.name}. Give one of them another `name`.",
            )


def trackers(resolved: ResolvedConfig) -> Iterator[Finding]:
    for name, known in TRACKER_OPTIONS.items():
        if not resolved.get(f"logger.{name}_enabled"):
            continue
        if importlib.util.find_spec(name) is None:
            advice = (
                f"needs this package's [{name}] extra where it trains, "
                "and that is not installed here."
            )
            yield resolved.at(f"logger.{name}_enabled", advice, "warning")
        for option in (
            option for option in resolved.get(f"logger.{name}") or {} if option not in known
        ):
            advice = did_you_mean(option, known) or f" It takes {', '.join(known)}."
            yield resolved.at(f"logger.{name}.{option}", f"has no effect.{advice}", "warning")
