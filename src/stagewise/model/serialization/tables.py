"""The large tables of a schema as arrays, which are smaller and faster to load than JSON."""

from collections.abc import Callable, Collection
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stagewise.model.serialization.container import require_valid


class TableCodec(NamedTuple):
    """Converts tables to and from their stored form. By default, as in a pickle, that is the array itself."""

    encode: Callable[[Any], Any] = lambda array: array
    decode: Callable[[Any], Any] = lambda array: array

    def decode_array(self, saved: Any, name: str, dtype: DTypeLike, ndim: int = 1) -> NDArray[Any]:
        """Return the array `name`, which must have `dtype`, `ndim` dimensions and only finite values."""
        array = self.decode(saved)
        require_valid(
            isinstance(array, np.ndarray) and array.dtype == dtype and array.ndim == ndim,
            f"{name} must be a {ndim}-D array of dtype {np.dtype(dtype)}",
        )
        require_valid(np.isfinite(array), f"{name} contains NaN or infinity")
        return np.asarray(array)

    def encode_strings(self, strings: Collection[str]) -> dict[str, Any]:
        """Return `strings` as their concatenation in UTF-8, and the length of each in code points."""
        text = np.frombuffer("".join(strings).encode(errors="surrogatepass"), np.uint8)
        lengths = np.fromiter(map(len, strings), np.uint32, len(strings))
        return {"text": self.encode(text), "lengths": self.encode(lengths)}

    def decode_strings(self, saved: dict[str, Any], name: str) -> list[str]:
        """Invert `encode_strings` for the table `name`, whose strings must be distinct."""
        text = (
            self.decode_array(saved["text"], f"{name}.text", np.uint8)
            .tobytes()
            .decode(errors="surrogatepass")
        )
        lengths = self.decode_array(saved["lengths"], f"{name}.lengths", np.uint32)
        offsets = [0, *np.cumsum(lengths, dtype=np.uint64).tolist()]
        require_valid(offsets[-1] == len(text), f"{name}.lengths does not sum to {len(text):,}")
        strings = [text[start:stop] for start, stop in pairwise(offsets)]
        require_valid(len(set(strings)) == len(strings), f"{name} contains duplicates")
        return strings


def is_index(value: Any, stop: int) -> bool:
    """Return whether `value` is an integer in ``range(stop)``, and not a boolean."""
    return type(value) is int and 0 <= value < stop
