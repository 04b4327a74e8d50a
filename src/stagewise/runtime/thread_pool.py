"""A pool of spin-waiting threads, for a fit's many short parallel loops.

`concurrent.futures` takes tens of microseconds to hand over a task, which is a whole round on a small table.
These worker threads wait in compiled code instead, and take under one. The main thread runs tasks too, and
waits only for tasks that a worker has started, so a busy machine slows a fit but cannot stall it.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import binding
from numba import types

from stagewise.runtime.atomic import atomic_add, atomic_load, compare_and_swap
from stagewise.runtime.kernel import Kernel, address_of, call, inline, kernel
from stagewise.runtime.span import Ints, allocate_aligned
from stagewise.runtime.struct import Struct, address

SHARED = -1
"""In place of a thread index: the work is shared by all threads."""

# The words of the control block. UNCLAIMED packs a range of task indices as first << 32 | stop.
UNCLAIMED, TASK, CONTEXT, ARGUMENT, SHUTDOWN = range(5)
UNFINISHED = 16  # on a cache line of its own
_MAX_SPIN_COUNT = 1_000_000  # a millisecond or two, after which a worker thread sleeps

if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
binding.add_symbol("stagewise.yield", ctypes.cast(_yield, ctypes.c_void_p).value)
_yield_core = types.ExternalFunction("stagewise.yield", types.int32())


class ThreadPool(Struct):
    """Runs kernels ``task(context, argument, index, thread)``. The main thread has index 0."""

    size: int
    control_block: Ints


@inline
def get_chunk_bounds(count: int, index: int, n_chunks: int) -> tuple[int, int]:
    """Return the start and stop of chunk ``index``, when ``count`` items are divided evenly."""
    return count * index // n_chunks, count * (index + 1) // n_chunks


@inline
def back_off(spin_count: int) -> None:
    """Yield the core at intervals, while polling a word that another thread will change."""
    if spin_count % 256 == 255:
        _yield_core()


@inline
def _run_next_task(control: Ints, thread: int) -> bool:
    unclaimed = atomic_load(control, UNCLAIMED)
    first, stop = unclaimed >> 32, unclaimed & 0xFFFFFFFF
    if first == stop:
        return False
    # Working from opposite ends, threads get the same rows in each loop and find them in their caches.
    index, remaining = (stop - 1, unclaimed - 1) if thread % 2 else (first, unclaimed + (1 << 32))
    if compare_and_swap(control, UNCLAIMED, unclaimed, remaining):
        call(control[TASK], (control[CONTEXT], control[ARGUMENT], index, thread))
        atomic_add(control, UNFINISHED, -1)
    return True


@kernel
def run_tasks_at(pool: ThreadPool, task: int, context: int, argument: int, n_tasks: int, thread: int) -> None:
    """`parallel_for` for a task and a context that are given by their addresses."""
    if thread != SHARED or n_tasks <= 1 or pool.size == 1:
        for index in range(n_tasks):
            call(task, (context, argument, index, max(thread, 0)))
        return
    control = pool.control_block
    control[TASK], control[CONTEXT], control[ARGUMENT], control[UNFINISHED] = task, context, argument, n_tasks
    compare_and_swap(control, UNCLAIMED, control[UNCLAIMED], n_tasks)
    while _run_next_task(control, 0):
        pass
    spin_count = 0
    while atomic_load(control, UNFINISHED):
        spin_count += 1
        back_off(spin_count)


@kernel
def _poll_tasks(pool: ThreadPool, thread: int, max_spin_count: int) -> None:
    spin_count = 0
    while spin_count < max_spin_count and not atomic_load(pool.control_block, SHUTDOWN):
        spin_count += 1
        if _run_next_task(pool.control_block, thread):
            spin_count, max_spin_count = 0, _MAX_SPIN_COUNT
        back_off(spin_count)


@inline
def parallel_for(pool: ThreadPool, task: Any, context: Any, argument: int, n_tasks: int, thread: int) -> None:
    """Inside a kernel, run ``n_tasks`` tasks on all threads, or serially on ``thread`` unless SHARED."""
    run_tasks_at(pool, address_of(task), address_of(context), argument, n_tasks, thread)


def run_tasks(
    pool: ThreadPool, task: Kernel[..., None], context: Struct, n_tasks: int, argument: int = 0
) -> None:
    """From Python, run ``n_tasks`` tasks on all threads."""
    run_tasks_at.entry_point(pool, task.address, address(context), argument, n_tasks, SHARED)


def create_serial_pool(size: int = 1) -> ThreadPool:
    """Return a pool without worker threads, whose tasks all run on the calling thread."""
    return ThreadPool(size=size, control_block=allocate_aligned(2 * UNFINISHED, np.int64))


@contextmanager
def start_thread_pool(size: int) -> Iterator[ThreadPool]:
    """Start ``size - 1`` worker threads. They end with the block, so none idles or is lost in a fork."""
    pool = create_serial_pool(size)

    def serve(thread: int) -> None:
        while not pool.control_block[SHUTDOWN]:
            _poll_tasks(pool, thread, 25_000)
            if not pool.control_block[SHUTDOWN]:
                time.sleep(0.0002)

    workers = []
    if size > 1:
        _poll_tasks(pool, 0, 0)  # compiles here, where an error or an interrupt can be raised
    try:
        for thread in range(1, size):
            worker = threading.Thread(target=serve, args=(thread,), name="stagewise", daemon=True)
            worker.start()
            workers.append(worker)
        yield pool
    finally:
        pool.control_block[SHUTDOWN] = 1
        for worker in workers:
            worker.join()
