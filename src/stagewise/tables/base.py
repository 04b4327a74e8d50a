"""The interface between the file formats and the format-independent reader."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from stagewise.tables.messages import TableError

MAX_DENSE_COLUMNS = 20_000
MAX_DENSE_CELLS = 100_000_000


@dataclass(frozen=True)
class RawTable:
    """A file's rows, or one batch of them, before type inference.

    Attributes:
        frame: String columns, stripped and null where empty, and Float64 columns of finite numbers.
        row_numbers: The 1-based number of each row, as a spreadsheet would show it, for messages.
        separator: The field separator, which is evidence for the decimal mark.
        footer_row: In the last batch to predict, the row number at which a total or a comment may start.
    """

    frame: pl.DataFrame
    row_numbers: pl.Series
    separator: str = ","
    footer_row: int | None = None

    def filter(self, mask: pl.Series) -> RawTable:
        """Return the rows where `mask` is true."""
        if mask.all():
            return self
        return replace(self, frame=self.frame.filter(mask), row_numbers=self.row_numbers.filter(mask))

    def find_first(self, name: str, mask: pl.Series) -> tuple[str, int]:
        """Return the text and row number of the first field of column `name` where `mask` is true."""
        index = mask.arg_true()[0]
        return str(self.frame[name][index]), self.row_numbers[index]


class TableMetadata:
    """What is known about a table's columns before its rows are read.

    Attributes:
        names: The column names, without the padding columns, which have neither a name nor a value.
        padded_names: The column names including the padding, in formats that have any.
        notes: Messages on what was skipped or assumed so far.
        has_header: Whether `names` come from the file, rather than from the column positions.
        units_row: The non-empty fields of the row that was skipped below the header, if any.
        categorical: The columns that the file itself declares categorical.
        index_names: The columns that hold a pandas index. They are matched by name, never by position.
    """

    names: list[str]
    padded_names: Sequence[str] = ()
    notes: list[str]
    has_header: bool = True
    units_row: tuple[str, ...] = ()
    categorical: Collection[str] = ()
    index_names: Sequence[str] = ()

    def get_positional_names(self) -> list[str]:
        """Return the names to match by position. Without a header, only trailing padding is omitted."""
        if self.has_header or not self.names:
            return [name for name in self.names if name not in self.index_names]
        names = list(self.padded_names or self.names)
        return names[: names.index(self.names[-1]) + 1]


class TableFile(TableMetadata, ABC):
    """An open file whose rows can be read once.

    In every method, the columns in `as_text` keep their original text even if they are numeric, and those in
    `unused` may be omitted.
    """

    @abstractmethod
    def read(self, as_text: Collection[str], unused: Collection[str] = ()) -> RawTable:
        """Return every row that is not blank."""

    @abstractmethod
    def read_head(self, as_text: Collection[str], unused: Collection[str]) -> RawTable:
        """Return the first rows without consuming them. Their count does not depend on the batch size."""

    @abstractmethod
    def iter_batches(self, as_text: Collection[str], unused: Collection[str]) -> Iterator[RawTable]:
        """Yield the rows to predict, including those in which every value is missing."""


def validate_dense_size(row_count: int, column_count: int) -> None:
    """Raise if a sparse file, however small, would expand to a dense table that exceeds the limits."""
    if column_count > MAX_DENSE_COLUMNS or row_count * column_count > MAX_DENSE_CELLS:
        raise TableError(
            f"The file has {row_count:,} rows of {column_count:,} columns, and the limit for this format is "
            f"{MAX_DENSE_COLUMNS:,} columns and {MAX_DENSE_CELLS:,} cells. "
            "Use fewer, or fit a sparse matrix in Python."
        )
