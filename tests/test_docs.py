"""The documentation's examples run, its links resolve, and its API reference is up to date."""

import doctest
import gzip
import inspect
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from itertools import groupby
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

import stagewise
from stagewise.cli.main import main
from stagewise.model.output_transform import IDENTITY
from tests.tables.writers import write_xlsx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE_DIRECTORY = Path(stagewise.__file__).parent
MODULES_WITH_DOCTESTS = [
    ".".join(path.relative_to(SOURCE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE_DIRECTORY.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]
SCHEDULER_PATTERN = re.compile(r"tcp://[\w.-]+:\d+")  # replaced with the local cluster's address
ADDRESS_PATTERN = re.compile(r"""(?:Client\(\s*(?:address=)?["']|--scheduler[ =]|(?=\b\w+://))([^\s"']+)""")
DATA_FILE_PATTERN = re.compile(r"""(?<=[\s"'])[\w-]+(?:\.(?:csv|tsv|parquet|xlsx)(?:\.gz)?|/(?=[\s"'*]))""")
OUTPUT_PATTERN = re.compile(r"(?: -o | --output |\.to_parquet\()\S+")


def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def iterate_examples(page):
    """Yield the language, line number and text of each Python block and `stagewise` command, in order."""
    for block in parse_page(page):
        if block.type == "fence" and block.info in ("python", "py", "pycon"):
            yield block.info, block.map[0] + 1, block.content
        elif block.type == "fence":
            for line in block.content.replace("\\\n", " ").splitlines():
                if re.search(r"(^|[$|])\s*stagewise\s", line):
                    yield "shell", block.map[0] + 1, line.removeprefix("$ ")


def write_input_files(text):
    """Generate each input file that ``text`` names. A directory gets Parquet files."""
    targets = re.findall(r'(?:--target |target=")(\w+)', text) or ["outcome"]
    for seed, path in enumerate(
        map(Path, dict.fromkeys(DATA_FILE_PATTERN.findall(OUTPUT_PATTERN.sub("", text))))
    ):
        rng = np.random.default_rng(seed)
        months, plan = rng.integers(1, 40, 120), rng.choice(["basic", "family", "student"], 120)
        risk = (plan == "basic") - months / 20
        labels = {name: np.where(risk > rng.normal(-0.7, 0.3, 120), "yes", "no") for name in targets}
        table = pl.DataFrame({"months": months, "plan": plan} | labels)
        if not path.suffix:
            path.mkdir()
            for index, partition in enumerate(table.iter_slices(60)):
                partition.write_parquet(path / f"part-{index}.parquet")
        elif path.suffix == ".parquet":
            table.write_parquet(path)
        elif path.suffix == ".xlsx":
            path.write_bytes(write_xlsx(data=[table.columns, *table.rows()]))
        else:
            content = table.write_csv(separator="\t" if ".tsv" in path.suffixes else ",").encode()
            path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def run_command(line):
    """Run the `stagewise` command of a shell pipeline, with the file of a preceding `cat` as its input."""
    words, stdin = shlex.split(line, comments=True), None
    for _, (program, *arguments) in groupby(words, lambda word: word == "|"):
        if program == "cat":
            stdin = Path(*arguments).read_bytes()
        elif program == "stagewise":
            result = CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)
            assert result.exit_code == 0, f"{line}\n{result.stderr}"


def run_doctests(tests):
    results = [doctest.DocTestRunner(verbose=False).run(test) for test in tests]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results), "The captured output shows the difference."


@pytest.fixture
def scheduler_address():
    """The address of a local two-worker Dask cluster."""
    from tests.cluster.conftest import distributed, local_client  # which skips the test without Dask

    with local_client(2) as client:
        yield client.scheduler.address
        with suppress(ValueError):  # raised once all of the page's clients are closed
            while True:
                distributed.default_client().close()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(iterate_examples(page))], ids=lambda page: page.name
)
def test_page_examples_run_in_order(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    examples = list(iterate_examples(page))
    all_code = "".join(f"{text}\n" for *_, text in examples)
    if "import onnxruntime" in all_code:
        pytest.importorskip("onnxruntime")
    addresses = set(ADDRESS_PATTERN.findall(all_code))
    assert all(map(SCHEDULER_PATTERN.fullmatch, addresses)), (
        "An example may name no address but tcp://HOST:PORT."
    )
    address = request.getfixturevalue("scheduler_address") if addresses else ""
    write_input_files(all_code)
    namespace = {"__name__": "__main__"}
    for language, line, source in examples:
        text = SCHEDULER_PATTERN.sub(address, source)
        if language == "shell":
            run_command(text)
        elif language == "pycon":
            public = {name: getattr(stagewise, name) for name in stagewise.__all__}
            run_doctests([doctest.DocTestParser().get_doctest(text, public, page.name, str(page), line)])
        else:
            exec(
                compile("\n" * line + text, page, "exec"), namespace
            )  # a traceback then shows the page's line


def test_contributing_guide_adds_working_loss_and_metric(tmp_path):
    """Each code block that names a source file runs with that module's names in scope."""
    lines = []
    for block in parse_page(ROOT / "CONTRIBUTING.md"):
        if match := re.fullmatch(r'py title="src/(.+)\.py"', block.info):
            lines += [f"from {match[1].replace('/', '.')} import *", block.content]
    lines += [
        "from stagewise import GradientBoostingRegressor",
        "X, y = [[0], [1]] * 20, np.tile([1.0, 5.0], 20)",
        "predicted = GradientBoostingRegressor(loss='gamma').fit(X, y).predict(X)",
        "assert compute_metrics('regression', Predictions(y, predicted))['max_error'] < 0.01",
    ]
    (tmp_path / "extension.py").write_text("\n".join(lines), "utf-8")
    # A new process, so that the loss is registered before the estimators are imported.
    subprocess.run([sys.executable, tmp_path / "extension.py"], check=True)


@pytest.mark.parametrize("module", MODULES_WITH_DOCTESTS)
def test_docstring_examples_match_their_output(module):
    run_doctests(doctest.DocTestFinder().find(import_module(module)))


def list_anchors(page):
    """Return the anchors that GitHub generates from the page's headings."""
    tokens = parse_page(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    inline = [child for token in parse_page(page) for child in token.children or ()]
    broken_links = []
    for link in filter(None, (token.attrs.get("href") or token.attrs.get("src") for token in inline)):
        scheme, _, path, _, anchor = map(unquote, urlsplit(link))
        target = page.parent / path if path else page
        if not scheme and (not target.exists() or (anchor and anchor not in list_anchors(target))):
            broken_links.append(link)
    assert broken_links == []


@pytest.fixture
def render_api_page():
    return runpy.run_path(str(ROOT / "docs" / "make_api.py"))["render_page"]


@pytest.fixture
def export(monkeypatch):
    """A function that adds an object to `stagewise.__all__` for the duration of the test."""

    def export(value):
        monkeypatch.setattr(stagewise, value.__name__, value, raising=False)
        monkeypatch.setattr(stagewise, "__all__", [*stagewise.__all__, value.__name__])

    return export


def test_api_reference_is_up_to_date(render_api_page):
    expected = render_api_page()
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == expected, "Run python docs/make_api.py"


def test_public_signatures_can_be_inspected():
    """An annotation that names a type imported only for the type checker would raise NameError here."""
    objects = [getattr(stagewise, name) for name in stagewise.__all__]
    objects += [member for cls in objects if inspect.isclass(cls) for _, member in inspect.getmembers(cls)]
    signatures = [str(inspect.signature(value)) for value in objects if inspect.isfunction(value)]
    assert any("Axes" in signature for signature in signatures)


def test_api_reference_includes_new_public_names(render_api_page, export):
    def prune(model, *, fraction=0.5):
        """Drop the weakest trees."""

    class Forest(stagewise.L2BoostRegressor):
        """One more estimator."""

    export(prune)
    export(Forest)
    page = render_api_page()
    assert "prune(model, *, fraction=0.5)\n```\n\nDrop the weakest trees." in page
    assert "### Forest\n" in page
    assert "One more estimator." in page
    assert page.count("`truncated(") == 1


def test_api_reference_result_types_are_importable(render_api_page):
    names = re.findall(r"^### (\w+)$", render_api_page().partition("## Result types")[2], re.MULTILINE)
    assert sorted(names) == ["Analysis", "Bound", "Explanation", "PartialDependence", "Verdict"]
    assert [getattr(stagewise, name).__name__ for name in names] == names


def test_api_reference_hides_internal_defaults_and_types(render_api_page, export):
    def prune(model, transform=IDENTITY):
        """Drop the weakest trees.

        Parameters
        ----------
        transform : OutputTransform or "Loss"
        """

    export(prune)
    page = render_api_page()
    assert "prune(model, transform=...)" in page
    assert '- `transform` (object or "Loss")' in page
    assert "OutputTransform" not in page


@pytest.mark.parametrize(
    ("docstring", "name"),
    [
        ("Return an `OutputTransform`.", "OutputTransform"),
        ("See ``register_loss(name)``.", "register_loss"),
        ("Parameters\n----------\nmodel : UndefinedClass", "UndefinedClass"),
    ],
)
def test_api_reference_rejects_names_that_cannot_be_imported(render_api_page, export, docstring, name):
    def prune(model):
        pass

    prune.__doc__ = docstring
    export(prune)
    with pytest.raises(ValueError, match=f"names {name}, which cannot be imported"):
        render_api_page()


def test_api_reference_omits_private_members_and_their_overrides(render_api_page, export):
    class Base:
        __module__ = "stagewise.example"

        def get_internal_state(self):
            """Return the state.

            :meta private:
            """

    class Derived(Base):
        __module__ = "stagewise.example"

        def get_internal_state(self):
            """Return more state."""

        def get_public_state(self):
            """Return the public state."""

    export(Derived)
    page = render_api_page()
    assert "get_public_state" in page
    assert "get_internal_state" not in page
