"""A clock that excludes compilation, and the check that Numba's compiler is enabled."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

from numba import config

if config.DISABLE_JIT:  # kernels dereference raw pointers, so they cannot run in the interpreter
    from click import ClickException

    class JitDisabledError(ClickException, RuntimeError):
        """A `RuntimeError` that the command prints without a traceback."""

        exit_code = 2

    raise JitDisabledError(
        "NUMBA_DISABLE_JIT is set, but stagewise's kernels run only when compiled. "
        "Unset NUMBA_DISABLE_JIT, or set it to 0."
    )

# The seconds of finished compilations, and the start time of the current one. One tuple is read atomically.
_compile_times: tuple[float, float | None] = 0.0, None


def get_working_time() -> float:
    """Return the seconds of a clock that is paused during compilation, for time limits."""
    seconds, start_time = _compile_times
    return (time.perf_counter() if start_time is None else start_time) - seconds


@contextmanager
def exclude_from_working_time() -> Iterator[None]:
    """Pause `get_working_time` and the garbage collector. Calls may nest, under Numba's compiler lock."""
    global _compile_times
    seconds, start_time = _compile_times
    if start_time is not None:
        yield
        return
    was_collecting, start_time = gc.isenabled(), time.perf_counter()
    try:
        _compile_times = seconds, start_time
        gc.disable()  # the collector would repeatedly traverse the compiler's many live objects
        yield
    finally:
        _compile_times = seconds + time.perf_counter() - start_time, None
        if was_collecting:
            gc.enable()
