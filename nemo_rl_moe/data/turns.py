"""The tokens between an episode's turns. What was sampled is never rendered or tokenised again.

The chat template is given a stand-in for the assistant's text. What it writes after that is the
end of the turn, the observations, and the next turn's header.
"""

import re
from collections.abc import Collection, Sequence

import numpy as np
from tokenizers import Tokenizer

from nemo_rl_moe.data.tokenizer import MARK, STAND_IN, ChatTokenizer, with_text_appended
from nemo_rl_moe.errors import InputError, first_line
from nemo_rl_moe.types import Message, Prompt, Tokens

_NEVER_CUT = 4096  # characters


class TurnEncoder:
    """Each method gives a text and its tokens.

    An observation stays text: where it spells a special token, it is not that token.
    """

    def __init__(self, tokenizer: ChatTokenizer, stop_tokens: Collection[int]) -> None:
        self.tokenizer, self.stop_tokens = tokenizer, stop_tokens
        self.backend = Tokenizer.from_str(tokenizer.hf.backend_tokenizer.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        self.literal = Tokenizer.from_str(self.backend.to_str())
        self.literal.encode_special_tokens = True
        added = self.backend.get_added_tokens_decoder().values()
        self.specials = sorted((each.content for each in added if each.special), key=len)[::-1]
        self.numbers = {text: number for number, text in enumerate(self.specials)}
        self.any_special = re.compile("|".join(map(re.escape, self.specials)) or "(?!)")

    def text_of(self, turn: Tokens) -> str:
        """With its special tokens, but for the one that ends it."""
        kept = turn[:-1] if turn[-1] in self.stop_tokens else turn
        return self.backend.decode(kept.tolist(), skip_special_tokens=False)

    def cut(self, text: str, max_tokens: int) -> str:
        """`text`, or a beginning of it that is by itself longer than `max_tokens`.

        Tokenising takes hundreds of times a text's size in memory, so a huge one is cut first.
        """
        length = max(8 * max_tokens, _NEVER_CUT)
        while length < len(text):
            # The margin is for the tokens at the cut, which the rest of the text might join.
            if len(self.literal.encode(text[:length], add_special_tokens=False)) > max_tokens + 64:
                return text[:length]
            length *= 2
        return text

    def opening(self, prompt: Prompt, observation: str) -> tuple[str, Tokens]:
        """What completes an environment's prompt, whose last user message is still open."""
        if observation and self.tokenizer.template:
            observation = f"\n\n{observation}"
        messages = with_text_appended(prompt.messages, MARK + self._escaped(observation))
        return self._after_the_mark(prompt, messages)

    def between(
        self, prompt: Prompt, turn: Tokens, observations: Sequence[Message]
    ) -> tuple[str, Tokens]:
        """What follows `turn`. The template ends a turn that the model has not ended."""
        history = list(prompt.messages)
        if history[-1]["role"] == "assistant":  # the first turn continued it
            history.pop()
        escaped = [{**each, "content": self._escaped(each["content"])} for each in observations]
        text, tokens = self._after_the_mark(prompt, [*history, STAND_IN, *escaped])
        if turn[-1] in self.stop_tokens:
            first = next((i for i, token in enumerate(tokens) if self._is_visible(token)), None)
            if first is not None and tokens[first] in self.stop_tokens:
                tokens = tokens[first + 1 :]
        return text, tokens

    def require_observations(self, prompt: Prompt, role: str) -> None:
        """Refuse a chat template that would hide observations from the model."""
        observation = {"role": role, "name": "tool", "content": "an observation"}
        text, _ = self.between(prompt, prompt.tokens[:1], [observation])
        if observation["content"] not in text:
            raise InputError(
                f"{prompt.place}: the chat template leaves out a `{role}` message after the "
                "assistant's. Name another in policy.tokenizer.chat_template."
            )

    def _is_visible(self, token: int) -> bool:
        return bool(self.backend.decode([token], skip_special_tokens=False).strip())

    def _escaped(self, text: str) -> str:
        text = text.replace(MARK, "")
        return self.any_special.sub(lambda found: f"{MARK}{self.numbers[found[0]]}{MARK}", text)

    def _after_the_mark(self, prompt: Prompt, messages: list[Message]) -> tuple[str, Tokens]:
        try:
            rendered = self.tokenizer.render(messages, prompt.tools)
        except Exception as error:  # a template can raise anything
            raise InputError(
                f"{prompt.place}: the chat template refused an observation: {first_line(error)}"
            ) from None
        text, tokens = "", []
        for index, piece in enumerate(rendered.split(MARK)[1:]):
            encoder = self.literal if index % 2 else self.backend
            piece = self.specials[int(piece)] if index % 2 else piece
            text += piece
            tokens += encoder.encode(piece, add_special_tokens=False).ids
        return text, np.array(tokens, np.int32)
