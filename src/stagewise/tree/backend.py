"""The grower's two interfaces: to the backend that holds the rows, and to the other workers.

Both are tables of function addresses, so that the grower's loop stays compiled whether the functions are
kernels or Python callbacks.
"""

import ctypes
from typing import Any

import numpy as np

from stagewise.distributed.communicator import Communicator
from stagewise.runtime.span import Ints
from stagewise.runtime.struct import Struct
from stagewise.tree.nodes import MAX_GRADIENT, TOTAL_CELL, NodeTable

MAGNITUDES, ROW_COUNTS, HISTOGRAMS = range(3)
"""What `NodeReducer` can all-reduce."""


class TreeBackend(Struct):
    """Owns all per-row state of a tree.

    Each step is the address of a function ``step(state, count)``. It applies to the nodes
    ``NodeTable.batch[:count]``, and writes this worker's results into the table.
    """

    state: int
    measure_rows: int  # writes `magnitudes`; for the root it first reads the new targets and counts the rows
    build_histograms: int  # writes `sums` and any histogram, which it subtracts from the sibling's
    find_splits: int  # writes the split fields and `left_sums`
    partition_rows: int  # divides a node's rows between its children, and counts them
    assign_leaves: int  # writes each row's `output_index`; the batch holds the leaves
    max_direct_rows: int  # a node of at most this many rows is searched without a histogram from the pool
    batch_size: int  # how many nodes it can usefully split at once
    allows_narrow: bool  # whether it can build narrow histograms


class NodeReducer:
    """All-reduces the results of a backend step. The grower calls it at ``address``.

    An exception cannot cross compiled code. It sets ``cancelled[0]``, and `raise_error` raises it later.
    """

    def __init__(self, communicator: Communicator, nodes: NodeTable, cancelled: Ints) -> None:
        self._communicator, self._nodes, self._cancelled = communicator, nodes, cancelled
        self._error: BaseException | None = None
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(self._reduce)
        self.address: Any = ctypes.cast(self._callback, ctypes.c_void_p).value

    def raise_error(self) -> None:
        """Raise the exception that ended the last tree, if one did."""
        if self._error is not None:
            raise self._error

    def _reduce(self, kind: int, count: int) -> None:
        """All-reduce one ``kind`` of result for the first ``count`` nodes of the batch."""
        if self._error is None:
            try:
                reducers = self._reduce_magnitudes, self._reduce_counts, self._reduce_histograms
                reducers[kind](self._nodes.batch[:count])
            except BaseException as error:
                self._error, self._cancelled[0] = error, True

    def _reduce_magnitudes(self, batch: Ints) -> None:
        """All-reduce the nodes' magnitudes and, for the root, its row counts."""
        nodes = self._nodes
        counts = [nodes.records[name][batch] * (batch == 0) for name in ("n_rows", "n_routed_rows")]
        result = self._communicator.allreduce(
            np.column_stack([*counts, nodes.magnitudes[batch]]), _merge_magnitudes
        )
        nodes.magnitudes[batch] = result[:, 2:]
        if batch[0] == 0:
            nodes.records["n_rows"][0], nodes.records["n_routed_rows"][0] = result[0, :2]

    def _reduce_counts(self, batch: Ints) -> None:
        """All-reduce the row counts of the nodes' children."""
        records = self._nodes.records
        children = np.add.outer(records["left_child"][batch], (0, 1))
        counts = np.array([records["n_rows"][children], records["n_routed_rows"][children]])
        records["n_rows"][children], records["n_routed_rows"][children] = self._communicator.allreduce(
            counts, np.add
        )

    def _reduce_histograms(self, batch: Ints) -> None:
        """All-reduce the nodes' sums and histograms, and correct their siblings' histograms."""
        nodes = self._nodes
        pool = nodes.histograms.reshape(-1, nodes.n_statistics, nodes.histograms.shape[1])
        built = nodes.records[batch][nodes.records["histogram"][batch] >= 0]
        local = np.concatenate([nodes.sums[batch].ravel(), pool[built["histogram"]].ravel()])
        sums, histograms = np.split(
            self._communicator.allreduce(local, np.add), [len(batch) * nodes.n_statistics]
        )
        nodes.sums[batch] = sums.reshape(len(batch), -1)
        for node, total in zip(built, histograms.reshape(-1, *pool.shape[1:]), strict=True):
            local_histogram = pool[node["histogram"]]
            if node["sibling_histogram"] >= 0:  # the backend has subtracted only this worker's part
                is_built = (total[:, TOTAL_CELL] > 0) | (nodes.n_classes == 0)
                pool[node["sibling_histogram"], is_built] -= (total - local_histogram)[is_built]
            local_histogram[:] = total


def _merge_magnitudes(first: Any, second: Any) -> Any:
    """Add the two row counts and the sums, and take the larger of the maxima."""
    n_sums = 2 + MAX_GRADIENT
    return np.hstack([(first + second)[:, :n_sums], np.maximum(first, second)[:, n_sums:]])
