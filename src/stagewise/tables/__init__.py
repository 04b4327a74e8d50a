"""Reading files into typed data frames.

A format reader (see `formats`) turns a file into a `RawTable`: named columns of text or numbers. The
format-independent code (see `reading`) infers a `TableSchema` from a training file and applies it to others.
The rules that infer types and parse values are in `stagewise.data`, where estimators use them too.
"""

from stagewise.tables.messages import TableError
from stagewise.tables.options import ReadOptions
from stagewise.tables.reading import RowBatch, Table, read_batches, read_like, read_row_batches, read_training
from stagewise.tables.schema import TableSchema, schema_for

__all__ = [
    "ReadOptions",
    "RowBatch",
    "Table",
    "TableError",
    "TableSchema",
    "read_batches",
    "read_like",
    "read_row_batches",
    "read_training",
    "schema_for",
]
