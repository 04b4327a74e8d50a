"""Validation of a model's contents. Kernels do no bounds checks, so every stored index is checked here."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from stagewise.data.categories import MAX_CATEGORIES
from stagewise.data.derived import CategoryStatistic
from stagewise.data.schema import Schema
from stagewise.model.intervals import IntervalModel
from stagewise.model.linear import LinearTerm
from stagewise.model.serialization.additive import check_term_tables
from stagewise.model.serialization.container import Arrays, require_valid
from stagewise.model.serialization.ensemble import serialize_ensemble
from stagewise.model.serialization.spec import ARRAY_DTYPES, LINKS, SKLEARN_KIND, TREE_KIND, AlgorithmSpec
from stagewise.model.terms import FittedEstimator, SklearnEstimator
from stagewise.model.tree import FittedTree


def check_ensemble_arrays(
    arrays: Arrays, sklearn_estimators: list[SklearnEstimator], median: bool, schema: Schema
) -> None:
    """Raise `ModelFileError` unless `arrays` describe a valid ensemble over the features of `schema`."""
    for section, dtypes in ARRAY_DTYPES.items():
        length = len(arrays[f"{section}.{next(iter(dtypes))}"])
        for key, dtype in dtypes.items():
            array = arrays[f"{section}.{key}"]
            require_valid(
                array.dtype == dtype and array.shape == (length,),
                f"{section}.{key} must have dtype {dtype} and shape ({length},)",
            )
    for name in ("score.baseline", "term.step", "value.number", "line.centre", "line.slope", "line.level"):
        require_valid(np.isfinite(arrays[name]), f"{name} contains NaN or infinity")
    kinds, term_counts = arrays["term.kind"], arrays["round.n_terms"]
    require_valid(len(term_counts) > 0, "the ensemble has no rounds")
    _check_counts(term_counts, 1, len(kinds), "term")
    kind_counts = [len(arrays["tree.width"]), len(arrays["line.feature"]), len(sklearn_estimators)]
    require_valid(
        np.bincount(kinds, minlength=3).tolist() == kind_counts,
        f"term.kind does not match the numbers of trees, linear terms and other estimators, {kind_counts}",
    )
    _check_trees(arrays, schema)
    _check_linear_terms(arrays, schema)
    widths = np.ones(len(kinds), np.int64)
    widths[kinds == TREE_KIND] = arrays["tree.width"]
    widths[kinds == SKLEARN_KIND] = list(map(_get_output_width, sklearn_estimators))
    _check_terms(arrays, widths)
    if median:
        require_valid(len(arrays["score.baseline"]) == 1, "a median ensemble must have one score")
        require_valid(term_counts == 1, "a median ensemble must have one term per round")
        require_valid(arrays["term.step"] >= 0, "a median ensemble has a negative weight in term.step")


def _get_output_width(estimator: FittedEstimator) -> int:
    """Return the number of values that `estimator` predicts for one row."""
    if isinstance(estimator, FittedTree):
        return estimator.values.shape[1]
    return (
        1
        if isinstance(estimator, LinearTerm) or estimator.output_type == "number"
        else len(estimator.classes)
    )


def _is_in_range(values: NDArray[Any], start: Any, stop: Any) -> NDArray[np.bool_]:
    return (start <= values) & (values < stop)


def _check_counts(counts: NDArray[Any], minimum: int, total: int, noun: str) -> None:
    # Once each count is at most `total`, their sum cannot overflow.
    require_valid(_is_in_range(counts, minimum, total + 1), f"a {noun} count is outside [{minimum}, {total}]")
    require_valid(counts.sum(dtype=np.int64) == total, f"the {noun} counts do not sum to {total}")


def _check_terms(arrays: Arrays, widths: NDArray[Any]) -> None:
    links, columns, score_count = arrays["term.link"], arrays["term.column"], len(arrays["score.baseline"])
    require_valid(links < len(LINKS), "term.link contains an unknown link")
    require_valid(arrays["term.learner"] >= 0, "term.learner contains a negative index")
    has_one_score = (links == LINKS.index("balance")) | ((links != LINKS.index("value")) & (widths == 2))
    is_in_bounds = _is_in_range(columns, 0, score_count - np.where(has_one_score, 1, widths) + 1)
    require_valid((widths > 0) & is_in_bounds, f"term.column is out of range for {score_count} score(s)")


def _check_trees(arrays: Arrays, schema: Schema) -> None:
    sizes, set_counts = arrays["tree.n_nodes"].astype(np.int64), arrays["tree.n_sets"].astype(np.int64)
    features, left, sets = (arrays[f"node.{key}"] for key in ("feature", "left", "category_set"))
    _check_counts(sizes, 1, len(features), "node")
    _check_counts(sizes * arrays["tree.width"], 1, len(arrays["value.number"]), "node value")
    _check_counts(4 * set_counts, 0, len(arrays["set.word"]), "category set word")
    require_valid(_is_in_range(features, -1, schema.n_encoded_features), "node.feature is out of range")
    require_valid((features >= 0) | ((left == 0) & (sets == -1)), "a leaf has children or a category set")
    require_valid(arrays["node.missing_left"] <= 1, "node.missing_left must be 0 or 1")
    for name in ("node.threshold", "node.weight", "node.cover"):
        require_valid(~np.isnan(arrays[name]), f"{name} contains NaN")

    roots, splits = np.cumsum(sizes) - sizes, np.flatnonzero(features >= 0)
    tree_indices = np.repeat(np.arange(len(sizes)), sizes)[splits]
    children = roots[tree_indices] + left[splits]
    require_valid(children > splits, "a child node is not stored after its parent")
    require_valid(left[splits] < sizes[tree_indices] - 1, "a child node is outside its tree")
    parent_counts = np.bincount(np.concatenate([roots, children, children + 1]), minlength=len(features))
    require_valid(parent_counts == 1, "a node has no parent, or several")
    require_valid(
        _is_in_range(sets[splits], -1, set_counts[tree_indices]), "node.category_set is out of range"
    )
    require_valid(np.isin(features[sets >= 0], list(schema.categories)), "a numeric split has a category set")
    if schema.derived is None:  # `Schema.encode` then returns codes that exceed the size of a category set
        require_valid(
            ~np.isin(features[sets >= 0], schema.high_cardinality_columns),
            "a tree splits on a high-cardinality feature, but schema.derived is missing",
        )


def _check_linear_terms(arrays: Arrays, schema: Schema) -> None:
    features, codes = arrays["line.feature"], arrays["line.category"]
    require_valid(_is_in_range(features, 0, schema.n_encoded_features), "line.feature is out of range")
    require_valid(_is_in_range(codes, -1, MAX_CATEGORIES), "line.category is out of range")
    require_valid(
        np.isin(features[codes >= 0], list(schema.categories)), "a numeric feature has line.category"
    )


def build_sklearn_estimator(
    estimator: Any, output_type: Any, classes: Any, keep_frame: Any, min_probability: Any
) -> SklearnEstimator:
    """Validate the decoded fields of one entry of ``foreign_members``, and return them as an object."""
    name, method = type(estimator).__name__, "predict_proba" if output_type == "probabilities" else "predict"
    require_valid(output_type in ("class", "probabilities", "number"), f"{name} has an unknown output type")
    require_valid(hasattr(estimator, method), f"the weak learner {name} has no {method} method")
    require_valid(0 < min_probability <= 1, f"the minimum probability of {name} is outside (0, 1]")
    if type(estimator).__module__.startswith("sklearn."):  # other libraries may set no fitted attributes
        check_is_fitted(estimator, msg="the weak learner %(name)s is not fitted")
    if output_type == "number":
        require_valid(getattr(estimator, "n_outputs_", 1) == 1, f"{name} has several outputs")
    else:
        require_valid(
            classes.ndim == 1 and classes[:-1] < classes[1:], f"the classes of {name} are not sorted"
        )
        seen = getattr(estimator, "classes_", classes)
        require_valid(np.ndim(seen) == 1 and len(seen) > 0, f"{name}.classes_ must be 1-D and non-empty")
        require_valid(np.isin(seen, classes), f"{name}.classes_ contains an unknown class")
    return SklearnEstimator(estimator, output_type, classes, bool(keep_frame), float(min_probability))


def check_model(model: Any, algorithm: AlgorithmSpec | None) -> None:
    """Raise `ModelFileError` unless the history, classes and `algorithm` of `model` match its ensemble."""
    attributes, ensemble = vars(model), model.ensemble_
    require_valid("round" in model.history_, "history_ has no key 'round'")
    for name, values in model.history_.items():
        require_valid(
            isinstance(name, str) and isinstance(values, np.ndarray) and values.shape[:1] == (len(ensemble),),
            f"history_[{name!r}] must be an array with one entry for each of the {len(ensemble)} rounds",
        )
    class_count, score_count = 0, 1
    if is_classifier(model):
        require_valid(
            model.classes_.ndim == 1 and len(model.classes_) > 0, "classes_ must be 1-D and non-empty"
        )
        class_count = len(model.classes_)
        score_count = 1 if class_count == 2 and not attributes.get("is_multilabel_") else class_count
        require_valid(not ensemble.median, "a classifier has a median ensemble")
    else:
        require_valid(
            [term.link == "value" for term in ensemble.terms], "a regressor has a classifier's link"
        )
    require_valid(len(ensemble.baseline) == score_count, f"score.baseline must have length {score_count}")
    if (prior := getattr(attributes.get("calibration_"), "prior", None)) is not None:
        require_valid(prior.shape == (score_count,), f"the calibration prior must have length {score_count}")
    if (interval_model := attributes.get("interval_model_")) is not None:
        _check_interval_model(interval_model, model.schema_)
    if "term_tables_" in attributes:
        check_term_tables(model)
    if algorithm is not None:
        _check_warm_start(model, algorithm, class_count, score_count)


def _check_interval_model(model: IntervalModel, schema: Schema) -> None:
    for values, weights in (model.knots, model.knot_scales), (model.errors, model.weights):
        require_valid(
            values.dtype == weights.dtype == np.float64, "intervals has an array that is not float64"
        )
        require_valid(values.shape == weights.shape == (max(values.size, 1),), "intervals has a wrong shape")
        require_valid(np.isfinite([values, weights]), "intervals contains NaN or infinity")
        require_valid(
            (np.diff(values) >= 0).all() and (weights > 0).all(), "intervals is unsorted or not positive"
        )
    if model.log_scale is not None:
        check_ensemble_arrays(serialize_ensemble(model.log_scale), [], False, schema)
        require_valid(len(model.log_scale.baseline) == 1, "intervals.log_scale must have one score")


def _check_warm_start(model: Any, algorithm: AlgorithmSpec, class_count: int, score_count: int) -> None:
    """Check the terms' shapes, since a warm start passes each term to the algorithm's unchecked kernels."""
    ensemble, history, is_multilabel = model.ensemble_, model.history_, vars(model).get("is_multilabel_")
    require_valid(
        model.output_type_ in algorithm.output_types and ensemble.median == algorithm.median,
        f"{algorithm.name} does not support output type {model.output_type_!r} with median={ensemble.median}",
    )
    schema = model.schema_
    require_valid(not schema.free_text, f"{algorithm.name} does not support schema.free_text")
    require_valid(
        all(
            isinstance(feature, CategoryStatistic) and feature.source in schema.high_cardinality_columns
            for feature in schema.derived or ()
        ),
        f"each derived feature of {algorithm.name} must be a statistic of a high-cardinality feature",
    )
    columns = [0] if algorithm.is_multiclass else list(range(score_count))
    require_valid(
        all([term.column for term in terms] == columns for terms in ensemble.rounds),
        f"each round of {algorithm.name} must have {len(columns)} term(s), in order of term.column",
    )
    if model.output_type_ == "number":
        width = 1
    else:
        width = class_count if algorithm.is_multiclass or (class_count == 1 and not is_multilabel) else 2
    require_valid(
        [_get_output_width(term.member) == width for term in ensemble.terms],
        f"each weak learner must predict {width} value(s) per row",
    )
    target_shape = (score_count,) if is_multilabel else ()
    require_valid(model.target_shape_ == target_shape, f"target_shape must be {target_shape}")
    require_valid([values.dtype.kind in "biuf" for values in history.values()], "history_ is not numeric")
    if hasattr(type(model), "estimator_weights_"):
        require_valid("vote" in history and history["vote"].ndim == 1, "history_ has no 1-D array 'vote'")
