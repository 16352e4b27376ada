"""Tasks on an executor. Each worker loads the model once and keeps it."""

from __future__ import annotations

import copy
import os
import tempfile
import threading
import uuid
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import cloudpickle
from safetensors.torch import save_model

from causal.engine.checkpoint import Checkpoint, Record
from causal.engine.identity import digest, model_difference, model_record
from causal.errors import CausalError
from causal.hooks.attention import users_backend
from causal.hooks.loan import Frames
from causal.hooks.sources import Sources
from causal.model import Model, load


class Service(Protocol):
    """What a worker does with its tasks. It is sent once, and may keep what it learns."""

    def run(
        self, sources: Sources, task: Any, done: Sequence[Record]
    ) -> Generator[Record, None, None]:
        """The task's records, except for what `done` already has."""


@dataclass
class _Order:
    """The part of a call that all its tasks share."""

    call: str
    model: dict[str, Any]
    origin: tuple[str, dict[str, Any]]
    hooked: bool
    # The service, the edits of `model.edit`, the tokenizer and the generation config.
    payload: bytes
    checkpoint: Checkpoint | None


_lock = threading.Lock()
# The caller's own model, for workers that are threads of its process.
_lent: dict[tuple[int, str], Model] = {}
_models: dict[str, Model] = {}
_services: dict[str, tuple[Service, Sources]] = {}


def as_executor(executor: Any) -> Executor:
    if hasattr(executor, "get_executor"):
        executor = executor.get_executor(pure=False)
    if not isinstance(executor, Executor):
        raise CausalError(
            f"executor= takes a Dask client or a concurrent.futures.Executor, not {executor!r:.60}."
        )
    return executor


def distribute(
    model: Model,
    service: Service,
    tasks: Sequence[Any],
    executor: Executor,
    checkpoint: Checkpoint | None,
) -> Generator[Record, None, None]:
    """Records as tasks finish. The model must not be borrowed, as a thread may need it."""
    network, call = model._network, uuid.uuid4().hex
    with ExitStack() as stack:
        settings = (model.tokenizer, getattr(model.hf, "generation_config", None))
        payload = cloudpickle.dumps((service, network.loan.frames, *settings))
        with network.borrowed():
            identity = model_record(network)
        options = {"dtype": model.hf.dtype, "attn_implementation": users_backend(model.hf.config)}
        origin = model._origin or (stack.enter_context(_saved(model)), options)
        order = _Order(call, identity, origin, network.user_hooks, payload, checkpoint)
        _lent[os.getpid(), call] = model
        stack.callback(_lent.pop, (os.getpid(), call))
        stack.callback(_services.pop, call, None)
        futures = [
            executor.submit(_serve, order, number, task) for number, task in enumerate(tasks)
        ]
        for future in futures:
            stack.callback(future.cancel)
        for future in as_completed(futures):
            records, kept = future.result()
            if checkpoint is not None and not kept:
                for record in records:
                    checkpoint.add(record)
                checkpoint.flush()
            yield from records


@contextmanager
def _saved(model: Model) -> Iterator[str]:
    """A live model as a folder. `save_pretrained` would alter the user's config."""
    with tempfile.TemporaryDirectory(prefix="causal-") as folder:
        config = copy.deepcopy(model.hf.config)
        config.architectures = [type(model.hf).__name__]
        config.save_pretrained(folder)
        if (generation := getattr(model.hf, "generation_config", None)) is not None:
            generation.to_json_file(Path(folder, "generation_config.json"))
        save_model(model.hf, str(Path(folder, "model.safetensors")), {"format": "pt"})
        yield folder


def _serve(order: _Order, number: int, task: Any) -> tuple[list[Record], bool]:
    """A task's records, and whether they are in the checkpoint already."""
    checkpoint, writer = copy.deepcopy(order.checkpoint), f"{order.call[:8]}-{number}-"
    if checkpoint is not None and not checkpoint.manifest.exists():
        checkpoint = None  # This machine does not see the folder.
    # A worker that died on this task may have left some of it.
    records = [] if checkpoint is None else list(checkpoint.records(writer))
    with _lock:
        if order.call not in _services:
            service, frames, *settings = cloudpickle.loads(order.payload)
            _services.clear()
            _services[order.call] = (service, _sources(order, frames, *settings))
        service, sources = _services[order.call]
        with sources.network.borrowed(), closing(service.run(sources, task, records[:])) as fresh:
            for record in fresh:
                records.append(record)
                if checkpoint is not None:
                    checkpoint.add(record, writer)
    if checkpoint is not None:
        checkpoint.flush(writer)
    return records, checkpoint is not None


def _sources(order: _Order, frames: Frames, tokenizer: Any, generation: Any) -> Sources:
    if (own := _lent.get((os.getpid(), order.call))) is not None:
        return Sources(own._network, frames)
    if order.hooked:
        raise CausalError(
            "The model carries torch hooks, which other processes would lack. Make them edits "
            "(edits= or model.edit), or drop executor=."
        )
    key = digest([order.model[name] for name in ("weights", "settings", "classes")])
    if key not in _models:
        _models.clear()
        name, options = order.origin
        try:
            model = load(name, **options)
        except CausalError as error:
            raise CausalError(
                f"A worker cannot load the model: {error} Save it in a folder that all workers "
                "see, and load it from there."
            ) from error
        with model._network.borrowed():
            difference = model_difference(model_record(model._network), order.model)
        if difference is not None:
            raise CausalError(
                f"A worker's copy of {name} differs from your model in {difference}. Save your "
                "model with save_pretrained and load that folder with a dtype=, or drop executor=."
            )
        _models[key] = model
    network = _models[key]._network
    network.encoder = replace(network.encoder, tokenizer=tokenizer)
    if generation is not None:
        network.hf.generation_config = generation
    return Sources(network, frames)
