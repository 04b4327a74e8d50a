"""`Explanation`, the result of `shap_values`, and its compatibility with the shap package."""

import sys
from dataclasses import InitVar, dataclass
from functools import cache
from numbers import Integral
from typing import Any

from numpy.typing import NDArray
from scipy import sparse

from stagewise.runtime.span import Floats


@cache
def _create_proxy_class(shap_class: Any) -> type:
    """Return a subclass of ``shap_class`` that constructs an `Explanation`, for `dataclasses.replace`."""
    return type(
        "Explanation", (shap_class,), {"__new__": lambda _, *args, **kwargs: Explanation(*args, **kwargs)}
    )


@dataclass
class Explanation:
    """SHAP values, which the shap package's plots accept: ``shap.plots.waterfall(explanation[0])``.

    An integer index gives one row's explanation, without the row axis. A slice, a list of indices or a mask
    gives those rows'. An index of several axes, such as ``[:, "age"]`` or ``[0, :, 2]``, needs shap.

    Attributes
    ----------
    values : array of shape (n_rows, n_features), or (n_rows, n_features, n_classes)
        The contributions. A binary classifier has one score, that of the second class.
    base_values : array of shape (n_rows,), or (n_rows, n_classes)
        The mean score of the training rows.
    data : array or sparse matrix of shape (n_rows, n_features)
        The columns of X as numbers, with integer codes for categories.
    feature_names : list of str
    """

    # A slot is not in `vars`, whose keys must all be parameters of `shap.Explanation`.
    __slots__ = ("__dict__", "_labels")

    values: Floats
    base_values: Floats
    data: Any
    feature_names: list[str]
    labels: InitVar[dict[int, Any] | None] = None  # by column index, the text that replaces each row's `data`

    def __post_init__(self, labels: dict[int, Any] | None) -> None:
        self._labels = labels or {}

    @property
    def display_data(self) -> NDArray[Any] | None:
        """``data`` with categories, dates and times as text, or None if X has only numbers."""
        if not self._labels:
            return None
        display_data = self.data.astype(object)
        for index, labels in self._labels.items():
            display_data[..., index] = labels
        return display_data

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of ``values``."""
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple | str) or self.data.ndim == 1:
            return self.to_shap()[index]
        values, data = self.values[index], self.data
        if sparse.issparse(data):
            data = data[[index]].toarray()[0] if isinstance(index, Integral) else data[index]
        else:
            data = data[index]
        labels = {column: labels[index] for column, labels in self._labels.items()}
        return Explanation(values, self.base_values[index], data, self.feature_names, labels)

    def to_shap(self) -> Any:
        """Return a ``shap.Explanation`` with the same fields and ``display_data``."""
        try:
            import shap
        except ImportError as error:
            raise ImportError(
                "to_shap, and any index other than of rows, need the shap package. Install it with "
                "`pip install shap`, or index the array `values`."
            ) from error
        fields = vars(self) | {"display_data": self.display_data}
        if sparse.issparse(self.data):  # shap cannot index a sparse array
            fields["data"] = self.data.toarray()
        return shap.Explanation(**fields)

    # shap's plots require `isinstance(value, shap.Explanation)`. Inheriting would import shap, which is
    # optional and slow to import, so this object is a proxy once the caller has imported it.
    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        shap_class = getattr(sys.modules.get("shap"), "Explanation", None)
        return type(self) if shap_class is None else _create_proxy_class(shap_class)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self.__class__ is type(self):
            raise AttributeError(f"'Explanation' object has no attribute {name!r}")
        return getattr(self.to_shap(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Return a constructor call, since the default would pickle `__class__`."""
        return type(self), (self.values, self.base_values, self.data, self.feature_names, self._labels)
