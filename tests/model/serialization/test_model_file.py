"""Models are unchanged by `save` and `load`, and those that a file cannot store are rejected."""

import datetime as dt
import pickle
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.base import BaseEstimator, RegressorMixin, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, SplineTransformer
from sklearn.svm import SVC
from sklearn.tree import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreeClassifier,
    ExtraTreeRegressor,
)

import stagewise
from stagewise import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    L2BoostRegressor,
    Linear,
    LogitBoostClassifier,
    ModelFileError,
    Tree,
)
from stagewise.boosting.algorithms.gentle import GentleAdaBoost
from stagewise.boosting.algorithms.gradient import GradientBoosting
from stagewise.boosting.algorithms.l2 import L2Boost
from stagewise.boosting.algorithms.logit import LogitBoost
from stagewise.boosting.algorithms.mh import AdaBoostMH
from stagewise.boosting.algorithms.newton import NewtonBoosting
from stagewise.boosting.algorithms.r2 import AdaBoostR2
from stagewise.boosting.algorithms.real import RealAdaBoost
from stagewise.boosting.algorithms.samme import DiscreteAdaBoost
from stagewise.estimators.fitted import EnsembleEstimator
from stagewise.model.serialization.container import read_container, write_container
from stagewise.model.serialization.spec import ALGORITHMS, FITTED_FIELDS

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

random = np.random.default_rng(0)
NUMERIC = random.normal(size=(150, 3))
FRAME = pd.DataFrame(NUMERIC, columns=["a", "b", "年龄"]).assign(colour=random.choice(list("rgby"), 150))
FRAME.loc[::7, "b"] = np.nan
TARGET = np.exp(NUMERIC[:, 0] / 2) + 2 * (FRAME["colour"] == "g").to_numpy() + random.random(150)
BINARY, MULTICLASS = (TARGET > 2).astype(int), np.digitize(TARGET, [1.5, 2.5])
ADABOOST_ALGORITHMS = "SAMME", "SAMME.R", "gentle", "MH"

BUILT_IN_MODELS = [
    *(
        (AdaBoostClassifier(algorithm=algorithm), y)
        for algorithm in ADABOOST_ALGORITHMS
        for y in (BINARY, MULTICLASS)
    ),
    (AdaBoostClassifier(algorithm="MH"), np.column_stack([BINARY, NUMERIC[:, 2] > 0])),
    (AdaBoostClassifier(Linear(), algorithm="gentle", probability="posterior"), MULTICLASS),
    (AdaBoostClassifier(DecisionTreeClassifier(max_depth=2), class_weight={0: 2.0, np.int64(1): 1}), BINARY),
    (AdaBoostClassifier(resample=True, random_state=np.random.RandomState(np.random.PCG64(1))), MULTICLASS),
    (AdaBoostRegressor(DecisionTreeRegressor(max_depth=4), random_state=np.random.RandomState(1)), TARGET),
    (LogitBoostClassifier([Linear(), Tree(2, max_features=0.5)]), MULTICLASS),
    (L2BoostRegressor(Linear(), early_stopping=True), TARGET),
    (L2BoostRegressor((Linear(), Tree(2))), TARGET),
    (GradientBoostingClassifier(subsample=0.7, min_split_gain=1.0), MULTICLASS),
    (GradientBoostingClassifier(loss="exponential", monotonic_cst={"a": 1}), BINARY),
    (GradientBoostingRegressor(loss="poisson", monotonic_cst=np.array([1, 0, -1, 0], np.int8)), TARGET),
    (GradientBoostingRegressor(loss="huber", method="gradient", learning_rate=np.float32(0.3)), TARGET),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.stagewise"


def save_and_load(model, path, **options):
    model.save(path)
    return stagewise.load(path, **options)


def assert_same_model(model, other, X):
    """Assert that two models have the same predictions on X, fitted attributes and parameters."""
    methods = ["predict", "predict_proba", "decision_function"] if is_classifier(model) else ["predict"]
    for method in methods:
        assert_array_equal(getattr(other, method)(X), getattr(model, method)(X), strict=True)
    assert vars(other).keys() == vars(model).keys()
    assert (other.schema_, other.stop_reason_) == (model.schema_, model.stop_reason_)
    assert list(other.history_) == list(model.history_)
    for name, values in model.history_.items():
        assert_array_equal(other.history_[name], values, strict=True)
    for name, value in model.get_params().items():
        if isinstance(value, np.random.RandomState):
            assert_equal(other.random_state.get_state(legacy=False), value.get_state(legacy=False))
        else:
            assert repr(other.get_params()[name]) == repr(value)


@pytest.mark.parametrize(("model", "y"), BUILT_IN_MODELS)
def test_model_and_warm_start_are_identical_after_load_or_pickle(model, y, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "skops", None)
    model.set_params(n_estimators=5).fit(FRAME, y)
    copies = save_and_load(model, path), pickle.loads(pickle.dumps(model))
    for other in copies:
        assert_same_model(model, other, FRAME)
        assert_array_equal(other.feature_importances_, model.feature_importances_)
    for estimator in (model, *copies):
        estimator.set_params(n_estimators=9, warm_start=True).fit(FRAME, y)
    for other in copies:
        assert_same_model(model, other, FRAME)


def test_every_public_estimator_has_fitted_fields():
    public = {name: getattr(stagewise, name) for name in stagewise.__all__ if name[0].isupper()}
    assert {
        name for name, value in public.items() if issubclass(value, EnsembleEstimator)
    } == FITTED_FIELDS.keys()


def test_algorithm_specs_match_algorithm_classes():
    classes = (
        DiscreteAdaBoost,
        RealAdaBoost,
        GentleAdaBoost,
        AdaBoostMH,
        AdaBoostR2,
        LogitBoost,
        L2Boost,
        GradientBoosting,
        NewtonBoosting,
    )
    actual = [(spec.name, spec.output_types, spec.median) for spec in ALGORITHMS.values()]
    assert actual == [(rule.name, rule.answers, rule.median) for rule in classes]


@pytest.mark.parametrize("algorithm", ADABOOST_ALGORITHMS)
@pytest.mark.parametrize(
    "y", [np.zeros(150, int), NUMERIC[:, 0] > 0, np.arange(150) % 2], ids=["one class", "separable", "noise"]
)
def test_degenerate_fits_load(algorithm, y, path):
    model = AdaBoostClassifier(algorithm=algorithm, n_estimators=3).fit(NUMERIC, y)
    assert_same_model(model, save_and_load(model, path), NUMERIC)


def test_trees_keep_every_field(path):
    model = GradientBoostingRegressor(n_estimators=4, max_features=2).fit(FRAME, TARGET).truncated(3)
    for term, other in zip(model.ensemble_.terms, save_and_load(model, path).ensemble_.terms, strict=True):
        assert other.member.nodes.tobytes() == term.member.nodes.tobytes()
        assert other.member.seed == term.member.seed


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["是", "007"]),
        np.array([b"b", b"a"]),
        np.array([True, False]),
        np.array([2**64 - 1, 3], np.uint64),
        np.array([2.0, -1.0], np.float32),
        np.array(["2020-01-01", "2019-01-01"], "M8[D]"),
        np.array(["yes", 2**70], object),
        np.array([dt.date(2020, 1, 2), Decimal("1.10")], object),
        np.array([np.str_("a"), True], object),
    ],
    ids=repr,
)
def test_classes_keep_their_type_and_order(classes, path):
    model = LogitBoostClassifier(n_estimators=2).fit(NUMERIC, BINARY)
    model.classes_ = classes
    loaded = save_and_load(model, path)
    assert repr(loaded.classes_) == repr(classes)
    assert_same_model(model, loaded, NUMERIC)


def test_table_attribute_is_saved_and_kept_until_refit(path):
    model = L2BoostRegressor(n_estimators=2).fit(NUMERIC, TARGET)
    model.table_ = {"target": "y", "columns": [{"array": "date", "format": None}], "fraction": 0.5}
    loaded = save_and_load(model, path)
    assert loaded.set_params(warm_start=True).fit(NUMERIC, TARGET).table_ == model.table_
    assert not hasattr(loaded.set_params(warm_start=False).fit(NUMERIC, TARGET), "table_")


def test_model_above_max_compression_ratio_loads(path):
    model = L2BoostRegressor(n_estimators=1).fit(NUMERIC, TARGET)
    model.table_ = {"note": "a" * 5_000_000}
    assert save_and_load(model, path).table_ == model.table_


class CustomPoisson:
    link = "log"

    def loss(self, y, scores):
        return np.exp(scores) - y * scores

    def gradient(self, y, scores):
        return np.exp(scores) - y

    def hessian(self, y, scores):
        return np.exp(scores)


def test_loaded_custom_loss_predicts_but_must_be_set_again_to_fit(path):
    model = GradientBoostingRegressor(loss=CustomPoisson(), n_estimators=3).fit(NUMERIC, TARGET)
    loaded = save_and_load(save_and_load(model, path), path)
    assert_array_equal(loaded.predict(NUMERIC), model.predict(NUMERIC))
    with pytest.raises(ValueError, match=r"set_params\(loss=CustomPoisson"):
        loaded.set_params(warm_start=True, n_estimators=5).fit(NUMERIC, TARGET)
    loaded.set_params(loss=model.loss).fit(NUMERIC, TARGET)
    assert_same_model(model.set_params(warm_start=True, n_estimators=5).fit(NUMERIC, TARGET), loaded, NUMERIC)


def test_failed_save_leaves_existing_file_unchanged(path, monkeypatch):
    class CustomRegressor(L2BoostRegressor):
        pass

    monkeypatch.setitem(sys.modules, "skops", None)
    path.write_bytes(b"old")
    with pytest.raises(NotFittedError):
        L2BoostRegressor().save(path)
    with pytest.raises(ModelFileError, match="subclass"):
        CustomRegressor(n_estimators=1).fit(NUMERIC, TARGET).save(path)
    with pytest.raises(ModelFileError, match="Ridge, which needs the package skops"):
        L2BoostRegressor(Ridge(), n_estimators=1).fit(NUMERIC, TARGET).save(path)
    with pytest.raises(ValueError, match="n_jobs"):
        L2BoostRegressor(n_estimators=1).fit(NUMERIC, TARGET).set_params(n_jobs="all").save(path)
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (
            AdaBoostClassifier([SVC(), ExtraTreeClassifier(max_depth=3), Tree()]),
            np.array(list("abc"))[MULTICLASS],
        ),
        (
            AdaBoostClassifier(
                make_pipeline(SimpleImputer(), SelectKBest(k=2), LogisticRegression()), algorithm="SAMME.R"
            ),
            BINARY,
        ),
        (AdaBoostClassifier(LogisticRegression(), algorithm="MH"), MULTICLASS),
        (AdaBoostRegressor(make_pipeline(SplineTransformer(), Ridge())), TARGET),
    ],
)
def test_sklearn_learners_round_trip_with_skops(model, y, path):
    pytest.importorskip("skops")
    loaded = save_and_load(model.set_params(n_estimators=2).fit(NUMERIC, y), path)
    assert_same_model(model, loaded, NUMERIC)
    for estimator in (model, loaded):
        estimator.set_params(n_estimators=3, warm_start=True).fit(NUMERIC, y)
    assert_same_model(model, loaded, NUMERIC)


class MeanRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.mean_ = y.mean()
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


def test_categorical_sklearn_tree_loads_without_trusted_argument(path):
    pytest.importorskip("skops")
    X = np.arange(60.0).reshape(-1, 1) % 5
    y = np.isin(X[:, 0], [1, 3])
    model = AdaBoostClassifier(DecisionTreeClassifier(max_depth=1, categorical_features=[0])).fit(X, y)
    assert np.array_equal(save_and_load(model, path).predict(X), y)


def test_other_types_load_only_if_trusted(path):
    pytest.importorskip("skops")
    model = L2BoostRegressor(MeanRegressor(), n_estimators=2, init="zero").fit(NUMERIC, TARGET)
    with pytest.raises(ModelFileError, match=r"trusted=\[.*MeanRegressor"):
        save_and_load(model, path)
    assert_same_model(model, stagewise.load(path, trusted=[MeanRegressor]), NUMERIC)


def test_numpy_functions_are_not_trusted_by_default(path):
    pytest.importorskip("skops")
    learner = make_pipeline(FunctionTransformer(np.nan_to_num), Ridge())
    model = L2BoostRegressor(learner, n_estimators=1).fit(NUMERIC, TARGET)
    with pytest.raises(ModelFileError, match=r"numpy\.nan_to_num"):
        save_and_load(model, path)
    assert_same_model(model, stagewise.load(path, trusted=["numpy.nan_to_num"]), NUMERIC)


def test_sklearn_tree_with_invalid_child_index_is_rejected(path):
    pytest.importorskip("skops")
    model = AdaBoostClassifier(ExtraTreeClassifier(max_depth=2), n_estimators=1).fit(NUMERIC, BINARY)
    model[0].tree_.children_right[0] = 99
    with pytest.raises(ModelFileError, match="outside its tree"):
        save_and_load(model, path)


@pytest.mark.parametrize("classes", [np.zeros(0, int), np.array([[0], [1]]), np.array(1)])
def test_sklearn_learner_with_malformed_classes_is_rejected(classes, path):
    model = AdaBoostClassifier(LogisticRegression(), n_estimators=1).fit(NUMERIC, BINARY)
    model.ensemble_.terms[0].member.estimator.classes_ = classes
    with pytest.raises(ModelFileError, match="classes_ must be 1-D and non-empty"):
        model.save(path)


def test_unfitted_sklearn_learner_is_rejected(path):
    AdaBoostRegressor(Ridge(), n_estimators=1).fit(NUMERIC, TARGET).save(path)
    document, arrays = read_container(path)
    document["foreign_members"][0]["estimator"] = document["parameters"]["estimator"]
    write_container(path, document, arrays)
    with pytest.raises(ModelFileError, match="Ridge is not fitted"):
        stagewise.load(path)


@pytest.mark.parametrize(
    "tree", [ExtraTreeClassifier(max_depth=3), DecisionTreeClassifier(max_depth=2, categorical_features=[0])]
)
def test_sklearn_trees_warm_start_after_two_round_trips_without_skops(tree, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "skops", None)
    rng = np.random.default_rng(0)
    X = np.column_stack([10 * rng.integers(1, 7, 300), rng.normal(size=300)])
    y = np.isin(X[:, 0], [10, 40]) ^ (X[:, 1] > 1)
    model = AdaBoostClassifier(tree, n_estimators=5, random_state=0).fit(X, y)
    loaded = save_and_load(save_and_load(model, path), path)
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    for estimator in (model, loaded):
        estimator.set_params(warm_start=True, n_estimators=7).fit(X, y)
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    "model",
    [
        AdaBoostClassifier(DecisionTreeClassifier(max_depth=2, categorical_features=[0])),
        AdaBoostClassifier(ExtraTreeClassifier(max_depth=3, categorical_features=[0]), algorithm="SAMME.R"),
        AdaBoostRegressor(DecisionTreeRegressor(max_depth=3, ccp_alpha=1e-4)),
        L2BoostRegressor(ExtraTreeRegressor(max_depth=3)),
    ],
    ids=str,
)
def test_sklearn_trees_round_trip_without_skops(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "skops", None)
    random = np.random.default_rng(0)
    X = np.column_stack([10 * random.integers(6, size=300), random.normal(size=300)])
    y = (np.isin(X[:, 0], [0, 30, 40]) ^ (X[:, 1] > 1)).astype(int)
    X[::9, 1] = np.nan
    loaded = model.set_params(n_estimators=3, random_state=0).fit(X, y)
    for _ in range(2):  # the second pass saves trees that were loaded
        loaded.save(tmp_path / "model")
        loaded = stagewise.load(tmp_path / "model")
    for actual, expected in zip(loaded.estimators_, model.estimators_, strict=True):
        assert_array_equal(actual.predict(X), expected.predict(X))
    method = "predict_proba" if hasattr(model, "predict_proba") else "predict"
    assert_array_equal(getattr(loaded, method)(X), getattr(model, method)(X))
    for estimator in loaded, model:
        estimator.set_params(n_estimators=5, warm_start=True).fit(X, y)
    assert_array_equal(getattr(loaded, method)(X), getattr(model, method)(X))


@pytest.mark.parametrize("prior", [[0.9, 0.1], [0.7, 0.2, 0.1]])
def test_shrinkage_reaches_model_file_and_onnx(prior, tmp_path):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(600, 3)), random.choice(len(prior), 600, p=prior)
    model = AdaBoostClassifier(Tree(5), n_estimators=10).fit(X, y)
    assert model.calibration_.shrinkage[-1] > 0
    model.save(tmp_path / "model")
    assert_array_equal(stagewise.load(tmp_path / "model").predict_proba(X), model.predict_proba(X))
    runtime = pytest.importorskip("onnxruntime")
    session = runtime.InferenceSession(stagewise.to_onnx(model).SerializeToString())
    assert_allclose(session.run(["probabilities"], {"X": X})[0], model.predict_proba(X), atol=1e-9)
