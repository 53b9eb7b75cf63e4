"""Copy what user code prints to the driver's standard error, with secrets removed."""

import codecs
import contextlib
import os
from collections.abc import Iterator
from typing import IO

from nemo_rl_moe.redaction import scrub

_READ_BYTES = 1 << 16
_MAX_LINE_CHARACTERS = 1 << 16
# The end of an overlong line waits for the next read, because it may be the start of a secret.
_HELD_CHARACTERS = 1 << 13


def relay(pipe: IO[bytes]) -> None:
    """Copy from `pipe` until all its writers have gone, and then close it."""
    for text in _scrubbed_lines(pipe.fileno()):
        data = text.encode()
        # If standard error is closed, keep reading, so that a `print` neither blocks nor fails.
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(2, data) :]
    pipe.close()


def _scrubbed_lines(descriptor: int) -> Iterator[str]:
    """Yield whole lines, so that a secret that arrives in two reads is still recognised."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
    pending = ""
    while data := os.read(descriptor, _READ_BYTES):
        pending += decoder.decode(data)
        # A progress bar ends its lines with a carriage return.
        if end := max(pending.rfind("\n"), pending.rfind("\r")) + 1:
            yield scrub(pending[:end])
            pending = pending[end:]
        if len(pending) > _MAX_LINE_CHARACTERS:
            pending = scrub(pending)
            yield pending[:-_HELD_CHARACTERS]
            pending = pending[-_HELD_CHARACTERS:]
    if pending := pending + decoder.decode(b"", final=True):
        yield scrub(pending) + "\n"
