"""Open any supported container as an array, a sparse matrix or a data frame, and check its columns."""

from functools import cache
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from stagewise.data.matrix import FLOAT_DTYPES
from stagewise.distributed.collections import is_dask_collection

_POLARS_NUMERIC_DTYPES = {"Float32", "Float64"} | {
    f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)
}


def open_table(X: Any) -> tuple[Any, tuple[Any, ...] | None]:
    """Return `X` as an array, a sparse matrix or a narwhals frame, and its column names if it has any."""
    table, header = X, None
    if type(X) is not np.ndarray and not sparse.issparse(X):
        if nw.dependencies.is_into_dataframe(X):
            frame = nw.from_native(X, eager_only=True)
            table, header = _unwrap_frame(frame), tuple(frame.columns)
        else:
            table = _as_array(X)
    _check_shape(table.shape)
    return table, header


def is_numeric_table(table: Any) -> bool:
    """Return whether a result of `open_table` is a numeric array or a sparse matrix."""
    return table.dtype.kind in "biufc" if isinstance(table, np.ndarray) else bool(sparse.issparse(table))


def convert_numeric_frame(frame: Any) -> NDArray[Any] | None:
    """Return a pandas or polars `frame` as an array, or None if one call cannot convert it exactly."""
    if nw.dependencies.is_polars_dataframe(frame):
        kinds = {dtype.__name__ for dtype in set(map(type, frame.dtypes))}
        is_numeric = kinds == {"Float32"} or ("Float64" in kinds and kinds <= _POLARS_NUMERIC_DTYPES)
        return frame.to_numpy(order="fortran") if is_numeric else None
    dtypes = set(frame.dtypes.tolist())
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return None
    if len(dtypes) == 1:
        return frame.to_numpy()
    return frame.to_numpy(np.float64) if FLOAT_DTYPES[1] in dtypes else None


def has_feature_names(frame: Any) -> bool:
    """Return whether a data frame's column names are all strings. A mixture raises scikit-learn's error."""
    estimator = _create_estimator_class("Schema")()
    validate_data(estimator, frame, skip_check_array=True)
    return hasattr(estimator, "feature_names_in_")


def check_columns(X: Any, n_features: int, names: tuple[str, ...] | None, estimator_name: str) -> None:
    """Issue scikit-learn's own warning or error if the columns of `X` differ from those of training."""
    estimator = _create_estimator_class(estimator_name)()
    estimator.n_features_in_ = n_features
    if names is not None:
        estimator.feature_names_in_ = np.array(names, dtype=object)
    validate_data(estimator, X, reset=False, skip_check_array=True)


@cache
def _create_estimator_class(name: str) -> Any:
    """Return an empty estimator class called `name`, which scikit-learn quotes in its messages."""
    return type(name, (BaseEstimator,), {})


def _check_shape(shape: tuple[int, ...]) -> None:
    """Raise ValueError unless `shape` is 2D and not empty. scikit-learn's checks match these messages."""
    if len(shape) != 2:
        raise ValueError(
            f"Expected a 2D array of rows and columns, got shape {shape}. Reshape your data, with "
            "X.reshape(-1, 1) if it is one feature or X.reshape(1, -1) if it is one row."
        )
    if 0 in shape:
        axis = "feature(s)" if shape[0] else "sample(s)"
        raise ValueError(f"Found array with 0 {axis} (shape={shape}) while a minimum of 1 is required.")


def _unwrap_frame(frame: nw.DataFrame[Any]) -> Any:
    """Return a numeric `frame` as an array or a sparse matrix if one call converts it, or else unchanged.

    Conversion by column is slower, and always copies.
    """
    native = frame.to_native()
    is_uniform_pandas = frame.implementation.is_pandas() and len(set(native.dtypes)) == 1
    if not (is_uniform_pandas or frame.implementation.is_polars()):
        return frame
    if (array := convert_numeric_frame(native)) is not None:
        return np.asfortranarray(array)
    is_sparse = is_uniform_pandas and getattr(native.dtypes.iloc[0], "fill_value", None) == 0
    return native.sparse.to_coo() if is_sparse else frame


def _as_array(X: Any) -> NDArray[Any]:
    """Return an in-memory array-like as an array, with NaN or None for masked elements."""
    if nw.dependencies.is_polars_lazyframe(X):
        raise TypeError("X is a lazy frame. Pass X.collect().")
    if is_dask_collection(X):
        raise TypeError("Here X must be in memory, but it is Dask data. Pass X.compute().")
    array = np.asarray(X)
    if isinstance(X, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(X), np.array(np.nan if is_numeric_table(array) else None), array)
    # If one element of a list is a string, NumPy converts them all to strings, including NaN.
    is_stringified = array.dtype.kind in "SU" and isinstance(X, (list, tuple))
    return np.array(X, dtype=object) if is_stringified else array
