"""Features together with their targets and sample weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.runtime.span import Floats, Ints


@dataclass(frozen=True)
class LabeledData:
    """A set of training, validation or test rows.

    Attributes
    ----------
    inputs : FeatureMatrix
    y : array of shape (n_rows,) or (n_rows, n_labels)
    weights : array of shape (n_rows,) or None
        None if the user gave no sample weights.
    offsets : array of shape (n_rows, n_scores) or None
        What is added to the model's raw scores.
    source_rows : array of shape (n_rows,) or None
        Each row's index in the data that `take` selected it from, originally. None if no rows were selected.
    """

    inputs: FeatureMatrix
    y: NDArray[Any]
    weights: Floats | None
    offsets: Floats | None = None
    source_rows: Ints | None = None

    def __post_init__(self) -> None:
        if len(self.inputs) != len(self.y):
            raise ValueError(
                f"Found input variables with inconsistent numbers of samples: X has {len(self.inputs)} rows "
                f"and y has {len(self.y)}."
            )

    @property
    def all_weights(self) -> Floats:
        """The sample weights, or a read-only view of ones if there are none, shape (n_rows,)."""
        return np.broadcast_to(1.0, len(self.y)) if self.weights is None else self.weights

    def normalize_weights(self) -> Floats:
        """Return the weights scaled to a mean of 1, for estimators whose penalties assume that."""
        weights = self.all_weights / self.all_weights.max()
        return np.maximum(weights / weights.mean(), 1e-200)

    def drop_zero_weights(self) -> LabeledData:
        """Return the rows whose weight is positive."""
        return self if self.weights is None or self.weights.all() else self.take(np.flatnonzero(self.weights))

    def take(self, row_indices: NDArray[Any]) -> LabeledData:
        """Return the rows at ``row_indices``."""
        weights = None if self.weights is None else self.weights[row_indices]
        offsets = None if self.offsets is None else self.offsets[row_indices]
        source_rows = row_indices if self.source_rows is None else self.source_rows[row_indices]
        return LabeledData(self.inputs.take(row_indices), self.y[row_indices], weights, offsets, source_rows)
