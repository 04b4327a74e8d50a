"""The input `X` in the two forms that weak learners read: as passed, and encoded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from stagewise.data.matrix import Matrix
from stagewise.data.schema import Schema


@dataclass(slots=True)
class FeatureMatrix:
    """`X` as passed (`table`), for scikit-learn learners, and encoded (`matrix`), for built-in ones.

    An array of more than two dimensions cannot be encoded, so both attributes are then that array.
    """

    table: Any
    matrix: Matrix

    @classmethod
    def from_training_data(
        cls, X: Any, passes_raw_input: bool, weights: NDArray[Any] | None = None
    ) -> tuple[Schema, FeatureMatrix]:
        """Return the schema and the features of the training data `X`.

        With `passes_raw_input`, the learners are scikit-learn estimators that read `X` themselves, so it may
        have more than two dimensions and its strings are not parsed. Rows of zero `weights` contribute no
        categories.
        """
        if passes_raw_input and getattr(X, "ndim", 2) > 2:
            return Schema(X.shape[1]), cls(X, X)
        schema, matrix = Schema.infer_and_encode(X, weights, parse_strings=not passes_raw_input)
        return schema, cls(X, matrix)

    @classmethod
    def from_schema(
        cls, X: Any, passes_raw_input: bool, schema: Schema, estimator_name: str
    ) -> FeatureMatrix:
        """Encode validation or prediction data with the training `schema`; see `from_training_data`."""
        X = schema.select_features(X)
        if passes_raw_input and getattr(X, "ndim", 2) > 2:
            return cls(X, X)
        return cls(X, schema.encode(X, estimator_name))

    def append_derived(self, schema: Schema, values: Sequence[NDArray[Any]] | None = None) -> FeatureMatrix:
        """Return these rows with the derived features of `schema`. See `Schema.append_derived`."""
        matrix = schema.append_derived(self.matrix, self.table, values)
        return FeatureMatrix(matrix if self.table is self.matrix else self.table, matrix)

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    def take(self, rows: NDArray[Any]) -> FeatureMatrix:
        """Return the subset that `rows` selects, in both forms."""
        matrix = self.matrix[rows]
        table = matrix if self.table is self.matrix else take_rows(self._get_indexable_table(), rows)
        return FeatureMatrix(table, matrix)

    def _get_indexable_table(self) -> Any:
        """Return `table` as scikit-learn's ensembles pass it on, except that a data frame is kept."""
        if sparse.issparse(self.table):
            return self.table if self.table.format in ("csr", "csc") else self.table.tocsr()
        if isinstance(self.table, np.ndarray) or nw.dependencies.is_into_dataframe(self.table):
            return self.table
        array = np.asarray(self.table)
        return array if array.dtype.kind in "biuf" else np.asarray(self.table, dtype=object)

    def get_estimator_input(self, keep_frame: bool) -> Any:
        """Return the `X` to pass to a scikit-learn learner.

        Unless `keep_frame`, a data frame is replaced by `matrix`, which saves each learner the conversion.
        """
        table = self._get_indexable_table()
        if isinstance(table, np.ndarray):  # the data frame test is slow, and this runs for each term
            return table
        return self.matrix if nw.dependencies.is_into_dataframe(table) and not keep_frame else table


def take_rows(table: Any, rows: NDArray[Any]) -> Any:
    """Return the rows of an array, a sparse matrix or a data frame at the indices `rows`."""
    if nw.dependencies.is_into_dataframe(table):
        return nw.from_native(table, eager_only=True)[rows].to_native()
    return table[rows]
