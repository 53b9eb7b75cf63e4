"""Load a recipe's tokenizer, and find its chat template and the model's end tokens."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.text import decode
from nemo_rl_moe.errors import RecipeError, first_line
from nemo_rl_moe.models.source import RANDOM

TEMPLATE_KEY = "policy.tokenizer.chat_template"
_DEEPSEEK_ROLE = "<\N{FULLWIDTH VERTICAL LINE}Assistant\N{FULLWIDTH VERTICAL LINE}>"
_IN_LLAMA_CPP = "llama.cpp has a port of it, models/templates/deepseek-ai-DeepSeek-{}.jinja"
# The families whose publishers give the chat format as Python code. Each has a token by which we
# know the publisher's tokenizer, and says where a template is.
_WITHOUT_A_TEMPLATE = {
    "deepseek_v32": (_DEEPSEEK_ROLE, _IN_LLAMA_CPP.format("V3.2")),
    "deepseek_v4": (_DEEPSEEK_ROLE, _IN_LLAMA_CPP.format("V4")),
    "qwen4_moe": ("<|im_start|>", "Qwen3.8's template has its tags for reasoning and tool calls"),
}


def digit_tokenizer() -> Any:
    """Build the thirteen-token tokenizer of the random models. Any other character is unknown."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate([*"0123456789=", "<eos>", "<unk>"])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", unk_token="<unk>")


def load_tokenizer(recipe: LoadedRecipe, model_folder: Path | None) -> Any:
    """Load the tokenizer that the recipe names, or else the model's."""
    policy = recipe.settings["policy"]
    name, key = policy["tokenizer"]["name"], "policy.tokenizer.name"
    if name in (None, policy["model_name"]):
        name, key = str(model_folder or policy["model_name"]), "policy.model_name"
    return tokenizer_in(recipe, name, key)


def tokenizer_in(recipe: LoadedRecipe, name: str, key: str) -> Any:
    """Load the tokenizer of a folder or a hub model. An error is blamed on `key`."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the ranks
    if name.startswith(RANDOM):
        return digit_tokenizer()
    from transformers import AutoTokenizer

    path = os.path.expanduser(name)
    try:
        # Transformers would convert such a vocabulary with another model's pattern for words.
        if Path(path, "tiktoken.model").is_file() and not Path(path, "tokenizer.json").is_file():
            raise ValueError("it has a tiktoken.model and no tokenizer.json")
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        # Given only a config.json, Transformers returns a tokenizer with only its special tokens.
        is_empty = len(tokenizer) <= len(tokenizer.all_special_ids)
        if is_empty or not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("it has no tokenizer.json")
    except Exception as error:  # the library raises many kinds
        message = (
            f"No tokenizer can be loaded from {name}: {first_line(error)}\n"
            "  Name one with policy.tokenizer.name. A model's own code is never run: where its "
            "tokenizer needs that, convert it once to a tokenizer.json, as docs/families.md shows."
        )
        raise RecipeError([recipe.finding("error", key, message)]) from None
    return tokenizer


def chat_templates(recipe: LoadedRecipe, tokenizer: Any) -> tuple[str | None, str | None]:
    """Return the Jinja sources for chats without tools and with tools, which seldom differ."""
    stated = recipe.settings["policy"]["tokenizer"]["chat_template"]
    if stated is None:
        return None, None
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    if stated.lower() == "default":
        source = named.get("default") if named else tokenizer.chat_template or None
        if named and source is None:
            message = (
                f"The tokenizer has the chat templates {', '.join(named)}, and no default. Save "
                f"one as a .jinja file, and name that in {TEMPLATE_KEY}."
            )
            raise RecipeError([recipe.finding("error", TEMPLATE_KEY, message)])
    else:
        source = _template_file(recipe, stated) if stated.endswith(".jinja") else stated
    return source, named.get("tool_use", source) if source in named.values() else source


def require_a_template(
    recipe: LoadedRecipe, tokenizer: Any, configs: Iterable[Mapping[str, Any]]
) -> None:
    """Refuse to pass text through by default, if the model has a chat format but no template."""
    stated = recipe.settings["policy"]["tokenizer"]["chat_template"]
    if tokenizer.chat_template or (stated or "").lower() != "default":
        return
    kinds = [config.get("model_type") for config in configs]
    for kind, (token, where) in _WITHOUT_A_TEMPLATE.items():
        if kind in kinds and tokenizer.backend_tokenizer.token_to_id(token) is not None:
            message = (
                f"The tokenizer has no chat template. The publisher of {kind} gives its chat "
                f"format as Python code, which is never run.\n  Name a .jinja file in "
                f"{TEMPLATE_KEY}: {where}. For a base model, set that key to null."
            )
            raise RecipeError([recipe.finding("error", TEMPLATE_KEY, message)])


def _template_file(recipe: LoadedRecipe, stated: str) -> str:
    try:
        if (path := recipe.find_file(TEMPLATE_KEY)) is not None:
            return decode(path.read_bytes())
        problem = "is not a file"
    except (OSError, UnicodeError) as error:
        problem = f"cannot be read as text ({error})"
    message = f"{TEMPLATE_KEY} = {stated} {problem}."
    raise RecipeError([recipe.finding("error", TEMPLATE_KEY, message)])


def end_tokens(tokenizer: Any, configs: Iterable[Mapping[str, Any]]) -> frozenset[int]:
    """Collect the EOS ids of the tokenizer and the configs, where chat models often list more."""
    named = [tokenizer.eos_token_id, *(config.get("eos_token_id") for config in configs)]
    listed = (each if isinstance(each, list) else [each] for each in named)
    return frozenset(token for tokens in listed for token in tokens if token is not None)
