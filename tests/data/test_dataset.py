"""Bins and their layouts in a `Dataset`, against `np.searchsorted` on the bins' edges."""

import numpy as np
import pytest
from scipy import sparse

from stagewise.data import binning
from stagewise.data.dataset_builder import build_dataset
from stagewise.distributed.communicator import start_parallel_context
from stagewise.runtime.simd import WIDTH

ROW_COUNT = 4500
MAX_FLOAT = np.finfo(np.float64).max
COLUMNS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "timestamps": lambda rng, n: 1.7e18 + rng.integers(0, 10**6, n) * 1024.0,
    "two scales": lambda rng, n: np.where(rng.random(n) < 0.3, 1.7e9, 0) + rng.random(n),
    "float32 ties": lambda rng, n: rng.integers(-1, 2, n) + rng.integers(0, 70, n) * 2.0**-52,
    "1e300": lambda rng, n: rng.normal(size=n) * 1e300,
    "every exponent": lambda rng, n: np.ldexp(rng.choice([-1.0, 1.0], n), rng.integers(-1074, 1024, n)),
    "extremes": lambda rng, n: rng.choice([-MAX_FLOAT, -5e-324, -0.0, 0.0, 5e-324, MAX_FLOAT], n),
    "missing": lambda rng, n: np.where(rng.random(n) < 0.6, np.nan, rng.normal(size=n)),
    "constant": lambda rng, n: np.full(n, -2.5),
    "all zero": lambda rng, n: np.zeros(n),
    "all missing": lambda rng, n: np.full(n, np.nan),
    "one value": lambda rng, n: np.where(np.arange(n) == 11, 3.0, np.nan),
    "rare values": lambda rng, n: np.where(np.arange(n) % 900 == 1, np.arange(n) - 2000.0, 0.0),
    "mostly zero": lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.2),
    "frequent values": lambda rng, n: np.where(
        rng.random(n) < 0.5, rng.integers(-2, 3, n), rng.normal(size=n)
    ),
    **{f"{k} values": lambda rng, n, k=k: rng.integers(0, k, n) - 3.0 for k in (15, 16, 17, 255, 256)},
}


def generate_matrix(repeat_count=1):
    rng = np.random.default_rng(0)
    return np.column_stack([generate(rng, ROW_COUNT) for generate in [*COLUMNS.values()] * repeat_count])


def create_dataset(X, max_bins, is_exact, thread_count=1):
    with start_parallel_context(thread_count) as parallel:
        return build_dataset(X, np.zeros(X.shape[1], bool), np.full(X.shape[1], max_bins), is_exact, parallel)


def get_bin_slice(bins, feature):
    return slice(bins.starts[feature], bins.starts[feature] + bins.n_bins[feature] + 1)


def search_bins(bins, feature, values):
    """Return the index of the first edge that is not below each value, and 0 for NaN."""
    edges = bins.edges[get_bin_slice(bins, feature)]
    return np.where(np.isnan(values), 0, np.searchsorted(edges[1:], values) + 1)


def decode_rows(dataset):
    """Return the bin indices that the row layout holds, by row and feature."""
    rows, layout = dataset.rows, dataset.layout
    indices = np.tile(dataset.bins.most_frequent_bins, (ROW_COUNT, 1))
    dense_features = layout.features[: rows.n_dense_groups].ravel()
    lanes = rows.words[: ROW_COUNT * rows.row_stride].reshape(ROW_COUNT, -1).view(f"u{rows.bits // 8}")
    indices[:, dense_features[dense_features >= 0]] = lanes[:, np.flatnonzero(dense_features >= 0)]
    if len(rows.entry_starts):
        offsets = layout.groups["offset"]
        cells = rows.entry_cells + offsets[rows.n_dense_groups]
        groups = np.searchsorted(offsets, cells, "right") - 1
        entry_rows = np.repeat(np.arange(ROW_COUNT), np.diff(rows.entry_starts))
        indices[entry_rows, layout.features[groups, cells % WIDTH]] = (cells - offsets[groups]) // WIDTH
    return indices


def check_dataset(dataset, X, max_bins, is_exact):
    """Assert that the row and column layouts hold each value's bin, and that the bins are valid."""
    bins, columns, row_bins = dataset.bins, dataset.columns, decode_rows(dataset)
    for feature, values in enumerate(X.T.astype(np.float64)):
        name, is_known = list(COLUMNS)[feature % len(COLUMNS)], ~np.isnan(values)
        expected, distinct = search_bins(bins, feature, values), np.unique(values[is_known])
        np.testing.assert_array_equal(row_bins[:, feature], expected, name)
        if (index := columns.dense_indices[feature]) >= 0:
            byte_values = -(-expected // 2 ** columns.shifts[feature])
            np.testing.assert_array_equal(columns.dense[index, :ROW_COUNT], byte_values, name)
        assert bins.n_bins[feature] <= max_bins, name
        if len(distinct) <= max_bins:
            np.testing.assert_array_equal(expected[is_known], np.searchsorted(distinct, values[is_known]) + 1)
        if is_exact:
            offsets = bins.starts[feature] + expected[is_known]
            is_within_bin = (bins.low[offsets] <= values[is_known]) & (values[is_known] <= bins.high[offsets])
            assert is_within_bin.all(), name


@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize("max_bins", [2, 8, 15, 16, 17, 255])
@pytest.mark.parametrize("source", ["all rows", "sample", "column-major", "sparse"])
def test_bins_equal_searchsorted(source, max_bins, is_exact, monkeypatch):
    if source == "sample":
        monkeypatch.setattr(binning, "SAMPLE_SIZE", 600)
    X = generate_matrix()
    convert = {"column-major": np.asfortranarray, "sparse": sparse.csr_array}.get(source, np.asarray)
    check_dataset(create_dataset(convert(X), max_bins, is_exact), X, max_bins, is_exact)


@pytest.mark.parametrize("max_bins", [256, 511, 2040])
@pytest.mark.parametrize("sample_size", [3000, ROW_COUNT])
def test_16_bit_bins_equal_searchsorted(max_bins, sample_size, monkeypatch):
    monkeypatch.setattr(binning, "SAMPLE_SIZE", sample_size)
    X = generate_matrix()
    dataset = create_dataset(X, max_bins, True)
    assert dataset.rows.bits == (16 if dataset.bins.n_bins.max() > 255 else 8)
    check_dataset(dataset, X, max_bins, True)


@pytest.mark.parametrize("thread_count", [1, 2, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bins_of_many_features_equal_searchsorted(dtype, thread_count):
    X = generate_matrix(12).clip(np.finfo(dtype).min, np.finfo(dtype).max).astype(dtype)
    dataset = create_dataset(X, 255, False, thread_count)
    assert 16 < dataset.rows.n_dense_groups < len(dataset.layout.groups)
    check_dataset(dataset, X, 255, False)
