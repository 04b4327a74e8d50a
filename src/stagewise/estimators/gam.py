"""GAMBoost: additive models that people can read, with one term for each feature and a few pairs."""

from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.utils import check_random_state

from stagewise.auto.folds import choose_pool_size
from stagewise.boosting.category_encoding import N_ENCODING_FOLDS, CategoryEncoder
from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.learners.tree import Tree
from stagewise.boosting.rule import Task
from stagewise.data.derived import CategoryStatistic
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.schema import Schema
from stagewise.data.splits import RowSplitter, Split
from stagewise.distributed.communicator import start_parallel_context
from stagewise.estimators.callbacks import CALLBACK_STOP_REASON, start_reporter, tear_down_callbacks
from stagewise.estimators.constraints import parse_monotonic_constraints
from stagewise.estimators.fit_data import FitArguments, check_group_splits, encode_groups
from stagewise.estimators.fitted import EnsembleEstimator
from stagewise.estimators.tasks import Classifier, Regressor
from stagewise.gam.bagging import BaggedBooster
from stagewise.gam.fitting import N_STAGES, fit_additive_model
from stagewise.gam.lookup import MIN_LOOKUP_ROWS, compute_table_scores, is_lookup_faster
from stagewise.gam.tables import list_term_columns
from stagewise.model.additive import TermTable
from stagewise.model.ensemble import Ensemble
from stagewise.runtime.span import Floats, Ints
from stagewise.runtime.threads import resolve_thread_count
from stagewise.validation import Constraint, integer_range, one_of, validate_parameters

_N_BAGS, _MAX_ROWS_FOR_ALL_BAGS = 6, 30_000  # with more rows, the bags differ little and half of them suffice


class _GAMBoost(EnsembleEstimator):
    """Adapts the additive model's fit to scikit-learn."""

    parameter_constraints: ClassVar[dict[str, Constraint]] = {
        **{name: EnsembleEstimator.parameter_constraints[name] for name in ("n_jobs", "random_state")},
        "interactions": one_of("auto")
        | integer_range(0)
        | Constraint(
            "a list of pairs of column names or indices",
            lambda pairs: (
                isinstance(pairs, list | tuple)
                and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs)
            ),
        ),
    }
    interactions: Any
    monotonic_cst: Any
    term_tables_: list[TermTable]
    intercept_spread_: Floats

    @tear_down_callbacks
    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit the model. If that fails, the estimator is unchanged.

        The arguments are `AutoBoostClassifier.fit`'s.
        """
        validate_parameters(self, self.parameter_constraints)
        random, n_threads = check_random_state(self.random_state), resolve_thread_count(self.n_jobs)
        validator = self._create_validator()
        arguments = FitArguments(X, y, sample_weight, None, None)
        reporter = start_reporter(self, arguments, N_STAGES)
        schema, classes, _, data, _ = validator.read_local_data(arguments, random)
        matrix = (
            data.inputs.matrix if isinstance(data.inputs.matrix, np.ndarray) else data.inputs.matrix.toarray()
        )
        with start_parallel_context(choose_pool_size(len(data.y), n_threads)) as parallel:
            task = Task(data.y, classes, data.normalize_weights(), "number", 1.0, random, parallel)
            monotone = parse_monotonic_constraints(self.monotonic_cst, schema, task.n_classes)
            group_indices = None
            if groups is not None:
                is_kept = validator.find_weighted_rows(arguments)
                group_indices = encode_groups(groups, len(is_kept))[is_kept]
            splitter = RowSplitter(matrix, data.y, classes is not None, group_indices)
            splits = splitter.make_folds(_N_BAGS, random)[
                : _N_BAGS if len(data.y) <= _MAX_ROWS_FOR_ALL_BAGS else _N_BAGS // 2
            ]
            check_group_splits(groups, splits, classes is not None)
            splits = splits or [Split(*np.ones((2, len(data.y)), np.bool_))]  # too few rows to hold any out
            training_data = TrainingData(FeatureMatrix(matrix, matrix), schema, data.weights, parallel)
            training_data = _encode_many_categories(task, training_data, splitter)
            interactions = _resolve_pairs(self.interactions, training_data.schema, monotone)
            booster = BaggedBooster(task, training_data, splits, n_threads // parallel.pool.size)
            result = fit_additive_model(
                task,
                training_data,
                training_data.schema.append_derived(matrix, None),
                booster,
                interactions,
                monotone,
                lambda: bool(reporter and reporter.report_subtask("stage")),
            )

        self.__dict__.pop("table_", None)
        self._set_fitted_attributes(
            ensemble_=Ensemble(result.intercept, [table.build_terms() for table in result.tables]),
            schema_=training_data.schema,
            term_tables_=result.tables,
            intercept_spread_=result.intercept_spread,
            history_={"round": np.arange(1, len(result.tables) + 1)},
            stop_reason_=CALLBACK_STOP_REASON
            if reporter and reporter.has_stopped
            else "all terms were fitted",
            estimator_=Tree(max_depth=None),
            passes_raw_input_=False,
            **({} if classes is None else {"classes_": classes}),
        )
        if reporter:
            reporter.end_fit()
        return self

    @property
    def term_features_(self) -> list[tuple[int, ...]]:
        """The indices of each term's columns: the main effects, then the pairs by decreasing importance."""
        self.get_ensemble()  # raises NotFittedError
        derived = self.schema_.get_derived_columns()
        return [
            tuple(
                derived[axis.feature].source if axis.feature in derived else axis.feature
                for axis in table.axes
            )
            for table in self.term_tables_
        ]

    def get_term_tables(self) -> dict[str, Any]:
        """Return the whole model as a polars data frame for each term, by name, after ``"(intercept)"``.

        A row's `predict_raw` is the sum of one ``contribution`` from each table. A main effect's other
        columns are below; a pair has the first five twice, with the suffixes ``_1`` and ``_2``.

        - ``label``: the entry, as text.
        - ``lower``, ``upper``: for a numeric column, it holds the values with ``lower < x <= upper``.
        - ``categories``: for a categorical column, the list of categories that it holds.
        - ``missing``: whether it holds missing values and unseen categories.
        - ``rows``: its number of training rows.
        - ``spread``: the standard deviation of the contribution over the bags.

        With more than two classes there is a ``contribution_<class>`` and a ``spread_<class>`` for each.
        """
        import polars as pl

        intercept, classes = self.get_ensemble().baseline, vars(self).get("classes_")
        tables = list_term_columns(
            self.term_tables_, intercept, self.intercept_spread_, self.schema_, classes
        )
        return {name: pl.DataFrame(columns) for name, columns in tables.items()}

    def _compute_ensemble_scores(self, X: Any) -> Floats:
        intercept, is_large = self.get_ensemble().baseline, getattr(X, "shape", ())[:1] >= (MIN_LOOKUP_ROWS,)
        if not is_large or sparse.issparse(X) or not is_lookup_faster(self.term_tables_):
            return super()._compute_ensemble_scores(X)
        n_threads = resolve_thread_count(self.n_jobs)
        return compute_table_scores(
            self.term_tables_, intercept, np.asarray(self.encode_features(X).matrix), n_threads
        )

    def truncated(self, n_rounds: int) -> Self:
        model = super().truncated(n_rounds)
        model.term_tables_ = self.term_tables_[:n_rounds]
        return model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags


def _encode_many_categories(task: Task, data: TrainingData, splitter: RowSplitter) -> TrainingData:
    """Return ``data`` with the effects of its high-cardinality columns, which order their categories."""
    if not (sources := data.schema.high_cardinality_columns):
        return data
    encoder = CategoryEncoder(task, data, sources, splitter.make_folds(N_ENCODING_FOLDS, task.random), False)
    encodings = [
        pair
        for pair in zip(*encoder.fit_features(task.weights), strict=True)
        if pair[0].statistic == "effect"
    ]
    features = [feature for feature, _ in encodings]
    values = [column for _, column in encodings]
    for source in sorted(set(sources) - {feature.source for feature in features}):  # a term that is always 0
        features.append(CategoryStatistic(source, "effect", np.zeros(data.schema.count_codes(source) + 1)))
        values.append(np.zeros(len(task.y)))
    schema = replace(data.schema, derived=tuple(features))
    return replace(data, schema=schema, inputs=data.inputs.append_derived(schema, values))


def _resolve_pairs(interactions: Any, schema: Schema, monotone: Ints | None) -> Any:
    """Return ``interactions``, with any list of pairs as distinct pairs of indices of encoded columns."""
    if isinstance(interactions, str | Integral):
        return interactions if isinstance(interactions, str) else int(interactions)
    indices: dict[Any, int] = {index: index for index in range(schema.n_features)}
    indices |= {name: index for index, name in enumerate(schema.names or ())}
    encoded = {feature.source: index for index, feature in schema.get_derived_columns().items()}
    pairs = {}
    for pair in interactions:
        if (
            not all(isinstance(item, str | Integral) and item in indices for item in pair)
            or indices[pair[0]] == indices[pair[1]]
        ):
            raise ValueError(f"Each pair in interactions must name two different columns of X. Got {pair!r}.")
        if monotone is not None and any(monotone[indices[item]] for item in pair):
            raise ValueError(
                f"The pair {pair!r} in interactions would break the monotonic_cst of its column."
            )
        pairs[frozenset(map(indices.get, pair))] = tuple(
            encoded.get(indices[item], indices[item]) for item in pair
        )
    return list(pairs.values())


class GAMBoostClassifier(Classifier, _GAMBoost):
    """An additive model of the log-odds: an intercept, a term for each feature, and a few pairs.

    Parameters
    ----------
    interactions : "auto", int or list of pairs, default="auto"
        The pairs of features that get a term: chosen from the data, that many of the most promising, or
        those listed by name or index. 0 gives main effects only.
    monotonic_cst : array of shape (n_features,), dict by column name, or None, default=None
        As in `GradientBoostingClassifier`. A constrained feature is in no pair.
    class_weight, random_state, n_jobs
        As in `AdaBoostClassifier`.

    Examples
    --------
    >>> from stagewise import GAMBoostClassifier
    >>> X, y = [[x % 4] for x in range(100)], ["low", "low", "high", "high"] * 25
    >>> GAMBoostClassifier(random_state=0).fit(X, y).predict([[0], [3]]).tolist()
    ['low', 'high']
    """

    parameter_constraints: ClassVar[dict[str, Constraint]] = (
        _GAMBoost.parameter_constraints | Classifier.parameter_constraints
    )

    def __init__(
        self,
        *,
        interactions: Any = "auto",
        monotonic_cst: Any = None,
        class_weight: Any = None,
        random_state: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self._store_parameters(locals())


class GAMBoostRegressor(Regressor, _GAMBoost):
    """`GAMBoostClassifier` for regression, under squared error. It has no ``class_weight``.

    Examples
    --------
    >>> from stagewise import GAMBoostRegressor
    >>> model = GAMBoostRegressor(random_state=0).fit([[1], [2]] * 50, [0.0, 6.0] * 50)
    >>> table = model.get_term_tables()["x0"]
    >>> table["label"].to_list(), table["contribution"].round(1).to_list()
    (['up to 1.5', 'over 1.5', 'missing'], [-3.0, 3.0, 0.0])
    """

    def __init__(
        self,
        *,
        interactions: Any = "auto",
        monotonic_cst: Any = None,
        random_state: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self._store_parameters(locals())
