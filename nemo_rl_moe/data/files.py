"""Rows of a JSON Lines file. Only their offsets stay in memory."""

import json
import tempfile
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from nemo_rl_moe.config.catalog import display_name
from nemo_rl_moe.config.text import decode, wide_or_marked_encoding
from nemo_rl_moe.errors import InputError

# Numbers stay as they were typed: an answer of 2.50 is not 2.5.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
_BOM = b"\xef\xbb\xbf"


class JsonLines:
    def __init__(self, path: Path) -> None:
        self.name = display_name(path)
        try:
            self.file = _as_utf8_lines(path)
        except OSError as error:
            raise InputError(f"{self.name} cannot be read: {error.strerror}.") from None
        except UnicodeError:
            raise InputError(f"{self.name} is not a text file. Save it as UTF-8 JSON Lines.") from None
        self.offsets, self.lines = array("q"), array("q")
        offset = 0
        for number, line in enumerate(self.file, 1):
            if line.removeprefix(_BOM).strip(b" \t\r\n\x1a"):
                self.offsets.append(offset)
                self.lines.append(number)
            offset += len(line)

    def __len__(self) -> int:
        return len(self.offsets)

    def place(self, index: int) -> str:
        return f"{self.name}:{self.lines[index]}"

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        self.file.seek(self.offsets[index])
        try:
            row = _DECODER.decode(decode(self.file.readline()))
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "not text"
            raise InputError(
                f"{self.place(index)}: this line is not JSON ({reason}). The file must be JSON Lines: one object on "
                "each line, with no enclosing array and no comments."
            ) from None
        if not isinstance(row, dict):
            raise InputError(
                f'{self.place(index)}: this line is not an object such as {{"input": ..., "output": ...}}.'
            )
        return row

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        return (self[index] for index in range(len(self)))


def _as_utf8_lines(path: Path) -> IO[bytes]:
    """The file itself, or a copy where its encoding or its line ends do not allow splitting bytes at newlines."""
    with path.open("rb") as file:
        head = file.read(1 << 16)
    encoding = wide_or_marked_encoding(head)
    wide = encoding not in (None, "utf-8-sig")
    if not wide and (b"\n" in head or b"\r" not in head):
        return path.open("rb")
    copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the rows do)
    with path.open(encoding=encoding if wide else "latin-1") as text:
        copy.writelines(line.encode("utf-8" if wide else "latin-1") for line in text)
    copy.seek(0)
    return copy
