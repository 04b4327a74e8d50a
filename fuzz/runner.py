"""Runs seeded fuzz cases in a child process, with a memory limit and a timeout, and saves those that fail."""

import argparse
import faulthandler
import multiprocessing
import os
import resource
import shutil
import signal
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random

Case = Callable[[Random, Path], str]
"""Writes an input in a directory, tests it and returns an outcome label. Any exception is a failure."""

_MAX_SAVED_PER_OUTCOME = 3


def main(case: Case, prepare: Callable[[Path], None] | None = None) -> None:
    """Run `case` as the command line asks. `prepare` fills the case directory's parent, with no timeout."""
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10, help="how long to run; 0 runs one case")
    parser.add_argument(
        "--seed", type=int, default=0, help="the first case's seed, incremented for each case"
    )
    parser.add_argument("--gib", type=float, default=4, help="the address space limit, in GiB")
    parser.add_argument(
        "--seconds", type=float, default=60, help="the timeout of one case, including compilation"
    )
    options = parser.parse_args()
    os.environ["RUST_BACKTRACE"] = "0"  # printing a backtrace takes a second
    directory = Path(tempfile.mkdtemp(prefix="stagewise-fuzz-"))
    if prepare:
        prepare(directory)
    outcomes: Counter[str] = Counter()
    failures: Counter[str] = Counter()
    start_time, seed, worker = time.monotonic(), options.seed, None
    for seed in count(options.seed):
        worker = worker or _Worker(case, directory / "case", options)
        outcome, failure_report = worker.run_case(seed)
        if not worker.process.is_alive():
            worker = None
        (failures if failure_report else outcomes)[outcome] += 1
        if 0 < failures[outcome] <= _MAX_SAVED_PER_OUTCOME:
            saved_directory = (directory / "case").rename(directory / f"seed-{seed}")
            (saved_directory / "failure.txt").write_text(failure_report, errors="replace")
            print(f"{saved_directory}: {outcome}", flush=True)
        if time.monotonic() - start_time >= 60 * options.minutes:
            break
    if worker:
        worker.process.kill()
    print(f"{seed - options.seed + 1:,} cases in {(time.monotonic() - start_time) / 60:.1f} minutes")
    for outcome, case_count in [
        *outcomes.most_common(),
        ("failures", failures.total()),
        *failures.most_common(),
    ]:
        print(f"{case_count:>9,} {outcome}")
    if not failures:
        shutil.rmtree(directory)
    raise SystemExit(bool(failures))


class _Worker:
    """A child process, so that a crash or a hang fails one case instead of ending the run."""

    def __init__(self, case: Case, directory: Path, options: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._log = directory.with_name("crash.txt")
        self.process = context.Process(
            target=_run_worker, args=(case, directory, self._log, options, child_pipe), daemon=True
        )
        self.process.start()
        child_pipe.close()

    def run_case(self, seed: int) -> tuple[str, str]:
        """Return the outcome of the case for `seed`, and its traceback, which is empty unless it failed."""
        self._pipe.send(seed)
        with suppress(EOFError):
            return self._pipe.recv()
        self.process.join()
        exit_code = self.process.exitcode or 0
        outcome = f"crash: {signal.strsignal(-exit_code)}" if exit_code < 0 else "timeout"
        return outcome, f"{outcome}\n{self._log.read_text()}"


def _run_worker(
    case: Case, directory: Path, log_path: Path, options: argparse.Namespace, pipe: Connection
) -> None:
    """Set the resource limits, then run `case` for each seed from `pipe` and send back the result."""
    resource.setrlimit(resource.RLIMIT_AS, (int(options.gib * 2**30),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    with log_path.open("w") as log:
        faulthandler.enable(log)
        while True:
            seed = pipe.recv()
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            faulthandler.dump_traceback_later(options.seconds, file=log, exit=True)
            try:
                result = case(Random(seed), directory), ""
            except BaseException as error:  # a Rust panic does not derive from Exception
                frames = traceback.extract_tb(error.__traceback__)
                project_frames = [
                    frame for frame in frames if "stagewise" in Path(frame.filename).parts
                ] or frames
                location = f"{Path(project_frames[-1].filename).name}:{project_frames[-1].lineno}"
                result = f"{type(error).__name__} at {location}", traceback.format_exc()
            faulthandler.cancel_dump_traceback_later()
            pipe.send(result)
