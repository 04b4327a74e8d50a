"""Every node of a grown tree, against brute force.

The tests call `TreeLearner` directly, since the boosting algorithms' weight floor would hide extreme weights.
"""

from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest
from scipy import sparse

from stagewise import Tree
from stagewise.boosting.learners import tree as tree_learner
from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.learners.tree import TreeLearner
from stagewise.boosting.problem import Problem
from stagewise.data import binning
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.schema import Schema
from stagewise.distributed.communicator import start_parallel_context
from stagewise.model.predictor.forest import find_leaves

N_CATEGORIES = 6
TOLERANCE = 1e-10  # of a node's own weight or sum of squares, however light the node is
CLASS_TASKS = [(criterion, k) for criterion in ("gini", "entropy", "error") for k in (2, 4)]
TASKS = [*CLASS_TASKS, ("squared_error", 0)]
ORDERED_TASKS = [task for task in TASKS if task[1] <= 2]

COLUMNS = {
    "continuous": lambda rng, n: rng.normal(size=n),
    "repeated": lambda rng, n: rng.integers(-3, 4, n),
    "many repeated": lambda rng, n: rng.integers(0, n // 3 + 1, n),
    "constant": lambda rng, n: np.full(n, 2.5),
    "all zeros": lambda rng, n: np.zeros(n),
    "zeros": lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.4),
    "mostly zeros": lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.12),
    "rare": lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.012),
    "missing": lambda rng, n: np.where(rng.random(n) < 0.25, np.nan, rng.normal(size=n)),
    "rare missing": lambda rng, n: np.where(rng.random(n) < 0.01, np.nan, 0.0),
    "mostly missing": lambda rng, n: np.where(rng.random(n) < 0.85, np.nan, rng.integers(0, 3, n)),
    "only missing": lambda rng, n: np.full(n, np.nan),
    "category": lambda rng, n: np.where(rng.random(n) < 0.1, np.nan, rng.integers(0, N_CATEGORIES, n)),
}
NUMERIC = [kind for kind in COLUMNS if kind != "category"]
WEIGHTS = {
    "equal": lambda rng, n: np.ones(n),
    "random": lambda rng, n: rng.uniform(0.1, 1, n),
    "some zero": lambda rng, n: np.where(np.arange(n) % 3 == 2, 0, rng.random(n)),
    "boosted": lambda rng, n: 10 ** rng.uniform(-16, 0, n),
    "extreme": lambda rng, n: 10 ** rng.uniform(-300, 300, n),
    "tiny": lambda rng, n: rng.uniform(0.1, 1, n) * 1e-290,
    "huge": lambda rng, n: rng.uniform(0.1, 1, n) * 1e290,
}


class Case(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    n_classes: int
    categorical: list


def make_case(rng, n_rows, kinds, n_classes):
    X = np.column_stack([COLUMNS[kind](rng, n_rows) for kind in kinds]).astype(rng.choice(["f4", "f8"]))
    signal = np.sin(2 * np.nan_to_num(X, nan=0.7)) @ rng.normal(size=len(kinds)) + rng.normal(size=n_rows)
    y = (np.floor(signal) % n_classes).astype(np.int32) if n_classes else signal
    return Case(X, y, n_classes, [j for j, kind in enumerate(kinds) if kind == "category"])


@contextmanager
def open_grower(case, tree, layout=np.asarray):
    """Yield a function that grows a tree for given weights. Successive trees reuse one learner."""
    codes = {str(code): code for code in range(N_CATEGORIES)}
    schema, matrix = Schema(case.X.shape[1], None, dict.fromkeys(case.categorical, codes)), layout(case.X)

    def grow(weights, seed=0, is_bootstrap=False):
        draws = np.repeat(np.arange(len(weights)), weights.astype(int)) if is_bootstrap else None
        if case.n_classes:
            problem = Problem(case.y, weights, np.arange(case.n_classes), draws, steady=seed % 2 == 0)
        else:
            problem = Problem(weights * case.y, weights, None, draws)
        fitted, readout = learner.fit(problem, [seed])
        expected = np.full(len(weights), -1)
        for index, _, rows in iterate_nodes(fitted, case.X):
            expected[rows] = index
        np.testing.assert_array_equal(readout.cells, expected, "leaves in training")
        np.testing.assert_array_equal(find_leaves(fitted, matrix), expected, "leaves in prediction")
        return fitted

    with start_parallel_context(1) as parallel:
        training = TrainingData(FeatureMatrix(matrix, matrix), schema, None, parallel)
        learner = TreeLearner(tree, training, "class" if case.n_classes else "number")
        yield grow


def compute_left_mask(tree, node, values):
    """Return whether the split at `node` sends each of a feature's `values` left."""
    if node["category_set"] < 0:
        left = values.astype(np.float64) <= node["threshold"]
    else:
        word = int(tree.category_sets[node["category_set"], 0])
        left = np.isin(values, [code for code in range(N_CATEGORIES) if word >> code & 1])
    return np.where(np.isnan(values), bool(node["missing_left"]), left)


def iterate_nodes(tree, X):
    """Yield each node's index, depth and row indices, parents first."""
    stack = [(0, 0, np.arange(len(X)))]
    while stack:
        index, depth, rows = stack.pop()
        yield index, depth, rows
        if (node := tree.nodes[index])["feature"] >= 0:
            left = compute_left_mask(tree, node, X[rows, node["feature"]])
            stack += [(node["left"], depth + 1, rows[left]), (node["left"] + 1, depth + 1, rows[~left])]


def compute_score(criterion, sums):
    """Return minus the weighted impurity, up to a constant. The last two `sums` are weight and count."""
    target_sums, weight = sums[..., :-2], np.maximum(sums[..., -2:-1], 1e-300)
    if criterion == "error":
        return target_sums.max(axis=-1)
    if criterion == "entropy":
        return (target_sums * np.log2(np.maximum(target_sums / weight, 1e-300))).sum(axis=-1)
    return (target_sums * (target_sums / weight)).sum(axis=-1)


def enumerate_splits(values, statistics, categorical):
    """Return the left and the right sums of `statistics` for every possible split of one column."""
    if categorical:
        codes = np.nan_to_num(values, nan=N_CATEGORIES).astype(int)
        left = np.arange(2 ** (N_CATEGORIES + 1))[:, None] >> codes & 1
        return left @ statistics, (1 - left) @ statistics
    sorted_rows = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    missing, zero = statistics[np.isnan(values)].sum(axis=0), np.zeros((1, statistics.shape[1]))
    positions = np.flatnonzero(np.diff(values[sorted_rows], prepend=-np.inf, append=np.inf))
    left = np.vstack([zero, statistics[sorted_rows].cumsum(axis=0)])[positions]
    right = np.vstack([statistics[sorted_rows[::-1]].cumsum(axis=0)[::-1], zero])[positions]
    return np.vstack([left, left + missing]), np.vstack([right + missing, right])


def compute_best_gains(criterion, X, statistics, categorical, min_leaf):
    """Return each column's best gain, or -inf if no split leaves `min_leaf` rows on both sides."""
    gains = []
    for j, values in enumerate(X.T):
        left, right = enumerate_splits(values, statistics, j in categorical)
        is_allowed = np.minimum(left[:, -1], right[:, -1]) >= min_leaf
        gains.append(
            (compute_score(criterion, left) + compute_score(criterion, right))[is_allowed].max(
                initial=-np.inf
            )
        )
    return np.array(gains) - compute_score(criterion, statistics.sum(axis=0))


def check_every_node(tree, parameters, case, weights, is_bootstrap=False):
    """Assert that each node's counts, value, gain and split agree with brute force."""
    criterion = parameters.criterion
    for index, depth, routed_rows in iterate_nodes(tree, case.X):
        node, rows = tree.nodes[index], routed_rows[weights[routed_rows] > 0]
        weight_scale = weights[rows].max()
        X, y, scaled_weights = case.X[rows], case.y[rows], weights[rows] / weight_scale
        targets = np.eye(case.n_classes)[y] if case.n_classes else y[:, None]
        counts = weights[rows] if is_bootstrap else np.ones(len(rows))
        statistics = np.column_stack([targets * scaled_weights[:, None], scaled_weights, counts])
        # Entropy multiplies a class weight's rounding error by its surprisal, of up to about 50 bits.
        tolerance = (
            TOLERANCE * (scaled_weights @ (targets**2).sum(axis=1)) * (50 if criterion == "entropy" else 1)
        )
        assert (node["n_rows"], node["cover"]) == (counts.sum(), len(routed_rows))
        assert node["n_rows"] >= parameters.min_samples_leaf or index == 0
        assert node["weight"] / weight_scale == pytest.approx(scaled_weights.sum(), rel=1e-9)
        np.testing.assert_allclose(
            tree.values[index], scaled_weights @ targets / scaled_weights.sum(), atol=1e-9
        )
        if depth == parameters.max_depth:
            assert node["feature"] < 0
            continue
        gains = compute_best_gains(criterion, X, statistics, case.categorical, parameters.min_samples_leaf)
        if node["feature"] < 0:
            assert gains.max() <= tolerance, f"node {index} was left unsplit"
            continue
        values = X[:, node["feature"]].astype(np.float64)
        left = compute_left_mask(tree, node, values)
        sides = np.array([statistics[left].sum(axis=0), statistics[~left].sum(axis=0)])
        gain = compute_score(criterion, sides).sum() - compute_score(criterion, statistics.sum(axis=0))
        assert node["gain"] / weight_scale == pytest.approx(gain, abs=tolerance), f"node {index}"
        if parameters.splitter == "best":
            best = gains.max() if parameters.max_features is None else gains[node["feature"]]
            assert gain == pytest.approx(best, abs=tolerance), f"node {index}"
            check_threshold(node, values, left, parameters.max_bins is None)


def check_threshold(node, values, left, is_exact):
    """Assert that an exact numeric threshold is the midpoint between the two sides' values."""
    below, above = values[left & ~np.isnan(values)], values[~left & ~np.isnan(values)]
    if node["category_set"] >= 0 or not is_exact:
        return
    if len(below) and len(above):
        assert node["threshold"] == below.max() / 2 + above.min() / 2
    else:
        assert np.isinf(node["threshold"])


def check_all_weights(rng, case, tree, layout=np.asarray, kinds=tuple(WEIGHTS)):
    """Grow and check one tree for each of the `kinds` of weights."""
    with open_grower(case, tree, layout) as grow:
        for kind in kinds:
            weights = WEIGHTS[kind](rng, len(case.y))
            try:
                check_every_node(grow(weights, int(rng.integers(1000))), tree, case, weights)
            except AssertionError as error:
                error.add_note(f"{kind} weights, shape {case.X.shape}, {tree}")
                raise


def set_bin_count(monkeypatch, bin_count):
    """Make exact splits use up to ``bin_count`` bins: one number, or one for each feature."""
    monkeypatch.setattr(tree_learner, "choose_bin_counts", lambda X, *_: np.full(X.shape[1], bin_count))


@pytest.mark.parametrize(("criterion", "n_classes"), TASKS)
class TestEveryNodeHasTheBestSplit:
    def test_in_tiny_tables(self, criterion, n_classes):
        rng = np.random.default_rng(0)
        for n_rows in (1, 2, 2, 3, 3, 4, 5, 7, 9, 17, 33):
            case = make_case(rng, n_rows, rng.choice(NUMERIC, 3), n_classes)
            check_all_weights(rng, case, Tree(None, criterion=criterion))

    @pytest.mark.parametrize("layout", [np.asfortranarray, sparse.csr_array])
    def test_in_columns_of_every_kind(self, criterion, n_classes, layout):
        rng = np.random.default_rng(1)
        case = make_case(rng, 300, NUMERIC, n_classes)
        check_all_weights(rng, case, Tree(4, criterion=criterion), layout)

    @pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
    def test_where_splits_fall_inside_bins(self, criterion, n_classes, layout):
        rng = np.random.default_rng(2)
        case = make_case(rng, 4000, ["continuous", "many repeated", "missing", "mostly zeros"], n_classes)
        kinds = ["equal", "some zero", "boosted", "extreme"]
        check_all_weights(rng, case, Tree(4, criterion=criterion), layout, kinds)

    @pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
    def test_with_bins_from_a_sample_of_the_rows(self, criterion, n_classes, layout, monkeypatch):
        monkeypatch.setattr(binning, "SAMPLE_SIZE", 300)
        rng = np.random.default_rng(2)
        kinds = ["continuous", "many repeated", "missing", "zeros", "mostly zeros", "repeated"]
        case = make_case(rng, 6000, kinds, n_classes)
        check_all_weights(rng, case, Tree(5, criterion=criterion), layout, ["some zero", "boosted"])

    @pytest.mark.parametrize(("bin_count", "sample_size"), [(300, 5000), (1000, 2500), (2040, 5000)])
    def test_with_16_bit_bins(self, criterion, n_classes, bin_count, sample_size, monkeypatch):
        set_bin_count(monkeypatch, bin_count)
        monkeypatch.setattr(binning, "SAMPLE_SIZE", sample_size)
        rng = np.random.default_rng(14)
        case = make_case(rng, 5000, [*NUMERIC[:9], "continuous"], n_classes)
        check_all_weights(rng, case, Tree(4, criterion=criterion), kinds=["some zero"])

    def test_in_several_panels_and_sparse_groups(self, criterion, n_classes):
        rng = np.random.default_rng(15)
        kinds = ["continuous", "repeated", "missing"] * 45 + ["mostly zeros", "rare"] * 10
        case = make_case(rng, 600, kinds, n_classes)
        check_all_weights(rng, case, Tree(3, criterion=criterion), kinds=["some zero"])

    def test_in_very_sparse_columns(self, criterion, n_classes):
        rng = np.random.default_rng(3)
        case = make_case(rng, 2000, ["rare"] * 4 + ["rare missing", "all zeros"], n_classes)
        kinds = ["equal", "some zero", "extreme"]
        check_all_weights(rng, case, Tree(7, criterion=criterion), sparse.csr_array, kinds)

    def test_with_min_samples_leaf(self, criterion, n_classes):
        rng = np.random.default_rng(4)
        case = make_case(rng, 1200, ["continuous", "repeated", "missing", "zeros"], n_classes)
        tree = Tree(4, criterion=criterion, min_samples_leaf=37)
        check_all_weights(rng, case, tree, kinds=["equal", "some zero", "boosted"])

    def test_for_the_feature_sampled_by_max_features(self, criterion, n_classes):
        rng = np.random.default_rng(5)
        case = make_case(rng, 1200, ["continuous", "repeated", "missing", "zeros", "constant"], n_classes)
        tree = Tree(4, criterion=criterion, max_features=2)
        check_all_weights(rng, case, tree, kinds=["some zero", "extreme"])

    def test_with_more_bins_than_distinct_values(self, criterion, n_classes):
        rng = np.random.default_rng(6)
        case = make_case(rng, 500, ["repeated", "repeated", "mostly missing", "constant"], n_classes)
        check_all_weights(rng, case, Tree(4, criterion=criterion, max_bins=32), kinds=["equal", "some zero"])

    def test_with_incremental_weight_updates(self, criterion, n_classes):
        rng = np.random.default_rng(7)
        case = make_case(rng, 1500, ["continuous", "missing", "mostly zeros"], n_classes)
        tree, weights = Tree(2, criterion=criterion), np.ones(1500)
        with open_grower(case, tree) as grow:
            for factor in (1, 1.5, 1.5, 0.3, 0, 40, 1e9, 1e-20, 2):
                weights[rng.random(1500) < 0.2] *= factor
                check_every_node(grow(weights), tree, case, weights)


@pytest.mark.parametrize(("criterion", "n_classes"), [("gini", 2), ("squared_error", 0)])
@pytest.mark.parametrize("parameters", [{}, {"max_features": 2}, {"splitter": "random"}], ids=str)
def test_small_nodes_match_brute_force_with_16_bit_bins(criterion, n_classes, parameters, monkeypatch):
    set_bin_count(monkeypatch, 2040)
    rng = np.random.default_rng(16)
    case = make_case(rng, 700, ["continuous", "many repeated", "missing", "category"], n_classes)
    check_all_weights(rng, case, Tree(7, criterion=criterion, **parameters), kinds=["some zero"])


@pytest.mark.parametrize(("criterion", "n_classes"), [("gini", 2), ("squared_error", 0)])
def test_direct_search_of_ranked_and_refined_groups_matches_brute_force(criterion, n_classes, monkeypatch):
    """Nodes of 65 to 128 rows rank a group of single-valued bins, and refine a continuous group."""
    set_bin_count(monkeypatch, [255] * 90 + [3] * 10)
    rng = np.random.default_rng(17)
    case = make_case(rng, 720, ["many repeated"] * 90 + ["continuous"] * 10, n_classes)
    check_all_weights(rng, case, Tree(5, criterion=criterion, max_features=16), kinds=["random"] * 3)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_narrow_histograms_of_several_panels_and_sparse_groups_find_the_best_split(layout):
    rng = np.random.default_rng(18)
    case = make_case(rng, 5000, ["repeated"] * 135 + ["mostly zeros", "rare", "rare missing"] * 8, 0)
    X, weights = np.round(case.X * 4), WEIGHTS["random"](rng, 5000)
    y = case.y / 8 + 3 * (X[:, 135] > 0) + 9 * (X[:, 136] < 0) + (X[:, 134] > 0)
    with open_grower(Case(X, y, 0, []), Tree(3, max_bins=255), layout) as grow:
        tree = grow(weights)
    assert {134, 135, 136} <= set(tree.nodes["feature"])
    statistics = np.column_stack([weights * y, weights, np.ones(5000)])
    for index, depth, rows in iterate_nodes(tree, X):
        assert tree.values[index, 0] == pytest.approx(np.average(y[rows], weights=weights[rows]), abs=1e-9)
        if depth < 3:
            gains = compute_best_gains("squared_error", X[rows], statistics[rows], [], 1)
            assert tree.nodes["gain"][index] == pytest.approx(gains.max(), rel=1e-3)
            assert gains[tree.nodes["feature"][index]] == pytest.approx(gains.max(), rel=1e-3)


@pytest.mark.parametrize(("criterion", "n_classes"), ORDERED_TASKS)
@pytest.mark.parametrize("n_rows", [12, 400])
def test_categorical_split_is_the_best_subset(criterion, n_classes, n_rows):
    rng = np.random.default_rng(8)
    case = make_case(rng, n_rows, ["category", "repeated", "category"], n_classes)
    check_all_weights(rng, case, Tree(4, criterion=criterion))


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("min_leaf", [1, 9])
def test_bootstrap_rows_count_as_copies_and_out_of_bag_rows_get_leaves(layout, min_leaf):
    rng = np.random.default_rng(9)
    case = make_case(rng, 1500, ["continuous", "missing", "zeros", "rare", "repeated"], 0)
    tree = Tree(6, criterion="squared_error", min_samples_leaf=min_leaf)
    with open_grower(case, tree, layout) as grow:
        for _ in range(2):
            counts = rng.poisson(1, 1500).astype(float)
            check_every_node(grow(counts, is_bootstrap=True), tree, case, counts, is_bootstrap=True)


@pytest.mark.parametrize("n_classes", [0, 2, 4])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"splitter": "random"},
        {"max_bins": 5},
        {"max_bins": 256, "splitter": "random"},
        {"max_features": 1},
        {"max_leaf_nodes": 20},
        {"max_features": 3, "splitter": "random", "max_bins": 16},
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_node_row_counts_match_prediction(n_classes, parameters, layout):
    rng = np.random.default_rng(10)
    case = make_case(rng, 1500, list(COLUMNS) if layout is np.asarray else NUMERIC, n_classes)
    weights = WEIGHTS["some zero"](rng, 1500)
    with open_grower(case, Tree(9, **parameters), layout) as grow:
        tree = grow(weights)
    assert len(tree.nodes) > 7
    for index, _, rows in iterate_nodes(tree, case.X):
        assert tree.nodes["n_rows"][index] == np.count_nonzero(weights[rows]) > 0
        assert abs(tree.nodes["weight"][index] - weights[rows].sum()) < 1e-9


def test_random_thresholds_are_uniform_over_the_range():
    rng = np.random.default_rng(11)
    X = rng.random((1000, 1)) ** 4
    with open_grower(Case(X, X[:, 0].copy(), 0, []), Tree(splitter="random")) as grow:
        thresholds = np.sort([grow(np.ones(1000), seed).nodes["threshold"][0] for seed in range(300)])
    # Kolmogorov's distance passes 2 / sqrt(n) less than once in a thousand.
    assert np.abs(thresholds - np.linspace(X.min(), X.max(), 300)).max() < 2 / np.sqrt(300)


@pytest.mark.parametrize(("max_features", "n_tried"), [(1, 1), (0.5, 4), ("sqrt", 2), ("log2", 3)])
def test_best_feature_is_selected_at_the_max_features_sampling_rate(max_features, n_tried):
    X = np.random.default_rng(12).normal(size=(100, 8))
    with open_grower(Case(X, X[:, 5].copy(), 0, []), Tree(max_features=max_features)) as grow:
        root_features = np.array([grow(np.ones(100), seed).nodes["feature"][0] for seed in range(500)])
    assert np.mean(root_features == 5) == pytest.approx(n_tried / 8, abs=0.06)


@pytest.mark.parametrize("max_bins", [2, 7, 40])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_max_bins_limits_the_thresholds_and_takes_the_best_of_them(max_bins, layout):
    rng = np.random.default_rng(13)
    case, weights = make_case(rng, 2000, ["continuous"], 0), np.ones(2000)
    with open_grower(case, Tree(None, max_bins=max_bins), layout) as grow:
        tree = grow(weights)
    edges = np.unique(tree.nodes["threshold"][tree.nodes["feature"] >= 0])
    assert max_bins // 2 <= len(edges) < max_bins
    statistics = np.column_stack([case.y, weights, weights])
    best = compute_best_gains(
        "squared_error", np.searchsorted(edges, case.X).astype(float), statistics, [], 1
    )
    assert tree.nodes["gain"][0] == pytest.approx(best[0])


@pytest.mark.parametrize("criterion", ["gini", "entropy", "error"])
@pytest.mark.parametrize("n_copies", [1, 500])
def test_ties_go_to_the_lowest_feature_then_the_lowest_threshold(criterion, n_copies):
    x, y = np.arange(3.0 * n_copies), np.repeat(np.int32([0, 1, 0]), n_copies)
    with open_grower(Case(np.column_stack([x, x, -x]), y, 2, []), Tree(criterion=criterion)) as grow:
        root = grow(np.where(y, 2.0, 1.0)).nodes[0]
    assert (root["feature"], root["threshold"]) == (0, n_copies - 0.5)
