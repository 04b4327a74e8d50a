"""A counter-based random number generator, whose results do not depend on the order of calls."""

import numpy as np

from stagewise.runtime.kernel import inline


@inline
def splitmix64(seed: int) -> int:
    """Return a pseudo-random integer from 0 to 2 ** 62 (SplitMix64)."""
    bits = np.uint64(seed) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(2))  # type: ignore[return-value]
