"""The rows of a data set that is built in or on the hub. `files.py` has those of a user's files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from nemo_rl_moe.data.rows import Row, has_column
from nemo_rl_moe.errors import InputError, first_line
from nemo_rl_moe.models.source import hub_failure

_BATCH_ROWS = 4096


@dataclass(frozen=True)
class NamedRows:
    """The rows of a built-in or hub data set, each returned with its place for messages."""

    rows: Any  # a list, or a data set that gives Arrow tables
    name: str

    @classmethod
    def from_the_hub(cls, name: str | None, subset: str | None, split: str) -> "NamedRows":
        """Fetch a data set. Raises InputError with the reason, which the caller completes."""
        import datasets

        try:
            rows = datasets.load_dataset(name, subset, split=split).with_format("arrow")
        except (ValueError, FileNotFoundError) as error:
            raise InputError(first_line(error)) from None
        except Exception as error:  # the library raises many kinds
            raise InputError(hub_failure(error)) from None
        return cls(rows, f"{name} ({split})")

    @property
    def identity(self) -> list[str]:
        """Its name, its length and the files that were fetched for it."""
        fetched = getattr(getattr(self.rows, "info", None), "download_checksums", None) or ()
        return [self.name, str(len(self)), *sorted(fetched)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Row, str]:
        row = self.rows[index]
        if not isinstance(row, dict):
            from nemo_rl_moe.data.arrow_rows import as_rows

            (row,) = as_rows(row)
        return row, f"{self.name}, row {index + 1}"

    def in_order(self, keys: Sequence[str] | None) -> Iterator[tuple[Row, str]]:
        """Yield every row, read in batches. With `keys`, only the columns they name are read."""
        batches: Iterable[list[Row]] = [self.rows]
        if not isinstance(self.rows, list):
            from nemo_rl_moe.data.arrow_rows import as_rows

            table = self.rows
            if keys is not None:
                names = table.column_names
                table = table.select_columns(
                    [name for name in names if any(has_column([name], key) for key in keys)]
                )
            batches = map(as_rows, table.iter(_BATCH_ROWS))
        for number, row in enumerate(chain.from_iterable(batches), 1):
            yield row, f"{self.name}, row {number}"
