"""Training on a Dask cluster: every worker runs the trainer on its own rows, and all-reduces its sums."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stagewise.boosting.loop import Callback, TrainingState
from stagewise.boosting.trainer import ExecutionContext, FitConfig, FitResult, train_ensemble
from stagewise.data.schema import Schema
from stagewise.distributed.cluster import (
    DaskCommunicator,
    WorkerLostError,
    get_active_client,
    get_worker_threads,
    run_on_workers,
)
from stagewise.estimators.cluster_data import DataPartition, RemotePartition, concatenate_partitions
from stagewise.runtime.span import Floats
from stagewise.runtime.threads import resolve_thread_count

_MAX_RETRIES = 5  # after a worker is lost, with no new round in between


class _CallbackStopError(Exception):
    """Ends the workers' job when a callback on the client asks to stop."""


def train_on_cluster(
    config: FitConfig,
    schema: Schema,
    partitions: Sequence[RemotePartition],
    validation_partitions: list[Any] | None,
    random: np.random.RandomState,
    context: ExecutionContext,
) -> FitResult:
    """`train_ensemble` for partitions on Dask workers. The callbacks run on the client, without `after_term`.

    After a worker is lost, Dask recomputes its partitions, and a new attempt replays the rounds so far.
    """
    client, checkpoint, n_failures = get_active_client(), (context.checkpoint or TrainingState()).copy(), 0

    def on_event(event: tuple[Any, Any]) -> None:
        nonlocal n_failures
        if isinstance(event[0], Schema):
            for callback in context.callbacks:
                callback.before_training(*event)
            return
        for callback in context.callbacks:
            callback.before_round(checkpoint)
        checkpoint.rounds.append(event[0])
        checkpoint.records.append(event[1])
        n_failures = 0
        if reasons := [
            reason for callback in context.callbacks if (reason := callback.after_round(checkpoint))
        ]:
            raise _CallbackStopError(reasons[0])

    stop_reason = None
    while True:
        worker_context = context._replace(callbacks=(), checkpoint=checkpoint.copy())
        job = partial(_train_on_worker, config, schema, random, worker_context)
        try:
            assignments = _assign_partitions(client, partitions, validation_partitions)
            result, random_state = run_on_workers(client, job, assignments, on_event)
        except _CallbackStopError as stop:
            # The workers may be further on. A last attempt replays the reported rounds, and calibrates them.
            config, stop_reason = replace(config, n_estimators=len(checkpoint.rounds)), str(stop)
        except WorkerLostError as error:
            if (n_failures := n_failures + 1) > _MAX_RETRIES:
                raise RuntimeError(
                    f"The fit lost a Dask worker {n_failures} times without finishing a round. The workers "
                    "may lack memory, or the lost rows may be scattered ones that Dask cannot rebuild."
                ) from error
        else:
            random.set_state(random_state)
            result.state.stop_reason = stop_reason or result.state.stop_reason
            return result


def _assign_partitions(
    client: Any, partitions: Sequence[RemotePartition], validation_partitions: list[Any] | None
) -> dict[str, tuple[Any, ...]]:
    """Return each worker's thread count and its training and validation partitions, by address.

    A partition stays on the worker that holds it, unless that worker already has its fraction of the rows.
    """
    threads, holders = get_worker_threads(client), client.who_has([future for future, _ in partitions])
    rows_per_thread = sum(n_rows for _, n_rows in partitions) / sum(threads.values())
    loads, assigned = dict.fromkeys(threads, 0.0), {address: list[Any]() for address in threads}
    for future, n_rows in partitions:
        local_workers = [
            address
            for address in holders.get(future.key, ())
            if address in loads and loads[address] + n_rows / threads[address] / 2 < rows_per_thread
        ]
        address = min(local_workers or loads, key=loads.__getitem__)
        loads[address] += n_rows / threads[address]
        assigned[address].append(future)
    active = [address for address in assigned if assigned[address]]
    return {
        address: (
            threads[address],
            assigned[address],
            validation_partitions and validation_partitions[rank :: len(active)],
        )
        for rank, address in enumerate(active)
    }


def _train_on_worker(
    config: FitConfig,
    schema: Schema,
    random: np.random.RandomState,
    context: ExecutionContext,
    communicator: DaskCommunicator,
    n_cores: int,
    partitions: list[DataPartition],
    validation_partitions: list[DataPartition] | None,
) -> tuple[FitResult, Any] | None:
    """Train on one worker's partitions. Rank 0 returns the result and the generator's final state."""
    data, global_row_indices = concatenate_partitions(partitions)
    validation_data = None
    if validation_partitions is not None:
        no_rows = DataPartition(data.take(global_row_indices[:0]), global_row_indices[:0])
        validation_data = concatenate_partitions(validation_partitions or [no_rows]).data
    n_replayed = len(context.checkpoint.rounds) if context.checkpoint else 0
    context = context._replace(
        n_jobs=resolve_thread_count(context.n_jobs, n_cores),
        callbacks=[] if communicator.rank else [_RoundReporter(communicator, n_replayed)],
        communicator=communicator,
        global_row_indices=global_row_indices,
    )
    random = copy.deepcopy(random)  # workers may be threads of one process
    result = train_ensemble(config, schema, data, validation_data, random, context)
    return None if communicator.rank else (result, random.get_state())


class _RoundReporter(Callback):
    """Sends the schema and baseline, then each round after the first ``n_replayed``, to the client."""

    def __init__(self, communicator: DaskCommunicator, n_replayed: int) -> None:
        self._communicator, self._n_replayed = communicator, n_replayed

    def before_training(self, schema: Schema, baseline: Floats) -> None:
        self._communicator.events.append((schema, baseline))

    def after_round(self, state: TrainingState) -> None:
        if len(state.rounds) > self._n_replayed:
            self._communicator.events.append((state.rounds[-1], state.records[-1]))
