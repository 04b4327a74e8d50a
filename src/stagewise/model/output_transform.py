"""The transform from an ensemble's raw scores to decision values, logits or predictions."""

from typing import Literal, NamedTuple

import numpy as np

from stagewise.runtime.span import Floats

MAX_EXPONENT = 700.0
"""``exp(x)`` is finite and positive in float64 for ``abs(x) <= MAX_EXPONENT``."""


class OutputTransform(NamedTuple):
    """The map ``link(scale * scores + offset)``, as data, so that prediction and export share it.

    Examples
    --------
    >>> OutputTransform(scale=2.0, offset=-1.0).apply(np.array([[0.5, 2.0]]))
    array([[0., 3.]])
    """

    scale: float = 1.0
    offset: float | Floats = 0.0  # a scalar, or one value for each score
    link: Literal["identity", "exp", "log_sigmoid"] = "identity"

    def apply(self, scores: Floats) -> Floats:
        """Return the transformed `scores` as a new array of the same shape."""
        values = scores.copy() if self.scale == 1 else scores * self.scale
        if isinstance(self.offset, np.ndarray) or self.offset:
            values += self.offset
        if self.link == "exp":
            return np.exp(values.clip(-MAX_EXPONENT, MAX_EXPONENT))
        return -np.logaddexp(0, -values) if self.link == "log_sigmoid" else values

    def apply_scalar(self, score: float) -> float:
        """Return `apply` of a single `score`, bit for bit, without creating arrays for an affine map."""
        scale, offset, link = self
        if link != "identity":
            return self.apply(np.array([score])).item()
        if isinstance(offset, np.ndarray):
            return score * float(scale) + offset.item()
        return score * scale + offset if offset else score * scale


IDENTITY = OutputTransform()
