"""`sort_by_key` against NumPy's stable sort."""

import numpy as np
import pytest

from stagewise.runtime.sorting import create_sort_buffers, sort_by_key

MAX_FLOAT = np.finfo(np.float64).max
KEYS = {
    "uniform": lambda rng, n: rng.random(n),
    "descending": lambda rng, n: -np.arange(float(n)),
    "skewed": lambda rng, n: rng.lognormal(0, 20, n),
    "every exponent": lambda rng, n: np.ldexp(rng.choice([-1.0, 1.0], n), rng.integers(-1074, 1024, n)),
    "huge": lambda rng, n: rng.uniform(-1, 1, n) * MAX_FLOAT,
    "extremes": lambda rng, n: rng.choice([-MAX_FLOAT, -5e-324, 0.0, 5e-324, MAX_FLOAT], n),
    "denormal": lambda rng, n: rng.integers(-40, 40, n) * 5e-324,
    "adjacent": lambda rng, n: 1 + rng.integers(0, 3, n) * 2.0**-52,
    "tied": lambda rng, n: rng.integers(0, n // 13 + 1, n).astype(float),
    "signed zeros": lambda rng, n: rng.choice([-0.0, 0.0], n),
}


@pytest.mark.parametrize("kind", KEYS)
def test_keys_and_items_are_in_the_order_of_a_stable_sort(kind):
    rng = np.random.default_rng(0)
    for count in 0, 1, 2, 12, 13, 14, 100, 3000:
        buffers = create_sort_buffers(count)
        for _ in range(2):  # the second sort finds the first one's temporary data
            keys = KEYS[kind](rng, count)
            buffers.keys[:count], buffers.items[:count] = keys, np.arange(count)
            sort_by_key(buffers, count)
            np.testing.assert_array_equal(buffers.keys[:count], np.sort(keys))
            np.testing.assert_array_equal(buffers.items[:count], np.argsort(keys, kind="stable"))
