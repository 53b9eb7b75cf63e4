"""Guess a completion's next tokens from its prompt and from the rest of its group."""

from collections.abc import Sequence

_MATCHES = (5, 3, 2)  # tokens, in the order of trust


class Drafter:
    """For each short run of tokens, the token that followed it last."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.followers: dict[tuple[int, ...], int] = {}
        for stop in range(len(prompt) + 1):
            self.see(prompt[max(stop - 1 - _MATCHES[0], 0) : stop])

    def see(self, text: Sequence[int]) -> None:
        """Learn its last token."""
        for size in _MATCHES:
            if size < len(text):
                self.followers[tuple(text[-1 - size : -1])] = text[-1]

    def draft(self, text: Sequence[int], most: int) -> list[int]:
        end, drafted = tuple(text[-_MATCHES[0] :]), list[int]()
        while len(drafted) < most:
            runs = ((*end, *drafted)[-size:] for size in _MATCHES)
            if (run := next(filter(self.followers.__contains__, runs), None)) is None:
                break
            drafted.append(self.followers[run])
        return drafted
