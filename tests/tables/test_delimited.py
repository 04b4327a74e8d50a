"""Reading delimited text in its common dialects, encodings and layouts."""

import gzip
import io
import sys

import pytest

from stagewise.tables import ReadOptions, TableError, read_training

HEADER = ["income", "city", "children", "bought"]
ROWS = [
    ["1200.5", "Oslo", "2", "yes"],
    ["80.25", "New York", "0", "no"],
    ["", "Oslo", "1", "no"],
    ["-3100.75", "Lima", "2", "yes"],
]
VALUES = [(1200.5, "Oslo", 2.0), (80.25, "New York", 0.0), (None, "Oslo", 1.0), (-3100.75, "Lima", 2.0)]
LABELS = ["yes", "no", "no", "yes"]


def format_table(separator=",", field_format="{}", prefix="", suffix=""):
    return "".join(
        prefix + separator.join(map(field_format.format, row)) + suffix + "\n" for row in [HEADER, *ROWS]
    )


CANONICAL_TEXT = format_table()
DECIMAL_COMMA_TEXT = format_table(";").replace(".", ",")
VARIANTS = {
    "canonical": CANONICAL_TEXT,
    "semicolons": format_table(";"),
    "tabs": format_table("\t"),
    "pipes": format_table("|"),
    "aligned with spaces": format_table("   ", '"{}"', prefix=" "),
    "separator line": "sep=;\n" + format_table(";"),
    "decimal commas": DECIMAL_COMMA_TEXT,
    "decimal commas and tabs": format_table("\t").replace(".", ","),
    "thousands points": DECIMAL_COMMA_TEXT.replace("1200", "1.200").replace("3100", "3.100"),
    "thousands commas": CANONICAL_TEXT.replace("1200.5", '"1,200.5"').replace("-3100.75", '"-3,100.75"'),
    "thousands spaces": DECIMAL_COMMA_TEXT.replace("1200", "1\u202f200"),
    "accounting": CANONICAL_TEXT.replace("1200.5", "$1200.5").replace("-3100.75", "($3100.75)"),
    "trailing minus": CANONICAL_TEXT.replace("-3100.75", "3100.75-"),
    "full-width digits": CANONICAL_TEXT.replace("80.25", "\uff18\uff10.25"),
    "byte-order mark": "\ufeff" + CANONICAL_TEXT,
    "windows line ends": CANONICAL_TEXT.replace("\n", "\r\n"),
    "old mac line ends": CANONICAL_TEXT.replace("\n", "\r"),
    "no last line end": CANONICAL_TEXT.rstrip(),
    "title": "Customers, by city\n\n" + CANONICAL_TEXT,
    "padded title": "Customers,,,\n,,,\n" + CANONICAL_TEXT,
    "title of two lines": '"Customers\nof 2024"\n' + CANONICAL_TEXT,
    "comments": "# made by a script, version 2\n# do not edit\n" + CANONICAL_TEXT,
    "commented header": "# " + CANONICAL_TEXT,
    "codes above the header": "X1,X2,X3,Y\n" + CANONICAL_TEXT,
    "units below the header": CANONICAL_TEXT.replace("bought\n", "bought\nEUR,,persons,\n"),
    "total and source": CANONICAL_TEXT + "Total,,5,\n\nSource: a survey\n",
    "blank lines": CANONICAL_TEXT.replace("\n", "\n\n"),
    "blank rows": CANONICAL_TEXT + ",,,\n,,,\n",
    "blank columns": format_table(prefix=",", suffix=",,"),
    "trailing separators below the header": format_table(suffix=",").replace("bought,", "bought"),
    "spaces": format_table(field_format=" {} "),
    "quotes": format_table(field_format='"{}"'),
    "spaces around quotes": format_table(field_format=' "{}" '),
    **{
        f"missing as {word}": CANONICAL_TEXT.replace("\n,", f"\n{word},")
        for word in ["NA", "?", "nan", "-", "#DIV/0!"]
    },
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_variant_gives_same_table_as_canonical_text(text):
    table = read_training(text.encode())
    assert table.features.columns == HEADER[:3]
    assert table.features.rows() == VALUES
    assert table.labels.to_list() == LABELS
    assert (table.rows_read, table.features_read) == (4, 3)


def test_gzip_is_detected_regardless_of_file_name(tmp_path):
    (tmp_path / "data[1]").write_bytes(gzip.compress(CANONICAL_TEXT.encode()))
    assert read_training(tmp_path / "data[1]").features.rows() == VALUES


def test_reads_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CANONICAL_TEXT.encode())))
    assert read_training("-").features.rows() == VALUES


def test_headerless_file_keeps_its_first_row():
    table = read_training(CANONICAL_TEXT.split("\n", 1)[1].encode())
    assert table.features.rows() == VALUES
    assert table.schema.target.column.name == "column_4"
    assert "--header" in table.notes[0]


@pytest.mark.parametrize("header", ["0,1,2", "2019,2020,2021", "a,2020,2021"])
def test_consecutive_integers_are_detected_as_header(header):
    table = read_training(f"{header}\n1.5,7,0\n2.5,3,1\n0.5,4,1\n".encode())
    assert table.features.columns == header.split(",")[:2]


@pytest.mark.parametrize(("header", "rows"), [(True, 2), (False, 3)])
def test_header_option_overrides_detection(header, rows):
    assert read_training(b"5,9\n1,0\n2,1\n", ReadOptions(header=header)).rows_read == rows


def test_text_only_table_has_header_only_if_first_row_is_distinct():
    body = b"sunny,no\nrainy,yes\nsunny,yes\n"
    assert read_training(body).rows_read == read_training(b"sky,play\n" + body).rows_read == 3


def test_row_names_without_header_field_do_not_shift_columns():
    table = read_training(b'"x","y"\n"a",1.5,0\n"b",2.5,1\n')
    assert table.features["x"].to_list() == [1.5, 2.5]


def test_gb18030_requires_encoding_option():
    data = "年龄,结果\n31,是\n45,否\n".encode("gb18030")
    with pytest.raises(TableError, match=r"not UTF-8.*--encoding"):
        read_training(data)
    table = read_training(data, ReadOptions(encoding="gb18030", target="结果"))
    assert (table.features.columns, table.labels.to_list()) == (["年龄"], ["是", "否"])


def test_quote_inside_unquoted_field_does_not_join_rows():
    table = read_training(b'size,n,y\n5" nail,1,a\n6" nail,2,b\n5" nail,3,a\n')
    assert table.features["size"].to_list() == ['5" nail', '6" nail', '5" nail']


def test_short_row_is_padded_and_reported():
    table = read_training(b"y,a,b\n0,1,2\n1,3\n1,5,6\n", ReadOptions(target="y"))
    assert table.features["b"].to_list() == [2, None, 6]
    assert "too few cells (first: row 3)" in table.notes[0]


def test_repeated_names_are_numbered():
    assert read_training(b"a,a,y\n1,2,0\n3,4,1\n").features.columns == ["a", "a (2)"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"a,b\n", "no rows"),
        (b"a\n1\n2\n", "one column.*--separator"),
        (b"a,b,y\n1,x,0\n2,Smith, J,1\n3,x,0\n", "Row 3 has 4 cells"),
        (b'a,b,y\n1,x,0\n2,"x,1\n3,x,0\n', "Row 3 has a quote"),
        (gzip.compress(CANONICAL_TEXT.encode(), mtime=0)[:-9], "damaged"),
        (CANONICAL_TEXT.encode("utf-16"), "--encoding"),
        (CANONICAL_TEXT.encode("utf-16-le"), "--encoding"),
        (b"PK\x03\x04\x14\x00", "spreadsheet"),
    ],
)
def test_invalid_text_error_names_the_cause(data, message):
    with pytest.raises(TableError, match=message):
        read_training(data)
