"""The training loop, which resumes from a checkpoint and retries smaller if memory runs out.

Each step needs the one before it, so training cannot be cut by example as a `Job` is. Its
checkpoint is one record, which holds the whole `TrainingState` and is replaced as training goes on.
"""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal.data.sequences import TokenSequence
from causal.engine.call import BareCall
from causal.engine.checkpoints.folder import Identity, Record
from causal.engine.jobs.runner import open_checkpoint
from causal.engine.passes.minibatches import Minibatches, numbered, shuffled
from causal.engine.verbs import note_interruption
from causal.results.provenance.json_types import Json
from causal.support.arrays import Array
from causal.support.errors import CausalError
from causal.support.progress import progress_bar
from causal.support.ranks import Ranks, current_ranks

T = TypeVar("T")
# The numbers that a step reports, such as its loss. Each step's are a row of the history.
Figures = Mapping[str, float]

# One update heeds a constraint's excess only between these bounds.
_LEAST_EXCESS = -1
_MOST_EXCESS = 3


@dataclass
class Multiplier:
    """A value that rises while a constraint is violated, and falls while it is not.

    It is a Lagrange multiplier, or the size of a mask. It moves by factors, so its scale needs no
    tuning, and it stays between `least` and `most`.
    """

    rate: float
    value: float
    least: float
    most: float

    def update(self, excess: float) -> None:
        """Takes one step. `excess` is the constraint's violation as a share of its allowance."""
        excess = max(_LEAST_EXCESS, min(_MOST_EXCESS, excess))
        value = self.value * math.exp(self.rate * excess)
        self.value = max(self.least, min(self.most, value))


@dataclass
class TrainingState:
    """All that a step changes, or that depends on how batches were cut. A checkpoint keeps it."""

    tensors: Sequence[Tensor]
    optimiser: torch.optim.Optimizer
    generator: torch.Generator = field(default_factory=torch.Generator)
    multipliers: Sequence[Multiplier] = ()
    schedule: torch.optim.lr_scheduler.LRScheduler | None = None

    def _values(self) -> dict[str, Any]:
        return {
            "tensors": [tensor.detach() for tensor in self.tensors],
            "optimiser": self.optimiser.state_dict(),
            "generator": self.generator.get_state(),
            "multipliers": [multiplier.value for multiplier in self.multipliers],
            "schedule": None if self.schedule is None else self.schedule.state_dict(),
        }

    def _take_on(self, values: Mapping[str, Any]) -> None:
        for tensor, value in zip(self.tensors, values["tensors"], strict=True):
            tensor.data.copy_(value)
        for multiplier, value in zip(self.multipliers, values["multipliers"], strict=True):
            multiplier.value = value
        self.optimiser.load_state_dict(values["optimiser"])
        self.generator.set_state(values["generator"])
        if self.schedule is not None:
            self.schedule.load_state_dict(values["schedule"])

    @contextmanager
    def all_or_none(self, ranks: Ranks) -> Iterator[None]:
        """Undoes the block's step on every rank, unless all of them finish it."""
        if ranks.is_alone:
            yield
            return
        before = copy.deepcopy(self._values())
        try:
            with ranks.together():
                yield
        except BaseException:
            self._take_on(before)
            self.optimiser.zero_grad()
            raise

    def to_record(self, history: list[Figures]) -> Record:
        """Returns the state and history as JSON, in which each tensor is the name of an array."""
        arrays: dict[str, Array] = {}

        def store_as_array(tensor: Tensor) -> dict[str, str]:
            name = f"tensor{len(arrays)}"
            arrays[name] = tensor.detach().cpu().numpy()
            return {"array": name}

        text = json.dumps(self._values() | {"history": history}, default=store_as_array)
        return {"state": np.frombuffer(text.encode(), np.uint8)} | arrays

    def restore(self, record: Record) -> list[Figures]:
        """Takes on the state that `to_record` saved, and returns its history."""

        def revive(stored: dict[str, Json]) -> object:
            if "array" in stored:
                return torch.from_numpy(record[stored["array"]])
            # JSON turned the optimiser's integer keys into text.
            return {int(key) if key.isdigit() else key: value for key, value in stored.items()}

        state = json.loads(record["state"].tobytes(), object_hook=revive)
        self._take_on(state)
        return list(state["history"])


def train(
    call: BareCall,
    state: TrainingState,
    batches: Minibatches[T],
    step: Callable[[int, T], Figures],
    steps: int,
    seed: int,
    identity: Identity | None,
    skip: int = 0,
) -> pd.DataFrame:
    """Runs the training steps, and returns a table of what each one reported.

    An interrupt ends training and keeps what was learned.

    Args:
        step: Gets a step's number and its prepared batch, and updates `state`.
        seed: Fixes the order of the batches, which is that of `shuffled`.
        identity: What a checkpoint must have been made by.
        skip: How many batches at the start of that order are passed over.
    """
    checkpoint = open_checkpoint(call, identity)
    saved = next(checkpoint.records(), None) if checkpoint else None
    history = [] if saved is None else state.restore(saved)
    ranks = current_ranks()

    def take_step(seqs: Sequence[TokenSequence]) -> None:
        number = len(history)
        with state.all_or_none(ranks):
            figures = {"step": number, **step(number, batches.prepared(seqs))}
            if not all(map(math.isfinite, figures.values())):
                raise CausalError(f"Training is not finite: {figures}. Load the model in float32.")
        history.append(figures)
        # A write is due every few seconds. Each has the same name, and so replaces the last.
        if checkpoint is not None and (checkpoint.due or len(history) == steps):
            checkpoint.write([state.to_record(history)], "training")

    def take_steps() -> None:
        batch_seqs = batches.cut()
        # The order has `skip + steps` batch numbers, shuffled anew in each epoch.
        order = shuffled(len(batch_seqs), seed, skip + steps)
        for index in order[skip + len(history) :]:
            take_step(batch_seqs[index])
            bar.update()

    try:
        with progress_bar(steps, call.options.progress, "training", "step", len(history)) as bar:
            while len(history) < steps:
                # If memory runs out, the batches are cut again at half the size.
                batches.try_once(take_steps)
    except KeyboardInterrupt:
        if not history:
            raise
        if not ranks.is_alone:  # Some ranks may have prepared one batch more than others.
            batches.clear()
        note_interruption(f"Training was interrupted after {len(history)} of {steps} steps.")
    if not ranks.is_alone:  # A GPU's backward pass need not give every rank the same last bits.
        history = state.restore(ranks.first(state.to_record(history)))
    return pd.DataFrame(history)


def descend(
    call: BareCall,
    parameters: Sequence[Tensor],
    loss: Callable[[torch.Generator], Tensor],
    rates: Sequence[float],
    steps: int,
    seed: int,
    identity: Identity,
) -> None:
    """Minimises a loss with Adam. Each parameter's learning rate falls linearly to 0.

    The loss runs no model. It draws its own batch of recorded vectors with the generator.
    """
    groups = [
        {"params": [parameter], "lr": rate}
        for parameter, rate in zip(parameters, rates, strict=True)
    ]
    optimiser = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.LinearLR(
        optimiser, start_factor=1, end_factor=0, total_iters=steps
    )
    generator = torch.Generator().manual_seed(seed)

    def step(number: int, batch: None) -> Figures:
        optimiser.zero_grad()
        value = loss(generator)
        value.backward()
        optimiser.step()
        schedule.step()
        return {"loss": value.item()}

    for parameter in parameters:
        parameter.requires_grad_()
    state = TrainingState(list(parameters), optimiser, generator, schedule=schedule)
    # `train` needs batches, but this loss draws its own.
    one_empty_batch = numbered(n=1, size=1, prepare=lambda _: None)
    with torch.enable_grad():
        train(call, state, one_empty_batch, step, steps, seed, identity)
    for parameter in parameters:
        parameter.requires_grad_(False)
