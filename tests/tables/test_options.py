"""Validation of `ReadOptions`."""

import re

import pytest

from stagewise.tables import ReadOptions, TableError, read_training


@pytest.mark.parametrize(("name", "character"), [("tab", "\t"), ("\\t", "\t"), ("space", " "), (":", ":")])
def test_read_options_accept_separator_names(name, character):
    text = "x,y\n1.5,a\n2.5,b\n".replace(",", character).encode()
    assert read_training(text, ReadOptions(separator=name)).features["x"].to_list() == [1.5, 2.5]


@pytest.mark.parametrize("options", [{"separator": "||"}, {"decimal": ","}, {"dates": "dmy"}, {"task": "x"}])
def test_invalid_read_option_is_named(options):
    with pytest.raises(TableError, match=re.escape(repr(*options.values()))):
        ReadOptions(**options)
