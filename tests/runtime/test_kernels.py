"""Kernels, vectors and atomics, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stagewise.distributed.communicator import start_parallel_context
from stagewise.runtime.atomic import atomic_add
from stagewise.runtime.kernel import kernel
from stagewise.runtime.maths import log
from stagewise.runtime.simd import WIDTH, load_masked, reduce_sum, splat, store_masked
from stagewise.runtime.span import Floats, Ints
from stagewise.runtime.struct import Struct
from stagewise.runtime.thread_pool import run_tasks


class Arrays(Struct):
    inputs: Floats
    outputs: Floats
    counts: Ints


@kernel
def compute_logs(arrays: Arrays, stop: int) -> None:
    for i in range(0, stop, WIDTH):
        store_masked(arrays.outputs, i, stop, log(load_masked(arrays.inputs, i, stop)))


@kernel
def sum_inputs(arrays: Arrays, stop: int) -> float:
    total = splat(0.0)
    for i in range(0, stop, WIDTH):
        total += load_masked(arrays.inputs, i, stop)
    return reduce_sum(total)


@kernel
def count_task(arrays: Arrays, _: int, task: int, thread: int) -> None:
    arrays.outputs[task] += 1
    for _step in range(1000):
        atomic_add(arrays.counts, 0, 1)


def create_arrays(inputs):
    return Arrays(inputs=inputs, outputs=np.zeros(len(inputs)), counts=np.zeros(1, np.int64))


def test_log_is_accurate_to_a_few_ulps():
    arrays = create_arrays(
        np.concatenate([np.geomspace(1e-300, 1e300, 999), 1 + np.geomspace(1e-16, 2, 999)])
    )
    compute_logs(arrays, len(arrays.inputs))
    assert_allclose(arrays.outputs, np.log(arrays.inputs), rtol=1e-15)


@pytest.mark.parametrize("stop", [0, 1, WIDTH - 1, WIDTH, WIDTH + 1])
def test_masked_load_and_store_ignore_lanes_past_stop(stop):
    arrays = create_arrays(np.arange(2.0, 2 + 3 * WIDTH))
    assert sum_inputs(arrays, stop) == arrays.inputs[:stop].sum()
    compute_logs(arrays, stop)
    assert_array_equal(np.flatnonzero(arrays.outputs), np.arange(stop))


def test_kernel_reads_reassigned_struct_field():
    arrays = create_arrays(np.ones(3))
    arrays.inputs = np.full(5, 2.0)
    assert sum_inputs(arrays, 5) == 10


@pytest.mark.parametrize("n_threads", [1, 2, 3])
def test_thread_pool_runs_each_task_once_and_loses_no_atomic_update(n_threads):
    arrays = create_arrays(np.zeros(50))
    with start_parallel_context(n_threads) as parallel:
        for _ in range(4):
            run_tasks(parallel.pool, count_task, arrays, 50)
    assert_array_equal(arrays.outputs, 4)
    assert arrays.counts[0] == 4 * 50 * 1000
