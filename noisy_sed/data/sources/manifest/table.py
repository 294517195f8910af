"""The table of a manifest, whatever files it was read from."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from noisy_sed.data.sources.manifest.cells import drop_missing_value

_MAX_SAMPLED_ROWS = 1000


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows of text under a header."""

    path: Path  # the file or directory, for messages
    directory: Path  # where relative audio paths start
    header: list[str]
    rows: list[list[str]]  # one cell per column
    lines: list[str]  # of each row, for messages: "3", or "3 of train/metadata.csv"

    def get_column(self, index: int) -> list[str]:
        """Returns the cells of the column `index`."""
        return [row[index] for row in self.rows]

    def sample_rows(self) -> list[list[str]]:
        """Returns evenly spaced rows, enough to tell what a column contains."""
        return self.rows[:: len(self.rows) // _MAX_SAMPLED_ROWS + 1]

    def is_mostly(self, index: int, predicate: Callable[[str], bool]) -> bool:
        """Returns whether most of the sampled, non-missing cells of the column `index` satisfy `predicate`."""
        cells = [row[index] for row in self.sample_rows() if drop_missing_value(row[index])]
        return 2 * sum(map(predicate, cells)) > len(cells)

    def append_column(self, name: str, cells: list[str]) -> Self:
        """Returns a copy with `cells` as a last column, `name`."""
        rows = [[*row, cell] for row, cell in zip(self.rows, cells, strict=True)]
        return dataclasses.replace(self, header=[*self.header, name], rows=rows)

    @classmethod
    def from_records(cls, path: Path, directory: Path, records_by_line: Mapping[str, Mapping[str, str]]) -> Self:
        """Returns a table with a column for every key of the records."""
        header = list(dict.fromkeys(name for record in records_by_line.values() for name in record))
        rows = [[record.get(name, "") for name in header] for record in records_by_line.values()]
        return cls(path, directory, header, rows, list(records_by_line))
