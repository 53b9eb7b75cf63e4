"""Read rows from CSV and TSV. Every cell stays a string, stripped of its outer spaces."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from nemo_rl_moe.data.rows import (
    MAX_ROW,
    TOO_LARGE,
    NumberedRow,
    TextFile,
    has_column,
    matching_columns,
    normalised_name,
)
from nemo_rl_moe.errors import InputError

logger = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"
_MOST_LINES_ABOVE_THE_HEADER = 100
_LONGEST_HEADER = 1 << 20
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


def table_rows(
    file: TextFile, columns: Sequence[str], numeric_answer: str | None
) -> Iterator[NumberedRow]:
    """Yield a table's rows. `numeric_answer` is the column that a reward reads as a number."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    skipped, delimiter, header = _header(file, columns)
    width = len(header)
    named = [(at, name) for at, name in enumerate(header) if name]
    plain = delimiter in ("\t", _NO_DELIMITER) and _has_no_quoting(file, skipped, delimiter, width)
    reader = _reader(file, skipped, delimiter, plain)
    quotes, watches_commas = _StrayQuotes(file.name, delimiter, width), delimiter == ";"
    # Spreadsheets separate cells with semicolons where the comma is the decimal mark.
    answers = (
        matching_columns(header, numeric_answer) if numeric_answer and delimiter == ";" else []
    )
    line = skipped + 1  # where the next record starts
    try:
        for raw in reader:
            cells = list(map(str.strip, raw))
            here, line = line, skipped + reader.line_num + 1
            if not plain and (line > here + 1 or len(raw) < width):
                quotes.look_at(raw, here, line - 1)
            if len(cells) != width:
                cells = _padded_to_width(cells, width, f"{file.name}:{here}", delimiter)
            if not any(cells) or (
                cells[0].lstrip("\ufeff") == header[0] and cells[1:] == header[1:]
            ):
                continue  # blank, or the header again where files were joined
            row = {
                name: cells[at] if cells[at][:2] != '="' else _unguarded(cells[at])
                for at, name in named
            }
            for name in answers:
                if _DECIMAL_COMMA.fullmatch(answer := row[name]):
                    raise InputError(
                        f"{file.name}:{here}: the answer {answer} has a comma, which the reward "
                        f"never reads as a decimal mark. Write {answer.replace(',', '.')} for a "
                        f"fraction, {answer.replace(',', '')} for a whole number, or "
                        f"{answer.replace(',', ', ')} for a list."
                    )
            if watches_commas and (odd := next(filter(_DECIMAL_COMMA.fullmatch, cells), None)):
                watches_commas = False
                logger.warning(
                    f"{file.name}:{here}: {odd} is kept as typed. If its comma is a decimal mark, "
                    "save the file with points: the rewards read a comma as a separator."
                )
            yield here, row
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{file.name}:{line}: {TOO_LARGE} A quotation mark may be unpaired."
            ) from None
        raise InputError(
            f"{file.name}:{line}: this row's quotation marks do not pair up ({error}). "
            'Put a cell that holds one inside "...", and double each one within it.'
        ) from None
    quotes.report()


class _StrayQuotes:
    """Detects stray quotation marks that make the CSV reader merge several rows into one cell."""

    def __init__(self, name: str, delimiter: str, width: int) -> None:
        self.name, self.delimiter, self.width = name, delimiter, width
        self.suspect: tuple[int, int] | None = None  # the suspect record's first and last line
        self.is_certain = False
        self.writer_quotes = False

    def look_at(self, cells: list[str], first: int, last: int) -> None:
        """Check a record that spans several lines or has too few cells."""
        if not _merges_rows(cells, self.delimiter, self.width):
            # A multi-line cell that does not look like rows shows that the file uses quoting.
            self.writer_quotes |= last > first
            return
        if self.is_certain or (self.writer_quotes and self.delimiter != "\t"):
            return
        # A real cell's two lines may look like rows by chance, and with one column any line does.
        self.is_certain = self.width > 1 and len(_lines(cells, self.delimiter)) > 2
        if self.is_certain or self.suspect is None:
            self.suspect = first, last

    def report(self) -> None:
        """Refuse the file where rows were surely merged, and warn where they may have been."""
        if self.suspect is None:
            return
        first, last = self.suspect
        message = (
            f"{self.name}:{first}: the quotation mark here joins what follows, up to line {last}, "
            'into one cell. If it is part of the text, put its cell inside "..." and double it.'
        )
        if self.is_certain and not self.writer_quotes:
            raise InputError(f"{message} If that is one cell, save the rows as JSON Lines.")
        logger.warning(message)


def _reader(file: TextFile, skipped: int, delimiter: str, plain: bool = False) -> Any:
    quoting: Any = csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL
    lines = islice(file.lines(), skipped, None)
    return csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )


def _lines(cells: list[str], delimiter: str) -> list[str]:
    return [line for line in delimiter.join(cells).split("\n") if line.strip()]


def _merges_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """Whether each line of a record would be a whole row if its quotation marks were text."""
    lines = _lines(cells, delimiter)
    is_joined = len(lines) > 1 or 0 < len(cells) < width
    return is_joined and {line.count(delimiter) for line in lines} == {width - 1}


def _has_no_quoting(file: TextFile, skipped: int, delimiter: str, width: int) -> bool:
    """Whether the file's quotation marks are plain text, as in many TSV files.

    The sign is that, read as CSV quoting, they fail to pair up or they merge rows.
    """
    reader = _reader(file, skipped, delimiter)
    line = skipped + 1
    first_merge = None
    has_quoted_lines = False
    try:
        for cells in reader:
            here, line = line, skipped + reader.line_num + 1
            if (line > here + 1 or len(cells) < width) and _merges_rows(cells, delimiter, width):
                first_merge = first_merge or here
            elif line > here + 1:
                has_quoted_lines = True
    except csv.Error:
        return True
    if first_merge is None or has_quoted_lines or width == 1:
        return False
    logger.warning(
        f"{file.name}:{first_merge}: quotation marks are read as text, "
        "as the one here would merge whole rows."
    )
    return True


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _header(file: TextFile, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """Find the header's line number, delimiter and cells.

    The header is the line that has the most of `columns`. In a tie, a line with several cells wins
    over a title.
    """
    lines = list(islice(file.lines(), _MOST_LINES_ABOVE_THE_HEADER)) or [""]
    options = [
        (number, delimiter, _split(line[:_LONGEST_HEADER], delimiter))
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
    ]

    def fit(option: tuple[int, str, list[str]]) -> tuple[int, bool]:
        return sum(has_column(option[2], column) for column in columns), sum(
            map(bool, option[2])
        ) > 1

    number, delimiter, header = best = max(options, key=fit)
    if not fit(best)[0] and any(header):
        raise InputError(
            f"{file.name}:{number}: no header names the column {columns[0]}; this line has "
            f"{', '.join(filter(None, header))[:200]}. "
            "Add a header, or set input_key and output_key, or for pairs chosen_key."
        )
    for column in columns:
        if (
            list(map(normalised_name, header)).count(normalised_name(column)) > 1
            and header.count(column) != 1
        ):
            raise InputError(f"{file.name}:{number}: two columns are called {column}. Rename one.")
    return number, delimiter if len(header) > 1 else _NO_DELIMITER, header or [""]


def _padded_to_width(cells: list[str], width: int, place: str, delimiter: str) -> list[str]:
    if any(cells[width:]):
        raise InputError(
            f"{place}: this row has {len(cells)} cells, and the header {width}. "
            f'Put a cell that holds {delimiter!r} inside "...".'
        )
    return [""] * width if cells in (["\x1a"], ["```"]) else (cells + [""] * width)[:width]


def _unguarded(cell: str) -> str:
    """Unwrap ="007", which people write to keep a spreadsheet from dropping the zeros."""
    return cell[2:-1] if re.fullmatch(r'="[^"]*"', cell) else cell
