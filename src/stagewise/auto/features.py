"""Selection of derived features. Each group is kept only if it lowers a quick model's validation loss."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from stagewise.auto import encoders
from stagewise.auto.candidates import create_probe_config
from stagewise.auto.folds import Fold, FoldRunner, FoldTrainer
from stagewise.boosting.callbacks import TimeLimit
from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.rule import Task
from stagewise.data.derived import KINDS
from stagewise.data.schema import Schema
from stagewise.data.splits import Split
from stagewise.model.probabilities import expand_logits
from stagewise.runtime.span import Floats

_PROBE_ROUNDS = 12, 20, 32, 48, 72, 108, 160
_N_ARITHMETIC_SOURCES, _MAX_ARITHMETIC_FEATURES = 6, 10
_MIN_ARITHMETIC_ROWS = 300
_RANKING_ROUNDS = 25
# A group must lower the loss by this many standard errors. Arithmetic is the least likely to help.
_MIN_Z_SCORE, _MIN_ARITHMETIC_Z_SCORE, _MIN_RETRY_Z_SCORE = 0.0, 1.0, 1.0
_KIND_DESCRIPTIONS = {
    "categories": "target averages or counts for each",
    "calendar": "calendar parts, such as the weekday, of",
    "text": "a score of the words in",
    "arithmetic": "differences, products or ratios of",
}


class _ProbeResult(NamedTuple):
    row_losses: Floats  # of the validation rows of all folds
    gains: Floats  # by encoded column


class FeatureSelector:
    """Chooses the derived features of one fit.

    Parameters
    ----------
    folds : list of Fold
        The validation folds, whose data hold the source columns.
    splits : list of Split
        The folds for cross-fitting target statistics, within each validation fold's training rows.
    """

    def __init__(self, task: Task, folds: list[Fold], splits: list[Split], runner: FoldRunner) -> None:
        self._task, self._folds, self._splits, self._runner = task, folds, splits, runner
        self._data = folds[0].data
        self._all_folds = [*folds, Fold(task.weights, self._data)]
        validations: list[Any] = [fold.validation for fold in folds]
        self._y = np.concatenate([validation.y for validation in validations])
        self._weights = np.concatenate([validation.weights for validation in validations])
        self._selected: list[encoders.Encoder] = []
        self._rejected: list[tuple[encoders.Encoder, int]] = []  # with the number selected at the time
        self._best: _ProbeResult | None = None
        self._fit_encoding = cache(lambda encoder, index: encoder(self._all_folds[index].weights))

    def select_features(
        self, kinds: Collection[str], sources: Sequence[int], time_limit: TimeLimit
    ) -> list[Fold]:
        """Return the validation folds, followed by a fold of all rows, with the selected features appended.

        Calendar and arithmetic features read only the columns ``sources``.
        """
        task, data, schema, matrix = self._task, self._data, self._data.schema, self._data.inputs.matrix
        if not isinstance(matrix, np.ndarray) or not self._splits:
            kinds = ()
        if "categories" in kinds:
            has_slopes = len(sources) == schema.n_features
            self._try_encoder(
                encoders.create_category_encoder(task, data, self._splits, has_slopes), time_limit
            )
        if "calendar" in kinds:
            features = encoders.list_calendar_features(schema, sources)
            self._try_encoder(encoders.create_fixed_encoder(features, matrix), time_limit)
        for source in encoders.find_text_columns(schema) if "text" in kinds else ():
            if not time_limit.has_expired:
                text = schema.read_text(data.inputs.table, [source])[source]
                self._try_encoder(encoders.TextEncoder(task, source, text, self._splits), time_limit)
        numeric = [index for index in sources if schema.is_numeric[index]] if "arithmetic" in kinds else []
        if len(numeric) > 1 and len(task.y) >= _MIN_ARITHMETIC_ROWS and not time_limit.has_expired:
            self._try_arithmetic(numeric, time_limit)
        for encoder, n_selected in list(self._rejected):
            if n_selected < len(self._selected):  # later features may have removed noise that hid its gain
                self._try_encoder(encoder, time_limit, _MIN_RETRY_Z_SCORE)
        return self._encode_folds(self._selected, len(self._all_folds))

    def _try_arithmetic(self, numeric: list[int], time_limit: TimeLimit) -> None:
        """Rank all combinations of the most important columns by their gain on one fold, and try the best."""
        matrix, gains = self._data.inputs.matrix, self._probe_selected(time_limit).gains
        leading = sorted(numeric, key=lambda index: -gains[index])[:_N_ARITHMETIC_SOURCES]
        encoder = encoders.create_fixed_encoder(encoders.list_arithmetic_features(leading), matrix)
        if len(features := encoder(self._task.weights)[0]) > _MAX_ARITHMETIC_FEATURES:
            trainers = self._create_probes([*self._selected, encoder], n_folds=1)
            self._runner.run_jobs([(trainers[0], _RANKING_ROUNDS)], time_limit)
            ranking = np.argsort(
                -_sum_gains(trainers, len(gains) + len(features))[len(gains) :], kind="stable"
            )
            best = [features[index] for index in ranking[:_MAX_ARITHMETIC_FEATURES]]
            encoder = encoders.create_fixed_encoder(best, matrix)
        self._try_encoder(encoder, time_limit, _MIN_ARITHMETIC_Z_SCORE)

    def _try_encoder(
        self, encoder: encoders.Encoder, time_limit: TimeLimit, min_z_score: float = _MIN_Z_SCORE
    ) -> None:
        """Select ``encoder`` if its features lower the validation loss."""
        if time_limit.has_expired or not self._fit_encoding(encoder, 0)[0]:
            return
        previous, result = (
            self._probe_selected(time_limit),
            self._run_probe([*self._selected, encoder], time_limit),
        )
        improvements, weights = previous.row_losses - result.row_losses, self._weights / self._weights.sum()
        mean = weights @ improvements
        if mean > min_z_score * math.sqrt(weights**2 @ (improvements - mean) ** 2):
            self._selected.append(encoder)
            self._best = result
        else:
            self._rejected.append((encoder, len(self._selected)))

    def _probe_selected(self, time_limit: TimeLimit) -> _ProbeResult:
        self._best = self._best or self._run_probe(self._selected, time_limit)
        return self._best

    def _create_probes(self, selected: list[encoders.Encoder], n_folds: int) -> list[FoldTrainer]:
        """Return trainers of the quick model with the ``selected`` features for the first ``n_folds``."""
        folds = self._encode_folds(selected, n_folds)
        config = create_probe_config(self._task, folds[0].data.schema.n_encoded_features)
        config = replace(config, baseline=self._runner.baseline)
        random = np.random.RandomState(0)  # every probe draws the same seeds, which makes them comparable
        return [
            FoldTrainer(config, self._runner.prepare_fold(config, fold), self._task, random) for fold in folds
        ]

    def _run_probe(self, selected: list[encoders.Encoder], time_limit: TimeLimit) -> _ProbeResult:
        """Fit the quick model to each fold with the ``selected`` features, until its loss stops improving."""
        trainers = self._create_probes(selected, len(self._folds))
        best: Any = None
        for n_rounds in _PROBE_ROUNDS:
            self._runner.run_jobs([(trainer, n_rounds) for trainer in trainers], time_limit)
            losses = self._compute_row_losses(np.vstack([trainer.scores for trainer in trainers]))
            has_improved = best is None or self._weights @ losses < 0.997 * self._weights @ best
            best = losses if best is None or self._weights @ losses < self._weights @ best else best
            if not has_improved:
                break
        widths = [feature.width for encoder in selected for feature in self._fit_encoding(encoder, 0)[0]]
        return _ProbeResult(best, _sum_gains(trainers, self._data.schema.n_features + sum(widths)))

    def _compute_row_losses(self, scores: Floats) -> Floats:
        scores = scores + self._runner.baseline
        if not self._task.n_classes:
            return ((scores[:, 0] - self._y) / (np.ptp(self._y) or 1.0)) ** 2
        return -log_softmax(expand_logits(scores, self._task.n_classes), axis=1)[
            np.arange(len(scores)), self._y
        ]

    def _encode_folds(self, selected: list[encoders.Encoder], n_folds: int) -> list[Fold]:
        """Return the first ``n_folds`` folds with the features. Equal features share their bins."""
        folds, shared_data = [], dict[tuple[Any, ...], TrainingData]()
        for index, (weights, _, validation) in enumerate(self._all_folds[:n_folds]):
            encodings = [self._fit_encoding(encoder, index) for encoder in selected]
            features = tuple(feature for encoding in encodings for feature in encoding[0])
            if features not in shared_data:
                schema = replace(self._data.schema, derived=features)
                inputs = self._data.inputs.append_derived(
                    schema, [item for _, values in encodings for item in values]
                )
                datasets = self._data.datasets if inputs.matrix is self._data.inputs.matrix else {}
                shared_data[features] = replace(self._data, schema=schema, inputs=inputs, datasets=datasets)
            data = shared_data[features]
            if validation is not None:
                validation = replace(validation, inputs=validation.inputs.append_derived(data.schema))
            folds.append(Fold(weights, data, validation))
        return folds


def _sum_gains(trainers: list[FoldTrainer], n_columns: int) -> Floats:
    """Return each encoded column's total split gain in the trainers' trees."""
    gains = np.zeros(n_columns + 1)  # leaves add their gain of 0 to the last
    trees: list[Any] = [term.member for trainer in trainers for terms in trainer.rounds for term in terms]
    for tree in trees:
        np.add.at(gains, tree.nodes["feature"], tree.nodes["gain"])
    return gains[:-1]


def describe_derived(schema: Schema) -> str:
    """Return a sentence for ``summary_`` that lists the derived features, after a space; or nothing."""
    names, phrases = schema.get_column_names(), []
    for kind in KINDS:
        features = [feature for feature in schema.derived or () if feature.kind == kind]
        sources = ", ".join(dict.fromkeys(f'"{names[index]}"' for item in features for index in item.sources))
        if kind == "categories":
            sources = ", ".join(dict.fromkeys(f'"{names[feature.source]}"' for feature in features))
        if features:
            phrases.append(f"{_KIND_DESCRIPTIONS[kind]} {sources}")
    return f" Derived {'; '.join(phrases)}." if phrases else ""
