"""Note which of a file's rows to render before a run, so that a template refuses none in mid-run.

Rendering every row would take too long. A row is noted if it is the first with some trait that a
chat template may reject.
"""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from nemo_rl_moe.chat.template import REASONING
from nemo_rl_moe.data.rows import Row
from nemo_rl_moe.types import Message

WITH_TOOLS = "a tools column"  # the trait of a row that has tools' schemas
_MAX_TRAITS = 500
_MARKUP = re.compile(r"</think>|<\|\w{1,30}\|>")


class RowTraits:
    """The index of the first row with each trait."""

    def __init__(self) -> None:
        self.first_row_with: dict[Hashable, int] = {}
        self.rows_seen = 0

    def note(
        self, row: Row, chats: Iterable[Sequence[Message]], template_kwargs: Mapping[str, Any]
    ) -> None:
        """Take the file's next row, with the chats and the template's variables that it holds."""
        if len(self.first_row_with) < _MAX_TRAITS:
            traits = [trait for chat in chats for trait in _traits_of(chat)]
            if row.get("tools") or row.get("functions"):
                traits.append(WITH_TOOLS)
            traits += [(name, repr(value)[:80]) for name, value in template_kwargs.items()]
            for trait in traits:
                self.first_row_with.setdefault(trait, self.rows_seen)
        self.rows_seen += 1

    @property
    def rows_to_render(self) -> list[int]:
        return sorted({0, *self.first_row_with.values()})


def _traits_of(chat: Sequence[Message]) -> Iterator[Hashable]:
    """Yield a chat's traits, such as one role after another, or a special token in a text."""
    previous, has_called = None, False
    for message in chat:
        calls, content = min(len(message.get("tool_calls", ())), 3), message["content"]
        parts = bool(content.strip()), REASONING in message, "function_calls" in message
        yield from ((message["role"], token) for token in set(_MARKUP.findall(content)))
        if not all("name" in call["function"] for call in message.get("tool_calls", ())):
            yield "a call without a name"
        yield previous, message["role"], calls, has_called and calls > 0, *parts
        previous, has_called = message["role"], has_called or calls > 0
