"""Run one function on several Dask workers at once, with all-reduce through the client.

Each worker's job runs in a thread behind an actor. To all-reduce, it replies to the client's last call with
its local value, and the client's next call brings the reduced value: one round trip.
"""

import asyncio
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import reduce
from queue import SimpleQueue
from typing import Any, NamedTuple

import distributed
from distributed.core import Status

WORKER_TIMEOUT_SECONDS = 15.0  # with no running worker; one may restart or resume in that time
_POLL_SECONDS = 0.5
_CONNECTION_ERRORS = OSError, CancelledError, distributed.KilledWorker


class WorkerLostError(Exception):
    """A worker stopped running, so the other workers' jobs were cancelled."""


class _Message(NamedTuple):
    value: Any
    operation: Callable[[Any, Any], Any] | None  # None with the function's result, or its error
    events: list[Any]


class DaskCommunicator:
    """One worker's `Communicator`. Items added to ``events`` reach the client with the next message."""

    def __init__(self, rank: int) -> None:
        self.rank, self.events = rank, list[Any]()
        self.inbox: SimpleQueue[tuple[Any, Future[_Message]] | None] = SimpleQueue()
        self._reply: Future[_Message] = Future()

    def allreduce(self, value: Any, operation: Callable[[Any, Any], Any]) -> Any:
        """Return ``operation`` folded over every worker's ``value``."""
        self._send_reply(value, operation)
        return self._receive_result()

    def run_job(self, job: Callable[..., Any], *args: Any) -> None:
        """Run ``job(self, *args)`` once the client has called."""
        try:
            self._receive_result()
            self._send_reply(job(self, *args), None)
        except WorkerLostError:
            pass
        except Exception as error:
            self._send_reply(error, None)

    def _send_reply(self, value: Any, operation: Any) -> None:
        events, self.events = self.events, []
        if self._reply.set_running_or_notify_cancel():
            self._reply.set_result(_Message(value, operation, events))

    def _receive_result(self) -> Any:
        if (call := self.inbox.get()) is None:
            raise WorkerLostError
        reduced, self._reply = call
        return reduced


class _WorkerActor:
    """Runs a job in a thread, which ends at its next all-reduce once Dask releases this actor."""

    def __init__(self, rank: int, job: Callable[..., Any], *args: Any) -> None:
        self._communicator = communicator = DaskCommunicator(rank)
        weakref.finalize(self, communicator.inbox.put, None)
        self.thread = threading.Thread(
            target=communicator.run_job, args=(job, *args), name="stagewise", daemon=True
        )
        self.thread.start()

    async def exchange(self, reduced: Any) -> _Message:
        """Deliver the result of the last all-reduce, and return the job's next message."""
        reply: Future[_Message] = Future()
        self._communicator.inbox.put((reduced, reply))
        return await asyncio.wrap_future(reply)


def get_active_client() -> distributed.Client:
    """Return the current Dask client, or raise `RuntimeError`."""
    try:
        return distributed.get_client()
    except ValueError:
        raise RuntimeError(
            "Fitting Dask data needs a cluster. Start one with distributed.Client(), or pass X.compute()."
        ) from None


def get_worker_threads(client: distributed.Client) -> dict[str, int]:
    """Return the thread count of each running worker, by address. A paused or retiring one starts no task.

    Raises `RuntimeError` if there is none for `WORKER_TIMEOUT_SECONDS`.
    """
    deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
    while True:
        workers = client.scheduler_info(n_workers=-1)["workers"]
        if running := sorted(address for address in workers if workers[address]["status"] == "running"):
            return {address: workers[address]["nthreads"] for address in running}
        if time.monotonic() > deadline:
            advice = (
                f"Its {len(workers)} worker(s) are paused or closing; Dask pauses a worker that is near its "
                "memory_limit. Raise memory_limit or add workers"
                if workers
                else "Start some"
            )
            raise RuntimeError(
                f"The Dask cluster has had no worker running for {WORKER_TIMEOUT_SECONDS:.0f} s. "
                f"{advice}, and fit again."
            )
        time.sleep(_POLL_SECONDS / 5)


def gather_results(
    client: distributed.Client, futures: Sequence[Any], pinned: Sequence[str] = ()
) -> list[Any]:
    """Gather `futures`. Raise `WorkerLostError` if a worker in `pinned` stops running before they finish."""
    while True:
        try:
            distributed.wait(futures, _POLL_SECONDS)
        except TimeoutError:
            running = get_worker_threads(client).keys()
            if not running >= set(pinned):
                raise WorkerLostError from None
            if client.nthreads().keys() - running:
                client.run_on_scheduler(_reschedule_paused_tasks, [future.key for future in futures])
        else:
            return client.gather(futures)


def _reschedule_paused_tasks(keys: list[Any], dask_scheduler: Any) -> None:
    """Reassign the tasks that `keys` depend on and that are queued on a paused worker, as Dask does not."""
    pending = {dask_scheduler.tasks[key] for key in keys if key in dask_scheduler.tasks}
    visited, transitions = set(), {}
    while pending:
        visited.add(task := pending.pop())
        pending |= (task.waiting_on or set()) - visited
        worker = task.processing_on
        if worker is not None and worker.status == Status.paused and task not in worker.executing:
            transitions[task.key] = "released"
    dask_scheduler.transitions(transitions, f"stagewise-reschedule-{time.time()}")


def _reserve_worker(actor: distributed.Actor) -> None:
    """Run as a long-running task while `actor` works, so that an adaptive cluster keeps its worker.

    The scheduler counts a worker that holds only an actor as idle.
    """
    distributed.secede()
    actors = distributed.get_worker().state.actors
    thread = getattr(actors.get(actor.key), "thread", None)  # a reference to the actor would keep it alive
    while thread and thread.is_alive() and actor.key in actors:
        thread.join(_POLL_SECONDS / 5)


def run_on_workers(
    client: distributed.Client,
    job: Callable[..., Any],
    arguments: dict[str, tuple[Any, ...]],
    on_event: Callable[[Any], None],
) -> Any:
    """Run ``job(communicator, *arguments[address])`` on each worker, and return the result of rank 0.

    The arguments may hold futures. ``on_event`` receives each item that rank 0 adds to its ``events``.
    """
    actor_futures = [
        client.submit(_WorkerActor, rank, job, *worker_arguments, workers=[address], actor=True, pure=False)
        for rank, (address, worker_arguments) in enumerate(arguments.items())
    ]
    reservations = [
        client.submit(_reserve_worker, future, workers=[address], pure=False)
        for future, address in zip(actor_futures, arguments, strict=True)
    ]
    try:
        try:
            actors, reduced = gather_results(client, actor_futures, list(arguments)), None
        except _CONNECTION_ERRORS as error:
            raise WorkerLostError from error
        while True:
            messages = _exchange_messages(client, actors, reduced, list(arguments))
            for message in messages:
                if isinstance(message.value, Exception):
                    raise message.value
            for event in messages[0].events:
                on_event(event)
            if messages[0].operation is None:
                # Dask logs a warning if the cluster closes while a reservation is running.
                with suppress(TimeoutError, *_CONNECTION_ERRORS):
                    distributed.wait(reservations, _POLL_SECONDS)
                return messages[0].value
            reduced = reduce(messages[0].operation, [message.value for message in messages])
    finally:
        client.cancel([*reservations, *actor_futures])


def _exchange_messages(
    client: distributed.Client, actors: list[Any], reduced: Any, addresses: list[str]
) -> list[_Message]:
    """Send the ``reduced`` value to every actor, and return their replies in order of rank."""
    messages = []
    try:
        for call in [actor.exchange(reduced) for actor in actors]:
            while True:
                try:
                    messages.append(call.result(_POLL_SECONDS))
                    break
                except TimeoutError:
                    if not client.nthreads().keys() >= set(addresses):
                        raise WorkerLostError from None
    except (*_CONNECTION_ERRORS, RuntimeError, ValueError) as error:
        # Dask raises the last two for an actor that it knows to be lost.
        raise WorkerLostError from error
    return messages
