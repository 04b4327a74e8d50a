"""Reading LIBSVM files."""

import polars as pl
import pytest

from stagewise.tables import TableError, read_batches, read_like, read_training, schema_for


def test_columns_match_by_index_with_fewer_or_more_indices():
    table = read_training(b"# made up\n-1\n+1 1:0.5 3:2 # why\n-1 2:4\n")
    assert table.features.rows() == [(0, 0, 0), (0.5, 0, 2), (0, 4, 0)]
    assert table.labels.to_list() == ["-1", "+1", "-1"]
    assert read_like(b"1 2:7\n", table.schema).features.rows() == [(0, 7, 0)]
    notes = []
    assert pl.concat(list(read_batches(b"3:1 9:5\n", table.schema, notes=notes))).rows() == [(0, 0, 1)]
    assert "index 9" in notes[0]
    assert next(read_batches(b"1 2:7\n", schema_for(None, 3, (), None))).rows() == [(0, 7, 0)]


def test_large_index_adds_only_one_column():
    table = read_training(b"1 2:1 2000000000:3\n0 2:5\n")
    assert table.features.to_dict(as_series=False) == {"index_2": [1, 5], "index_2000000000": [3, 0]}


@pytest.mark.parametrize("text", [b"1,2 1:5 2:1\n1 1:3\n", b"1 1:5 2:1\n1,3 1:3\n"])
def test_libsvm_label_list_is_rejected_unless_labels_are_unused(text):
    with pytest.raises(TableError, match="list of labels"):
        read_training(text)
    assert next(read_batches(text, schema_for(None, 2, (), None))).rows() == [(5, 1), (3, 0)]
