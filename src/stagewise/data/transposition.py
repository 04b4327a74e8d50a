"""Transpose bin indices from columns to the rows that histogram building reads."""

import numpy as np
from scipy import sparse

from stagewise.data.binning import FeatureBins
from stagewise.data.dataset import WORD_ROWS, BinColumns, BinRows, GroupLayout, WideColumns
from stagewise.distributed.communicator import ParallelContext
from stagewise.runtime.kernel import kernel
from stagewise.runtime.simd import (
    WIDTH,
    convert,
    count_trailing_zeros,
    get_lane,
    load,
    load_lanes,
    popcount,
    splat,
    to_bits,
)
from stagewise.runtime.span import Int64Matrix, Ints, Ints32, RowIndices, allocate_aligned
from stagewise.runtime.struct import Struct
from stagewise.runtime.thread_pool import run_tasks

_TASK_ROWS = 2048


class _Transposer(Struct):
    """The arguments of the tasks that write the row layout."""

    bins: FeatureBins
    columns: BinColumns
    wide_columns: WideColumns
    layout: GroupLayout
    words: Int64Matrix
    n_dense_groups: int
    n_rows: int
    entry_starts: Ints  # by sparse group and lane, as in a CSC matrix
    entry_rows: Ints32
    entry_cells: RowIndices


def transpose_bins(
    columns: BinColumns,
    wide_columns: WideColumns,
    bins: FeatureBins,
    layout: GroupLayout,
    n_dense_groups: int,
    n_rows: int,
    parallel: ParallelContext,
) -> BinRows:
    """Return the bin indices by row: packed words for dense groups, and CSR entries for the others."""
    # A short row must not straddle cache lines. Long ones take an odd number, or they would share cache sets.
    bits = 16 if len(wide_columns) else 8
    n_words = n_dense_groups * bits // 8
    if 0 < n_words <= 2 * WIDTH:
        width = 1 << (n_words - 1).bit_length()
    else:
        width = (-(-n_words // WIDTH) | bool(n_words)) * WIDTH
    n_lanes = WIDTH * (len(layout.groups) - n_dense_groups)
    transposer = _Transposer(
        bins=bins,
        columns=columns,
        wide_columns=wide_columns,
        layout=layout,
        words=allocate_aligned((columns.dense.shape[1] + WIDTH, width), np.int64),
        n_dense_groups=n_dense_groups,
        n_rows=n_rows,
        entry_starts=np.zeros(n_lanes + 1, np.int64),
        entry_rows=np.empty(0, np.int32),
        entry_cells=np.empty(0, np.uint32),
    )
    run_tasks(parallel.pool, _pack_words_task, transposer, -(-n_rows // _TASK_ROWS))
    entry_starts, entry_cells = np.empty(0, np.int64), np.empty(0, np.uint32)
    if n_lanes:
        run_tasks(parallel.pool, _list_entries_task, transposer, n_lanes // WIDTH, False)
        starts = np.cumsum(transposer.entry_starts, out=transposer.entry_starts)
        transposer.entry_rows = np.empty(starts[-1], np.int32)
        transposer.entry_cells = np.empty(starts[-1], np.uint32)
        run_tasks(parallel.pool, _list_entries_task, transposer, n_lanes // WIDTH, True)
        starts = starts.astype(np.int32) if starts[-1] < 2**31 else starts
        entries = sparse.csc_array(
            (transposer.entry_cells, transposer.entry_rows, starts), (n_rows, n_lanes)
        ).tocsr()
        entry_starts, entry_cells = entries.indptr.astype(np.int64), entries.data
    return BinRows(
        words=transposer.words.ravel(),
        bits=bits,
        row_stride=width,
        n_dense_groups=n_dense_groups,
        entry_starts=entry_starts,
        entry_cells=entry_cells,
    )


@kernel
def _pack_words_task(transposer: _Transposer, _: int, task: int, thread: int) -> None:
    """Pack the bin indices of the dense groups into 64-bit words, for `_TASK_ROWS` rows."""
    columns = transposer.columns
    layout = transposer.layout
    words = transposer.words
    is_wide = len(transposer.wide_columns) > 0
    lanes_per_word = WIDTH >> is_wide
    for word in range(transposer.n_dense_groups << is_wide):
        group, first_lane = word >> is_wide, word * lanes_per_word % WIDTH
        features = layout.features[group]
        for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, transposer.n_rows), WIDTH):
            packed = splat(0)
            for lane in range(first_lane, min(first_lane + lanes_per_word, layout.groups[group].n_lanes)):
                if is_wide:
                    wide_bins = load(transposer.wide_columns[features[lane]], row)
                    packed |= convert(wide_bins, np.int64) << 16 * (lane - first_lane)
                else:
                    byte_bins = load(columns.dense[columns.dense_indices[features[lane]]], row)
                    packed |= convert(byte_bins, np.int64) << 8 * lane
            for i in range(WIDTH):
                words[row + i, word] = get_lane(packed, i)


@kernel
def _list_entries_task(transposer: _Transposer, writes: int, task: int, thread: int) -> None:
    """Count, or write, the rows and cells of a sparse group that are not in the most frequent bins."""
    columns, layout, group = transposer.columns, transposer.layout, transposer.n_dense_groups + task
    offset = layout.groups[group].offset - layout.groups[transposer.n_dense_groups].offset
    for lane in range(layout.groups[group].n_lanes):
        feature, index = layout.features[group, lane], WIDTH * task + lane
        omitted = transposer.bins.most_frequent_bins[feature]
        count = transposer.entry_starts[index] if writes else 0
        if columns.dense_indices[feature] >= 0:
            column = columns.dense[columns.dense_indices[feature]]
            for start in range(0, transposer.n_rows, WORD_ROWS):
                mask = ~to_bits(load_lanes(column, start, WORD_ROWS) == omitted)
                mask &= -1 if start + WORD_ROWS <= transposer.n_rows else (1 << transposer.n_rows - start) - 1
                count += 0 if writes else popcount(mask)
                while mask and writes:
                    row = start + count_trailing_zeros(mask)
                    transposer.entry_rows[count] = row
                    transposer.entry_cells[count] = offset + WIDTH * column[row] + lane
                    count, mask = count + 1, mask & (mask - 1)
        else:
            for entry in range(columns.entry_starts[feature], columns.entry_starts[feature + 1]):
                if writes and columns.entry_bins[entry] != omitted:
                    transposer.entry_rows[count] = columns.entry_rows[entry]
                    transposer.entry_cells[count] = offset + WIDTH * columns.entry_bins[entry] + lane
                count += columns.entry_bins[entry] != omitted
        if not writes:
            transposer.entry_starts[index + 1] = count
