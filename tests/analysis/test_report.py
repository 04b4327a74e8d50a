"""The HTML report: its sections for each kind of model, and its rendering in a browser."""

import html
import json
import os
import re
import shutil
import subprocess
import warnings

import matplotlib
import numpy as np
import polars as pl
import pytest

import stagewise
from stagewise.analysis.report import render_iframe, render_report

NAMES = ["<script>top.ran=1</script>", "$x$ 年龄"]
LABELS = np.array(["<img src=x onerror=top.ran=1>", r"$\bad{$ 是" + "w" * 80])

# The report sits in a frame of a phone's width, where this page can measure it.
PROBE = """<!DOCTYPE html><meta charset="utf-8"><pre id="result"></pre>
<script>
function measurePage(page) {
  const all = [...page.querySelectorAll("*")], attributes = all.flatMap(element => [...element.attributes]);
  page.querySelector("details").open = true;
  document.getElementById("result").textContent = JSON.stringify({
    ran: Boolean(window.ran),
    active: page.querySelectorAll("script, img, link, iframe, object, embed").length,
    handlers: attributes.filter(a => a.name.startsWith("on")).length,
    references: attributes.filter(a => /href|src/.test(a.name)).map(a => a.value.slice(0, 20)),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    svg_texts: [...page.querySelectorAll("svg text")].map(text => text.textContent),
    cells: [...page.querySelectorAll("td")].map(cell => cell.textContent),
  });
}
</script>
<iframe style="width: 375px; border: 0" onload="measurePage(this.contentDocument)" srcdoc="PAGE"></iframe>"""


def make_rows(n_features=3):
    random = np.random.default_rng(0)
    X = random.normal(size=(160, n_features))
    return X, X[:, 0] + X[:, 1] + random.normal(scale=0.5, size=len(X))


def find_section(page, name):
    match = re.search(f'<section id="{name}".*?</section>', page, re.DOTALL)
    return match and match.group()


@pytest.fixture(scope="module")
def markup_report():
    """Return an analysis of stumps on two features whose names resemble markup, and its report."""
    X, score = make_rows(2)
    X, y = pl.DataFrame(X, schema=NAMES, orient="row"), LABELS[(score > 0).astype(int)]
    model = stagewise.AdaBoostClassifier(stagewise.Tree(max_depth=1), n_estimators=45).fit(X[:120], y[:120])
    analysis = stagewise.analyze(model, X[:120], y[:120], X[120:], y[120:])
    with warnings.catch_warnings(action="error", category=UserWarning):
        return analysis, render_report(analysis)


@pytest.fixture
def regression_analysis():
    X, y = make_rows()
    return stagewise.analyze(stagewise.GradientBoostingRegressor(n_estimators=5).fit(X, y), X, y)


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs Chromium")
def test_browser_renders_names_as_text_without_overflow_at_phone_width(markup_report, tmp_path):
    probe = tmp_path / "probe.html"
    probe.write_text(PROBE.replace("PAGE", html.escape(markup_report[1])), encoding="utf-8")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--dump-dom",
    ] + (["--no-sandbox"] if os.geteuid() == 0 else [])
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    result = json.loads(html.unescape(re.search('<pre id="result">(.*?)</pre>', dom).group(1)))
    assert (result["ran"], result["active"], result["handlers"], result["overflow"]) == (False, 0, 0, 0)
    assert all(reference.startswith(("#", "data:")) for reference in result["references"])
    assert {*NAMES, *LABELS} <= set(result["cells"])
    assert set(NAMES) <= set(result["svg_texts"])


def test_page_has_no_external_references(markup_report):
    page = markup_report[1]
    assert not re.search(r"https?://|@import|url\((?!#)", page)
    ids = re.findall(r' id="([^"]*)"', page)
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:url\(|href=")#(\w+)', page)) <= set(ids)


def test_adaboost_report_has_all_sections_and_model_values(markup_report):
    analysis, page = markup_report
    expected = "performance importances verdict metrics charts shapes surfaces bounds suspects rounds losses"
    assert re.findall(r'<section id="(\w+)"', page) == expected.split()
    table_rows = re.findall(r"<tr><th>(\d+)</th><td>([\d.]+)", find_section(page, "rounds"))
    assert [int(k) for k, _ in table_rows] == [1, 2, 3, 4, *range(5, 46, 5)]
    for k, error in table_rows:
        assert float(error) == pytest.approx(analysis.model.estimator_errors_[int(k) - 1], abs=6e-5)
    vacuous_bounds = re.findall(r'<h3>.*: ([\d.]+) <span class="over">', find_section(page, "bounds"))
    assert (
        vacuous_bounds == [f"{bound.value:.4f}" for bound in analysis.test_bounds() if bound.value > 1] != []
    )


@pytest.mark.parametrize(
    ("name", "parameters", "n_classes"),
    [
        ("AdaBoostClassifier", {}, 3),
        ("LogitBoostClassifier", {}, 3),
        ("GradientBoostingClassifier", {}, 2),
        ("AdaBoostRegressor", {}, 0),
        ("L2BoostRegressor", {"estimator": stagewise.Linear()}, 0),
    ],
)
def test_report_has_sections_that_apply_to_estimator(name, parameters, n_classes):
    X, y = make_rows()
    y = np.digitize(y, [0, 1][: n_classes - 1]) if n_classes else y
    model = getattr(stagewise, name)(n_estimators=4, **parameters).fit(X, y)
    page = render_report(stagewise.analyze(model, X, y))
    for section in ("performance", "importances", "charts"):
        assert "<svg" in find_section(page, section)
    assert ('id="thresholds"' in page, 'id="residuals"' in page) == (n_classes > 0, n_classes == 0)
    assert bool(find_section(page, "suspects")) == bool(n_classes)
    assert n_classes or not find_section(page, "bounds")
    assert not re.search(r">(nan|None)<|Test rows", page)


def test_written_file_equals_page_under_any_matplotlib_style(regression_analysis, tmp_path):
    regression_analysis.model.summary_ = "Chose depth <3>."
    page = regression_analysis.to_html()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        regression_analysis.to_html(tmp_path / "report.html")
        assert matplotlib.rcParams["svg.fonttype"] == "path"
    assert (tmp_path / "report.html").read_text("utf-8") == page
    assert "Chose depth &lt;3&gt;." in page


def test_notebook_output_embeds_page_in_iframe(regression_analysis):
    frame = re.fullmatch(
        r'<iframe [^<>]*srcdoc="([^"<>]*)"[^<>]*></iframe>', render_iframe(regression_analysis)
    )
    assert html.unescape(frame.group(1)) == render_report(regression_analysis)
