"""The graph's inputs, and the operators that encode them as `Schema.encode` and `CategoryMatcher` do."""

import json
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stagewise.data.categories import MAX_CATEGORIES, NUMERIC_CATEGORY, SHARED_CODE, UNSEEN_CODE
from stagewise.data.column_types import BOOLEANS, parse_numeric_markers
from stagewise.data.schema import Schema
from stagewise.model.onnx.derived import add_derived_columns, check_derived_features
from stagewise.model.onnx.graph import Graph, to_tensor

MISSING_CODE = MAX_CATEGORIES
"""In `Features.codes`, the code of a category that `Schema.encode` encodes as NaN."""

_MISSING_FULL_CODE = -1  # replaces `MISSING_CODE` among full codes, where that is a category
_PADDING_TOKEN = "\x01"
_MAX_TOKEN_COUNT = 16


class Features(NamedTuple):
    """The encoded features, as names of graph values."""

    matrix: str  # float64, shape (n_rows, width); a category is its code, or NaN
    width: int
    codes: dict[int, str]  # for each categorical column, integers up to `MISSING_CODE`, shape (n_rows,)


def add_inputs(graph: Graph, schema: Schema) -> Features:
    """Declare and encode the inputs: ``X`` for any numeric features, ``categories`` for any categorical."""
    check_derived_features(schema)
    numeric, categorical = _partition_features(schema)
    matrices = [graph.add_input("X", np.float64, len(numeric))] if numeric else []
    for sentinel in parse_numeric_markers(schema.missing_markers) if numeric else ():
        # NaN equals nothing, so date and time features are left unchanged.
        is_missing = graph.add("Equal", matrices[0], np.where(schema.is_numeric[numeric], sentinel, np.nan))
        matrices[0] = graph.add("Where", is_missing, np.float64(np.nan), matrices[0])
    if not categorical:
        return Features(add_derived_columns(graph, matrices[0], {}, schema), schema.n_encoded_features, {})
    text = graph.add_input("categories", object, len(categorical))
    code_values = np.append(np.arange(MISSING_CODE), np.nan)[:, None]
    codes, full_codes = {}, {}
    for position, j in enumerate(categorical):
        full_codes[j] = _add_category_codes(graph, graph.select_columns(text, position), schema, j)
        limited = graph.add("Min", full_codes[j], np.int64(SHARED_CODE))
        codes[j] = _replace_code(graph, limited, _MISSING_FULL_CODE, np.int64(MISSING_CODE))
        matrices.append(graph.add("Gather", code_values, codes[j]))
    matrix = graph.select_columns(graph.concatenate_columns(matrices), np.argsort(numeric + categorical))
    return Features(add_derived_columns(graph, matrix, full_codes, schema), schema.n_encoded_features, codes)


def get_input_metadata(schema: Schema) -> dict[str, str]:
    """Return the metadata that a server needs to build the inputs. Unnamed features appear as indices."""
    numeric, categorical = _partition_features(schema)
    names = schema.names or range(schema.n_features)
    entries = {
        "columns": list(names),
        "numeric_columns": [names[j] for j in numeric],
        "categorical_columns": [names[j] for j in categorical],
        "numeric_kinds": [schema.get_type(j).kind for j in numeric],
        "categories": [sorted(schema.categories[j]) for j in categorical],
    }
    return {key: json.dumps(value, ensure_ascii=False) for key, value in entries.items()}


def _partition_features(schema: Schema) -> tuple[list[int], list[int]]:
    """Return the indices of the numeric features, and those of the categorical features."""
    return np.flatnonzero(~schema.is_categorical).tolist(), sorted(schema.categories)


def _add_category_codes(graph: Graph, text: str, schema: Schema, index: int) -> str:
    """Return the full codes, shape (n_rows,), of the strings `text` in column `index` of `schema`."""
    exact = (
        dict.fromkeys(["", *schema.get_text_markers(index)], _MISSING_FULL_CODE) | schema.categories[index]
    )
    codes = _add_lookup(graph, text, exact)
    has_unmatched = graph.add("Equal", graph.add("ReduceMax", codes, keepdims=0), np.int64(UNSEEN_CODE))
    codes = graph.add_conditional(
        has_unmatched, lambda body: _add_inexact_matches(body, text, codes, schema, index), codes
    )
    if index in schema.high_cardinality_columns:  # there an unseen category is a rare one, and not missing
        return codes
    return _replace_code(graph, codes, UNSEEN_CODE, np.int64(_MISSING_FULL_CODE))


def _add_inexact_matches(graph: Graph, text: str, codes: str, schema: Schema, index: int) -> str:
    """Fill the unmatched `codes` by normalized text, and then by numeric value."""
    code_by_name, matcher = schema.categories[index], schema.get_matcher(index)
    by_text = {
        unicodedata.normalize(form, key): code_by_name[spelling]
        for key, spelling in matcher.by_text.items()
        for form in ("NFC", "NFD")
    } | dict.fromkeys(["", *schema.get_text_markers(index)], _MISSING_FULL_CODE)
    token_count = min(_MAX_TOKEN_COUNT, 1 + max(len(key.split()) for key in by_text))
    tokens = _add_tokens(graph, text, token_count)
    joined = tokens[0]
    for token in tokens[1:]:
        joined = graph.add("StringConcat", graph.add("StringConcat", joined, _as_strings(" ")), token)
    # A key has at least one padding token, so text with additional words cannot match it.
    keys = {
        " ".join(words + [_PADDING_TOKEN] * (token_count - len(words))): code
        for key, code in by_text.items()
        if len(words := key.split()) < token_count
    }
    codes = _replace_code(graph, codes, UNSEEN_CODE, _add_lookup(graph, joined, keys))
    if not matcher.by_number:
        return codes
    by_number = graph.add(
        "LabelEncoder",
        _add_numeric_value(graph, text, tokens[0]),
        keys_tensor=to_tensor(np.array(list(matcher.by_number), np.float64)),
        values_tensor=to_tensor(
            np.array([code_by_name[name] for name in matcher.by_number.values()], np.int64)
        ),
        default_tensor=to_tensor(np.array([UNSEEN_CODE], np.int64)),
    )
    return _replace_code(graph, codes, UNSEEN_CODE, by_number)


def _add_tokens(graph: Graph, text: str, token_count: int) -> list[str]:
    """Return the first `token_count` words of each string, with `_PADDING_TOKEN` where it has fewer."""
    padded = graph.add("StringConcat", text, _as_strings(f" {_PADDING_TOKEN}" * token_count))
    tokens, _ = graph.add_multi_output("StringSplit", 2, padded, maxsplit=token_count)
    return [graph.select_columns(tokens, position) for position in range(token_count)]


def _add_numeric_value(graph: Graph, text: str, first_token: str) -> str:
    """Return the value of each number or boolean in `text`, and infinity for any other string."""
    is_number = graph.add("RegexFullMatch", text, pattern=f" *(?:{NUMERIC_CATEGORY.pattern}) *")
    digits = graph.add("Where", is_number, first_token, _as_strings("0"))
    value = graph.add("Where", is_number, graph.cast(digits, np.float64), np.float64(np.inf))
    for word, number in BOOLEANS.items():
        is_word = graph.add("RegexFullMatch", text, pattern=f"(?i) *{word} *")
        value = graph.add("Where", is_word, np.float64(number), value)
    return value


def _add_lookup(graph: Graph, text: str, codes: Mapping[str, int]) -> str:
    return graph.add(
        "LabelEncoder",
        text,
        keys_strings=list(codes),
        values_int64s=list(codes.values()),
        default_int64=UNSEEN_CODE,
    )


def _replace_code(graph: Graph, codes: str, code: int, replacement: str | np.int64) -> str:
    return graph.add("Where", graph.add("Equal", codes, np.int64(code)), replacement, codes)


def _as_strings(text: str) -> np.ndarray:
    """Return `text` as a constant. `Graph.add` would treat a plain string as the name of a value."""
    return np.array([text], object)
