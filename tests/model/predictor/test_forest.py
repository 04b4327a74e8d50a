"""The prediction kernels match a plain Python traversal, bit for bit."""

import os
import pickle
import platform
import subprocess
import sys

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features
from scipy import sparse
from sklearn.datasets import make_friedman1
from sklearn.ensemble import AdaBoostRegressor
from sklearn.tree import DecisionTreeRegressor

from stagewise.model.predictor import forest as forest_module
from stagewise.model.predictor.forest import Forest, find_leaves
from stagewise.model.tree import NODE, FittedTree

N_FEATURES = 7
CATEGORICAL = (0, 1)
NUMERIC_VALUES = np.array([0, 0, 0, 0.1, -0.1, 1 / 3, 1, -2.5, 1e-42, 3e38, -3e38, np.nan], np.float32)


@pytest.fixture(autouse=True)
def use_batch_kernel(monkeypatch):
    """Test the same kernel whatever the disk cache holds."""
    monkeypatch.setattr(forest_module.scalar_fallback, "is_enabled", False)


def make_random_rows(rng, n_rows):
    X = rng.choice(NUMERIC_VALUES, (n_rows, N_FEATURES))
    X[:, CATEGORICAL] = rng.choice([*range(255), *[0, np.nan] * 20], (n_rows, len(CATEGORICAL)))
    return X


def make_random_tree(rng, n_splits, is_breadth_first=False):
    """Thresholds sit on the data's values or one float64 away, where float32 rounding would show."""
    exact = NUMERIC_VALUES[:-1].astype(np.float64)
    thresholds = [*exact, *np.nextafter(exact, np.inf), *np.nextafter(exact, -np.inf), np.inf, 1e300, -1e300]
    nodes = np.zeros(2 * n_splits + 1, NODE)
    nodes["feature"] = nodes["category_set"] = -1
    open_nodes, n_sets = [0], 0
    for left in range(1, len(nodes), 2):
        node = nodes[open_nodes.pop(0 if is_breadth_first else rng.integers(len(open_nodes)))]
        node["feature"], node["left"], node["missing_left"] = rng.integers(N_FEATURES), left, rng.integers(2)
        if node["feature"] in CATEGORICAL:
            node["category_set"], n_sets = n_sets, n_sets + 1
        else:
            node["threshold"] = thresholds[rng.integers(len(thresholds))]
        open_nodes += [left, left + 1]
    sets = rng.integers(2**64, size=(n_sets, 4), dtype=np.uint64)
    return FittedTree(nodes, rng.normal(size=(len(nodes), 1)), sets)


def find_reference_leaves(tree, X):
    nodes, sets, leaves = tree.nodes.tolist(), tree.category_sets.tolist(), []
    for row in X.tolist():
        j = 0
        while nodes[j][0] >= 0:
            feature, left, category_set, missing_left, threshold = nodes[j][:5]
            x = row[feature]
            if x != x:
                goes_left = missing_left
            elif category_set >= 0:
                goes_left = sets[category_set][int(x) // 64] >> int(x) % 64 & 1
            else:
                goes_left = x <= threshold
            j = left if goes_left else left + 1
        leaves.append(j)
    return np.array(leaves)


def make_random_forest(rng, X, sizes, width=1, n_outputs=1):
    """Return a forest, and its scores on X after each tree."""
    trees = [make_random_tree(rng, size) for size in sizes]
    outputs = [rng.normal(size=(len(tree.nodes), width)) for tree in trees]
    columns = [rng.integers(n_outputs - width + 1, size=len(tree.nodes), dtype=np.int32) for tree in trees]
    scores, stages = np.zeros((len(X), n_outputs)), []
    for tree, output, column in zip(trees, outputs, columns, strict=True):
        for row, leaf in enumerate(find_reference_leaves(tree, X)):
            scores[row, column[leaf] : column[leaf] + width] += output[leaf]
        stages.append(scores.copy())
    return Forest(trees, np.concatenate(outputs), np.concatenate(columns)), stages


def compute_scores(forest, X, n_outputs=1, **options):
    scores = np.zeros((X.shape[0], n_outputs))
    forest.add_scores(X, scores, **options)
    return scores


LAYOUTS = {
    "float32": np.asarray,
    "float64": lambda X: X.astype(np.float64),
    "fortran": np.asfortranarray,
    "sparse": sparse.csr_array,
}
MIXED_SIZES = [1, 0, 3, 7, 63, 255, 256, 400, 1, 1, 2, 30, 5, 1, 1, 9, 200, 2, 4]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("n_splits", [0, 1, 7, 63, 254, 255, 256, 1500])
def test_leaves_match_reference_traversal(layout, n_splits):
    rng = np.random.default_rng(n_splits)
    for n_rows in (1, 7, 64, 65, 512, 1100):
        tree, X = make_random_tree(rng, n_splits), make_random_rows(rng, n_rows)
        leaves = find_leaves(tree, LAYOUTS[layout](X))
        assert leaves.dtype == np.int32
        np.testing.assert_array_equal(leaves, find_reference_leaves(tree, X))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("width", "n_outputs"), [(1, 1), (1, 2), (1, 5), (3, 3), (2, 5), (100, 100)])
def test_scores_match_reference_sums_in_any_batch(layout, width, n_outputs):
    rng = np.random.default_rng(n_outputs)
    X = make_random_rows(rng, 200)
    forest, stages = make_random_forest(rng, X, MIXED_SIZES, width, n_outputs)
    for rows in (slice(None), slice(5, 6), slice(10, 13), slice(100, 166)):
        np.testing.assert_array_equal(
            compute_scores(forest, LAYOUTS[layout](X[rows]), n_outputs), stages[-1][rows]
        )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("n_outputs", [1, 3])
def test_single_score_trees_match_reference_sums(layout, n_outputs):
    rng = np.random.default_rng(5)
    X = make_random_rows(rng, 601)
    trees = [make_random_tree(rng, size) for size in (0, 1, 7, 8, 15, 16, 31, 32, 63, 64, 127, 128, 255)]
    columns = rng.integers(n_outputs, size=len(trees), dtype=np.int32)
    expected = np.zeros((len(X), n_outputs))
    for tree, column in zip(trees, columns, strict=True):
        expected[:, column] += tree.values[find_reference_leaves(tree, X), 0]
    outputs = np.concatenate([tree.values for tree in trees])
    forest = Forest(trees, outputs, columns.repeat([len(tree.nodes) for tree in trees]))
    np.testing.assert_array_equal(compute_scores(forest, LAYOUTS[layout](X), n_outputs), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_thresholds", [2, 3, 4, 16, 40, 127, 128, 255, 256, 700])
def test_scores_match_reference_for_any_threshold_count(dtype, n_thresholds):
    rng = np.random.default_rng(n_thresholds)
    thresholds = rng.normal(size=n_thresholds)
    stumps = [make_random_tree(rng, 1) for _ in range(2 * n_thresholds)]
    for stump, threshold in zip(stumps, np.tile(thresholds, 2), strict=True):
        stump.nodes[["feature", "category_set", "threshold"]][0] = 0, -1, threshold
    x = np.r_[thresholds, np.nextafter(thresholds, 9), np.nan, np.linspace(-9, 9, 20)].astype(dtype)
    expected = np.zeros(len(x))
    for stump in stumps:
        root = stump.nodes[0]
        left = np.where(np.isnan(x), root["missing_left"], x.astype(np.float64) <= root["threshold"])
        expected += stump.values[2 - left, 0]
    outputs = np.concatenate([stump.values for stump in stumps])
    forest = Forest(stumps, outputs, np.zeros(len(outputs), np.int32))
    np.testing.assert_array_equal(compute_scores(forest, x[:, None])[:, 0], expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names features of x86 processors")
@pytest.mark.parametrize("features", ["+avx2", "+sse2"])
def test_narrower_registers_give_the_same_sums(features, tmp_path):
    if features not in get_host_cpu_features().flatten().split(","):
        pytest.skip(f"this processor lacks {features}")
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    selection = "(single_score_trees or any_threshold_count or nearly_complete) and float32"
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", __file__, "-k", selection]
    result = subprocess.run(command, env=os.environ | target, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("max_leaves", [1, 400, 1000, 10**6])
def test_staged_scores_do_not_depend_on_tree_batch_size(max_leaves, monkeypatch):
    rng = np.random.default_rng(6)
    X = make_random_rows(rng, 100)
    forest, stages = make_random_forest(rng, X, MIXED_SIZES, n_outputs=3)
    monkeypatch.setattr(forest_module, "_MAX_STAGED_LEAVES", max_leaves)
    ends = [1, 2, 2, 4, 5, 12, 13, 14, 19]
    for last, scores in zip(ends, forest.add_staged_scores(X, np.zeros((len(X), 3)), ends), strict=True):
        np.testing.assert_array_equal(scores, stages[last - 1])


def test_tree_ranges_match_staged_scores():
    rng = np.random.default_rng(0)
    X = make_random_rows(rng, 100)
    forest, stages = make_random_forest(rng, X, MIXED_SIZES)
    scores = np.zeros((len(X), 1))
    for t, expected in enumerate(stages):
        forest.add_scores(X, scores, t, t + 1)
        np.testing.assert_array_equal(scores, expected)
        np.testing.assert_array_equal(compute_scores(forest, X, last=t + 1), expected)
    assert not compute_scores(forest, X, first=3, last=3).any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_do_not_depend_on_thread_count(layout, monkeypatch):
    rng = np.random.default_rng(1)
    X = make_random_rows(rng, 500)
    forest, stages = make_random_forest(rng, X, MIXED_SIZES)
    X, weights = LAYOUTS[layout](X), rng.random(len(MIXED_SIZES))
    medians = forest.compute_weighted_median(X, weights)
    monkeypatch.setattr(forest_module, "_MIN_THREAD_COST", 1)
    monkeypatch.setattr(forest_module, "_MAX_MEDIAN_LEAVES", 1)
    np.testing.assert_array_equal(compute_scores(forest, X, n_threads=3), stages[-1])
    np.testing.assert_array_equal(forest.compute_weighted_median(X, weights, n_threads=3), medians)


def test_wide_sparse_rows_agree_with_scikit_learn(convert_sklearn_tree):
    rng = np.random.default_rng(2)
    rows = np.repeat(np.arange(300, dtype=np.int32), 20)
    columns = rng.integers(100_000, size=6000, dtype=np.int32)
    X = sparse.csr_array((rng.normal(size=6000).astype(np.float32), (rows, columns)), shape=(300, 100_000))
    model = DecisionTreeRegressor(max_depth=25, max_features=2000, random_state=0).fit(
        X, rng.normal(size=300)
    )
    tree = convert_sklearn_tree(model)
    np.testing.assert_array_equal(tree.values[find_leaves(tree, X), 0], model.predict(X))


@pytest.mark.parametrize("equal_weights", [False, True])
def test_weighted_median_matches_scikit_learn_at_every_stage(convert_sklearn_tree, equal_weights):
    X, y = make_friedman1(200, random_state=0)
    X = X.astype(np.float32)
    model = AdaBoostRegressor(n_estimators=20, random_state=0).fit(X, y.round())
    if equal_weights:
        model.estimator_weights_[:] = 0.1  # the running sum meets half the total, up to rounding
    trees = [convert_sklearn_tree(estimator) for estimator in model.estimators_]
    outputs = np.concatenate([tree.values for tree in trees])
    forest = Forest(trees, outputs, np.zeros(len(outputs), np.int32))
    for last, expected in enumerate(model.staged_predict(X), 1):
        np.testing.assert_array_equal(
            forest.compute_weighted_median(X, model.estimator_weights_[:last], last), expected
        )
    np.testing.assert_array_equal(
        forest.compute_weighted_median(X[:1], model.estimator_weights_), model.predict(X[:1])
    )


def test_forest_pickles_and_leaves_input_writable():
    rng = np.random.default_rng(3)
    X = make_random_rows(rng, 20)
    forest, stages = make_random_forest(rng, X, [3, 5])
    compute_scores(forest, X)
    np.testing.assert_array_equal(compute_scores(pickle.loads(pickle.dumps(forest)), X), stages[-1])
    assert X.flags.writeable


def test_empty_forest_adds_zero():
    forest = Forest([], np.empty((0, 1)), np.empty(0, np.int32))
    assert not compute_scores(forest, np.ones((20, 2))).any()
    with pytest.raises(ValueError, match="needs trees"):
        forest.compute_weighted_median(np.ones((20, 2)), np.ones(0))


def test_out_of_bounds_shapes_are_rejected():
    rng = np.random.default_rng(4)
    X = make_random_rows(rng, 20)
    forest, _ = make_random_forest(rng, X, [100], n_outputs=3)
    with pytest.raises(ValueError, match="X has 2 features"):
        compute_scores(forest, X[:, :2].copy(), 3)
    with pytest.raises(ValueError, match=r"needs \(20, 3\)"):
        compute_scores(forest, X, 2)
    with pytest.raises(ValueError, match="Each of the 3 nodes"):
        Forest([make_random_tree(rng, 1)], np.zeros((2, 1)), np.zeros(2, np.int32))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize("depth", range(1, 10))
def test_nearly_complete_trees_match_reference_traversal(layout, has_missing, depth):
    rng = np.random.default_rng(depth)
    X = make_random_rows(rng, 700)
    X[: 512 if has_missing else None] = np.nan_to_num(X[: 512 if has_missing else None])
    for removed_count in (0, 1, 2**depth // 4, 2**depth // 2):
        tree = make_random_tree(rng, 2**depth - 1 - removed_count, is_breadth_first=True)
        np.testing.assert_array_equal(find_leaves(tree, LAYOUTS[layout](X)), find_reference_leaves(tree, X))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_outputs", [1, 4])
@pytest.mark.parametrize("tree_count", [1, 8, 19])
def test_single_rows_of_numeric_trees_match_reference_traversal(dtype, n_outputs, tree_count, monkeypatch):
    monkeypatch.setitem(globals(), "CATEGORICAL", ())
    rng = np.random.default_rng(tree_count)
    X = rng.choice([*NUMERIC_VALUES, -0.0], (60, N_FEATURES)).astype(dtype)
    forest, stages = make_random_forest(rng, X, MIXED_SIZES[:tree_count], n_outputs=n_outputs)
    assert forest.predictor.row_layout is not None
    scores = np.concatenate([compute_scores(forest, row[None], n_outputs) for row in X])
    np.testing.assert_array_equal(scores, stages[-1])


def test_float64_values_that_round_to_one_float32_are_distinguished():
    rng = np.random.default_rng(7)
    X = rng.choice([1.7e9, 1e300, -1e300, 1e-300], (900, 1)) * (1 + 1e-12 * rng.integers(99, size=(900, 1)))
    tree = make_random_tree(rng, 200, is_breadth_first=True)
    is_split = tree.nodes["feature"] >= 0
    tree.nodes["feature"][is_split], tree.nodes["category_set"] = 0, -1
    tree.nodes["threshold"][is_split] = rng.choice(X[:, 0], is_split.sum())
    np.testing.assert_array_equal(find_leaves(tree, X), find_reference_leaves(tree, X))


@pytest.fixture
def cold_cache(monkeypatch):
    """Enable a new fallback, and replace the batch kernel with a function that raises."""

    def fail_compilation(*arguments):
        raise NotImplementedError

    monkeypatch.setattr(forest_module, "scalar_fallback", fallback := type(forest_module.scalar_fallback)())
    monkeypatch.setattr(forest_module.kernels, "predict_batch", fail_compilation)
    fallback.is_enabled = True
    return fallback


@pytest.mark.parametrize("layout", ["float32", "float64", "fortran"])
@pytest.mark.parametrize(("width", "n_outputs"), [(1, 1), (2, 5)])
def test_small_jobs_need_no_batch_kernel(cold_cache, layout, width, n_outputs):
    rng = np.random.default_rng(0)
    X = make_random_rows(rng, 100)
    forest, expected = make_random_forest(rng, X, MIXED_SIZES, width, n_outputs)
    X = LAYOUTS[layout](X)
    np.testing.assert_array_equal(compute_scores(forest, X, n_outputs), expected[-1])
    stages = forest.add_staged_scores(X, np.zeros((100, n_outputs)), range(1, len(forest) + 1))
    np.testing.assert_array_equal([scores.copy() for scores in stages], expected)
    assert forest.add_checked_scores(X, np.zeros((100, n_outputs)), 1)
    X[-1, -1] = np.inf
    assert not forest.add_checked_scores(X, np.zeros((100, n_outputs)), 1)


@pytest.mark.parametrize("limit", ["max_job_cost", "remaining_cost"])
def test_batch_kernel_is_used_above_either_cost_limit(cold_cache, limit):
    rng = np.random.default_rng(0)
    setattr(cold_cache, limit, 99)
    with pytest.raises(NotImplementedError):
        find_leaves(make_random_tree(rng, 3), make_random_rows(rng, 100))
    assert not cold_cache.is_enabled


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_workspace_arrays_are_aligned_and_disjoint(dtype):
    arrays = forest_module.kernels.allocate_workspace(np.dtype(dtype), 64, 2, 3, 3)
    assert [array.ctypes.data % 64 for array in arrays] == [0] * 5
    for array in arrays:
        assert not array.any()
        array.view(np.uint8)[:] = 1


def test_reused_workspace_does_not_change_scores():
    rng = np.random.default_rng(0)
    X = make_random_rows(rng, 120)
    forest, expected = make_random_forest(rng, X, [1, 7, 63, 30], n_outputs=3)
    for layout in ("float32", "sparse", "float64", "fortran", "sparse"):
        for rows in (slice(60), slice(60, 120), slice(20, 45)):
            scores = compute_scores(forest, LAYOUTS[layout](X[rows]), 3)
            np.testing.assert_array_equal(scores, expected[-1][rows])
