"""Runs jobs on an executor's workers, which may be threads, processes or other machines.

The caller cuts the unfinished examples into tasks, and pickles the call and its jobs once, with a
number in place of each model. A worker in the caller's process uses the caller's models, and any
other loads its own (`worker_models.py`). A worker that sees the checkpoint folder writes its
records there itself, and the caller writes the rest.

A *job* has some steps to do for each example, and yields *records*, which are dicts of arrays. Its
*tally* counts the steps that are done.
"""

import copy
import io
import os
import pickle
import threading
import uuid
from collections.abc import Generator, Sequence
from concurrent.futures import as_completed
from contextlib import ExitStack, closing
from dataclasses import dataclass

import cloudpickle

from causal.engine.call import BareCall, Call
from causal.engine.checkpoints.folder import Checkpoint, Record
from causal.engine.jobs.job import Job, Tally, run_here
from causal.engine.jobs.tasks import Task, tasks_for_workers
from causal.engine.jobs.worker_models import ModelReference, load_models, reference_to
from causal.engine.loaded_model import LoadedModel


@dataclass
class _Request:
    """The part of a call that all its tasks share.

    Attributes:
        name: A random name, by which a worker knows a request that it has unpickled already.
        pickled_jobs: The call and its jobs, with an index into `models` in place of each model.
    """

    name: str
    pickled_jobs: bytes
    models: list[ModelReference]
    checkpoint: Checkpoint | None


# The threads of one process share its models, so they serve one task at a time.
_lock = threading.Lock()
# The caller's models, by process and request, for workers that are threads of its process.
_callers_models: dict[tuple[int, str], list[LoadedModel]] = {}
# The call and jobs of the last request that this worker served, by its name.
_unpickled: dict[str, tuple[Call, list[Job]]] = {}


class _Pickler(cloudpickle.Pickler):
    """Pickles each model as its index in `models`, which it fills."""

    models: list[LoadedModel]

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, LoadedModel):
            return None
        if value not in self.models:
            self.models.append(value)
        return self.models.index(value)


class _Unpickler(pickle.Unpickler):
    """Puts this worker's `models` in place of the indices that `_Pickler` left."""

    models: list[LoadedModel]

    def persistent_load(self, index: int) -> LoadedModel:
        return self.models[index]


def distribute(
    call: BareCall, tallies: Sequence[Tally], checkpoint: Checkpoint | None
) -> Generator[Record, None, None]:
    """Sends what is left of some jobs to the executor, and yields records as tasks finish."""
    tasks = [task for tally in tallies for task in tasks_for_workers(tally, call.may_pad)]
    if not tasks:
        return
    executor = call.options.executor
    assert executor is not None
    pickled_jobs = io.BytesIO()
    pickler = _Pickler(pickled_jobs)
    pickler.models = []
    pickler.dump((call, [tally.job for tally in tallies]))

    with ExitStack() as cleanup:
        # A reference says where a worker can load the model, perhaps from a temporary folder.
        references = [reference_to(model, cleanup) for model in pickler.models]
        request = _Request(uuid.uuid4().hex, pickled_jobs.getvalue(), references, checkpoint)
        _callers_models[os.getpid(), request.name] = pickler.models
        cleanup.callback(_callers_models.pop, (os.getpid(), request.name))
        cleanup.callback(_unpickled.pop, request.name, None)

        futures = {
            executor.submit(_serve, request, number, task) for number, task in enumerate(tasks)
        }
        cleanup.callback(lambda: [future.cancel() for future in futures])
        for future in as_completed(futures):
            futures.remove(future)
            records, are_saved = future.result()
            if checkpoint is not None and not are_saved:
                # The name is random, as a file of the same name would be replaced.
                checkpoint.write(records, uuid.uuid4().hex[:12])
            yield from records


def _serve(request: _Request, task_number: int, task: Task) -> tuple[list[Record], bool]:
    """Runs a task on a worker. Returns its records, and whether they are in the checkpoint."""
    checkpoint = copy.deepcopy(request.checkpoint)
    if checkpoint is not None and not checkpoint.manifest.exists():
        checkpoint = None  # This machine does not see the folder.
    # The task's files in the checkpoint carry this name, so that a retry finds them.
    writer = f"{request.name[:8]}-{task_number}-"
    with _lock:
        call, jobs = _unpickle(request)
        tally = task.tally(jobs)
        # A worker that died on this task may have saved some of it.
        saved_records = checkpoint.records(writer) if checkpoint else ()
        # `add` marks a record's steps as done, and returns 0 for a repeat, which is dropped.
        records = [record for record in saved_records if tally.add(record)]
        new_records = run_here([tally], call.may_pad, checkpoint, writer)
        # Borrowing locks the model and puts it in eval mode. Only now do the new records get made.
        with call.borrowed(), call.precision.autocasting(call.model.device), closing(new_records):
            records += [record for record in new_records if tally.add(record)]
    return records, checkpoint is not None


def _unpickle(request: _Request) -> tuple[Call, list[Job]]:
    """Returns a request's call and jobs, which are unpickled once for all its tasks."""
    if request.name not in _unpickled:
        _unpickled.clear()
        callers_models = _callers_models.get((os.getpid(), request.name))
        unpickler = _Unpickler(io.BytesIO(request.pickled_jobs))
        unpickler.models = callers_models or load_models(request.models)
        _unpickled[request.name] = unpickler.load()
    return _unpickled[request.name]
