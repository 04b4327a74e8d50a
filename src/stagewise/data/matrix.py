"""The numeric matrix that kernels read, and the validation that makes it memory-safe."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from stagewise.runtime.cache import jit

type Matrix = NDArray[Any] | sparse.csr_array
"""Native float32 or float64, with NaN for missing and no infinities: an aligned array in C or
Fortran order, or CSR with sorted indices and no duplicates. It may be the user's own memory."""

FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))

_MAX_FLOAT32_INTEGER = 2**24


def select_float_dtype(values: NDArray[Any]) -> np.dtype[Any]:
    """Return float32 for floats of up to 32 bits and integers within ±2**24, and otherwise float64."""
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported. Pass the real and imaginary parts as two columns.")
    if values.dtype.kind == "f":
        return FLOAT_DTYPES[values.itemsize > 4]
    if values.itemsize <= 2 or not values.size:
        return FLOAT_DTYPES[0]
    return FLOAT_DTYPES[max(-int(values.min()), int(values.max())) > _MAX_FLOAT32_INTEGER]


def as_dense_matrix(X: NDArray[Any]) -> NDArray[Any]:
    """Return a numeric array as a `Matrix`, without a copy if it already is one."""
    flags = X.flags
    if X.dtype in FLOAT_DTYPES and flags.forc and flags.aligned:
        return X
    return X.astype(select_float_dtype(X), order="K")


def as_sparse_matrix(X: Any) -> sparse.csr_array:
    """Return any SciPy sparse matrix as a `Matrix`, sharing the arrays that need no conversion."""
    try:
        matrix = sparse.csr_array(_validate_indices(X))
    except ValueError as error:
        raise ValueError(f"The sparse matrix is malformed: {error}. Construct it again.") from error
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    matrix.data = np.require(matrix.data, select_float_dtype(matrix.data), ["C", "A"])
    matrix.indices = np.require(matrix.indices, None, ["C", "A"])
    matrix.indptr = np.require(matrix.indptr, matrix.indices.dtype, ["C", "A"])
    return matrix


def _validate_indices(X: Any) -> Any:
    """Return a new sparse matrix on the arrays of `X`, or raise ValueError if its indices are invalid.

    Neither SciPy's format conversions nor the kernels check bounds. The validation runs on a new object
    because it mutates the object, and because the cached flags of `X` may be stale.
    """
    if X.format in ("csr", "csc", "bsr"):
        X = type(X)((X.data, X.indices, X.indptr), shape=X.shape)
        X.check_format(full_check=True)
        # SciPy skips this when the last pointer says that there are no entries.
        if X.indptr[-1] <= 0 and X.indptr.any():
            raise ValueError("indptr must be a non-decreasing sequence")
        return X
    X = X.tocoo()
    return sparse.coo_array((X.data, (X.row, X.col)), shape=X.shape)


def check_finite(X: Matrix, describe: Callable[[int], str]) -> None:
    """Raise ValueError if `X` holds an infinity. The message names the column as ``describe(index)``."""
    values = X.ravel("K") if isinstance(X, np.ndarray) else X.data
    if not _has_infinity(values):
        return
    if isinstance(X, np.ndarray):
        row, column = np.argwhere(np.isinf(X))[0]
    else:
        entry = np.isinf(values).argmax()
        row, column = np.searchsorted(X.indptr, entry, side="right") - 1, X.indices[entry]
    raise ValueError(
        f"{describe(int(column))} holds infinity (in row {row}). "
        "Replace it with a finite number, or with NaN to mark it as missing."
    )


@jit
def _has_infinity(values: NDArray[Any]) -> bool:
    has_infinity = False
    for i in range(len(values)):
        has_infinity |= np.abs(values[np.uint64(i)]) == values.dtype.type(np.inf)
    return has_infinity


def get_column_values(matrix: Matrix, feature: int) -> NDArray[np.float64]:
    """Return a float64 copy of one column of a dense or sparse matrix, shape (n_rows,)."""
    values = matrix[:, feature] if isinstance(matrix, np.ndarray) else matrix[:, [feature]].toarray()[:, 0]
    return values.astype(np.float64)
