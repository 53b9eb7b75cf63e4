"""From messages to tokens, and from sampled tokens to text."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.text import decode
from nemo_rl_moe.data.messages import USUAL_ROLES
from nemo_rl_moe.data.sources import Example
from nemo_rl_moe.errors import InputError, RecipeError, first_line
from nemo_rl_moe.models.source import RANDOM, generation_config
from nemo_rl_moe.types import Message, Tokens

_TEMPLATE_KEY = "policy.tokenizer.chat_template"
MARK = "zq0b7e5d1c94a3qz"  # finds a place in a rendered chat; no template escapes it
STAND_IN = {"role": "assistant", "content": MARK}


def with_text_appended(messages: Sequence[Message], text: str) -> list[Message]:
    """To the last user message, or else to the last message."""
    users = [at for at, message in enumerate(messages) if message["role"] == "user"]
    changed, at = list(messages), users[-1] if users else -1
    changed[at] = {**changed[at], "content": changed[at]["content"] + text}
    return changed


def digit_tokenizer() -> Any:
    """The thirteen tokens of the random models. Any other character is unknown."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate([*"0123456789=", "<eos>", "<unk>"])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", unk_token="<unk>")


class ChatTokenizer:
    def __init__(self, recipe: LoadedRecipe, model_folder: Path | None) -> None:
        policy = recipe.settings["policy"]
        self.options = policy["tokenizer"]["chat_template_kwargs"] or {}
        name, key = policy["tokenizer"]["name"], "policy.tokenizer.name"
        if name in (None, policy["model_name"]):
            name, key = str(model_folder or policy["model_name"]), "policy.model_name"
        self.hf = _load(recipe, str(name), key)
        self.template = self._template(recipe, policy["tokenizer"]["chat_template"])
        self.template_for_tools = self.template
        if isinstance(named := self.hf.chat_template, dict) and self.template in named.values():
            self.template_for_tools = named.get("tool_use", self.template)

    def _template(self, recipe: LoadedRecipe, stated: str | None) -> str | None:
        if stated is None:
            return None
        if stated.lower() == "default":
            return self.hf.get_chat_template() if self.hf.chat_template else None
        if not stated.endswith(".jinja"):
            return stated
        if (path := recipe.find_file(_TEMPLATE_KEY)) is None:
            message = f"{_TEMPLATE_KEY} = {stated} is not a file."
            raise RecipeError([recipe.finding("error", _TEMPLATE_KEY, message)])
        return decode(path.read_bytes())

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        is_whole: bool = False,
    ) -> str:
        """Unless the chat `is_whole`, the text ends where the assistant's next token goes."""
        if self.template is None:
            return "".join(message["content"] for message in messages)
        prefilled = messages[-1]["role"] == "assistant"
        return self.hf.apply_chat_template(
            list(messages),
            tokenize=False,
            add_generation_prompt=not (prefilled or is_whole),
            continue_final_message=prefilled and not is_whole,
            **self.template_arguments(tools),
        )

    def template_arguments(self, tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not tools:
            return {**self.options, "chat_template": self.template}
        return {**self.options, "chat_template": self.template_for_tools, "tools": list(tools)}

    def encode(self, example: Example) -> tuple[str, Tokens]:
        """Return an example's text and its tokens.

        A template writes its own special tokens. Plain text gets the tokenizer's, unless it opens
        with BOS.
        """
        try:
            text = encoded = self.render(example.messages, example.tools)
            if example.interaction and example.interaction.environment:
                marked = self.render(with_text_appended(example.messages, MARK), example.tools)
                encoded = marked.partition(MARK)[0]  # each episode's first observation goes there
            has_bos = self.hf.bos_token and text.startswith(self.hf.bos_token)
            plain = self.template is None and not has_bos
            tokens = self.hf.encode(encoded, add_special_tokens=plain, verbose=False)
        except Exception as error:  # a template can raise anything
            raise InputError(
                f"{example.place}: the chat template or the tokenizer refused this prompt: {error}"
            ) from None
        for message in example.messages:
            if message["role"] not in USUAL_ROLES and message["content"].strip() not in text:
                raise InputError(
                    f"{example.place}: the chat template leaves out the message whose role is "
                    f"{message['role']!r:.40}. Use one of {', '.join(USUAL_ROLES)}."
                )
        if not tokens:
            raise InputError(f"{example.place}: this prompt has no tokens. Check {_TEMPLATE_KEY}.")
        return text, np.array(tokens, np.int32)

    def digest(self) -> str:
        """A checksum of everything that turns a row into tokens."""
        parts = [sorted(self.hf.get_vocab().items()), self.template, self.options]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        """Save the tokenizer with the chat template that training used."""
        named = self.hf.chat_template  # a tokenizer may have others, such as one for tools
        if isinstance(named, dict) and self.template:
            self.hf.chat_template = named | {"default": self.template}
        else:
            self.hf.chat_template = self.template
        try:
            self.hf.save_pretrained(folder)
        except Exception as error:  # the library reports a full disk as a bare Exception
            raise OSError(str(error)) from None

    def end_tokens(self, config: Mapping[str, Any], folder: Path | None) -> frozenset[int]:
        """The EOS tokens. Chat models often name a second one in generation_config.json."""
        named = [
            self.hf.eos_token_id,
            config.get("eos_token_id"),
            generation_config(folder).get("eos_token_id"),
        ]
        return frozenset(
            t
            for each in named
            for t in (each if isinstance(each, list) else [each])
            if t is not None
        )


def _load(recipe: LoadedRecipe, name: str, key: str) -> Any:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the ranks
    if name.startswith(RANDOM):
        return digit_tokenizer()
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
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
