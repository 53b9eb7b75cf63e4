"""Load a recipe's chat format and test it on sample chats, for a run and for `check`."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.chat.tokenizer import TEMPLATE_KEY
from nemo_rl_moe.checkpoint.warm_start import tokenizer_folder
from nemo_rl_moe.config.datasets import sources
from nemo_rl_moe.config.environments import probe
from nemo_rl_moe.config.interactions import interaction_of, interactions
from nemo_rl_moe.data.chats import Chats
from nemo_rl_moe.data.drills import BUILT_IN_DATASETS
from nemo_rl_moe.data.prompts import Data
from nemo_rl_moe.data.sources import Example, Examples
from nemo_rl_moe.data.traits import WITH_TOOLS
from nemo_rl_moe.errors import Finding, InputError, RecipeError
from nemo_rl_moe.models.source import (
    RANDOM,
    HubUnavailable,
    fetch_folder,
    generation_config,
    hub_file,
)
from nemo_rl_moe.spec.resolved import MODEL_KEY, ResolvedConfig
from nemo_rl_moe.usercode.environments import EnvironmentInterface

logger = logging.getLogger(__name__)

_TOKENIZER_KEY = "policy.tokenizer.name"


def open_chat_format(
    resolved: ResolvedConfig, model: Path | None = None, source: Path | None = None
) -> ChatFormat:
    """Load the recipe's tokenizer and chat template.

    If the recipe names a tokenizer, nothing of the model is downloaded. `model` is the model's
    folder, if at hand. `source` is the checkpoint or adapter behind it, whose tokenizer is used.
    """
    name = resolved.get(MODEL_KEY)
    uses_the_models = not (name.startswith(RANDOM) or names_a_tokenizer(resolved))
    with contextlib.ExitStack() as stack:
        with about_the_model(resolved):
            if model is None and (uses_the_models or os.path.isdir(os.path.expanduser(name))):
                model = fetch_folder(name, weights=False)
            configs = [resolved.source.config if resolved.source else {}, generation_config(model)]
            if model and uses_the_models:
                model = stack.enter_context(tokenizer_folder(source or model))
        return ChatFormat(resolved.recipe, model, configs)


def names_a_tokenizer(resolved: ResolvedConfig) -> bool:
    """Whether the recipe names a tokenizer other than the model's."""
    return resolved.get(_TOKENIZER_KEY) not in (None, resolved.get(MODEL_KEY))


@contextlib.contextmanager
def about_the_model(resolved: ResolvedConfig) -> Iterator[None]:
    """Report an error in the model's files as a finding on `policy.model_name`."""
    try:
        yield
    except InputError as error:
        message = f"cannot be used: {str(error).rstrip('.')}."
        raise RecipeError([resolved.at(MODEL_KEY, message)]) from None


def open_data(resolved: ResolvedConfig, chat_format: ChatFormat) -> Data:
    """Open the recipe's data. Refuses a format that would garble its rows or its episodes."""
    _prove(resolved, chat_format)
    data = Data.open(resolved.recipe)
    data.require_that_rows_render(chat_format)
    for examples in data.train:
        if (index := examples.traits.first_row_with.get(WITH_TOOLS)) is not None:
            _warn_of_unseen_tools(examples, examples[index], chat_format)
    return data


def _warn_of_unseen_tools(examples: Examples, example: Example, chat_format: ChatFormat) -> None:
    if not example.tools:
        fix = f"List their functions in {examples.source.path}.tools."
        logger.warning(f"{example.place}: the model is not shown this row's tools. {fix}")
    elif isinstance(examples, Chats) and chat_format.hides_the_tools(example.chat):
        logger.warning(
            f"{example.place}: the chat template does not show this row's tools. Describe them in "
            f"a system message, or name another {TEMPLATE_KEY}."
        )


def _prove(resolved: ResolvedConfig, chat_format: ChatFormat) -> None:
    every = interactions(resolved.recipe)
    probed = (probe(resolved.recipe, each) for each in every)
    environments = [each for each in probed if isinstance(each, EnvironmentInterface)]
    chat_format.prove(
        has_tools=any(each.tools for each in every) or any(each.tools for each in environments),
        has_an_environment=any(each.environment or each.agent for each in every),
    )


def chat_findings(resolved: ResolvedConfig) -> list[Finding]:
    """What `check` finds by loading the tokenizer and rendering sample chats.

    Only a recipe with several turns is worth a download. For another, a tokenizer that
    is not on this machine is left to the start of the run.
    """
    name = resolved.get(_TOKENIZER_KEY) or resolved.get(MODEL_KEY)
    if not (name.startswith(RANDOM) or os.path.isdir(os.path.expanduser(name))):
        if not resolved.has_turns:
            return []
        try:
            hub_file(name, "tokenizer_config.json")
        except HubUnavailable as error:
            message = f"The chat format is not checked, as {name} cannot be read: {error}."
            return [resolved.recipe.finding("warning", _TOKENIZER_KEY, message)]
    try:
        chat_format = open_chat_format(resolved)
        _prove(resolved, chat_format)
        _require_that_the_model_learns_of_its_tools(resolved, chat_format)
    except InputError as error:
        return error.findings
    return []


def _require_that_the_model_learns_of_its_tools(
    resolved: ResolvedConfig, chat_format: ChatFormat
) -> None:
    """If the template omits tools, require each local source's first prompt to describe them."""
    if not chat_format.source or chat_format.template.shows_tools:
        return
    for source in sources(resolved.recipe, "train") + sources(resolved.recipe, "validation"):
        is_local = source.name in BUILT_IN_DATASETS or source.local_paths()
        if (interaction := interaction_of(source)) and interaction.tools and is_local:
            named = [{"function": {"name": tool.attribute}} for tool in interaction.tools]
            chat = Examples(source).without_tools(0).chat
            chat_format.with_tools_described(replace(chat, tools=named))
