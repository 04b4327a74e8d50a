"""The plots and the report of GAMBoost models, compared with ``get_term_tables`` and with the rows."""

import datetime
import html
import itertools
import re

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from matplotlib.patches import StepPatch
from scipy import sparse

import stagewise as sw
from stagewise.analysis import report
from stagewise.analysis.plots.terms import PANEL_SIZE

MARKUP = r"$\bad{$ <b>"
TIMES = "\N{MULTIPLICATION SIGN}"
PAIRS = [("level", "date"), ("town", MARKUP), ("town", "shop")]


def create_axes():
    return Figure(PANEL_SIZE, layout="constrained").add_subplot()


def get_steps(ax):
    """Return the histogram, and then each score's band and curve."""
    return [patch.get_data() for patch in ax.patches if isinstance(patch, StepPatch)]


def get_tick_labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def list_sections(page):
    return re.findall(r'<section id="(\w+)"', page)


@pytest.fixture(scope="module")
def rows():
    random, row_count = np.random.default_rng(0), 900
    level, day, town, shop = (random.integers(count, size=row_count) for count in (6, 700, 25, 300))
    amount, is_missing = random.lognormal(5, 2, row_count), random.random(row_count) < 0.1
    X = pl.DataFrame(
        {
            "level": pl.Series(np.where(is_missing, np.nan, level), nan_to_null=True),
            "date": [datetime.date(2021, 1, 1) + datetime.timedelta(int(days)) for days in day],
            MARKUP: amount,
            "town": [f"The municipality number {code} of the northern region" for code in town],
            "shop": [f"shop {code}" for code in shop],
            "constant": np.ones(row_count),
        }
    )
    y = np.where(is_missing, 4, level * (day > 350)) + np.log(amount) + town % 3 + shop % 2
    return X, y + 0.1 * random.normal(size=row_count)


@pytest.fixture(scope="module")
def analysis(rows):
    return sw.analyze(sw.GAMBoostRegressor(interactions=PAIRS, random_state=0).fit(*rows), *rows)


def test_curve_shows_contributions_spreads_and_row_counts(analysis, rows):
    ax, table = analysis.plot_terms("level", create_axes()), analysis.model.get_term_tables()["level"]
    histogram, band, curve = get_steps(ax)
    values, spreads = table["contribution"].to_numpy(), table["spread"].to_numpy()
    np.testing.assert_allclose(curve.values, values[:-1])
    np.testing.assert_allclose(curve.edges[1:-1], table["upper"][:-2])
    np.testing.assert_allclose(
        [band.baseline, band.values], [(values - spreads)[:-1], (values + spreads)[:-1]]
    )
    counts = np.bincount(rows[0]["level"].drop_nulls().cast(int))
    np.testing.assert_allclose(histogram.values / histogram.values.sum(), counts / counts.sum())
    (marker,) = [line for line in ax.lines if line.get_marker() == "o"]
    np.testing.assert_allclose(marker.get_xydata(), [[ax.get_xticks()[-1], values[-1]]])
    assert get_tick_labels(ax.xaxis)[-1] == "missing"
    assert ax.transLimits.transform((0, band.baseline.min()))[1] > histogram.values.max()


def test_skewed_column_has_equal_intervals_labelled_by_their_edges(analysis):
    ax, table = analysis.plot_terms(2, create_axes()), analysis.model.get_term_tables()[MARKUP]
    assert "equal widths" in ax.get_xlabel()
    np.testing.assert_array_equal(np.diff(get_steps(ax)[-1].edges), 1)
    labels = [label.replace(",", "").replace("k", "e3") for label in get_tick_labels(ax.xaxis)]
    assert len(labels) > 2
    np.testing.assert_allclose(
        np.array(labels, float), table["upper"].to_numpy()[np.array(ax.get_xticks()) - 1]
    )


def test_categories_are_the_most_important_and_have_distinct_labels(analysis):
    ax, table = analysis.plot_terms("town", create_axes()), analysis.model.get_term_tables()["town"]
    expected = table.top_k(16, by=pl.col("rows") * pl.col("contribution") ** 2).sort("contribution").reverse()
    np.testing.assert_allclose(ax.lines[0].get_xdata(), expected["contribution"])
    numbers = [re.findall(r"\d+", label) for label in get_tick_labels(ax.yaxis)]
    assert numbers == [re.findall(r"\d+", label) for label in expected["label"]]
    assert "16 of 25 categories" in ax.get_xlabel()


def test_heat_map_shows_the_table_on_a_scale_centred_on_zero(analysis):
    name = f"level {TIMES} date"
    ax, table = analysis.plot_terms(name, create_axes()), analysis.model.get_term_tables()[name]
    mesh, expected = ax.collections[0], table.filter(~pl.col("missing_2"))["contribution"]
    np.testing.assert_allclose(mesh.get_array().T.compressed(), expected)
    assert -mesh.norm.vmin == mesh.norm.vmax == table["contribution"].abs().max()
    assert all(re.fullmatch(r"202[12]-\d\d-\d\d", label) for label in get_tick_labels(ax.yaxis))


def test_default_terms_are_in_order_of_variance(analysis):
    variances = {
        name: (table["rows"] * table["contribution"] ** 2).sum()
        for name, table in list(analysis.model.get_term_tables().items())[1:]
    }
    panels = analysis.plot_terms(ax=[create_axes() for _ in range(4)])
    assert [ax.get_title() for ax in panels] == sorted(variances, key=variances.get, reverse=True)[:4]


def test_only_a_much_smaller_term_gets_a_finer_scale():
    X = np.random.default_rng(0).integers(2, size=(300, 3))
    y = X @ [100.0, 50.0, 5.0] + np.random.default_rng(1).normal(0, 5, 300)
    analysis = sw.analyze(sw.GAMBoostRegressor(interactions=0, random_state=0).fit(X, y), X, y)
    panels = analysis.plot_terms(ax=[create_axes() for _ in range(3)])
    assert panels[0].get_ylim() == panels[1].get_ylim() != panels[2].get_ylim()
    assert ["finer scale" in ax.texts[0].get_text() for ax in panels] == [False, False, True]


@pytest.mark.parametrize("name", ["date", MARKUP, "shop", "constant", *map(f" {TIMES} ".join, PAIRS)])
def test_labels_are_inside_the_figure_and_do_not_overlap(analysis, name):
    ax = analysis.plot_terms(name, create_axes())
    ax.figure.draw_without_rendering()
    texts = [
        ax.title,
        ax.xaxis.label,
        ax.yaxis.label,
        *ax.texts,
        *ax.get_xticklabels(),
        *ax.get_yticklabels(),
    ]
    boxes = [text.get_window_extent() for text in texts if text.get_text()]
    assert not any(first.overlaps(second) for first, second in itertools.combinations([*boxes, ax.bbox], 2))
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_report_has_leading_terms_and_nothing_about_rounds(analysis, monkeypatch):
    monkeypatch.setattr(report, "_MAX_MAIN_EFFECTS", 2)
    monkeypatch.setattr(report, "_MAX_PAIRS", 1)
    page = analysis.to_html()
    assert list_sections(page) == ["performance", "terms", "importances", "derived", "metrics"]
    section = re.search('<section id="terms".*?</section>', page, re.DOTALL).group()
    assert (section.count("<svg"), section.count('<td class="text">')) == (3, 9)
    assert MARKUP not in page
    assert f">{html.escape(MARKUP)}</text>" in page
    assert not re.search(
        r"\bround", re.sub("<style.*?</style>|<[^>]*>", "", page, flags=re.DOTALL) + repr(analysis), re.I
    )


def test_many_classes_show_the_most_affected_and_suspects_follow_probabilities():
    random = np.random.default_rng(0)
    X = random.integers(9, size=(200, 2)).astype(float)
    y = np.where(random.random(200) < 0.8, X[:, 0], X[:, 1]).astype(int)
    model = sw.GAMBoostClassifier(interactions=0, random_state=0).fit(X, y)
    analysis, table = sw.analyze(model, sparse.csr_array(X), y), model.get_term_tables()["x0"]
    ax = analysis.plot_terms(0, create_axes())
    expected = np.sort(
        np.argsort([(table[f"contribution_{k}"] ** 2).dot(table["rows"]) for k in range(9)])[-4:]
    )
    assert [int(text.get_text()) for text in ax.get_legend().get_texts()] == expected.tolist()
    for label, curve in zip(expected, get_steps(ax)[2::2], strict=True):
        np.testing.assert_allclose(curve.values, table[f"contribution_{label}"][:-1])
    errors = 1 - model.predict_proba(X)[np.arange(200), y]
    np.testing.assert_allclose(
        analysis.suspects(5)["suspicion"], np.sort(errors / errors.mean())[:-6:-1], 1e-5
    )


def test_other_rows_are_recognised_and_keep_the_training_histogram(analysis, rows):
    X, y = rows
    is_low = (X["level"] < 3).fill_null(False)
    other = sw.analyze(analysis.model, X.filter(is_low), y[is_low])
    assert (analysis.trained_on_rows, other.trained_on_rows) == (True, False)
    expected, actual = (get_steps(item.plot_terms("level", create_axes()))[0] for item in (analysis, other))
    np.testing.assert_allclose(actual.values[:5], expected.values[:5])


def test_model_without_effects_has_a_report_without_terms():
    X, y = np.ones((30, 1)), np.arange(30) % 2
    page = sw.analyze(sw.GAMBoostClassifier(random_state=0).fit(X, y), X, y).to_html()
    assert list_sections(page) == ["performance", "metrics", "suspects"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda analysis: analysis.plot_terms("age"), "name of a term.*Got 'age'"),
        (lambda analysis: analysis.plot_terms(6), "index of a column. Got 6"),
        (lambda analysis: analysis.plot_terms([]), "terms is empty"),
        (lambda analysis: analysis.plot_errors(), "terms instead of rounds"),
        (lambda analysis: analysis.verdict, "terms instead of rounds"),
    ],
)
def test_invalid_requests_raise_descriptive_errors(analysis, call, message):
    with pytest.raises(ValueError, match=message):
        call(analysis)
