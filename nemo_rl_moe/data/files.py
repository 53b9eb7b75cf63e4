"""The rows of a user's file, whatever its format, read once and kept on disk for random access."""

import codecs
import gzip
import io
import pickle
import tempfile
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

from nemo_rl_moe.config.catalog import display_name
from nemo_rl_moe.config.text import wide_or_marked_encoding
from nemo_rl_moe.data.json_rows import json_rows, looks_like_json
from nemo_rl_moe.data.rows import Numbered, Row, TextFile
from nemo_rl_moe.data.table_rows import table_rows
from nemo_rl_moe.errors import InputError

_BLOCK_ROWS = 64
_STRAY_BYTES = "nemo-rl-moe-cp1252"
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def _as_cp1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error(_STRAY_BYTES, _as_cp1252)


class FileRows:
    """A private copy in blocks, so memory holds one offset a block, and an edit to the file cannot reach a run."""

    def __init__(
        self, path: Path, columns: Sequence[str], check: Callable[[Row, str], object], warn: Callable[[str], None]
    ) -> None:
        """`columns` identify a table's header. `check` gets every row and its place, and may raise."""
        self.name, self.count, self.offsets = display_name(path), 0, array("q")
        self.separator = ":"
        try:
            self.copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the rows do)
            rows = self._read(path, columns, warn)
            while block := list(islice(rows, _BLOCK_ROWS)):
                for number, row in block:
                    check(row, self._place(number))
                self.offsets.append(self.copy.tell())
                pickle.dump(block, self.copy)
                self.count += len(block)
            self.copy.flush()
        except UnicodeError:
            raise InputError(f"{self.name} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.") from None
        except (OSError, EOFError, zlib.error) as error:
            where = f"read, or copied into {tempfile.gettempdir()}"
            raise InputError(f"{self.name} cannot be {where}: {getattr(error, 'strerror', None) or error}.") from None

    def _read(self, path: Path, columns: Sequence[str], warn: Callable[[str], None]) -> Iterator[Numbered]:
        """What a file holds decides its format, not its name."""
        with _unzipped(path) as file:
            head = file.read(1 << 16)
        if head.startswith(b"PAR1"):
            self.separator = ", row "
            return _parquet_rows(path, self.name)
        if head.startswith(_SPREADSHEETS):
            raise InputError(f"{self.name} is a spreadsheet or an archive. Save its rows as CSV.")
        encoding = wide_or_marked_encoding(head) or "utf-8"
        if encoding.startswith("utf-8") and b"\0" in head:
            line = head.count(b"\n", 0, head.index(b"\0")) + 1
            raise InputError(
                f"{self.name}:{line} has a NUL byte, so it is not text. Remove it, or save the rows as CSV."
            )
        if encoding.startswith("utf-8") and (line := _first_line_not_utf8(path)):
            warn(f"{self.name}:{line} is not UTF-8, so it is read as Windows-1252. Check it with `nemo-rl-moe data`.")
        errors = _STRAY_BYTES if encoding.startswith("utf-8") else "strict"
        text = TextFile(self.name, lambda: io.TextIOWrapper(_unzipped(path), encoding, errors), warn)
        return (
            json_rows(text, columns) if looks_like_json(head.decode(encoding, "ignore")) else table_rows(text, columns)
        )

    def _place(self, number: int | str) -> str:
        return f"{self.name}{self.separator if isinstance(number, int) else ', '}{number}"

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Row, str]:
        self.copy.seek(self.offsets[index // _BLOCK_ROWS])
        number, row = pickle.load(self.copy)[index % _BLOCK_ROWS]
        return row, self._place(number)


def _unzipped(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def _first_line_not_utf8(path: Path) -> int | None:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    file: IO[bytes]
    with _unzipped(path) as file:
        try:
            while chunk := file.read(1 << 20):
                line += decoder.decode(chunk).count("\n")
        except UnicodeDecodeError as error:
            return line + error.object.count(b"\n", 0, error.start)
    return None


def _parquet_rows(path: Path, name: str) -> Iterator[Numbered]:
    import pyarrow
    import pyarrow.parquet

    try:
        # The buffer keeps a large row group from being read whole.
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(2048, use_threads=False) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if any(value is not None and value != "" for value in row.values()):
                    yield number, row
    except pyarrow.ArrowException as error:
        raise InputError(f"{name} is not a whole Parquet file ({error}). Write or fetch it again.") from None
