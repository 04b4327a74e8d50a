"""Fuzzes the table readers. Each generated or corrupted file must be read, or raise `TableError`."""

import csv
import gzip
import io
import json
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any
from xml.sax.saxutils import escape

import polars as pl

from fuzz.corruption import corrupt_bytes, corrupt_zip
from fuzz.runner import main
from stagewise.tables import (
    ReadOptions,
    TableError,
    TableSchema,
    read_batches,
    read_like,
    read_training,
    schema_for,
)

Rows = list[list[str]]

EDGE_CASE_TEXTS = [
    *("", " ", "NA", "?", "-", "None", "nan", "inf", "-inf", "1e999", "1e308", "-1e308", "-0", "0", "007"),
    *("1,5", "1.234", "1,234", "$1", "(3)", "7%", "²", "٣", "İ", "年龄", "TRUE", "Yes", "Total", "#", "%"),
    *("9" * 30, "9" * 5000, "2147483647", "4294967296", "1:1", "qid:1", "25:61", "2024-02-30", "01/02/03"),
    *('"', "'", '""', "\\", ",", ";", "\t", "|", "\n", "\n\n", "\r", "\0", "\x1a", "\x1c", "\x85", "\ufeff"),
    *("{", "}", "{}", "*", "^a.*$", "^($", "column_2", "a (2)", "label", "key", "len", "literal", "@data"),
]
TOKENS = [text.encode() for text in EDGE_CASE_TEXTS] + [
    b"\xff",
    b"A1048576",
    b"XFD1",
    b"XFD1048576",
    b"x" * 140_000,
]
VALUE_GENERATORS: list[Callable[[Random, int], Any]] = [
    lambda random, row: random.randrange(3),
    lambda random, row: round(random.gauss(0, 100), 3),
    lambda random, row: random.choice(["yes", "no", "a, b"]),
    lambda random, row: row,
    lambda random, row: f"{random.randrange(99)},{random.randrange(1000)}",
    lambda random, row: f"2024-{random.randint(1, 12):02}-{random.randint(1, 28):02}",
    lambda random, row: f"{random.randint(1, 28)}/{random.randint(1, 12)}/99",
    lambda random, row: f"{random.randrange(24)}:{random.randrange(60):02}",
    lambda random, row: random.choice(["true", "False"]),
    lambda random, row: f"{random.randrange(20):03}",
    lambda random, row: "",
    lambda random, row: random.choice(EDGE_CASE_TEXTS),
]
PARQUET_TYPES = [
    *(pl.Int8, pl.Int64, pl.UInt64, pl.Int128, pl.Float32, pl.Boolean, pl.Date, pl.Time, pl.Duration("ms")),
    *(pl.Datetime("ms"), pl.Datetime("ns", "Asia/Tokyo"), pl.Decimal(38, 2), pl.List(pl.Int64), pl.Null),
]


def generate_rows(random: Random) -> Rows:
    """Return a header and data rows. The last column is usually a valid target."""
    columns = random.choices(VALUE_GENERATORS, k=random.randint(0, 5) or random.randint(0, 2))
    columns.append(random.choice(random.choice([VALUE_GENERATORS, VALUE_GENERATORS[:3]])))
    header = [
        random.choice(EDGE_CASE_TEXTS) if random.random() < 0.1 else name for name in "abcdef"[: len(columns)]
    ]
    row_count = random.choice([0, 1, 2, 3, *[12, 40] * 5, 250])
    return [
        header,
        *([str(generate_value(random, row)) for generate_value in columns] for row in range(row_count)),
    ]


def mutate_rows(rows: Rows, random: Random) -> Rows:
    """Return `rows` with edge-case fields, rows and columns, from which a well-formed file can be written."""
    rows = [list(row) for row in rows]
    for _ in range(random.choice([0, 0, 1, 2, 4])):
        index, column, edge_case = (
            random.randrange(len(rows)),
            random.randrange(6),
            random.choice(EDGE_CASE_TEXTS),
        )
        match random.randrange(8):
            case 0:
                rows.insert(random.choice([0, index, len(rows)]), [edge_case] * column)
            case 1:
                rows = rows[1:] or rows
            case 2:
                rows = [row[:column] + row[column + 1 :] for row in rows]
            case 3:
                for row in rows[random.randrange(3) :]:
                    row[column : column + 1] = [edge_case]
            case 4:
                rows = rows[: column + 1]
            case _:
                rows[index][column : column + 1] = [edge_case]
    return rows


def encode_delimited(rows: Rows, random: Random) -> bytes:
    """Return `rows` as text with a random separator and line ending."""
    text = io.StringIO()
    ending = random.choice(["\n", "\n", "\r\n", "\r"])
    csv.writer(text, delimiter=random.choice(",,,\t\t;| "), lineterminator=ending).writerows(rows)
    return text.getvalue().encode()


def encode_arff(rows: Rows, random: Random) -> bytes:
    """Return `rows` as dense or sparse ARFF, with random attribute types."""
    lines, sparse = ["@relation r"], random.random() < 0.3
    for name, *fields in zip(*rows, strict=False):
        nominal = "{" + ",".join(map(repr, sorted(set(fields)))) + "}"
        kinds = ["numeric", "integer"] if all(map(_is_number, fields)) else ["string", "date"]
        lines.append(f"@attribute {name!r} {random.choice([*kinds, nominal])}")
    lines.append("@data")
    for row in rows[1:]:
        fields = [field if _is_number(field) else repr(field) if field else "?" for field in row]
        pairs = (f"{index} {field}" for index, field in enumerate(fields) if random.random() < 0.9)
        lines.append("{" + ",".join(pairs) + "}" if sparse else ",".join(fields))
    return "\n".join(lines).encode()


def encode_libsvm(rows: Rows, random: Random) -> bytes:
    """Return the numeric fields of `rows` as LIBSVM, with random index spacing."""
    first, step = random.randrange(2), random.choice([1, 1, 1, 7, 10**8])
    lines = (
        row[-1:]
        + [f"{first + index * step}:{field}" for index, field in enumerate(row[:-1]) if _is_number(field)]
        for row in rows[1:]
    )
    return "\n".join(map(" ".join, lines)).encode()


def encode_xlsx(rows: Rows, random: Random) -> bytes:
    """Return `rows` as a minimal workbook, in which some numeric columns have a date or duration format."""
    styles = random.choices([0, 1, 2], [6, 1, 1], k=26)

    def encode_cell(row: int, column: int, text: str) -> str:
        start = f'<c r="{chr(65 + column)}{row}"'
        if _is_number(text):
            return f'{start} s="{styles[column]}"><v>{text}</v></c>'
        return f'{start} t="inlineStr"><is><t>{escape(text)}</t></is></c>' if text else ""

    sheet = ""
    for row_number, row in enumerate(rows, 1):
        cells = "".join(encode_cell(row_number, index, text) for index, text in enumerate(row))
        sheet += f'<row r="{row_number}">{cells}</row>'
    format_relationship = '<Relationships><Relationship Id="s" Type="{}" Target="{}"/></Relationships>'.format
    namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    formats = "".join(f'<xf numFmtId="{code}"/>' for code in (0, 22, 46))
    members = {
        "_rels/.rels": format_relationship(f"{namespace}/officeDocument", "xl/workbook.xml"),
        "xl/workbook.xml": '<workbook><sheets><sheet name="s" r:id="s"/></sheets></workbook>',
        "xl/_rels/workbook.xml.rels": format_relationship(f"{namespace}/worksheet", "worksheets/s.xml"),
        "xl/styles.xml": f"<styleSheet><cellXfs>{formats}</cellXfs></styleSheet>",
        "xl/worksheets/s.xml": f"<worksheet><sheetData>{sheet}</sheetData></worksheet>",
    }
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def encode_parquet(rows: Rows, random: Random) -> bytes:
    """Return `rows` as Parquet, with random column types."""
    columns = {}
    for name, *fields in zip(*rows, strict=False):
        column = pl.Series(fields, dtype=pl.String)
        with suppress(pl.exceptions.PolarsError):
            if not all(map(_is_number, fields)):
                column = column.cast(random.choice([pl.String, pl.String, pl.Categorical, pl.Binary]))
            elif random.random() < 0.5:
                column = column.cast(pl.Float64, strict=False)
            else:
                scaled = column.cast(pl.Float64, strict=False) * random.choice([1, 1, 10**7, 10**16])
                column = scaled.cast(pl.Int64, strict=False).cast(random.choice(PARQUET_TYPES), strict=False)
        columns[name] = column
    file = io.BytesIO()
    pl.DataFrame(columns).write_parquet(file, compression=random.choice(["uncompressed", "zstd"]))
    return file.getvalue()


def _is_number(text: str) -> bool:
    with suppress(ValueError):
        float(text)
        return True
    return False


def write_random_file(rows: Rows, random: Random, path: Path) -> Path:
    """Write `rows` in a random format, sometimes corrupted or gzipped, to `path` plus the format's suffix."""
    writer = random.choice(
        [
            encode_delimited,
            encode_delimited,
            encode_delimited,
            encode_arff,
            encode_libsvm,
            encode_xlsx,
            encode_parquet,
        ]
    )
    data = writer(mutate_rows(rows, random), random)
    if random.random() < 0.3:
        if writer is encode_xlsx and random.random() < 0.8:
            data = corrupt_zip(data, random, lambda _, content: corrupt_bytes(content, random, TOKENS))
        else:
            data = corrupt_bytes(data, random, TOKENS)
    if random.random() < 0.1:
        data = gzip.compress(data, mtime=0)
        data = corrupt_bytes(data, random) if random.random() < 0.3 else data
    path = path.with_suffix(f".{writer.__name__.removeprefix('encode_')}")
    path.write_bytes(data)
    return path


def generate_options(header: list[str], random: Random) -> ReadOptions:
    """Return options in which each field has a small probability of being set."""
    names = [(name,) for name in header]
    choices: dict[str, list[Any]] = {
        "target": header,
        "task": ["classification", "regression"],
        "drop": names,
        "keep": names,
        "text": names,
        "missing": [(text,) for text in EDGE_CASE_TEXTS],
        "encoding": ["cp1252", "utf-16", "utf-8", "latin-1"],
        "separator": list(",;\t |"),
        "header": [True, False],
        "decimal": ["point", "comma"],
        "dates": ["day-first", "month-first"],
        "label_case": ["merge", "keep"],
    }
    return ReadOptions(
        **{name: random.choice(values) for name, values in choices.items() if random.random() < 0.07}
    )


def run_case(random: Random, directory: Path) -> str:
    """Infer a schema from one file, and read that file and another by the schema."""
    rows = generate_rows(random)
    options = generate_options(rows[0], random)
    (directory / "options.txt").write_text(repr(options))
    first, second = (
        write_random_file(rows, random, directory / "first"),
        write_random_file(rows, random, directory / "second"),
    )
    try:
        original_schema, outcome = read_training(first, options).schema, "read"
    except TableError:  # continue as for a model that was fitted in Python
        names = random.choice([None, list("abcde")[: max(1, len(rows[0]) - 1)]])
        classes = random.choice([None, ["0", "1", "2"], ["no", "yes"]])
        original_schema = schema_for(names, max(1, len(rows[0]) - 1), [random.randrange(6)], classes)
        outcome = "rejected"
    schema = TableSchema.from_dict(json.loads(json.dumps(original_schema.to_dict())))
    for path in (first, second):
        with suppress(TableError):
            labelled = read_like(path, schema, options)
            assert labelled.features.shape == (len(labelled.labels), len(schema.features))
        with suppress(TableError):
            for batch in read_batches(path, schema, options):
                assert batch.columns == [column.name for column in schema.features]
    return f"{first.suffix[1:]} {outcome}"


if __name__ == "__main__":
    main(run_case)
