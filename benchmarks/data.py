"""The data sets that the benchmarks run on, as training and test rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from benchmarks.raw_tables import GENERATORS
from benchmarks.real_tables import FILE_READERS, PACKAGE_READERS

CLASSIFICATION = (
    "heart-cleveland",
    "seismic-bumps",
    "spambase",
    "satimage",
    "higgs-sample",
    "pendigits",
    "letter",
    "adult",
    "dota2",
    "mnist",
    "covertype",
)
REGRESSION = ("california-housing",)
_TEST_FRACTION = 0.25
_MAX_TEST_ROWS = 20_000
_GENERATED_ROW_COUNT = 40_000


@dataclass(frozen=True)
class TableSpecification:
    """The properties of a table in the AutoBoost benchmark.

    A raw table has high-cardinality categories, timestamps, free text or informative ratios.
    """

    is_raw: bool = False
    is_regression: bool = False
    is_default: bool = True


# The default tables are in approximately increasing order of the peers' fit time.
TABLES = {
    "titanic": TableSpecification(is_raw=True),
    "wine-quality": TableSpecification(is_regression=True),
    "food-reviews": TableSpecification(is_raw=True),
    "bank": TableSpecification(),
    "company-defaults": TableSpecification(is_raw=True),
    "chinese-reviews": TableSpecification(is_raw=True),
    "higgs-sample": TableSpecification(),
    "credit-default": TableSpecification(),
    "shop-slopes": TableSpecification(is_raw=True, is_regression=True),
    "job-salaries": TableSpecification(is_raw=True, is_regression=True),
    "spambase": TableSpecification(),
    "adult": TableSpecification(),
    "flights": TableSpecification(is_raw=True),
    "shop-sales": TableSpecification(is_raw=True, is_regression=True),
    "hourly-rentals": TableSpecification(is_raw=True, is_regression=True),
    "california-housing": TableSpecification(is_regression=True),
    "movie-ratings": TableSpecification(is_raw=True, is_regression=True),
    "satimage": TableSpecification(),
    "covertype": TableSpecification(),
    "police-stops": TableSpecification(is_raw=True, is_default=False),
    "tweets": TableSpecification(is_raw=True, is_regression=True, is_default=False),
    "loan-rates": TableSpecification(is_raw=True, is_regression=True, is_default=False),
    "hotel-rates": TableSpecification(is_raw=True, is_regression=True, is_default=False),
    "heart-cleveland": TableSpecification(is_default=False),
    "seismic-bumps": TableSpecification(is_default=False),
    "dota2": TableSpecification(is_default=False),
    "pendigits": TableSpecification(is_default=False),
    "letter": TableSpecification(is_default=False),
    "mnist": TableSpecification(is_default=False),
}


@dataclass(frozen=True)
class TrainTestSplit:
    """The training and test rows of a data set."""

    X_train: pl.DataFrame
    y_train: NDArray[Any]
    X_test: pl.DataFrame
    y_test: NDArray[Any]


def load_split(data_directory: Path, name: str, max_rows: int | None = None, seed: int = 0) -> TrainTestSplit:
    """Read ``NAME-train.csv.gz`` and ``NAME-test.csv.gz``, or split ``NAME.csv.gz`` at random.

    A subset of more than ``max_rows`` rows is randomly sampled down to that size.
    """
    rng = np.random.default_rng(seed)
    if (unsplit_path := data_directory / f"{name}.csv.gz").exists():
        table = _read_csv(unsplit_path)
        if name == "heart-cleveland":  # five severity grades, conventionally binarized
            table = table.with_columns((pl.col("target") > 0).cast(pl.Int64))
        subsets = _split_rows(table, rng)
    else:
        subsets = [_read_csv(data_directory / f"{name}-{subset}.csv.gz") for subset in ("train", "test")]
    train, test = (
        subset
        if max_rows is None or len(subset) <= max_rows
        else subset[rng.permutation(len(subset))[:max_rows]]
        for subset in subsets
    )
    return _separate_targets(train, test)


def load_table(data_directory: Path | None, name: str, max_rows: int, seed: int = 0) -> TrainTestSplit:
    """Return a split of one of ``TABLES``, with class indices or float64 values as targets.

    It has at most ``max_rows`` training rows, or half as many for more than two classes. Raises
    ``FileNotFoundError`` or ``ModuleNotFoundError`` if the table's file or package is absent.
    """
    rng = np.random.default_rng(seed)
    if name in GENERATORS:
        split = _separate_targets(*_split_rows(GENERATORS[name](rng, _GENERATED_ROW_COUNT), rng))
    elif name in PACKAGE_READERS:
        split = _separate_targets(*_split_rows(PACKAGE_READERS[name](), rng))
    elif data_directory is None:
        raise FileNotFoundError("no data directory was given")
    elif name in FILE_READERS:
        file_name, read_file = FILE_READERS[name]
        split = _separate_targets(*_split_rows(read_file(data_directory / "as-published" / file_name), rng))
    else:
        split = load_split(data_directory, name, seed=seed)
    if TABLES[name].is_regression:
        y_train, y_test = split.y_train.astype(np.float64), split.y_test.astype(np.float64)
    else:
        classes, y_train = np.unique(split.y_train, return_inverse=True)
        y_test = np.searchsorted(classes, split.y_test)
        if len(classes) > 2:
            max_rows //= 2
    train, test = rng.permutation(len(y_train))[:max_rows], rng.permutation(len(y_test))[:_MAX_TEST_ROWS]
    return TrainTestSplit(split.X_train[train], y_train[train], split.X_test[test], y_test[test])


def _split_rows(table: pl.DataFrame, rng: np.random.Generator) -> list[pl.DataFrame]:
    order, n_test = rng.permutation(len(table)), round(len(table) * _TEST_FRACTION)
    return [table[order[n_test:]], table[order[:n_test]]]


def _separate_targets(train: pl.DataFrame, test: pl.DataFrame) -> TrainTestSplit:
    return TrainTestSplit(train.drop("target"), _get_target(train), test.drop("target"), _get_target(test))


def _read_csv(path: Path) -> pl.DataFrame:
    return pl.read_csv(path, infer_schema_length=10_000)


def _get_target(table: pl.DataFrame) -> NDArray[Any]:
    return table["target"].to_numpy()
