"""Prediction intervals by locally weighted split conformal prediction (Lei and others 2018)."""

from dataclasses import dataclass

import numpy as np

from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.model.ensemble import Ensemble
from stagewise.runtime.span import Floats


@dataclass(frozen=True)
class IntervalModel:
    """A row's error is modelled as its *scale* times a value drawn from ``errors``.

    Attributes
    ----------
    knots, knot_scales : arrays of shape (n_knots,)
        Ascending predictions, and the mean absolute error at each. Between them it is interpolated.
    log_scale : Ensemble or None
        Predicts, from the features, the logarithm of a factor on that scale. None means a factor of 1.
    errors, weights : arrays of shape (n_validation_rows,)
        The validation rows' residuals over their scales, ascending, and the rows' weights.
    """

    knots: Floats
    knot_scales: Floats
    log_scale: Ensemble | None
    errors: Floats
    weights: Floats

    def compute_bounds(
        self, inputs: FeatureMatrix, predictions: Floats, coverage: float, n_threads: int
    ) -> Floats:
        """Return each row's lower and upper bound, shape (n_rows, 2). Each tail has half of the misses."""
        scales = np.interp(predictions, self.knots, self.knot_scales)
        if self.log_scale is not None:
            scales *= np.exp(self.log_scale.compute_scores(inputs, n_threads)[:, 0].clip(-50, 50))
        # The new row counts as one more row of mean weight, which gives the finite-sample guarantee.
        required = (1 + coverage) / 2 * (self.weights.sum() + self.weights.mean()) * (1 - 1e-12)
        upper, lower = (
            np.searchsorted(weights.cumsum(), required) for weights in (self.weights, self.weights[::-1])
        )
        if max(upper, lower) >= (n_rows := len(self.errors)):
            raise ValueError(
                f"coverage={coverage:g} needs more validation rows than this model's {n_rows:,}, which "
                f"support up to {np.floor((n_rows - 1) / (n_rows + 1) * 1e4) / 1e4:g}. "
                "Lower it, or fit on more rows."
            )
        return predictions[:, None] + scales[:, None] * self.errors[[-1 - lower, upper]]
