"""The numerical diagnostics of one fitted model on given rows."""

from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.analysis import bounds, replay
from stagewise.analysis.bounds import Bound
from stagewise.analysis.convergence import Verdict, diagnose_convergence
from stagewise.analysis.curves import compute_calibration
from stagewise.analysis.inputs import encode_inputs
from stagewise.analysis.losses import LossEvaluator, get_reported_loss, is_adaboost_classifier
from stagewise.analysis.replay import Columns
from stagewise.analysis.terms import has_term_tables, matches_row_counts
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.labeled_data import LabeledData
from stagewise.estimators import targets
from stagewise.estimators.tasks import Classifier, Regressor
from stagewise.model.probabilities import predict_class_indices
from stagewise.runtime.span import Floats
from stagewise.validation import Constraint, integer_range, real_range


class Diagnostics:
    """A fitted model's errors, bounds, margins and row weights by round.

    The parameters are those of `stagewise.analyze`. Everything is computed from the given rows, which need
    not be the training rows.

    Attributes
    ----------
    rounds : dict of arrays of shape (n_rounds,)
        The per-round metrics, under those of these keys that apply: round, error, edge, alpha, z, z_product,
        edge_bound, loss, train_error, test_error and test_loss.
    trained_on_rows : bool or None
        Whether the rows reproduce the model's ``history_`` (for GAMBoost, its terms' row counts), or None
        if that cannot be determined.

    Examples
    --------
    >>> from stagewise import AdaBoostClassifier
    >>> X, y = [[x] for x in range(10)], [1, 1, 1, -1, -1, -1, 1, 1, 1, -1]
    >>> Diagnostics(AdaBoostClassifier(n_estimators=3).fit(X, y), X, y).rounds["z_product"].round(3)
    array([0.917, 0.752, 0.58 ])
    """

    def __init__(
        self,
        model: Any,
        X: Any,
        y: Any,
        X_test: Any = None,
        y_test: Any = None,
        *,
        sample_weight: Any = None,
        sample_weight_test: Any = None,
        offset: Any = None,
        offset_test: Any = None,
    ) -> None:
        if not isinstance(model, Classifier | Regressor):
            raise TypeError(
                f"model must be a stagewise estimator. Got {type(model).__module__}.{type(model).__name__}. "
                "For a pipeline or a search, pass the fitted estimator inside it and the transformed X."
            )
        ensemble = model.get_ensemble()
        model.check_offset(offset)
        if (X_test is None) != (y_test is None):
            raise ValueError("X_test and y_test must be given together, but one of them is None.")
        if X_test is None and not (sample_weight_test is None and offset_test is None):
            raise ValueError("sample_weight_test and offset_test need X_test and y_test.")
        if X_test is not None and (offset is None) != (offset_test is None):
            raise ValueError("offset and offset_test must be given together, but one of them is None.")
        self.model: Any = model
        self.is_classifier = isinstance(model, Classifier)
        self.is_multilabel = bool(getattr(model, "is_multilabel_", False))
        self.has_terms = has_term_tables(model)
        self.feature_names = model.schema_.get_column_names()
        self.source_matrix, self.inputs = encode_inputs(model, X)
        self.y, rows = self._label_rows(self.inputs, y, sample_weight, "y")
        self.offsets = targets.validate_offset(offset, len(self.y), len(ensemble.baseline))
        rows = replace(rows, offsets=self.offsets)
        self.sample_weights, self._train = rows.all_weights, self._apply_class_weight(self.y, rows)
        self._test: LabeledData | None = None
        if X_test is not None:
            y_test, rows = self._label_rows(
                model.encode_features(X_test), y_test, sample_weight_test, "y_test"
            )
            offsets = targets.validate_offset(offset_test, len(y_test), len(ensemble.baseline), "offset_test")
            rows = replace(rows, offsets=offsets)
            self._test = self._apply_class_weight(y_test, rows)
        self._evaluation_rows = rows  # without class weights
        self.n_train, self.n_test = len(self.y), 0 if self._test is None else len(self._test.y)
        self.error_name = "Error rate" if self.is_classifier else "RMSE"
        self.loss_name = get_reported_loss(model).title

        result = replay.replay_rounds(model, self._train)
        self._mean_weights, self._log_z_product, self._max_margins = result.mean_weights, None, None
        self.trained_on_rows = _matches_history(model.history_, result.history)
        if model.schema_.derived and not self.trained_on_rows:
            self.trained_on_rows = None  # `history_` is of cross-fitted statistics, so no rows reproduce it
        if self.has_terms:
            self.trained_on_rows = matches_row_counts(model, self.inputs.matrix, self._train.all_weights)
        columns = {"round": np.arange(1, len(model) + 1)} | result.columns
        if is_adaboost_classifier(model):
            bound_columns, self._log_z_product = bounds.compute_training_bounds(
                ensemble, result, self.is_multilabel
            )
            columns |= bound_columns
            self._max_margins = bounds.compute_max_margins(ensemble, self.is_multilabel)
        if self._test is not None:
            test_columns = replay.replay_rounds(model, self._test).columns
            columns |= {"test_error": test_columns["train_error"], "test_loss": test_columns["loss"]}
        order = "round error edge alpha z z_product edge_bound loss train_error test_error test_loss"
        self.rounds: Columns = {name: columns[name] for name in order.split() if name in columns}
        self.has_margins = self._max_margins is not None and len(self.model.classes_) > 1

    def _label_rows(
        self, inputs: FeatureMatrix, y: Any, sample_weight: Any, name: str
    ) -> tuple[NDArray[Any], LabeledData]:
        """Return the validated ``y``, and the rows with class indices for a classifier."""
        model = self.model
        if self.is_multilabel:
            y = targets.validate_multilabel_target(y)
        else:
            y = targets.validate_target_column(y, "analyze")
        # Constructing LabeledData checks that X and y have the same length.
        weights = targets.validate_sample_weight(sample_weight, len(y), name.replace("y", "sample_weight"))
        weights = LabeledData(inputs, y, weights).weights
        if not self.is_classifier:
            y = targets.validate_regression_target(y)
            return y, LabeledData(inputs, y, weights)
        if self.is_multilabel:
            if y.shape[1] != len(model.classes_):
                raise ValueError(f"{name} has {y.shape[1]} columns, but the model has {len(model.classes_)}.")
            return y, LabeledData(inputs, y.astype(np.int32), weights)
        class_indices = targets.find_class_indices(y, model.classes_)
        class_weights = model.apply_class_weight(y, weights, training=False)
        if (is_unknown := (class_indices < 0) & (True if class_weights is None else class_weights > 0)).any():
            row = is_unknown.argmax()
            raise ValueError(
                f"{name} holds the label {y.item(row)!r} (in row {row}), which is not in model.classes_. "
                "Correct it or drop the row."
            )
        if (class_indices < 0).any():  # a class weight of 0 excluded that class from training
            weights = np.where(class_indices >= 0, 1.0 if weights is None else weights, 0.0)
        return y, LabeledData(inputs, class_indices.clip(0), weights)

    def _apply_class_weight(self, labels: NDArray[Any], rows: LabeledData) -> LabeledData:
        if not self.is_classifier:
            return rows
        return replace(rows, weights=self.model.apply_class_weight(labels, rows.weights, training=False))

    def _resolve_round_count(self, k: int | None, minimum: int = 1) -> int:
        return len(self.model) if k is None else validate_integer("k", k, minimum, len(self.model))

    def _compute_scores(self, rows: LabeledData, k: int) -> Floats:
        return next(replay.iterate_scores(self.model, rows, [k]))[1]

    def _require_classifier(self, subject: str) -> None:
        if not self.is_classifier:
            raise ValueError(f"{subject} need a classifier, but {type(self.model).__name__} is a regressor.")

    def _get_max_margin(self, k: int) -> float:
        """Return the divisor that normalises the margins after ``k`` rounds."""
        self._require_classifier("Margins")
        if self._max_margins is None or not self.has_margins:
            raise ValueError(
                "Margins need an AdaBoostClassifier of two classes or more whose weak learners are trees or "
                "cast votes, so that the scores are bounded. Use decision_function instead."
            )
        return float(self._max_margins[k - 1]) or 1.0

    def margins(self, k: int | None = None, *, test: bool = False) -> Floats:
        """Return each row's normalised margin after ``k`` rounds, in [-1, 1], shape (n_rows,).

        A negative margin is a misclassification. ``test=True`` selects the test rows.
        """
        k, rows = self._resolve_round_count(k), self._test if test else self._train
        max_margin = self._get_max_margin(k)
        if rows is None:
            raise ValueError("There are no test rows. Pass X_test and y_test.")
        return (bounds.compute_margins(self._compute_scores(rows, k), rows.y) / max_margin).clip(-1, 1)

    def margin_share(self, rho: float, k: int | None = None) -> float:
        """Return the weighted fraction of the rows whose margin after ``k`` rounds is at most ``rho``."""
        is_small = self.margins(k) <= validate_argument("rho", rho, real_range(-1, 1, "[]"))
        return float(np.average(is_small, weights=self._train.weights))

    def margin_bound(self, rho: float, k: int | None = None) -> float | None:
        """Return the upper bound exp(ρ Σα) ∏Z on `margin_share`, or None if its theorem does not apply."""
        k = self._resolve_round_count(k)
        validate_argument("rho", rho, real_range(-1, 1, "[]"))
        if self._log_z_product is None or self.is_multilabel or not self.has_margins:
            return None
        log_bound = rho * self._get_max_margin(k) / 2 + self._log_z_product[k - 1]
        return float(replay.compute_clipped_exp(log_bound))

    def test_bounds(self, rho: float = 0.1, delta: float = 0.05, k: int | None = None) -> list[Bound]:
        """Return those of the margin and VC bounds on the generalisation error that apply after ``k`` rounds.

        Each holds with probability 1 − ``delta``. ``rho`` is the margin bound's threshold.
        """
        k = self._resolve_round_count(k)
        validate_argument("rho", rho, real_range(0, 1, "(]"))
        validate_argument("delta", delta, real_range(0, 1, "()"))
        dimension = bounds.compute_learner_vc_dimension(self.model, self._train) if self.has_margins else None
        if dimension is None:
            return []
        error, fraction = float(self.rounds["train_error"][k - 1]), self.margin_share(rho, k)
        margin_bound = bounds.compute_margin_bound(fraction, rho, dimension, self.n_train, delta)
        vc_bound = bounds.compute_vc_bound(error, k, dimension, self.n_train, delta)
        return [margin_bound] if vc_bound is None else [margin_bound, vc_bound]

    def weights(self, k: int | None = None) -> Floats:
        """Return the row weights after ``k`` rounds, which sum to 1, shape (n_rows,).

        ``k=0`` gives the initial weights. A gradient-based classifier has no row weights, and returns each
        row's fraction of the absolute gradient.
        """
        k, model, rows = self._resolve_round_count(k, 0), self.model, self._train
        if k == 0:
            return replay.normalize_weights(rows)
        if is_adaboost_classifier(model):
            weights, _ = replay.AdaBoostWeights(model, rows).compute_weights(self._compute_scores(rows, k))
            return weights.mean(axis=0)
        if self.is_classifier:
            evaluator = LossEvaluator(model, get_reported_loss(model), rows.y, rows.all_weights)
            evaluator.compute_mean_loss(self._compute_scores(rows, k), k)
            return evaluator.compute_gradient_fractions()
        if not model.ensemble_.median:
            raise ValueError(f"{type(model).__name__} fits residuals, and does not reweight its rows.")
        return next(islice(replay.iterate_r2_rounds(model, rows), k - 1, None))[1]

    def suspects(self, n: int = 10) -> Columns:
        """Return the ``n`` most probable label errors, as the arrays row, label, predicted and suspicion.

        Suspicion is a row's mean weight over the rounds divided by its initial weight. The highest is first.
        For GAMBoost, the final `weights` replace that mean.
        """
        self._require_classifier("Suspected labels")
        assert self._mean_weights is not None
        model, initial_weights = self.model, replay.normalize_weights(self._train)
        candidates = np.flatnonzero(initial_weights)
        weights = self.weights() if self.has_terms else self._mean_weights
        suspicion = weights[candidates] / initial_weights[candidates]
        order = np.argsort(-suspicion, kind="stable")[: validate_integer("n", n, 0)]
        rows = candidates[order]
        scores = self._compute_scores(self._train, len(model))[rows]
        if self.is_multilabel:
            predicted = predict_class_indices(scores, 2).astype(np.int64)
        else:
            predicted = model.classes_.take(predict_class_indices(scores, len(model.classes_)))
        return {"row": rows, "label": self.y[rows], "predicted": predicted, "suspicion": suspicion[order]}

    def reliability(self, n_bins: int = 10) -> Columns:
        """Return the calibration curve, as the arrays predicted, observed and count.

        They hold the mean predicted probability, observed frequency and row count of each non-empty bin, of
        ``n_bins`` equal-width bins. The probability is that of the second of two classes, and otherwise that
        of the predicted class. Test rows are used if there are any, and the means use the sample weights.
        """
        self._require_classifier("Reliability diagrams")
        validate_integer("n_bins", n_bins, 1, 10**6)
        rows, k = self._evaluation_rows, len(self.model)
        probabilities = self.model.transform_to_probabilities(self._compute_scores(rows, k), k)
        if self.is_multilabel:
            predicted, observed = probabilities, rows.y
        elif probabilities.shape[1] == 2:
            predicted, observed = probabilities[:, 1], rows.y
        else:
            predicted, observed = probabilities.max(axis=1), probabilities.argmax(axis=1) == rows.y
        has_weight = rows.all_weights > 0
        predicted, observed = predicted[has_weight].ravel(), observed[has_weight].ravel()
        weights = rows.all_weights[has_weight].repeat(len(predicted) // has_weight.sum())
        bin_indices = np.minimum(predicted * n_bins, n_bins - 1).astype(np.intp)
        return compute_calibration(predicted, observed, weights, bin_indices)

    @cached_property
    def importances(self) -> Floats | None:
        """The model's ``feature_importances_``, or None if its weak learners report none."""
        return getattr(self.model, "feature_importances_", None)

    @cached_property
    def verdict(self) -> Verdict:
        """The convergence status: still improving, levelled off, or overfitting from about some round."""
        if self.has_terms:
            raise ValueError("verdict does not apply: a GAMBoost model has terms instead of rounds.")
        return diagnose_convergence(self.model, self.rounds, self._test, self.trained_on_rows)

    def __repr__(self) -> str:
        final = {name: values[-1] for name, values in self.rounds.items()}
        format_error = "{:.2%}".format if self.is_classifier else "{:.4g}".format
        subset = "given" if self.trained_on_rows is False else "training"
        errors = f"{format_error(final['train_error'])} on {self.n_train:,} {subset} rows"
        if self.n_test:
            errors += f", {format_error(final['test_error'])} on {self.n_test:,} test rows"
        if np.ptp(self._train.all_weights):
            errors += " (weighted)"
        fields = {"Hamming loss" if self.is_multilabel else self.error_name: errors}
        fields[self.loss_name] = f"{final['loss']:.4g}"
        for key, label in ("z_product", "Bound by product of Z"), ("edge_bound", "Bound by edges"):
            if key in final:
                fields[label] = f"{final[key]:.4g}" + " (exceeds 1)" * bool(final[key] > 1)
        if self.has_margins:
            margins = self.margins()
            fields["Margins"] = f"minimum {margins.min():.3f}, median {np.median(margins):.3f}"
        for bound in self.test_bounds():
            fields[f"{bound.name} (test)"] = f"{bound.value:.3g}" + " (exceeds 1)" * bound.exceeds_one
        width, round_count = max(map(len, fields)), len(self.model)
        unit, verdict = ("term", []) if self.has_terms else ("round", [self.verdict.text])
        title = f"{type(self.model).__name__}, {round_count:,} {unit}{'s' * (round_count > 1)}"
        return "\n".join([title, *(f"  {k:<{width}}  {v}" for k, v in fields.items()), *verdict])


def validate_argument(name: str, value: Any, constraint: Constraint) -> Any:
    """Return ``value``, or raise ValueError if it does not satisfy ``constraint``."""
    if not constraint.accepts(value):
        raise ValueError(f"{name} must be {constraint.description}. Got {value!r}.")
    return value


def validate_integer(name: str, value: Any, minimum: int, maximum: float = np.inf) -> int:
    """Return ``value`` as an int, or raise ValueError if it is not an integer in the closed range."""
    return int(validate_argument(name, value, integer_range(minimum, maximum)))


def _matches_history(history: Columns, replayed: Columns) -> bool | None:
    """Return whether the ``replayed`` entries equal those of ``history``, or None if none is comparable."""
    for name, values in replayed.items():
        if name in history and (is_known := ~np.isnan(values)).any():
            recorded, tolerance = history[name][: len(values)], 1e-9 * np.abs(history[name]).max()
            return bool(np.allclose(values[is_known], recorded[is_known], rtol=1e-6, atol=tolerance))
    return None
