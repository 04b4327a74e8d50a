"""Builders of in-memory files for the table tests."""

import io
import zipfile
from datetime import date, time
from xml.sax.saxutils import escape

import polars as pl
import pyarrow.parquet as pq

ARFF = b"""% A comment
@RELATION two words
@ATTRIBUTE 'shoe size' INTEGER
@attribute grade {1, 2}
@attribute note string
@attribute seen date "yyyy-MM-dd HH:mm"
@attribute class {'no, never', yes}
@DATA
1.5, 1, 'it\\'s', "1970-01-02 00:01", 'no, never'
% Another
?, 2, ?, ?, yes
"""


def replace_workbook_xml(workbook, old, new):
    """Return `workbook` with `old` replaced by `new` in every archive member."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(workbook)) as source, zipfile.ZipFile(file, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new))
    return file.getvalue()


def write_parquet(**columns):
    file = io.BytesIO()
    pl.DataFrame(columns).write_parquet(file)
    return file.getvalue()


def write_xlsx(**sheets):
    """Return a workbook of `sheets`. As in Excel, a `time` or `date` is a day count with a date format."""

    def encode_cell(reference, value):
        if isinstance(value, str):
            return f'<c r="{reference}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'
        if isinstance(value, date | time):
            days = value.hour / 24 if isinstance(value, time) else (value - date(1899, 12, 30)).days
            return f'<c r="{reference}" s="1"><v>{days}</v></c>'
        return "" if value is None else f'<c r="{reference}"><v>{value}</v></c>'

    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as workbook:
        listing = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
        links = "".join(
            f'<Relationship Id="{name}" Type="x/worksheet" Target="worksheets/{name}.xml"/>'
            for name in sheets
        )
        root = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"
        workbook.writestr(
            "_rels/.rels",
            f'<Relationships><Relationship Id="a" Type="{root}" Target="xl/workbook.xml"/></Relationships>',
        )
        workbook.writestr("xl/workbook.xml", f"<workbook><sheets>{listing}</sheets></workbook>")
        workbook.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        workbook.writestr(
            "xl/styles.xml",
            '<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs></styleSheet>',
        )
        for name, rows in sheets.items():
            data = ""
            for row_number, row in enumerate(rows, 1):
                references = (f"{chr(65 + index)}{row_number}" for index in range(len(row)))
                data += (
                    f'<row r="{row_number}">{"".join(map(encode_cell, references, row, strict=True))}</row>'
                )
            workbook.writestr(
                f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{data}</sheetData></worksheet>"
            )
    return file.getvalue()


def write_arrow(table, **options):
    file = io.BytesIO()
    pq.write_table(table, file, **options)
    return file.getvalue()


SMALL_WORKBOOK = write_xlsx(sheet=[["a", "y"], [date(2024, 1, 1), "p"], [date(2024, 1, 2), "q"]])
