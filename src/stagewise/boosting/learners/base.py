"""The interface between a boosting algorithm and a weak learner."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stagewise.boosting.problem import Problem
from stagewise.data.dataset import Dataset
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.schema import Schema
from stagewise.distributed.communicator import ParallelContext
from stagewise.model.terms import FittedEstimator, OutputType, Readout
from stagewise.runtime.span import Floats, Ints

type LearnerResult = tuple[FittedEstimator, Readout]


@dataclass(frozen=True)
class TrainingData:
    """The features and sample weights of a fit, its parallel resources, and a cache of binned datasets."""

    inputs: FeatureMatrix
    schema: Schema
    weights: Floats | None  # the sample weights, all positive
    parallel: ParallelContext
    global_row_indices: Ints | None = None  # of this worker's rows, in distributed training
    datasets: dict[int | None, Dataset] = field(default_factory=dict)  # by `max_bins`, for trees to share

    @property
    def is_categorical(self) -> Any:
        """Whether each column of the matrix holds category codes. No derived feature does."""
        return np.pad(
            self.schema.is_categorical, (0, self.schema.n_encoded_features - self.schema.n_features)
        )

    @property
    def total_weight(self) -> float:
        """The sum of the sample weights, or else the number of rows."""
        return len(self.inputs) if self.weights is None else float(self.weights.sum())


class Learner(ABC):
    """A weak learner that has prepared the training data, and can fit many problems on it.

    Attributes
    ----------
    output_type : str
        What its fitted estimators predict: ``"class"``, ``"probabilities"`` or ``"number"``.
    n_seeds : int
        The number of random seeds that it consumes per round.
    selected_index : int
        If there are several weak learners, the index of the one that produced the latest estimator.
    """

    output_type: OutputType
    n_seeds: int
    selected_index = 0

    @abstractmethod
    def fit(self, problem: Problem, seeds: Sequence[int]) -> LearnerResult:
        """Return a fitted estimator and its training predictions, which the next call may overwrite."""

    def begin_round(self, problems: Sequence[Problem]) -> None:  # noqa: B027
        """Receive the next round's ``problems``, ordered by column, to allow fitting them in batches."""

    def fit_candidates(self, problem: Problem, seeds: Sequence[int]) -> Iterator[LearnerResult]:
        """Yield the result of `fit`, followed by any alternatives to try if the algorithm rejects it."""
        yield self.fit(problem, seeds)
