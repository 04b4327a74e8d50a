"""Select the loss that the analysis reports for a model, and evaluate losses on raw scores.

In this module, ``scores`` are raw scores of shape (n_rows, n_scores).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier

from stagewise.distributed.communicator import ParallelContext
from stagewise.model.probabilities import predict_class_indices
from stagewise.objectives.gradients import GradientBuffer
from stagewise.objectives.losses import LOSSES, ExponentialLoss, LogLoss, Loss, SquaredError
from stagewise.runtime.span import Floats

type RowLossFunction = Callable[[Floats, int], NDArray[Any]]
"""Maps the scores after a number of rounds, and that number, to each row's loss, shape (n_rows,)."""


def is_adaboost_classifier(model: Any) -> bool:
    """Return whether ``model`` is a classifier that reweights its rows by the exponential loss."""
    return is_classifier(model) and "vote" in model.history_


def has_custom_loss(model: Any) -> bool:
    """Return whether ``model`` was fitted to a loss object, which the analysis does not evaluate."""
    return hasattr(model, "loss_name_") and model.loss_name_ not in LOSSES


def get_reported_loss(model: Any) -> type[Loss]:
    """Return the registered loss that ``model`` was fitted to, or else the log-loss or the squared error."""
    if is_adaboost_classifier(model):
        return ExponentialLoss
    return LOSSES.get(getattr(model, "loss_name_", ""), LogLoss if is_classifier(model) else SquaredError)


class LossEvaluator:
    """Evaluates a loss for ``model`` on the targets ``y``, with the kernel that training uses."""

    def __init__(self, model: Any, loss_class: type[Loss], y: NDArray[Any], weights: Floats) -> None:
        self._model, self._y = model, y
        parameters = {name: getattr(model, name) for name in ("alpha", "power") if hasattr(model, name)}
        self._loss = loss_class(len(getattr(model, "classes_", ())), **parameters)
        score_count = len(model.ensemble_.baseline)
        self._buffer = GradientBuffer(y, weights, score_count, loss_class.has_hessian, ParallelContext())

    def compute_mean_loss(self, scores: Floats, round_count: int) -> float:
        """Return the weighted mean loss of the ``scores`` after ``round_count`` rounds."""
        if isinstance(self._loss, LogLoss):
            scores = self._model.get_logit_transform(round_count).apply(scores)
        elif isinstance(self._loss, SquaredError):
            scores = self._model.get_prediction_transform().apply(scores)
        self._buffer.scores[:] = scores.T
        return self._loss.compute_gradients(self._buffer)

    def compute_gradient_fractions(self) -> Floats:
        """Return each row's fraction of the weighted absolute gradient in the last `compute_mean_loss`.

        With one score per class, that is the gradient of the true class's score. The fractions correspond
        to AdaBoost's row weights. If every gradient is 0, they are the normalised sample weights.
        """
        gradients = self._buffer.gradients
        sizes = np.abs(gradients[0] if len(gradients) == 1 else gradients[self._y, np.arange(len(self._y))])
        return sizes / total if (total := sizes.sum()) else self._buffer.weights / self._buffer.total_weight

    def compute_row_losses(self, scores: Floats, round_count: int) -> Floats:
        """Return each row's weighted squared, absolute or pinball loss, shape (n_rows,).

        Each of those losses is proportional to its negative gradient times the residual. The weights are
        scaled to a mean of 1.
        """
        mean_loss = self.compute_mean_loss(scores, round_count)
        products = self._buffer.gradients[0] * (self._y - self._buffer.scores[0])
        return products * (mean_loss / (products.mean() or 1.0))


def compute_row_errors(model: Any, y: NDArray[Any], scores: Floats) -> NDArray[Any]:
    """Return whether each row is misclassified, or for multilabel ``y`` its fraction of wrong labels."""
    if y.ndim == 2:
        return ((scores > 0) != y).mean(axis=1)
    return predict_class_indices(scores, len(model.classes_)) != y


def compute_row_log_losses(model: Any, y: NDArray[Any], scores: Floats, round_count: int) -> Floats:
    """Return minus the log-probability that ``model`` gives each row's true class, shape (n_rows,)."""
    return -model.transform_to_probabilities(scores, round_count, log=True)[np.arange(len(y)), y]
