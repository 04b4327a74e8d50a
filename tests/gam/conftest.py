"""A generated table with a known additive structure, and a GAMBoost model of each task on it."""

import numpy as np
import polars as pl
import pytest

from stagewise import GAMBoostClassifier, GAMBoostRegressor


def generate_table(n_rows, seed):
    """Return a frame and its noiseless signal, which has one interaction, of ``first`` and ``second``."""
    random = np.random.default_rng(seed)
    curve, first, second = random.uniform(-2, 2, (3, n_rows)).round(2)
    town, shop = random.integers(4, size=n_rows), random.integers(300, size=n_rows)
    is_missing = random.random(n_rows) < 0.1
    signal = np.where(is_missing, 2, np.sin(2 * curve)) + np.sign(first * second) + (town == 1) + shop % 2
    frame = pl.DataFrame(
        {
            "curve": pl.Series(np.where(is_missing, np.nan, curve), nan_to_null=True),
            "first": first,
            "second": second,
            "town": [f"town {code}" for code in town],
            "shop": [f"shop {code}" for code in shop],
        }
    )
    return frame, signal


@pytest.fixture(scope="session")
def make_table():
    return generate_table


@pytest.fixture(scope="session", params=["regression", "binary", "multiclass"])
def model(request):
    X, signal = generate_table(2000, 0)
    y = signal + 0.3 * np.random.default_rng(1).normal(size=len(X))
    if request.param == "regression":
        return GAMBoostRegressor(random_state=0).fit(X, y)
    return GAMBoostClassifier(random_state=0).fit(
        X, np.digitize(y, [1] if request.param == "binary" else [0, 2])
    )


@pytest.fixture(scope="session")
def test_rows():
    """Rows that also have an unseen category, and a missing value where training had none."""
    X = generate_table(200, 2)[0]
    index = pl.int_range(pl.len())
    return X.with_columns(
        town=pl.when(index == 0).then(pl.lit("new")).when(index != 1).then("town"),
        shop=pl.when(index == 2).then(pl.lit("new")).when(index != 3).then("shop"),
        first=pl.when(index != 4).then("first"),
    )
