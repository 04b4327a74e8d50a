"""The vector exponential, against NumPy's."""

import numpy as np
from numpy.testing import assert_allclose

from stagewise.runtime.kernel import kernel
from stagewise.runtime.maths import exp
from stagewise.runtime.simd import WIDTH, load_masked, store_masked
from stagewise.runtime.span import Floats
from stagewise.runtime.struct import Struct


class Arrays(Struct):
    inputs: Floats
    outputs: Floats


@kernel
def compute_exponentials(arrays: Arrays, stop: int) -> None:
    for i in range(0, stop, WIDTH):
        store_masked(arrays.outputs, i, stop, exp(load_masked(arrays.inputs, i, stop)))


def test_exp_is_accurate_to_a_few_ulps():
    small, reduction_boundaries = np.geomspace(1e-300, 1, 301), (np.arange(-1000, 1000) + 0.5) * np.log(2)
    inputs = np.concatenate([np.linspace(-700, 700, 9999), small, -small, reduction_boundaries, [0.0]])
    arrays = Arrays(inputs=inputs, outputs=np.zeros(len(inputs)))
    compute_exponentials(arrays, len(inputs))
    assert_allclose(arrays.outputs, np.exp(inputs), rtol=1e-15)
    assert arrays.outputs[-1] == 1
