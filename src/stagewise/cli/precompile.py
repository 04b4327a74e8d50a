"""`stagewise compile`: fill the cache of compiled code ahead of time.

A `Kernel` has one signature, so all of them are enumerated. A `jit` function is specialised for the types of
its arguments, so small fits and predictions call each with every type of input.
"""

import pkgutil
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

import stagewise
from stagewise.cli.console import InputError
from stagewise.data.categories import MAX_CATEGORIES
from stagewise.gam.lookup import compute_table_scores
from stagewise.model.predictor.forest import scalar_fallback
from stagewise.objectives.losses import list_losses
from stagewise.runtime.cache import get_storage_errors
from stagewise.runtime.kernel import link_kernels, list_kernels

_PACKAGES_WITHOUT_KERNELS = ("stagewise.__main__", "stagewise.cli")
_SMALL_ROW_COUNT = 120
_LARGE_ROW_COUNT = 50_000  # enough that bins are found from a sample


def compile_package() -> None:
    """Compile or load all kernels and `jit` functions. Raise if the cache cannot store them."""
    scalar_fallback.disable()
    _import_modules()
    link_kernels(list_kernels())
    _check_storage()
    with warnings.catch_warnings(action="ignore"):
        _run_algorithms()
        _run_category_encoding()
        for X in _generate_matrices():
            _run_matrix_operations(X)
        X = _generate_features(_LARGE_ROW_COUNT)
        stagewise.AdaBoostClassifier(n_estimators=2).fit(X, _make_targets(X, 2))
    link_kernels(list_kernels())  # the variants that the fits created
    _check_storage()


def _check_storage() -> None:
    if errors := get_storage_errors():
        raise InputError(
            f"Cannot store the compiled code: {errors[0]}. Set NUMBA_CACHE_DIR to a writable directory."
        )


def _generate_matrices() -> Iterator[Any]:
    """Yield a small matrix in each format that compiled code reads. Its rows include duplicates."""
    values = _generate_features(_SMALL_ROW_COUNT)
    values[-20:] = values[:20]
    for dtype in (np.float32, np.float64):
        yield from (values.astype(dtype, order=order) for order in ("C", "F"))
        for index_dtype in (np.int32, np.int64):
            matrix = sparse.csr_array(values.astype(dtype))
            matrix.indices = matrix.indices.astype(index_dtype)
            matrix.indptr = matrix.indptr.astype(index_dtype)
            yield matrix


def _import_modules() -> None:
    """Import every module that may define kernels, which registers them."""
    for module in pkgutil.walk_packages(stagewise.__path__, "stagewise."):
        if not module.name.startswith(_PACKAGES_WITHOUT_KERNELS):
            with suppress(ModuleNotFoundError):  # it needs an extra that is not installed
                import_module(module.name)


def _generate_features(row_count: int) -> Any:
    return np.random.default_rng(0).normal(size=(row_count, 3))


def _make_targets(X: Any, class_count: int) -> Any:
    """Return noisy values of the first feature, or for a positive `class_count` their class indices."""
    values = sparse.csr_array(X[:, :1]).toarray()[:, 0].astype(np.float64)
    values += np.sin(100 * values)
    if not class_count:
        return np.abs(values)
    return np.digitize(values, np.quantile(values, np.arange(1, class_count) / class_count))


def _run_algorithms() -> None:
    """Fit every algorithm and option, which also creates the kernel variants of each split criterion."""
    X, tree = _generate_features(_SMALL_ROW_COUNT), stagewise.Tree
    classifier, regressor = stagewise.GradientBoostingClassifier, stagewise.GradientBoostingRegressor
    adaboost = stagewise.AdaBoostClassifier
    classifiers = [
        *(adaboost(tree(max_depth=2, criterion=name)) for name in ("gini", "entropy", "error")),
        *(adaboost(algorithm=name) for name in ("SAMME.R", "gentle", "MH")),
        *(adaboost(resample=resample) for resample in (True, "balanced")),
        *(adaboost(weight_trimming=0.1, trim_by=unit) for unit in ("weight", "rows")),
        *(classifier(method=method, subsample=0.8) for method in ("newton", "gradient")),
        classifier(min_split_gain=0.1, early_stopping=True),
        stagewise.LogitBoostClassifier(),
    ]
    regressors = [
        *(regressor(loss=loss) for loss in list_losses(is_classification=False)),
        regressor(monotonic_cst=[1, 0, 0]),
        *(stagewise.AdaBoostRegressor(learner) for learner in (None, stagewise.Linear())),
        stagewise.L2BoostRegressor(),
    ]
    for model, class_count in (*product(classifiers, (2, 3)), *product(regressors, (0,))):
        y = _make_targets(X, class_count)
        for weights in (1 + X[:, 1] ** 2, None):
            model.set_params(n_estimators=4, random_state=0).fit(X, y, weights)
        _run_predictions(model, X)
        stagewise.analyze(model, X, y)


def _run_category_encoding() -> None:
    """Fit an additive model to a high-cardinality column, which computes its target statistics."""
    values = _generate_features(2 * MAX_CATEGORIES)
    X = np.array([[value, f"category {index}"] for index, value in enumerate(values[:, 0])], object)
    model: Any = stagewise.GAMBoostClassifier(random_state=0).fit(X, _make_targets(values, 2))
    _run_predictions(model, X)
    compute_table_scores(model.term_tables_, model.ensemble_.baseline, model.schema_.encode(X), 1)


def _run_matrix_operations(X: Any) -> None:
    """Call everything that reads `X` in compiled code."""
    models: list[tuple[Any, int]] = [
        (stagewise.AdaBoostClassifier(stagewise.Tree(max_depth=8), early_stopping=True), 3),
        (stagewise.AdaBoostClassifier(stagewise.Tree(max_depth=3), algorithm="SAMME.R"), 3),
        (stagewise.GradientBoostingClassifier(), 2),
        (stagewise.GradientBoostingClassifier(), 3),
        (stagewise.GradientBoostingRegressor(), 0),
        (stagewise.AdaBoostRegressor(), 0),
        (stagewise.L2BoostRegressor(stagewise.Linear()), 0),
    ]
    for model, class_count in models:
        model.set_params(n_estimators=4, random_state=0).fit(X, _make_targets(X, class_count))
        _run_predictions(model, X)
        if isinstance(model, stagewise.GradientBoostingClassifier):
            stagewise.shap_values(model, X)


def _run_predictions(model: Any, X: Any) -> None:
    """Call each prediction method on all rows of `X`, on a few rows and on a single row."""
    few_rows = X[:4] if sparse.issparse(X) else X[:4].copy("K")
    for rows, method in product((X, few_rows, X[:1]), ("predict", "predict_proba", "predict_log_proba")):
        if hasattr(model, method):
            getattr(model, method)(rows)
    list(model.staged_predict(X))
