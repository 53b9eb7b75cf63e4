"""A whole chat's tokens, and which of them are the assistant's.

A template may rewrite history, as by dropping earlier reasoning, or by closing only the last turn.
So each assistant turn is rendered as the last one, which is how the model must write it.
"""

import re
from collections.abc import Callable, Sequence
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.data.sources import Example
from nemo_rl_moe.data.tokenizer import MARK, STAND_IN, ChatTokenizer
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.types import Message, Tokens

Render = Callable[[Sequence[Message], bool], str]  # the flag: whether the chat is whole
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")


def encode_chat(
    tokenizer: ChatTokenizer, example: Example, settings: Recipe
) -> tuple[str, Tokens, NDArray[np.bool_]]:
    """Its text, its tokens, and their loss mask."""
    hf = tokenizer.hf
    try:
        if _GENERATION_TAG.search(tokenizer.template or ""):
            text, tokens, turns = _as_the_template_marks_it(tokenizer, example)
        else:
            text, tokens, turns = _turn_by_turn(tokenizer, example)
    except Exception as error:  # a template can raise anything
        raise InputError(
            f"{example.place}: the chat template or the tokenizer refused this chat: {error}"
        ) from None
    last = max(turns, default=0)
    mask = [turn == last if settings["sft"]["only_unmask_final"] else turn > 0 for turn in turns]
    if settings["data"]["add_bos"] and hf.bos_token and not text.startswith(hf.bos_token):
        text, tokens, mask = hf.bos_token + text, [hf.bos_token_id, *tokens], [False, *mask]
    if settings["data"]["add_eos"] and hf.eos_token and not text.rstrip().endswith(hf.eos_token):
        text, tokens, mask = text + hf.eos_token, [*tokens, hf.eos_token_id], [*mask, True]
    if not (last and any(mask[1:])):
        raise InputError(
            f"{example.place}: no token of this chat is the assistant's. Check "
            "policy.tokenizer.chat_template, or remove the row."
        )
    return text, np.array(tokens, np.int32), np.array([False, *mask[1:]])  # none predicts the first


# Both give the text, its tokens, and for each token the number of its assistant turn, or 0.


def _as_the_template_marks_it(
    tokenizer: ChatTokenizer, example: Example
) -> tuple[str, list[int], list[int]]:
    arguments = tokenizer.template_arguments(example.tools)
    encoded = tokenizer.hf.apply_chat_template(
        example.messages, return_dict=True, return_assistant_tokens_mask=True, **arguments
    )
    mask = np.array(encoded["assistant_masks"])
    turns = (np.diff(mask, prepend=0) > 0).cumsum() * mask
    text = tokenizer.render(example.messages, example.tools, is_whole=True)
    return text, encoded["input_ids"], turns.tolist()


def _turn_by_turn(tokenizer: ChatTokenizer, example: Example) -> tuple[str, list[int], list[int]]:
    def render(messages: Sequence[Message], is_whole: bool) -> str:
        return tokenizer.render(messages, example.tools, is_whole)

    text, spans = text_and_spans(example.messages, render)
    encoded = tokenizer.hf(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    starts, stops = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
    turns = np.zeros(len(starts), np.int64)
    for number, span in enumerate(spans, 1):
        turns[(stops > span.start) & (starts < span.stop)] = number
    return text, encoded["input_ids"], turns.tolist()


def text_and_spans(messages: Sequence[Message], render: Render) -> tuple[str, list[range]]:
    """A turn's span has its closing, and not its header."""
    text, spans, previous = "", [], 0
    for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
        through = render(messages[: at + 1], True)
        follows_a_prompt = at > 0 and messages[at - 1]["role"] != "assistant"
        if not (follows_a_prompt and through.startswith(before := render(messages[:at], False))):
            stood_in = render([*messages[:at], STAND_IN], True)
            before = commonprefix([through, stood_in])  # noqa: RUF071 (texts, not paths)
        turn = through[len(before) :]
        if through.startswith(text):
            text = through
        else:
            closing = render([*messages[:previous], STAND_IN], True).partition(MARK)[2]
            marked = [*messages[:previous], STAND_IN, *messages[previous + 1 : at + 1]]
            text += _without_overlap(closing, render(marked, True).partition(MARK)[2])
        spans.append(range(len(text) - len(turn), len(text)))
        previous = at
    return text, spans


def _without_overlap(closing: str, rest: str) -> str:
    """What follows a turn, less the part of its closing that the template writes in any case."""
    tails = (closing[start:] for start in range(len(closing) + 1))
    return rest.removeprefix(next(tail for tail in tails if rest.startswith(tail)))
