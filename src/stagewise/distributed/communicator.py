"""The all-reduce protocol between the workers of one fit, and each worker's parallel context."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from stagewise.runtime.thread_pool import ThreadPool, create_serial_pool, start_thread_pool

type Reduction = Callable[[Any, Any], Any]


class Communicator(Protocol):
    """Connects the workers that hold the rows of a fit. All must make the same calls in the same order."""

    rank: int

    def allreduce(self, value: Any, operation: Reduction) -> Any:
        """Return ``operation`` folded over every worker's ``value``, in order of rank."""


@dataclass(frozen=True, slots=True)
class ParallelContext:
    """The parallel resources of a fit: this process's threads and, if it is distributed, a communicator."""

    pool: ThreadPool = field(default_factory=create_serial_pool)
    communicator: Communicator | None = None

    def total(self, value: Any, merge: Reduction = operator.add) -> Any:
        """All-reduce ``value``: turn a sum over this worker's rows into the sum over all rows."""
        return value if self.communicator is None else self.communicator.allreduce(value, merge)


@contextmanager
def start_parallel_context(
    n_threads: int, communicator: Communicator | None = None
) -> Iterator[ParallelContext]:
    """Yield a context with ``n_threads`` threads, which end with the block."""
    with start_thread_pool(n_threads) as pool:
        yield ParallelContext(pool, communicator)
