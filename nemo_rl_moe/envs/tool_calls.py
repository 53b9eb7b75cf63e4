"""Find the tool calls in a turn, with Transformers' `parse_response`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.envs.response_templates import SIGNS, TEMPLATES
from nemo_rl_moe.errors import RecipeError, first_line
from nemo_rl_moe.models.source import read_json_object

KEY = "policy.tokenizer.response_template"


class ToolCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    fault: str = ""  # why it is malformed


def _malformed(why: str) -> ToolCall:
    return ToolCall("", {}, f"the tool call is malformed: {why.rstrip('.')}")


class ToolCallParser:
    def __init__(self, recipe: LoadedRecipe, tokenizer: Any, chat_template: str | None) -> None:
        """`tokenizer` is Transformers'. Raises RecipeError where no response template will do."""
        self.tokenizer = tokenizer
        stated = recipe.settings["policy"]["tokenizer"]["response_template"]
        if not hasattr(tokenizer, "get_response_parser"):
            message = "Tools need the response templates of a later Transformers. Upgrade it."
            raise RecipeError([recipe.finding("error", KEY, message)])
        try:
            if stated is None:
                self.template = _unstated(tokenizer, chat_template or "")
            else:
                path = recipe.find_file(KEY) or Path(stated)
                self.template = TEMPLATES.get(stated) or read_json_object(path)
            tokenizer.get_response_parser(self.template, prefix="")
        except (ValueError, TypeError) as error:
            message = (
                f"Tool calls cannot be parsed: {first_line(error)}.\n  Set {KEY} to one of "
                f"{', '.join(TEMPLATES)}, or to a .json file with a response template."
            )
            raise RecipeError([recipe.finding("error", KEY, message)]) from None

    def parse(self, text: str, before: str, schemas: Sequence[Any]) -> list[ToolCall]:
        """`before` is the text that the turn follows, which may have opened its reasoning."""
        try:
            message = self.tokenizer.parse_response(
                text, self.template, prefix=before, tools=list(schemas)
            )
        except Exception as error:  # a model can write anything
            return [_malformed(first_line(error))]
        if (calls := message.get("tool_calls")) is None:
            return []
        return list(map(_call, calls if isinstance(calls, list) else [calls]))


def _unstated(tokenizer: Any, chat_template: str) -> Any:
    if own := getattr(tokenizer, "response_template", None):
        return own
    for sign, name in SIGNS.items():
        if sign in chat_template:
            return TEMPLATES[name]
    raise ValueError("the tokenizer has no response template, and its format is not a known one")


def _call(parsed: Any) -> ToolCall:
    function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        return _malformed("it has no name")
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, dict):
        return _malformed(f"its arguments are not an object, but {json.dumps(arguments):.80}")
    return ToolCall(function["name"], arguments)
