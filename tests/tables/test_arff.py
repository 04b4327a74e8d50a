"""Reading ARFF files."""

from datetime import UTC, datetime

import pytest

from stagewise.tables import TableError, read_training
from tests.tables.writers import ARFF

SECONDS_PER_DAY = 86_400


def test_arff_keeps_its_declared_types():
    table = read_training(ARFF.replace(b"\n", b"\r\n"))
    assert table.features.columns == ["shoe size", "grade", "note", "seen"]
    assert table.features.rows() == [(1.5, "1", "it's", SECONDS_PER_DAY + 60), (None, "2", None, None)]
    assert table.labels.to_list() == ["no, never", "yes"]


@pytest.mark.parametrize("end", ["", "'x}", "x} y"])
def test_long_malformed_nominal_list_raises(end):
    values = "".join(f"v{number}," for number in range(100))
    with pytest.raises(TableError, match='"a" with a malformed list'):
        read_training(f"@relation r\n@attribute a {{{values}{end}\n@data\nv1\n".encode())


def test_arff_values_keep_their_spaces_and_commas_before_a_comment():
    value = "v," * 100 + " z"
    header = f"@relation r\n@attribute 'a' {{ '{value}' }} % one\n@attribute y {{p , \"q r\"}}\n@data\n"
    table = read_training(f"{header}'{value}',p\n'{value}','q r'\n".encode())
    assert (table.features["a"].to_list(), table.labels.to_list()) == ([value] * 2, ["p", "q r"])


def write_arff(kind, *rows):
    return "\n".join(["@relation r", f"@attribute x {kind}", "@attribute y {a b}", "@data", *rows]).encode()


@pytest.mark.parametrize(
    "row",
    ["1.5\ta", "1.5 a", " 1.5 , a ,", "1.5,a % it's {odd}", "'1.5',\"a\"", "{0 1.5,} % one", "{0\t1.5 1 a}"],
)
def test_equivalent_row_syntaxes_give_same_values(row):
    table = read_training(write_arff("numeric [0, 9] % comment", row, "{1 b}", "?,a"))
    assert (table.features["x"].to_list(), table.labels.to_list()) == ([1.5, 0, None], ["a", "b", "a"])


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        ("", "2024-05-26T01:02:03", datetime(2024, 5, 26, 1, 2, 3)),
        ("yy-MM-dd", "24-05-26", datetime(2024, 5, 26)),
        ("dd/MM/yyyy", "01/02/2024", datetime(2024, 2, 1)),
        ("MM/dd/yy", "01/02/99", datetime(1999, 1, 2)),
        ("yyyyMMdd", "20240526", datetime(2024, 5, 26)),
        ("yyyy", "1984", datetime(1984, 1, 1)),
        ("'EEE, d MMM yyyy h:mm a'", "Sun, 26 May 2024 1:30 PM", datetime(2024, 5, 26, 13, 30)),
        ("\"yyyy-MM-dd'T'HH:mmXXX\"", "2024-05-26T10:00+05:30", datetime(2024, 5, 26, 4, 30)),
        ("'yyyy-DDD HH z'", "2024-032 10 GMT+01:00", datetime(2024, 2, 1, 9)),
        ("HH:mm:ss.SSS", "01:00:00.250", datetime(1970, 1, 1, 1, 0, 0, 250_000)),
    ],
)
def test_arff_date_follows_its_declared_format(pattern, text, expected):
    table = read_training(write_arff(f"date {pattern}", f"'{text}',a", "{1 b}", "?,a"))
    assert table.features["x"].to_list() == [expected.replace(tzinfo=UTC).timestamp(), 0, None]


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("date yyyy-MM-dd", "2024-02-30,a", 'Line 5 .* "2024-02-30" .* "yyyy-MM-dd"'),
        ("date YYYY-ww", "2024-02,a", 'unsupported field "YYYY"'),
        ("numeric", "one,a", '"one" for "x", which is not a number'),
        ("numeric", "1,a,{0.5}", "row weight"),
        ("numeric", "{1 a, 0 1}", "increasing indices"),
        ("numeric", "{2 a}", "increasing indices"),
        ("string", "it's,a", "unclosed quote"),
        ("relational", "1,a", 'Line 2 .* "relational"'),
    ],
)
def test_invalid_arff_names_the_cause(kind, row, message):
    with pytest.raises(TableError, match=message):
        read_training(write_arff(kind, row))
