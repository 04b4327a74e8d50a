"""Conversion between a `DerivedFeature` and an entry of the stored schema's ``derived``."""

import math
from typing import Any

import numpy as np

from stagewise.data.derived import (
    CALENDAR_PARTS,
    KINDS,
    OPERATORS,
    Arithmetic,
    CalendarPart,
    CategoryStatistic,
    DerivedFeature,
    TextScore,
)
from stagewise.data.schema import Schema
from stagewise.model.serialization.container import require_valid
from stagewise.model.serialization.tables import TableCodec, is_index


def serialize_derived_feature(feature: DerivedFeature, codec: TableCodec) -> dict[str, Any]:
    """Return `feature` as JSON data, with its tables encoded by `codec`."""
    saved: dict[str, Any] = {"kind": feature.kind, "source": int(feature.source)}
    match feature:
        case CalendarPart():
            saved |= {"part": feature.part}
        case Arithmetic():
            saved |= {"operator": feature.operator, "other": int(feature.other)}
        case CategoryStatistic():
            saved |= {
                "statistic": feature.statistic,
                "values": codec.encode(feature.values),
                "multiplier": int(feature.multiplier),
                "center": float(feature.center),
                "scale": float(feature.scale),
            }
        case TextScore():
            saved |= {
                "vocabulary": codec.encode_strings(feature.vocabulary),
                "weights": codec.encode(feature.weights),
            }
    return saved


def deserialize_derived_features(
    entries: Any, schema: Schema, codec: TableCodec
) -> tuple[DerivedFeature, ...]:
    """Validate and rebuild the derived features of the columns of `schema`."""
    require_valid(type(entries) is list, "schema.derived is not a list")
    code_counts = {index: schema.count_codes(index) for index in schema.categories}
    features = []
    for position, saved in enumerate(entries):
        name = f"schema.derived[{position}]"
        feature = _deserialize_feature(saved, name, codec)
        source, *others = feature.sources
        is_categorical = isinstance(feature, CategoryStatistic | TextScore)
        _check_column(source, is_categorical, schema, name)
        for index in others:
            _check_column(index, False, schema, name)
        if isinstance(feature, CategoryStatistic):
            # The highest codes of free text may belong to texts that the schema omits.
            size, expected = len(feature.values), code_counts[source] + 1
            require_valid(
                size >= expected if source in schema.free_text else size == expected,
                f"{name}.values has length {size:,} instead of {expected:,}",
            )
        features.append(feature)
    return tuple(features)


def _check_column(index: Any, is_categorical: bool, schema: Schema, name: str) -> None:
    require_valid(is_index(index, schema.n_features), f"a feature index in {name} is out of range")
    require_valid(
        (index in schema.categories) == is_categorical,
        f"{name} requires feature {index} to be {'categorical' if is_categorical else 'numeric'}",
    )


def _deserialize_feature(saved: dict[str, Any], name: str, codec: TableCodec) -> DerivedFeature:
    """Rebuild the entry `name`, and validate the fields that do not depend on the schema."""
    kind, source = saved["kind"], saved["source"]
    require_valid(kind in KINDS, f"{name} has the unknown kind {kind!r}")
    if kind == CalendarPart.kind:
        require_valid(saved["part"] in CALENDAR_PARTS, f"{name} has the unknown part {saved['part']!r}")
        return CalendarPart(source, saved["part"])
    if kind == Arithmetic.kind:
        operator = saved["operator"]
        require_valid(operator in tuple(OPERATORS), f"{name} has the unknown operator {operator!r}")
        return Arithmetic(source, operator, saved["other"])
    if kind == TextScore.kind:
        vocabulary = codec.decode_strings(saved["vocabulary"], f"{name}.vocabulary")
        weights = codec.decode_array(saved["weights"], f"{name}.weights", np.float64, ndim=2)
        require_valid(
            weights.size > 0 and len(weights) == len(vocabulary),
            f"{name}.weights must be non-empty, with one row for each of the {len(vocabulary):,} terms",
        )
        return TextScore(source, tuple(vocabulary), weights)
    statistic, multiplier, center, scale = (
        saved[key] for key in ("statistic", "multiplier", "center", "scale")
    )
    require_valid(type(statistic) is str, f"{name}.statistic is not text")
    require_valid(type(multiplier) is int and multiplier >= -1, f"{name}.multiplier must be -1 or an index")
    require_valid(
        all(type(value) in (int, float) and math.isfinite(value) for value in (center, scale)) and scale > 0,
        f"{name} must have a finite center, and a finite and positive scale",
    )
    values = codec.decode_array(saved["values"], f"{name}.values", np.float64)
    return CategoryStatistic(source, statistic, values, multiplier, float(center), float(scale))
