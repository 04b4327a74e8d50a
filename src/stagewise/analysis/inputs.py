"""Encode X both by the user's columns, which explanations refer to, and as the weak learners read it."""

from dataclasses import replace
from typing import Any

from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.matrix import Matrix


def encode_inputs(model: Any, X: Any) -> tuple[Matrix, FeatureMatrix]:
    """Return the user's columns of X with full category codes, and the result of ``encode_features``."""
    source_schema = replace(model.schema_, derived=None)
    sources = FeatureMatrix.from_schema(X, model.passes_raw_input_, source_schema, type(model).__name__)
    return sources.matrix, sources.append_derived(model.schema_)
