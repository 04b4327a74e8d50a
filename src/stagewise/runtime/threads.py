"""The number of threads to use, and a parallel map for coarse-grained jobs."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import joblib

_count_usable_cores = cache(joblib.cpu_count)


def resolve_thread_count(n_jobs: int | None, cores: int = 0) -> int:
    """Read ``n_jobs`` as scikit-learn does, except that None means all ``cores``, or every usable one."""
    if n_jobs is not None and n_jobs > 0:
        return n_jobs
    if n_jobs is not None:
        return max((cores or _count_usable_cores()) + 1 + n_jobs, 1)
    if cores:
        return cores
    # joblib sets this variable to limit the threads of each worker process.
    cores, limit = _count_usable_cores(), os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(limit)) if limit.isdigit() and int(limit) else cores


def map_threads[Item, Result](
    job: Callable[[Item], Result],
    items: Sequence[Item],
    n_threads: int,
    cancel: Callable[[], None] = lambda: None,
) -> list[Result]:
    """Return ``job(item)`` for each item. The threads end with the call, so a fork inherits none.

    After an error or an interrupt, ``cancel`` is called to stop the running jobs early.
    """
    if min(n_threads, len(items)) <= 1:
        return [job(item) for item in items]
    return _map_in_pool(job, items, min(n_threads, len(items)), cancel)


def _map_in_pool[Item, Result](
    job: Callable[[Item], Result], items: Sequence[Item], n_threads: int, cancel: Callable[[], None]
) -> list[Result]:
    with ThreadPoolExecutor(n_threads) as pool:
        try:
            return list(pool.map(job, items))
        except BaseException:
            cancel()
            raise


def run_interruptibly[Result](job: Callable[[], Result], cancel: Callable[[], None]) -> Result:
    """Run ``job`` on another thread, since compiled code ignores Ctrl-C. An interrupt calls ``cancel``."""
    return _map_in_pool(lambda _: job(), [None], 1, cancel)[0]
