"""Argument parsing, file input, plot styling and table output for the examples."""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter
from numpy.typing import NDArray
from PIL import Image

BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#555555"


def parse_arguments(
    description: str | None, argv: list[str] | None, *file_arguments: str, rounds: int | None = None
) -> argparse.Namespace:
    """Parse the input files, the output directory and, if ``rounds`` gives its default, ``--rounds``."""
    parser = argparse.ArgumentParser(description=description)
    for name in file_arguments:
        parser.add_argument(
            name, type=_parse_existing_file, help="a CSV file with a header and the label last"
        )
    parser.add_argument("output", type=Path, help="the directory for the plots")
    if rounds is not None:
        parser.add_argument("--rounds", type=int, default=rounds, help="default: %(default)s")
    return parser.parse_args(argv)


def _parse_existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"file {text} does not exist. docs/tutorial.md describes the data.")
    return Path(text)


def read_csv(path: Path) -> tuple[pl.DataFrame, NDArray]:
    """Return the features, and the labels from the last column."""
    table = pl.read_csv(path, null_values="?", infer_schema_length=None)
    return table[:, :-1], table[:, -1].to_numpy()


def create_figure(width: float, height: float) -> Figure:
    """Return an empty figure that needs no display. The size is in inches."""
    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    # A plot has few colours, so a palette makes the file far smaller.
    with Image.open(path) as image:
        quantized = image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
    quantized.save(path, optimize=True)


def style_axes(*axes: Axes) -> None:
    """Apply the frame and grid style of the library's plots."""
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[["left", "bottom"]].set_color(GREY)
        ax.tick_params(color=GREY, labelsize=9)
        ax.grid(axis="y", color="0.91")
        ax.set_axisbelow(True)


def use_log_round_axis(ax: Axes) -> None:
    """Use a logarithmic x axis, since the curves change most in the first rounds."""
    ax.set(xscale="log", xlabel="Round")
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def use_error_rate_axis(ax: Axes) -> None:
    ax.set(ylabel="Error rate")
    ax.locator_params(axis="y", steps=[1, 2, 5, 10])
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def plot_train_and_test(ax: Axes, train: NDArray, test: NDArray) -> None:
    """Plot a metric on the training and test rows. Both arrays have shape (n_rounds,)."""
    rounds = np.arange(1, len(train) + 1)
    ax.plot(rounds, train, color=BLUE, label="Training rows")
    ax.plot(rounds, test, color=ORANGE, label="Test rows")
    ax.legend(frameon=False, fontsize=9)
    use_log_round_axis(ax)
    style_axes(ax)


def select_rounds(n_rounds: int, *rounds: int) -> list[int]:
    """Return the distinct ``rounds`` capped at ``n_rounds``, and ``n_rounds`` itself, sorted."""
    return sorted({min(k, n_rounds) for k in (*rounds, n_rounds)})


def print_header(*names: str) -> None:
    """Start a Markdown table."""
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*values: object) -> None:
    print("|", " | ".join(map(str, values)), "|")
