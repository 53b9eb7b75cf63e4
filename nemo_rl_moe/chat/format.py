"""`ChatFormat`, the one object that renders, masks, parses and continues a conversation."""

import contextlib
import copy
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.chat import proof
from nemo_rl_moe.chat.call_formats import FORMAT_HINTS, FORMATS, CallFormat
from nemo_rl_moe.chat.episodes import Dialogue, ObservationEncoder, with_text_appended
from nemo_rl_moe.chat.supervised import masked_tokens, render_turn, require_context_shown
from nemo_rl_moe.chat.template import (
    MARK,
    SAMPLE_TOOL,
    USER,
    Chat,
    Template,
    TemplateError,
    new_call_id,
    numbered_id,
    stand_in_for,
    tool_call,
)
from nemo_rl_moe.chat.tokenizer import (
    TEMPLATE_KEY,
    chat_templates,
    end_tokens,
    load_tokenizer,
    require_a_template,
)
from nemo_rl_moe.chat.tool_calls import ToolCallParser
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.errors import InputError, RecipeError, did_you_mean, first_line
from nemo_rl_moe.models.source import generation_config, read_json_object
from nemo_rl_moe.types import Message, Tokens

RESPONSE_KEY = "policy.tokenizer.response_template"
# Roles that model publishers document, which are accepted even if a template does not name them.
_ROLES = (
    *("system", "developer", "user", "assistant", "tool", "ipython", "environment"),
    *("tools", "available_tools", "tool_response", "documents"),
)


class ChatFormat:
    """A recipe's tokenizer, chat template and tool-call format."""

    _are_tools_proven = False  # for an agent, which shows its tools only once it runs

    def __init__(
        self, recipe: LoadedRecipe, folder: Path | None, configs: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        """`folder` has the model's tokenizer. `configs` are model configs that may name EOS ids."""
        self.recipe, self.settings = recipe, recipe.settings["policy"]["tokenizer"]
        self.hf = load_tokenizer(recipe, folder)
        require_a_template(recipe, self.hf, configs)
        self.source, for_tools = chat_templates(recipe, self.hf)
        beside_the_tokenizer = generation_config(Path(self.hf.name_or_path or os.devnull))
        self.end_tokens = end_tokens(self.hf, [*configs, beside_the_tokenizer])
        added = self.hf.backend_tokenizer.get_added_tokens_decoder()
        self._format_in_text = _format_in_text(for_tools or "", self.settings["response_template"])
        self.template = Template(
            self.hf,
            self.source,
            for_tools,
            self.settings["chat_template_kwargs"] or {},
            end_tokens=[added[token].content for token in self.end_tokens if token in added],
            write_calls=self._format_in_text and self._format_in_text.write,
        )

    def stop_tokens(self, has_turns: bool) -> frozenset[int]:
        """Return the model's EOS ids and, for multi-turn episodes, the template's turn ends."""
        closers = self.template.closers.of_turns if has_turns else ()
        return self.end_tokens | set(self.hf.convert_tokens_to_ids(list(closers)))

    def encode_prompt(self, chat: Chat, is_left_open: bool = False) -> tuple[str, Tokens]:
        """Render and tokenise a prompt, and return its text and its tokens.

        With `is_left_open`, the tokens stop right after the last user message's text, so that an
        environment's first observation can follow. The returned text is still the whole prompt.
        """
        with _errors_naming_the_row(chat):
            chat = self._with_call_ids(chat)
            text = encoded = self.template.prompt(chat)
            require_context_shown(self.template, chat, text, self._droppable_roles)
            if is_left_open:
                marked = chat.of(*with_text_appended(chat.messages, MARK))
                encoded = self.template.prompt(marked).partition(MARK)[0]
            tokens = self._encode_opening(encoded)
        if not tokens:
            raise InputError(f"{chat.place}: this prompt has no tokens. Check {TEMPLATE_KEY}.")
        return text, np.array(tokens, np.int32)

    def _encode_opening(self, text: str) -> list[int]:
        """Tokenise the start of a chat.

        A chat template writes its own special tokens, so the tokenizer adds none. Without a
        template, the tokenizer adds its usual ones, unless the text already opens with BOS.
        """
        is_plain = self.source is None and not self._opens_with_bos(text)
        return self.hf.encode(text, add_special_tokens=is_plain, verbose=False)

    def encode_supervised(
        self, chat: Chat, trained: Sequence[bool]
    ) -> tuple[str, Tokens, NDArray[np.bool_]]:
        """Return a chat's text, tokens and loss mask.

        `trained` says, for each assistant turn, whether that turn has loss.
        """
        hf, data = self.hf, self.recipe.settings["data"]
        with _errors_naming_the_row(chat):
            self._require_known_roles(chat)
            chat = self._with_call_ids(chat)
            text, tokens, turns = masked_tokens(self.template, chat, trained)
            roles = ["assistant", *self._droppable_roles]
            require_context_shown(self.template, chat, text, roles)
        if not turns[1:].any():
            raise InputError(
                f"{chat.place}: no token of this chat is the assistant's. Check {TEMPLATE_KEY}, or "
                "remove the row."
            )
        mask = turns.tolist()
        add_bos = self._prompts_get_bos if data["add_bos"] is None else data["add_bos"]
        if add_bos and hf.bos_token and not self._opens_with_bos(text):
            text, tokens, mask = hf.bos_token + text, [hf.bos_token_id, *tokens], [False, *mask]
        last_with_loss = hf.decode(np.array(tokens)[mask][-8:].tolist()) if trained[-1] else ""
        ends = tuple(self.template.final_tokens)
        is_ended = text.rstrip().endswith(ends) or last_with_loss.rstrip().endswith(ends)
        if data["add_eos"] and hf.eos_token and not is_ended:
            text, tokens, mask = (
                text + hf.eos_token,
                [*tokens, hf.eos_token_id],
                [*mask, trained[-1]],
            )
        return (
            text,
            np.array(tokens, np.int32),
            np.array([False, *mask[1:]]),
        )  # the first token is never predicted

    def encode_for_scoring(self, chat: Chat, padding: int | None) -> tuple[str, Tokens]:
        """Render a whole chat for a sequence classifier, as `apply_chat_template` would.

        The tokens end where Transformers reads the score: at the last one that is not `padding`.
        """
        with _errors_naming_the_row(chat):
            text = self.template.render(self._with_call_ids(chat))
            if self.source is None and not text.endswith(self.hf.eos_token or ""):
                text += self.hf.eos_token
            is_plain = self.source is None and not self._opens_with_bos(text)
            tokens = self.hf.encode(text, add_special_tokens=is_plain, verbose=False)
        while tokens and tokens[-1] == padding:
            tokens.pop()
        if not tokens:
            raise InputError(f"{chat.place}: this chat has no tokens. Check {TEMPLATE_KEY}.")
        return text, np.array(tokens, np.int32)

    @cached_property
    def without_template(self) -> "ChatFormat":
        """This format with no chat template, for texts that are already whole."""
        plain = copy.copy(self)
        plain.source, plain.template = (
            None,
            Template(self.hf, None, None, {}, self.template.end_tokens),
        )
        return plain

    def dialogue(self, prompt: Chat, text: str, stop_tokens: Collection[int] = ()) -> Dialogue:
        """Begin a multi-turn episode. `text` is what `encode_prompt` returned for `prompt`."""
        parser = self.parser if prompt.tools else None
        prompt = self._with_call_ids(prompt)
        return Dialogue(self.template, self.observations, parser, prompt, text, stop_tokens)

    def agents_dialogue(
        self, escaped: Chat, stop_tokens: Collection[int], max_tokens: int
    ) -> tuple[Dialogue, Tokens]:
        """Begin a dialogue with an agent's chat, and tokenise that up to some way past a limit."""
        if escaped.tools and not self._are_tools_proven:
            self.prove(has_tools=True)
            self._are_tools_proven = True
        with _errors_naming_the_row(escaped):
            chat = self._with_call_ids(self.with_tools_described(escaped))
            text = self.template.prompt(chat)
            # The proof has shown that calls are rendered. To check each would take quadratic time.
            require_context_shown(self.template, chat, text, ["assistant", *self._droppable_roles])
            text = self.observations.cut(text, max_tokens)
            text, tokens = self.observations.encode(text, self._encode_opening)
        if not len(tokens):
            raise InputError(f"{chat.place} has no tokens.")
        return self.dialogue(chat, text, stop_tokens), tokens

    @cached_property
    def observations(self) -> ObservationEncoder:
        return ObservationEncoder(self.template)

    def prove(self, has_tools: bool = False, has_an_environment: bool = False) -> None:
        """Run a sample episode, and raise RecipeError if this format would garble it."""
        what = "A chat"
        try:
            self.template.require_valid_jinja()
            if has_an_environment:
                what = "An episode with an environment"
                proof.environment_episode(self.template, self.observations)
            if has_tools:
                what = "An episode with tools"
                proof.require_calls_render(self.template)
                proof.tool_episode(self.template, self.observations, self.parser)
        except TemplateError as error:
            message = (
                f"{what} cannot be rendered, as {error}.\n"
                f"  Mend the template, or name another in {TEMPLATE_KEY}."
            )
            raise RecipeError([self.recipe.finding("error", TEMPLATE_KEY, message)]) from None

    def with_tools_described(self, chat: Chat) -> Chat:
        """Describe the tools in the system message, if neither the template nor the prompt does."""
        if not self.hides_the_tools(chat):
            return chat
        if not self.template.defines_calls:
            names = ", ".join(tool["function"]["name"] for tool in chat.tools)
            raise InputError(
                f"{chat.place}: the model would never learn of its tools ({names}), as the chat "
                "template does not show them and the prompt names none.\n  Describe them in a "
                f"system_prompt_file, or name another {TEMPLATE_KEY}."
            )
        schemas = (json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools)
        text = "\n".join(["## Tools", "You can call these tools:", *schemas, self._how_to_call])
        first, *rest = chat.messages
        if first["role"] == "system":
            return chat.of({**first, "content": f"{first['content']}\n\n{text}"}, *rest)
        return chat.of({"role": "system", "content": text}, first, *rest)

    def hides_the_tools(self, chat: Chat) -> bool:
        """Whether neither the template nor the prompt tells the model of a chat's tools.

        A system message tells of them if it names one. Any other message may contain a tool's name
        by chance, so it counts only if it also contains "tool", "function" or "call".
        """
        if not (chat.tools and self.source) or self.template.shows_tools:
            return False
        functions = (tool.get("function", tool) for tool in chat.tools)
        names = "|".join(re.escape(str(function.get("name"))) for function in functions)
        return not any(
            re.search(rf"\b(?:{names})\b", message["content"])
            and (
                message["role"] == "system"
                or re.search("(?i)tool|function|call", message["content"])
            )
            for message in chat.messages
        )

    @cached_property
    def _how_to_call(self) -> str:
        call = tool_call("tool_name", {"argument": "value"}, numbered_id(0))
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
        turn = render_turn(self.template, Chat([USER], [SAMPLE_TOOL]), message, after_mark=False)
        return f"\nWrite a call exactly like this:\n{self.template.stop_token.split(turn.text)[0]}"

    @cached_property
    def parser(self) -> ToolCallParser:
        """The parser for the model's tool calls. Raises RecipeError if no known format fits."""
        stated = self.settings["response_template"]
        try:
            parser = self._stated_parser(stated) if stated else self._unstated_parser()
            if why := proof.why_calls_are_misread(self.template, parser):
                raise ValueError(why)
        except ImportError:
            message = "Tools need the response templates of a later Transformers. Upgrade it."
        except (ValueError, TypeError) as error:
            fix = f"Set {RESPONSE_KEY} to one of {', '.join(FORMATS)}, or to a .json file with a "
            fix += "response template in Transformers' format."
            if stated and (name := self._detected_format_name):
                fix = f"Remove {RESPONSE_KEY}: the chat template writes calls as {name} does."
            elif not self.template.writes_calls:
                fix += f" Or name a template that writes tool calls in {TEMPLATE_KEY}."
            message = f"Tool calls cannot be parsed: {first_line(error).rstrip('.')}.\n  {fix}"
        else:
            return parser
        raise RecipeError([self.recipe.finding("error", RESPONSE_KEY, message)])

    def _stated_parser(self, stated: str) -> ToolCallParser:
        if stated in FORMATS:
            return ToolCallParser(FORMATS[stated])
        if (path := self.recipe.find_file(RESPONSE_KEY)) is None:
            hint = did_you_mean(stated, FORMATS).rstrip("?")
            raise ValueError(f"{stated} is neither a known format nor a file.{hint}")
        source = self.template.source_for_tools or ""
        return ToolCallParser.of_response_template(read_json_object(path), source)

    def _unstated_parser(self) -> ToolCallParser:
        if name := self._detected_format_name:
            return ToolCallParser(FORMATS[name])
        if own := getattr(self.hf, "response_template", None):
            return ToolCallParser.of_response_template(own, self.template.source_for_tools or "")
        if self._format_in_text and not self.template.defines_calls:
            return ToolCallParser(self._format_in_text)
        if self.template.defines_calls:
            raise ValueError("the chat template writes them in a format that is not a known one")
        raise ValueError("the chat template has no format for them, nor has the tokenizer")

    @cached_property
    def _detected_format_name(self) -> str | None:
        """The first known format that can parse the tool calls which the template renders."""
        for name, call_format in FORMATS.items() if self.template.defines_calls else ():
            with contextlib.suppress(TemplateError):  # the template may reject another format's ids
                if not proof.why_calls_are_misread(self.template, ToolCallParser(call_format)):
                    return name
        return None

    def _require_known_roles(self, chat: Chat) -> None:
        """Refuse an unknown role. A misspelt `assistant` would render, and get no loss."""
        for number, message in enumerate(chat.messages, 1):
            role = message["role"]
            if role not in _ROLES and not self.template.names(role):
                raise TemplateError(
                    f"message {number} has the role {role!r:.40}, which the chat template does not "
                    "know. The usual ones are system, user, assistant and tool"
                )

    def _with_call_ids(self, chat: Chat) -> Chat:
        """Give every tool call an id, and every tool result the id of its call.

        In Kimi's format, the model itself writes each id, which contains the tool's name. There,
        the ids in the data are replaced by ids of that form.
        """
        has_calls = any("tool_calls" in message for message in chat.messages)
        if not has_calls or self.template.prints_whole_calls:
            return chat
        name = self._detected_format_name
        form = FORMATS[name].call_id if name else None
        messages: list[Message] = []
        unanswered: list[tuple[str, str]] = []  # each call's id in the data, and its new one
        count = 0
        for message in _results_in_the_order_of_their_calls(chat.messages):
            if calls := message.get("tool_calls"):
                named = [
                    call | {"id": _id_of(call, number, form)}
                    for number, call in enumerate(calls, count)
                ]
                if name and form:
                    named = self._with_the_templates_ids(chat.of(*messages), named, name)
                unanswered = [
                    (str(old.get("id")), new["id"]) for old, new in zip(calls, named, strict=True)
                ]
                message, count = {**message, "tool_calls": named}, count + len(calls)
            elif message["role"] == "tool" and unanswered:
                stated = message.get("tool_call_id")
                answered = next((ids for ids in unanswered if ids[0] == stated), unanswered[0])
                unanswered.remove(answered)
                message = {**message, "tool_call_id": answered[1]}
            messages.append(message)
        return replace(chat, messages=messages)

    def _with_the_templates_ids(
        self, before: Chat, calls: list[dict[str, Any]], name: str
    ) -> list[dict[str, Any]]:
        """Take the calls' ids from the rendered text, as some Kimi templates number them."""
        text = self.template.render(before.of(*before.messages, stand_in_for(calls)))
        start = FORMATS[name].syntaxes[0].field["open_pattern"]
        ids = [found["id"] for found in re.finditer(start, text)][-len(calls) :]
        return [call | {"id": new} for call, new in zip(calls, ids, strict=False)] or calls

    @property
    def _droppable_roles(self) -> list[str]:
        """The roles whose messages the template may leave out without the chat being refused.

        A template that the recipe supplies may drop system and user messages on purpose.
        """
        is_the_users = (self.settings["chat_template"] or "").lower() != "default"
        return ["system", "user"] if is_the_users else []

    @property
    def _prompts_get_bos(self) -> bool:
        return self.source is None and self.hf.encode("0")[:1] == [self.hf.bos_token_id]

    def _opens_with_bos(self, text: str) -> bool:
        return bool(self.hf.bos_token and text.startswith(self.hf.bos_token))

    def digest(self) -> str:
        """A checksum of everything that turns a row into tokens."""
        parts = [sorted(self.hf.get_vocab().items()), self.source, self.template.variables]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        """Save the tokenizer with the chat template that training used."""
        named = self.hf.chat_template  # a tokenizer may have others, such as one for tools
        if isinstance(named, dict) and self.source:
            self.hf.chat_template = named | {"default": self.source}
        else:
            self.hf.chat_template = self.source
        try:
            self.hf.save_pretrained(folder)
        except Exception as error:  # the library reports a full disk as a bare Exception
            raise OSError(str(error)) from None


def _format_in_text(source: str, stated: str | None) -> CallFormat | None:
    """Guess the tool-call format from a chat template's source, without rendering it.

    If the template never reads `tool_calls`, the format that the recipe states takes priority.
    """
    shown = next((name for sign, name in FORMAT_HINTS.items() if sign in source), None)
    return FORMATS.get((shown if "tool_calls" in source else stated or shown) or "")


def _results_in_the_order_of_their_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Sort tool results into their calls' order, since most templates show no ids to match."""
    ids: list[str] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        together = list(run)
        if not are_results:
            ids = [str(call.get("id")) for call in together[-1].get("tool_calls", ())]
        elif all(result.get("tool_call_id") in ids for result in together):
            together.sort(key=lambda result: ids.index(result["tool_call_id"]))
        yield from together


def _id_of(call: Mapping[str, Any], number: int, form: str | None) -> str:
    """The call's id in the data, unless it has none or the format prescribes one."""
    stated = None if form else call.get("id")
    return str(stated or new_call_id(call["function"].get("name"), number, form))


@contextlib.contextmanager
def _errors_naming_the_row(chat: Chat) -> Iterator[None]:
    """Raise a template or tokenizer error as an InputError that names the row and the fix."""
    try:
        yield
    except TemplateError as error:
        fix = f"Mend the row, or name another template in {TEMPLATE_KEY}."
        raise InputError(f"{chat.place}: {error}.\n  {fix}") from None
    except (TypeError, UnicodeError) as error:  # half of a surrogate pair
        raise InputError(f"{chat.place}: the tokenizer refused this text: {error}") from None
