"""The innermost loops of histogram building, which add the statistics of a block of rows to bins."""

import numpy as np

from stagewise.data.dataset import BinColumns, BinRows
from stagewise.runtime.atomic import prefetch
from stagewise.runtime.kernel import inline, kernel
from stagewise.runtime.simd import WIDTH, Vector, concatenate, load_lanes, store, take_strided
from stagewise.runtime.span import Bytes, Ints, RowIndices, slice_span
from stagewise.tree.cpu.state import BLOCK_ROWS

WORD_STRIDE = BLOCK_ROWS + 17 * WIDTH
"""The distance between a block's arrays of words: space for its rows, and an odd number of cache lines."""

STRIDE = 1
"""The integers in a cell of the accumulators: 1, or 4 in the kernels' interleaved variants."""

BITS = 8
"""The size of a bin index in `accumulate_words`: 8, or 16 in a variant."""


@inline
def _add_word(
    sums: Ints, first: int, last: int, addends: Ints, i: int, n_lanes: int, bits: int, stride: int
) -> None:
    """Add addend ``i`` to ``n_lanes`` lanes, whose bins take ``bits`` each of ``first`` and ``last``."""
    addend, addend_lanes = addends[i], load_lanes(addends, 4 * i * (stride > 1), 4)
    for lane in range(n_lanes):
        cell = ((first if lane * bits < 64 else last) >> lane * bits % 64 & (1 << bits) - 1) * WIDTH + lane
        if stride == 1:
            sums[cell] += addend
        else:
            store(sums, 4 * cell, load_lanes(sums, 4 * cell, 4) + addend_lanes)


@inline
def _offset_cells(cells: Ints, offsets: Ints, i: int) -> Ints:
    return slice_span(cells, offsets[i] if len(offsets) else 0, len(cells))


@kernel
def accumulate_words(sums: Ints, words: Ints, count: int, addends: Ints, offsets: Ints, n_lanes: int) -> None:
    """Add ``addends[i]`` to the cell that each lane of ``words[i]`` selects, past any ``offsets[i]``.

    The last four lanes of 16-bit bins are `WORD_STRIDE` further on.
    """
    if STRIDE == 1 and n_lanes > 6 and not len(offsets):
        for i in range(count):
            _add_word(sums, words[i], words[i + WORD_STRIDE * (BITS > 8)], addends, i, 8, BITS, STRIDE)
        return
    # With more than 4 lanes in a pass, several statistics would not fit in the level 1 cache.
    for lane in range(0, n_lanes, 4):
        cells, shift = slice_span(sums, STRIDE * lane, len(sums)), lane * BITS % 64
        lane_words = slice_span(words, lane * BITS // 64 * WORD_STRIDE, len(words))
        # Each lane count has its own loop, since `_add_word` unrolls only for a constant.
        for i in range(count if n_lanes - lane > 2 else 0):
            _add_word(
                _offset_cells(cells, offsets, i), lane_words[i] >> shift, 0, addends, i, 4, BITS, STRIDE
            )
        for i in range(0 if n_lanes - lane > 2 else count):
            _add_word(
                _offset_cells(cells, offsets, i), lane_words[i] >> shift, 0, addends, i, 2, BITS, STRIDE
            )


@inline
def _add_row(sums: Ints, columns: tuple[Bytes, ...], row: int, addend: int, n_lanes: int) -> None:
    for lane in range(n_lanes):
        sums[WIDTH * np.int64(columns[lane][row]) + lane] += addend


@kernel
def accumulate_columns(
    sums: Ints, columns: BinColumns, features: Ints, first_row: int, addends: Ints, n_lanes: int
) -> None:
    """Add ``addends`` of consecutive rows to a group's cells, reading the bins from the columns.

    Unused lanes, which split search ignores, may get the sums of the last used one.
    """
    bins, indices, last = columns.dense, columns.dense_indices, n_lanes - 1
    lanes = (
        bins[indices[features[0]]],
        bins[indices[features[min(1, last)]]],
        bins[indices[features[min(2, last)]]],
        bins[indices[features[min(3, last)]]],
        bins[indices[features[min(4, last)]]],
        bins[indices[features[min(5, last)]]],
        bins[indices[features[min(6, last)]]],
        bins[indices[features[min(7, last)]]],
    )
    for i in range(len(addends) if n_lanes > 4 else 0):
        _add_row(sums, lanes, first_row + i, addends[i], WIDTH)
    for i in range(0 if n_lanes > 4 else len(addends)):
        _add_row(sums, lanes, first_row + i, addends[i], 4)


@kernel
def accumulate_entries(table: BinRows, sums: Ints, rows: RowIndices, addends: Ints, offsets: Ints) -> None:
    """Add ``addends[i]`` to the cell of each sparse entry of ``rows[i]``, past any ``offsets[i]``."""
    starts, cells = table.entry_starts, table.entry_cells
    for i in range(len(rows)):
        if i + 8 < len(rows):
            prefetch(cells, min(starts[rows[i + 8]], len(cells) - 1))
        offset = offsets[i] if len(offsets) else 0
        addend = addends[i]
        addend_lanes = load_lanes(addends, 4 * i * (STRIDE > 1), 4)
        for entry in range(starts[rows[i]], starts[rows[i] + 1]):
            cell = np.int64(cells[entry])
            if STRIDE == 1:
                sums[offset + cell] += addend
            else:
                store(sums, 4 * cell, load_lanes(sums, 4 * cell, 4) + addend_lanes)


ACCUMULATE_WORDS = {
    (stride, bits): accumulate_words.using(f"{stride}_{bits}", STRIDE=stride, BITS=bits)
    for stride in (1, 4)
    for bits in (8, 16)
}

ACCUMULATE_ENTRIES = {stride: accumulate_entries.using(str(stride), STRIDE=stride) for stride in (1, 4)}


@inline
def _load_row_pair(words: Ints, rows: RowIndices, i: int, row_stride: int) -> Vector:
    return concatenate(
        load_lanes(words, np.int64(rows[i]) * row_stride, 4),
        load_lanes(words, np.int64(rows[i + 1]) * row_stride, 4),
    )


@kernel
def gather_words(table: BinRows, rows: RowIndices, first_word: int, n_words: int, out: Ints) -> None:
    """Copy up to four words of each of ``rows``: word ``j`` of row ``i`` goes to ``j * WORD_STRIDE + i``.

    An addition whose address waited for memory would stall those after it, so this is a pass of its own.
    """
    words, row_stride = slice_span(table.words, first_word, len(table.words)), table.row_stride
    n_transposed = len(rows) // WIDTH * WIDTH if n_words > 1 else 0
    for i in range(0, n_transposed, WIDTH):
        upper = concatenate(
            _load_row_pair(words, rows, i, row_stride), _load_row_pair(words, rows, i + 2, row_stride)
        )
        lower = concatenate(
            _load_row_pair(words, rows, i + 4, row_stride), _load_row_pair(words, rows, i + 6, row_stride)
        )
        tile = concatenate(upper, lower)
        store(out, i, take_strided(tile, 0))
        store(out, WORD_STRIDE + i, take_strided(tile, 1))
        if n_words > 2:
            store(out, 2 * WORD_STRIDE + i, take_strided(tile, 2))
            store(out, 3 * WORD_STRIDE + i, take_strided(tile, 3))
    for word in range(n_words):
        for i in range(n_transposed, len(rows)):
            out[word * WORD_STRIDE + i] = words[np.int64(rows[i]) * row_stride + word]
