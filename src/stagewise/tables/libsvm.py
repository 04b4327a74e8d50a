"""LIBSVM's sparse text format, parsed by scikit-learn."""

import io
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from stagewise.tables.base import MAX_DENSE_CELLS, MAX_DENSE_COLUMNS, RawTable, TableFile, validate_dense_size
from stagewise.tables.conversion import get_batch_row_count, to_raw_frame
from stagewise.tables.layout import ExpectedLayout
from stagewise.tables.messages import TableError, format_count, quote_value
from stagewise.tables.options import ReadOptions

if TYPE_CHECKING:  # slow to import
    from scipy.sparse import csr_matrix

_COLUMN_NAME = re.compile(r"index_([0-9]{1,10})")


class LibsvmFile(TableFile):
    """A file of `label index:value ...` lines, kept sparse until rows are read. An absent index is zero."""

    def __init__(self, data: bytes, options: ReadOptions, expected: ExpectedLayout | None) -> None:
        stripped = (line.partition(b"#")[0].strip() for line in data.split(b"\n"))
        lines = {line_number: line for line_number, line in enumerate(stripped, 1) if line}
        first_tokens = [line.split(None, 1)[0].decode() for line in lines.values()]
        self._labels = pl.Series([None if ":" in token else token for token in first_tokens], dtype=pl.String)
        self._line_numbers = pl.Series(list(lines), dtype=pl.Int64)
        self.notes = []
        matrix = _parse_matrix(lines)
        used_indices = np.unique(matrix.indices)
        if expected:
            indices = self._match_model_indices(used_indices, expected)
            self.names = [*expected.names, options.target or "label"]
        else:
            indices = self._choose_training_indices(used_indices)
            self.names = [*(f"index_{index}" for index in indices), "label"]
        self._matrix = _select_columns(matrix, indices)

    def _choose_training_indices(self, used_indices: np.ndarray) -> np.ndarray:
        """Return the entire index range if it fits the dense limits, and otherwise `used_indices`."""
        first, last = min(1, int(used_indices[0])), int(used_indices[-1])
        if last < MAX_DENSE_COLUMNS and last * len(self._line_numbers) < MAX_DENSE_CELLS:
            return np.arange(first, last + 1)
        self.notes.append(f"Of the indices up to {last:,}, read only the {len(used_indices):,} that occur.")
        return used_indices

    def _match_model_indices(self, used_indices: np.ndarray, expected: ExpectedLayout) -> np.ndarray:
        """Return the index of each model feature: from its `index_<n>` name, or else by position."""
        matches = [match for name in expected.names if (match := _COLUMN_NAME.fullmatch(name))]
        if len(matches) == len(expected.names):
            indices = np.array([int(match[1]) for match in matches])
        else:
            first = min(1, int(used_indices[0]))
            indices = np.arange(len(expected.names)) + first
            self.notes.append(f"Took index {first} as the model's first column, and the rest in order.")
        if len(extra := np.setdiff1d(used_indices, indices)):
            count = format_count(len(extra), "column")
            self.notes.append(f"Ignored {count} unknown to the model (first: index {extra[0]}).")
        return indices

    def read(self, as_text: Collection[str], unused: Collection[str] = ()) -> RawTable:
        validate_dense_size(*self._matrix.shape)
        label_lists = self._labels.str.contains(",", literal=True).arg_true()
        if len(label_lists) and self.names[-1] not in unused:
            raise TableError(
                f"Row {self._line_numbers[label_lists[0]]} of the LIBSVM file has a list of labels, "
                f"{quote_value(self._labels[label_lists[0]])}. Give each row one label, or fit multilabel "
                "data in Python, from sklearn.datasets.load_svmlight_file(path, multilabel=True)."
            )
        return self._read_rows(slice(None), as_text)

    def read_head(self, as_text: Collection[str], unused: Collection[str]) -> RawTable:
        return self._read_rows(slice(1), as_text)  # the format has only one number style

    def iter_batches(self, as_text: Collection[str], unused: Collection[str]) -> Iterator[RawTable]:
        size = get_batch_row_count(len(self.names))
        for start in range(0, len(self._line_numbers), size):
            yield self._read_rows(slice(start, start + size), as_text)

    def _read_rows(self, rows: slice, as_text: Collection[str]) -> RawTable:
        frame = pl.DataFrame(self._matrix[rows].toarray(order="F"), schema=self.names[:-1], orient="row")
        frame = frame.with_columns(self._labels[rows].alias(self.names[-1]))
        return RawTable(to_raw_frame(frame, as_text), self._line_numbers[rows])


def _parse_matrix(lines: dict[int, bytes]) -> csr_matrix:
    """Parse `lines`, keyed by line number, into a matrix whose column indices are the file's indices.

    The labels are replaced, because the caller reads them as text. An invalid line is located by bisection.
    """
    from sklearn.datasets import load_svmlight_file  # slow to import, and only this format needs it

    def parse_records(records: list[bytes]) -> csr_matrix | Exception:
        try:
            return load_svmlight_file(io.BytesIO(b"\n".join(records)), zero_based=True)[0]
        except (ValueError, OverflowError) as error:
            return error

    rows = [b"0 " + re.sub(rb"^[^\s:]+(\s|$)", b"", line, count=1) for line in lines.values()]
    matrix = parse_records(rows)
    if isinstance(matrix, Exception):
        index = bisect_left(
            range(len(rows)), True, key=lambda last: isinstance(parse_records(rows[: last + 1]), Exception)
        )
        line_number, line = list(lines.items())[index]
        raise TableError(
            f"Row {line_number} of the LIBSVM file, {quote_value(line.decode())}, is not a label and then "
            f"index:value pairs in increasing order ({str(matrix).rstrip('.')}). Correct it or remove it."
        ) from matrix
    if not matrix.nnz:
        raise TableError("The LIBSVM file has no index:value pairs.")
    return matrix


def _select_columns(matrix: csr_matrix, indices: np.ndarray) -> csr_matrix:
    """Return `matrix[:, indices]`, allowing indices beyond its width, and allocating no array that wide."""
    order = np.argsort(indices)
    entries = matrix.tocoo()
    is_selected = np.isin(entries.col, indices)
    new_columns = order[np.searchsorted(indices[order], entries.col[is_selected])]
    return type(matrix)(
        (entries.data[is_selected], (entries.row[is_selected], new_columns)),
        shape=(matrix.shape[0], len(indices)),
    )
