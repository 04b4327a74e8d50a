"""Write batches of predictions as CSV, xlsx or Parquet."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import polars as pl

from stagewise.cli.workbook import write_xlsx

type Writer = Callable[[IO[bytes], pl.Schema, Iterable[pl.DataFrame]], None]
"""Writes batches, which all have the given schema, to a file."""

# Spreadsheets in East Asian locales also start a formula at the full-width signs.
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER_OR_SIGN = re.compile(r"[-+](?:[.,]?[0-9][0-9.,]*(?:[eE][-+]?[0-9]+)?%?)?")
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]|^$')
_PLAIN_TEXT = r'^\w[^,;"\t\r\n]*$'


def get_writer(path: str | None) -> Writer:
    """Return the writer for the extension of `path`. Any other name, and standard output, get CSV."""
    return find_writer(path or "") or write_csv


def find_writer(path: str) -> Writer | None:
    """Return the writer for the extension of `path`, or None if that is not a table format's."""
    writers: dict[str, Writer] = {
        ".csv": write_csv,
        ".xlsx": write_xlsx,
        ".parquet": write_parquet,
        ".pq": write_parquet,
    }
    return writers.get(Path(path).suffix.lower())


def escape_csv_field(text: str) -> str:
    """Return `text` as a CSV field that a spreadsheet displays and does not evaluate.

    Examples:
        >>> [escape_csv_field(text) for text in ("=1+1", "-1", "a,b")]
        ["'=1+1", '-1', '"a,b"']
    """
    if _FORMULA.match(text) and not _NUMBER_OR_SIGN.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def write_csv(file: IO[bytes], schema: pl.Schema, batches: Iterable[pl.DataFrame]) -> None:
    """Write CSV. The header is written with the first batch, so that invalid input prints nothing."""
    header = ",".join(map(escape_csv_field, schema)) + "\n"
    for batch in batches:
        fields = batch.with_columns(map(_escape_column, batch.select(pl.col(pl.String))))
        file.write((header + fields.write_csv(include_header=False, quote_style="never")).encode())
        file.flush()
        header = ""
    file.write(header.encode())
    file.flush()


def _escape_column(text: pl.Series) -> pl.Series:
    # Most identifiers are unique and need no escape, so only the other values reach Python.
    candidates = text.filter(~text.str.contains(_PLAIN_TEXT)).unique()
    return text.replace({value: escape_csv_field(value) for value in candidates}) if len(candidates) else text


def write_parquet(file: IO[bytes], schema: pl.Schema, batches: Iterable[pl.DataFrame]) -> None:
    """Write Parquet. polars cannot append to it, so batches are spilled to disk to bound memory."""
    with TemporaryDirectory() as spill_directory:
        scans = [pl.LazyFrame(schema=schema)]
        for index, batch in enumerate(batches):
            path = Path(spill_directory, f"{index}.arrow")
            batch.write_ipc(path)
            scans.append(pl.scan_ipc(path, glob=False))
        pl.concat(scans).sink_parquet(file)
