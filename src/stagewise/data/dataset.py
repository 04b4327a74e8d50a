"""The training rows as bin indices, by feature for partitions and by row for histograms.

Features are arranged in *groups* of `WIDTH`, one feature in each SIMD lane. A histogram holds a group's
bins one after another, each as a vector, so split search handles a whole group with each instruction. The
*cell* of a feature's bin is ``group.offset + WIDTH * bin + lane``.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from stagewise.data.binning import FeatureBins
from stagewise.runtime.kernel import inline, kernel
from stagewise.runtime.simd import WIDTH
from stagewise.runtime.span import Bytes, Floats, Floats32, Int64Matrix, Ints, Ints32, RowIndices, UInt8Matrix
from stagewise.runtime.struct import Struct

WORD_ROWS = 64
"""The rows in one word of a bit set. Columns are padded to a multiple of it."""

FIRST_CELL = 2 * WIDTH
"""A histogram starts with a vector of zeros, and one that holds the totals."""


GROUP = np.dtype(
    [
        ("offset", np.int64),  # the cell of bin 0 in lane 0
        ("n_positions", np.int64),  # one more than the most bins of any lane
        ("n_lanes", np.int64),
        ("numeric_lanes", np.int64),  # this and the next are bit sets of lanes
        ("mixed_lanes", np.int64),  # features with a bin of several values, if splits are exact
        ("is_recoded", np.int64),  # whether positions are one node's ranks or sides, and not bins
    ]
)
Group = Annotated[Any, GROUP]
WideColumns = Annotated[NDArray[np.uint16], 2]


class GroupLayout(Struct):
    """An arrangement of features in a histogram."""

    groups: Annotated[NDArray[Any], GROUP]
    features: Int64Matrix  # by group and lane
    n_groups: Ints  # one element


class MatrixView(Struct):
    """The user's matrix, not copied: either ``float32`` or ``float64`` is its flat data."""

    float32: Floats32
    float64: Floats
    row_stride: int
    column_stride: int
    row_starts: Ints  # with `column_indices`, the rest of a CSR matrix; empty for a dense one
    column_indices: Ints32


class BinColumns(Struct):
    """Bin indices by feature."""

    dense: UInt8Matrix
    dense_indices: Ints  # each feature's row of `dense`, or -1 if it is only stored as in a CSC matrix
    entry_starts: Ints
    entry_rows: Ints32
    entry_bins: Bytes
    zero_bins: Ints
    shifts: Ints  # a feature of more than `MAX_BINS` bins has 2 ** shift of them in each of its byte values


class BinRows(Struct):
    """Bin indices by row. The first groups are dense; the others omit each feature's most frequent bin."""

    words: Ints  # by row and dense group
    bits: int  # in each lane: 8, or 16 in two words
    row_stride: int
    n_dense_groups: int
    entry_starts: Ints  # as in a CSR matrix
    entry_cells: RowIndices  # counted from the first sparse group


class Dataset(Struct):
    """One worker's training rows, binned once."""

    n_rows: int
    n_cells: int
    cells_per_row: float  # the cost of adding a row to a histogram, in dense cells
    bins: FeatureBins
    is_categorical: Ints
    is_mixed: Ints
    layout: GroupLayout
    columns: BinColumns
    rows: BinRows
    matrix: MatrixView
    # For exact splits: the rows of each bin of a mixed feature, sorted by value when first needed.
    bin_starts: Ints
    bin_sizes: Ints
    sort_states: Ints
    sorted_rows: RowIndices


@inline
def count_words(n_rows: int) -> int:
    """Return the number of words in a bit set of ``n_rows`` rows."""
    return (n_rows + WORD_ROWS - 1) // WORD_ROWS


@kernel
def get_sparse_value(matrix: MatrixView, row: int, feature: int) -> float:
    """Return one value of a CSR matrix."""
    start, stop = matrix.row_starts[row], matrix.row_starts[row + 1]
    while start < stop:
        middle = (start + stop) >> 1
        if matrix.column_indices[middle] == feature:
            return matrix.float32[middle] if len(matrix.float32) else matrix.float64[middle]
        start, stop = (middle + 1, stop) if matrix.column_indices[middle] < feature else (start, middle)
    return 0.0


@inline
def get_value(matrix: MatrixView, row: int, feature: int) -> float:
    """Return one value of the user's matrix."""
    if len(matrix.row_starts):
        return get_sparse_value(matrix, row, feature)
    index = row * matrix.row_stride + feature * matrix.column_stride
    return matrix.float32[index] if len(matrix.float32) else matrix.float64[index]


@kernel
def expand_column(columns: BinColumns, feature: int, out: Bytes) -> None:
    """Write every row's bin of a feature of a sparse matrix."""
    zero_bin = columns.zero_bins[feature]
    for row in range(len(out)):
        out[row] = zero_bin
    for entry in range(columns.entry_starts[feature], columns.entry_starts[feature + 1]):
        out[columns.entry_rows[entry]] = columns.entry_bins[entry]
