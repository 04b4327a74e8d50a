"""Separator and header detection in ambiguous text."""

import pytest

from stagewise.tables import ReadOptions, read_training


def test_first_row_with_5000_digits_is_not_a_header():
    table = read_training(b"9" * 5000 + b",1,0\n1,2,1\n2,3,0\n3,4,1\n", ReadOptions(drop=("column_1",)))
    assert table.rows_read == 4


@pytest.mark.parametrize(
    "text",
    [
        b'1.5   4\t"a b"\n2.5   9\t"c"\n0.5   7\t"c"\n',
        b'1.5 4\t"a b"\n2.5 9\tc\n0.5 7\tc\n',
        b'u\tv\ty\n1.5\t\t4\t"a b"\n2.5\t9\tc\n0.5\t7\t\tc\n',
        b'u\tv\ty\n1.5\t4\t"a b"\n2.5 9 c\n0.5\t7 c\n',
    ],
)
def test_mixed_spaces_and_tabs_are_one_separator(text):
    table = read_training(text)
    assert (table.features.rows(), table.labels.to_list()) == (
        [(1.5, 4), (2.5, 9), (0.5, 7)],
        ["a b", "c", "c"],
    )


def test_text_field_before_space_separated_numbers_is_split():
    table = read_training(b"red 1.5 2.5\ta\nblue 3.5 1\tb\n" * 2)
    assert table.features.rows() == [("red", 1.5, 2.5), ("blue", 3.5, 1)] * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"net pay\ty\n1 234\ta\n5 678\tb\n", [1234, 5678]),
        (b"Sales in 2024\nhome town\ty\nNew York\ta\nNew York\tb\n", ["New York"] * 2),
    ],
)
def test_spaces_inside_tab_separated_fields_are_kept(text, expected):
    assert read_training(text).features.to_series().to_list() == expected
