"""The plotted data, compared with values computed from the models' public methods."""

import io
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import sparse
from scipy.stats import binomtest
from sklearn.datasets import make_moons
from sklearn.naive_bayes import GaussianNB

import stagewise as sw
from stagewise.analysis.plots.style import (
    compute_grid_shape,
    downsample_curve,
    get_literal_properties,
    shorten_text,
)

X, y = make_moons(150, noise=0.3, random_state=0)
X_test, y_test = make_moons(400, noise=0.3, random_state=1)


def create_axes(n=1):
    return Figure(layout="constrained").subplots(1, n)


def get_lines(ax):
    return {line.get_label(): line.get_xydata().T for line in ax.lines}


def render_svg(ax):
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        np.ravel(ax)[0].figure.savefig(buffer, format="svg")
    return buffer.getvalue()


def fit_and_analyze(model, X, y):
    return sw.analyze(model.fit(X, y), X, y)


@pytest.fixture(scope="module")
def moons_analysis():
    return sw.analyze(sw.AdaBoostClassifier(n_estimators=20).fit(X, y), X, y, X_test, y_test)


def test_error_plot_shows_staged_errors_and_textbook_bounds(moons_analysis):
    curves, errors = (
        get_lines(moons_analysis.plot_errors(create_axes())),
        moons_analysis.model.estimator_errors_,
    )
    train, test, product, bound = (values for _, values in curves.values())
    np.testing.assert_allclose(train, 1 - np.array(list(moons_analysis.model.staged_score(X, y))))
    np.testing.assert_allclose(test, 1 - np.array(list(moons_analysis.model.staged_score(X_test, y_test))))
    np.testing.assert_allclose(product, np.cumprod(2 * np.sqrt(errors * (1 - errors))))
    np.testing.assert_allclose(bound, np.exp(-2 * np.cumsum((0.5 - errors) ** 2)))


def test_edge_plot_matches_estimator_errors(moons_analysis):
    (_, alpha), (_, edge) = get_lines(moons_analysis.plot_edges(create_axes())).values()
    errors = moons_analysis.model.estimator_errors_
    np.testing.assert_allclose(edge, 0.5 - errors)
    np.testing.assert_allclose(alpha, 0.5 * np.log((1 - errors) / errors))


def test_margin_plot_shows_distribution_of_votes(moons_analysis):
    x, fraction = get_lines(moons_analysis.plot_margins([7], create_axes()))["After 7 rounds"]
    votes = [2 * (learner.predict(X) == y) - 1 for learner in moons_analysis.model.estimators_[:7]]
    margins = np.average(votes, axis=0, weights=moons_analysis.model.estimator_weights_[:7])
    for rho in np.linspace(-0.99, 0.99, 30):
        assert fraction[x <= rho][-1] == pytest.approx(np.mean(margins <= rho))


def test_margin_plot_uses_sample_weights():
    weights = np.where(y == 1, 5.0, 1.0)
    model = sw.AdaBoostClassifier(n_estimators=5).fit(X, y, sample_weight=weights)
    x, fraction = (
        sw.analyze(model, X, y, sample_weight=weights).plot_margins(5, create_axes()).lines[-1].get_data()
    )
    assert fraction[x <= 0][-1] == pytest.approx(1 - model.score(X, y, sample_weight=weights))


def test_loss_plot_matches_textbook_values(moons_analysis):
    curves = get_lines(moons_analysis.plot_losses(create_axes()))
    at_minus_one = [np.interp(-1, *curve) for curve in curves.values()]
    np.testing.assert_allclose(at_minus_one, [1, np.e, np.log2(1 + np.e**2), 4, 2])


def test_importance_plot_shows_largest_first(moons_analysis):
    ax = moons_analysis.plot_importances(1, create_axes())
    assert [bar.get_width() for bar in ax.patches] == [moons_analysis.model.feature_importances_.max()]


def test_reliability_plot_uses_test_rows(moons_analysis):
    predicted, observed = moons_analysis.plot_reliability(create_axes()).lines[1].get_xydata().T
    count = moons_analysis.reliability(10)["count"]
    count = count[count > 0]
    assert np.average(observed, weights=count) == pytest.approx(y_test.mean())
    assert np.average(predicted, weights=count) == pytest.approx(
        moons_analysis.model.predict_proba(X_test)[:, 1].mean()
    )


def test_reliability_plot_shows_wilson_intervals(moons_analysis):
    bins, ax = moons_analysis.reliability(10), moons_analysis.plot_reliability(create_axes())
    for bar, fraction, n in zip(
        ax.collections[0].get_segments(), bins["observed"], bins["count"], strict=True
    ):
        np.testing.assert_allclose(
            bar[:, 1], binomtest(round(fraction * n), n).proportion_ci(method="wilson"), atol=1e-4
        )


def test_round_plot_shows_weights_learner_and_ensemble_regions(moons_analysis):
    left, right = moons_analysis.plot_round(2, create_axes(2))
    errors, wrong = (
        moons_analysis.model.estimator_errors_[0],
        moons_analysis.model.estimators_[0].predict(X) != y,
    )
    sizes = left.collections[-1].get_sizes()
    np.testing.assert_allclose(sizes / sizes.min(), np.where(wrong, (1 - errors) / errors, 1)[y == 1])
    for ax, model in (left, moons_analysis.model.estimators_[1]), (right, moons_analysis.model.truncated(2)):
        first_class = ax.collections[0].get_paths()[0]
        assert np.mean(first_class.contains_points(X) == (model.predict(X) == 0)) > 0.97


def test_round_plot_of_one_feature_shows_predictions():
    x, labels = np.arange(10.0)[:, None], np.array([1, 1, 1, -1, -1, -1, 1, 1, 1, -1])
    for model in sw.AdaBoostClassifier(n_estimators=3), sw.L2BoostRegressor(n_estimators=3):
        ax = fit_and_analyze(model, x, labels).plot_round(2, create_axes(2))[1]
        expected = model.truncated(2).predict(x)
        expected = expected > 0 if hasattr(model, "classes_") else expected
        np.testing.assert_allclose(np.interp(x[:, 0], *ax.lines[0].get_data()), expected)


def test_labels_of_many_long_class_names_overlap_nothing():
    labels = np.array([f"a long name of class {i}" for i in range(26)])[np.arange(150) % 26]
    analysis = fit_and_analyze(sw.GradientBoostingClassifier(n_estimators=2), 1e6 * X, labels)
    for plot, size in (
        (analysis.plot_confusion_matrix, (9.3, 9.3)),
        (analysis.plot_roc, (5.2, 5)),
        (analysis.plot_effects, (4, 4)),
    ):
        ax = plot(ax=Figure(size, layout="constrained").subplots())
        ax.figure.draw_without_rendering()
        artists = [*ax.texts, ax.xaxis.label, ax.yaxis.label]
        for axis in ax.xaxis, ax.yaxis:  # ticks outside the limits are not drawn
            low, high = sorted(axis.get_view_interval())
            artists += [tick.label1 for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
        boxes = [artist.get_window_extent() for artist in artists if artist.get_text()]
        if legend := ax.get_legend():
            boxes.append(legend.get_window_extent())
            assert 0 <= boxes[-1].y0 < boxes[-1].y1 < ax.bbox.y0
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.parametrize(
    ("model", "n_classes"),
    [
        (sw.AdaBoostClassifier(), 2),
        (sw.AdaBoostClassifier(), 3),
        (sw.LogitBoostClassifier(), 3),
        (sw.GradientBoostingRegressor(max_depth=1), 0),
        (sw.L2BoostRegressor(estimator=sw.Linear()), 0),
    ],
)
def test_shape_functions_sum_to_decision_function(model, n_classes):
    random = np.random.default_rng(0)
    features = pd.DataFrame(
        {"size": random.normal(size=200), "kind": random.choice(["a", "b", "c", None], 200)}
    )
    target = features["size"] + 2 * (features["kind"] == "b") + random.normal(size=200) / 3
    features.loc[::7, "size"] = np.nan
    target = pd.qcut(target, n_classes, labels=False) if n_classes else target
    numeric_ax, categorical_ax = fit_and_analyze(model, features, target).plot_shapes(
        ["size", "kind"], create_axes(2)
    )

    scores = (model.decision_function(features) if n_classes else model.predict(features)).reshape(200, -1)
    names = [label.get_text() for label in categorical_ax.get_xticklabels()]
    positions = [names.index(kind) for kind in features["kind"].fillna("missing")]
    for i, score in enumerate(scores.T):
        curve, missing = numeric_ax.lines[1 + i], numeric_ax.lines[1 + scores.shape[1] + i].get_ydata()[0]
        total = np.where(features["size"].isna(), missing, np.interp(features["size"], *curve.get_data()))
        total += categorical_ax.lines[1 + i].get_ydata()[positions]
        np.testing.assert_allclose(total, score - score.mean(), atol=1e-9)


@pytest.mark.parametrize(
    ("model", "features", "target", "expected_plots"),
    [
        (sw.AdaBoostClassifier(n_estimators=1), sparse.csr_array(X), y, {"round", "shapes", "margins"}),
        (
            sw.AdaBoostClassifier(GaussianNB(), n_estimators=2),
            pd.DataFrame(X, columns=["a", "b"]),
            y,
            {"round"},
        ),
        (sw.GradientBoostingClassifier(n_estimators=3), X, y + (X[:, 0] > 1), {"round", "reliability"}),
        (sw.AdaBoostRegressor(n_estimators=3), X, X[:, 0] * X[:, 1], {"round", "importances"}),
    ],
)
def test_only_listed_plots_are_drawn(model, features, target, expected_plots):
    analysis, rc_params = fit_and_analyze(model, features, target), repr(matplotlib.rcParams)
    assert {f"plot_{name}" for name in expected_plots} <= set(analysis.pictures())
    for name in (name for name in dir(analysis) if name.startswith("plot_")):
        arguments, ax = [1] * (name == "plot_round"), create_axes()
        if name in analysis.pictures():
            assert getattr(analysis, name)(*arguments, ax=ax) is ax
            assert ax.has_data()
        else:
            with pytest.raises(ValueError, match=f"{name} does not apply: [a-zA-Z]"):
                getattr(analysis, name)(*arguments, ax=ax)
    assert repr(matplotlib.rcParams) == rc_params


def test_names_and_labels_render_literally():
    names, labels = ["$x$ <script>", "_$\\frac$\0"], np.array(["$a$", "_hidden"])
    analysis = fit_and_analyze(
        sw.AdaBoostClassifier(n_estimators=5), pd.DataFrame(X, columns=names), labels[y]
    )
    rendered_names = {"$x$ <script>", "_$\\frac$ "}
    for ax, expected in (
        (analysis.plot_round(3, create_axes()), rendered_names | set(labels)),
        (analysis.plot_importances(ax=create_axes()), rendered_names),
        (analysis.plot_shapes(ax=create_axes(2)), rendered_names),
    ):
        assert expected <= set(ElementTree.fromstring(render_svg(ax)).itertext())


@pytest.mark.filterwarnings("error")
def test_chinese_text_has_glyphs():
    if len(get_literal_properties("年龄")["fontfamily"]) == len(matplotlib.rcParams["font.family"]):
        pytest.skip("no CJK font is installed")
    analysis = fit_and_analyze(
        sw.AdaBoostClassifier(n_estimators=5), pd.DataFrame(X, columns=["年龄", "收入"]), y
    )
    assert "年龄" in render_svg(analysis.plot_importances(ax=create_axes()))


def test_shortened_text_keeps_both_ends():
    assert shorten_text("start" + "x" * 500 + "end", 12) == "startxx…xend"
    assert len(shorten_text("长" * 100, 12)) <= 6


def test_large_data_gives_small_render_svg():
    analysis = fit_and_analyze(
        sw.AdaBoostClassifier(n_estimators=30), *make_moons(30_000, noise=0.3, random_state=0)
    )
    assert len(render_svg(analysis.plot_margins(ax=create_axes()))) < 100_000
    assert len(render_svg(analysis.plot_round(30, create_axes()))) < 400_000
    wave = np.sin(np.arange(50_000.0))
    wave[12_345] = 9
    assert len(downsample_curve(wave)) <= 602
    assert 12_345 in downsample_curve(wave)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda a: a.plot_round(0), "k must be an integer from 1 to 20. Got 0"),
        (lambda a: a.plot_margins([21]), "from 1 to 20. Got 21"),
        (lambda a: a.plot_margins([]), "rounds is empty"),
        (lambda a: a.plot_importances(-1), "n must be"),
        (lambda a: a.plot_shapes("age"), "name or an index from 0 to 1. Got 'age'"),
        (lambda a: a.plot_shapes([0, 1], create_axes()), "2 panels, but ax holds 1"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(moons_analysis, draw, message):
    with pytest.raises(ValueError, match=message):
        draw(moons_analysis)


def test_grid_fits_panels_without_empty_row():
    for n in range(1, 20):
        rows, columns = compute_grid_shape(n)
        assert (rows - 1) * columns < n <= rows * columns


def test_importing_analyze_does_not_import_matplotlib():
    code = "import sys, stagewise; stagewise.analyze; assert 'matplotlib' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
