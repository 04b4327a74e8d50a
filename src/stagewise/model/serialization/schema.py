"""Conversion between a `Schema` and JSON data, including the migration from format version 1."""

from dataclasses import replace
from typing import Any

import numpy as np

from stagewise.data.categories import MAX_CATEGORIES, UNSEEN_CODE
from stagewise.data.column_types import ColumnType
from stagewise.data.schema import Schema
from stagewise.model.serialization.container import require_valid
from stagewise.model.serialization.derived import deserialize_derived_features, serialize_derived_feature
from stagewise.model.serialization.tables import TableCodec, is_index

_MAX_FEATURES = 1 << 28
_INLINE_TABLES = TableCodec()


def serialize_schema(schema: Schema, codec: TableCodec = _INLINE_TABLES) -> dict[str, Any]:
    """Return `schema` as JSON data of the current format version, with its tables encoded by `codec`."""
    types = schema.types.items()
    saved: dict[str, Any] = {
        "n_features": int(schema.n_features),
        "names": None if schema.names is None else list(map(str, schema.names)),
        "categories": [
            {"feature": index} | _serialize_codes(codes, codec) for index, codes in schema.categories.items()
        ],
        "types": [{"feature": index, "kind": entry.kind, "style": entry.style} for index, entry in types],
        "missing_markers": list(schema.missing_markers),
        "source_columns": list(schema.source_columns),
        "target_name": schema.target_name,
    }
    if schema.derived is not None:
        saved["derived"] = [serialize_derived_feature(feature, codec) for feature in schema.derived]
    if schema.free_text:
        saved["free_text"] = list(map(int, schema.free_text))
    return saved


def _serialize_codes(codes: dict[str, int], codec: TableCodec) -> dict[str, Any]:
    if len(codes) <= MAX_CATEGORIES:
        return {"codes": codes}
    values = np.fromiter(codes.values(), np.uint32, len(codes))
    return {"spellings": codec.encode_strings(codes), "codes": codec.encode(values)}


def deserialize_schema(
    saved: dict[str, Any], table: Any = None, codec: TableCodec = _INLINE_TABLES
) -> Schema:
    """Validate and rebuild a schema of any format version. `table` is the model's ``table_``, or None."""
    schema = _deserialize_features(saved, codec)
    if "types" not in saved:
        return _migrate_version_1(schema, table)
    for key in ("missing_markers", "source_columns"):
        require_valid(type(saved[key]) is list, f"schema.{key} is not a list")
    schema = replace(
        schema,
        types={entry["feature"]: ColumnType(entry["kind"], entry["style"]) for entry in saved["types"]},
        missing_markers=tuple(saved["missing_markers"]),
        source_columns=tuple(saved["source_columns"]),
        target_name=saved["target_name"],
    )
    _check_column_metadata(schema)
    if "derived" not in saved:
        return schema
    return replace(schema, derived=deserialize_derived_features(saved["derived"], schema, codec))


def _deserialize_features(saved: dict[str, Any], codec: TableCodec) -> Schema:
    """Validate and rebuild the feature count, the names, the categories and the free-text indices."""
    count, names = saved["n_features"], saved["names"]
    require_valid(is_index(count, _MAX_FEATURES + 1), f"schema.n_features must be 0 to {_MAX_FEATURES:,}")
    require_valid(
        names is None or (type(names) is list and list(map(type, names)).count(str) == len(names) == count),
        f"schema.names must be a list of {count} strings",
    )
    categories = {entry["feature"]: _deserialize_codes(entry, codec) for entry in saved["categories"]}
    free_text = saved.get("free_text", [])
    require_valid(
        type(free_text) is list and all(type(index) is int and index in categories for index in free_text),
        "schema.free_text must be a list of categorical features",
    )
    for feature, codes in categories.items():
        require_valid(is_index(feature, count), "a feature index in schema.categories is out of range")
        # A warm start allocates an entry for each code, so the file's size must bound the codes.
        stop = UNSEEN_CODE if feature in free_text else min(MAX_CATEGORIES - 1 + len(codes), UNSEEN_CODE)
        is_in_range = all(is_index(code, stop) for code in codes.values())
        require_valid(is_in_range, f"a category code of feature {feature} is out of range")
    return Schema(count, None if names is None else tuple(names), categories, free_text=tuple(free_text))


def _deserialize_codes(entry: dict[str, Any], codec: TableCodec) -> Any:
    if "spellings" not in entry:
        return entry["codes"]
    name = f"schema.categories[feature={entry['feature']}]"
    spellings = codec.decode_strings(entry["spellings"], f"{name}.spellings")
    codes = codec.decode_array(entry["codes"], f"{name}.codes", np.uint32)
    require_valid(len(codes) == len(spellings), f"{name}.codes must have length {len(spellings):,}")
    return dict(zip(spellings, codes.tolist(), strict=True))


def _migrate_version_1(schema: Schema, table: Any) -> Schema:
    """Add the column types, which version 1 has only in `table`. That may be None or arbitrary user data."""
    try:
        migrated = schema.with_file_schema(table["schema"])
        _check_column_metadata(migrated)
    except LookupError, TypeError, ValueError:
        return schema
    return migrated


def _check_column_metadata(schema: Schema) -> None:
    for index, column_type in schema.types.items():
        require_valid(is_index(index, schema.n_features), "a feature index in schema.types is out of range")
        require_valid(column_type.is_valid(), f"feature {index} has an unknown type")
    strings = (*schema.missing_markers, *schema.source_columns, schema.target_name)
    require_valid(
        [type(item) is str for item in strings], "a missing-value marker or column name is not text"
    )
    require_valid(
        not schema.source_columns or (schema.names and set(schema.names) <= set(schema.source_columns)),
        "a feature of the schema is not among its source columns",
    )
