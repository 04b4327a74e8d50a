"""Selecting the target column, and inferring its task and classes."""

import pytest

from stagewise.tables import ReadOptions, TableError, read_like, read_training


def read_label_table(labels, **options):
    lines = ["x,Outcome", *(f"{i % 5}.5,{label}" for i, label in enumerate(labels))]
    return read_training("\n".join(lines).encode(), ReadOptions(**options))


def test_target_name_is_case_insensitive():
    assert read_label_table("ab", target="OUTCOME").schema.target.column.name == "Outcome"


def test_misspelled_target_error_suggests_a_name():
    with pytest.raises(TableError, match='Did you mean "Outcome"'):
        read_label_table("ab", target="Outcone")


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (["a", "b", "c"], "classification"),
        ([1, 2, 3] * 5, "classification"),
        ([0.5, 1.5] * 5, "classification"),
        ([0.5, 1.5, 2.5] * 5, "regression"),
        (range(100), "regression"),
    ],
)
def test_task_is_inferred_from_target(labels, task):
    assert read_label_table(labels).schema.target.task == task


def test_task_option_overrides_inference():
    assert read_label_table([1, 2, 3] * 5, task="regression").labels.to_list() == [1.0, 2.0, 3.0] * 5


def test_whitespace_around_labels_is_ignored():
    assert read_label_table([" yes", "yes ", "no"]).schema.target.classes == ("no", "yes")


def test_numeric_classes_sort_by_value_and_keep_most_frequent_spelling():
    table = read_label_table(["+1", "+1", "1.0", "10", "2", "-1"], task="classification")
    assert table.schema.target.classes == ("-1", "+1", "2", "10")
    assert table.labels.to_list()[:3] == ["+1"] * 3


def test_boolean_labels_keep_their_spelling():
    assert read_label_table(["True", "False"]).schema.target.classes == ("False", "True")


def test_labels_differing_only_in_case_require_label_case_option():
    labels = ["Yes", "Yes", "yes", "no"]
    with pytest.raises(TableError, match=r'"Yes", "yes".*--label-case'):
        read_label_table(labels)
    assert read_label_table(labels, label_case="merge").labels.to_list() == ["Yes", "Yes", "Yes", "no"]
    assert read_label_table(labels, label_case="keep").labels.to_list() == labels


def test_rows_with_no_label_are_counted_and_reported():
    table = read_label_table(["a", "", "b", "NA"])
    assert (table.rows_read, table.features["x"].to_list()) == (4, [0.5, 2.5])
    assert table.notes == ('Left out 2 rows with no "Outcome" (first: row 3; "NA" read as missing).',)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ("aaa", {}, "nothing to learn"),
        (["", ""], {}, "no values"),
        ([f"name {i}" for i in range(50)], {}, "too many to be classes"),
        ("ab", {"task": "regression"}, '"a" in row 2'),
        ("ab", {"drop": ("outcome",)}, "cannot be dropped"),
        ("ab", {"drop": ("x",)}, "No column is left"),
    ],
)
def test_invalid_target_raises(labels, options, message):
    with pytest.raises(TableError, match=message):
        read_label_table(labels, **options)


@pytest.mark.parametrize("first", [2**53, -(10**17), 2**64, 10**40])
def test_integer_labels_beyond_float_precision_stay_distinct(first):
    labels = [str(first + index % 3) for index in range(12)]
    table = read_label_table(labels)
    assert (table.schema.target.classes, table.labels.to_list()) == (tuple(labels[:3]), labels)
    test = read_like(f"x,Outcome\n1,{first + 1}.0\n1,{first + 3}\n".encode(), table.schema)
    assert test.labels.to_list() == [str(first + 1), str(first + 3)]
