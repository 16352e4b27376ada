"""What methods that score input tokens share: the prompts explained, and the result's labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xarray as xr

from causal.data.lines import Array, Reads
from causal.data.pieces import pieces
from causal.data.prompts import Prompts, as_prompts
from causal.engine.budget import chunks, examples_of
from causal.engine.passes import Passes, passes
from causal.engine.removal import Reruns, special
from causal.errors import CausalError
from causal.interrupts import guarded
from causal.metrics import Metric, choose_metric
from causal.model import Model, require_model
from causal.results.attribution import Attribution
from causal.results.storage import objects


def likeliest(model: Model, prompts: Prompts, k: int) -> tuple[Array, Array]:
    """The probabilities and ids, `[example, k]`, of the top tokens or classes at the readout."""
    network, lines = (
        require_model(model)._network,
        model.encoder.examples(prompts.replace(answer=None, foil=None)),
    )
    found: dict[int, Any] = {}
    with network.borrowed(), torch.no_grad():
        sources = model._sources()
        for own in chunks(lines, network.batch_tokens, network.may_pad):
            logits = sources.open(own, len(lines), lenient=True).execute((), Reads(own))
            assert logits is not None
            top = logits.topk(min(k, logits.shape[1]))
            shares = probabilities(model, logits).gather(1, top.indices)
            found.update(
                zip(
                    examples_of(own),
                    zip(shares.tolist(), top.indices.tolist(), strict=True),
                    strict=True,
                )
            )
    chances, ids = zip(*(found[example] for example in range(len(lines))), strict=True)
    return np.array(chances), np.array(ids)


def probabilities(model: Model, logits: torch.Tensor) -> torch.Tensor:
    """NaN for outputs that stand alone, as in regression."""
    independent = model.encoder.independent
    return torch.full_like(logits, torch.nan) if independent else logits.float().softmax(-1)


def target_names(model: Model, ids: Sequence[int]) -> str:
    if model.encoder.task == "classifier":
        return "".join(model.encoder.labels.get(own, str(own)) for own in ids)
    return ("" if model.tokenizer is not None else " ").join(model.encoder.show(ids, target=True))


class Labels:
    """The tokens of some prompts, and results laid out over them."""

    def __init__(self, model: Model, prompts: Prompts) -> None:
        self.model, self.prompts = model, prompts
        self.examples = model.encoder.examples(
            prompts, read=prompts.answer is not None, advise=False
        )
        self.lengths = [line.tracks[0].prompt for line in self.examples]
        self.special = [special(model, line.tracks[0]) for line in self.examples]

    def padded(self, rows: Sequence[Any], fill: Any = np.nan) -> Array:
        """`[example, position]`, from rows that are at least as long as their prompts."""
        table = np.full(
            (len(rows), max(self.lengths)), fill, object if isinstance(fill, str) else None
        )
        for target, row, length in zip(table, rows, self.lengths, strict=True):
            target[:length] = row[:length]
        return table

    def dataset(self) -> xr.Dataset:
        encoder, dims = self.model.encoder, ("example", "position")
        typed = [pieces(encoder, self.prompts, index) for index in range(len(self.prompts))]
        if encoder.tokenizer is None:
            typed = [[" " + piece for piece in own] for own in typed]
        targets = [
            " rather than ".join(
                repr(target_names(self.model, own)) for own in (line.answer, line.foil) if own
            )
            for line in self.examples
        ]
        variables = {
            "tokens": (
                dims,
                self.padded([encoder.show(line.tracks[0].ids) for line in self.examples], ""),
            ),
            "text": (dims, self.padded(typed, "")),
            "special": (dims, self.padded(self.special, False)),
            "length": ("example", self.lengths),
            "target": ("example", objects(targets)),
        }
        coords = {"example": np.arange(len(self.lengths)), "position": np.arange(max(self.lengths))}
        return xr.Dataset(variables, coords)

    def attribution(self, rows: Sequence[Any], method: str, **info: Any) -> Attribution:
        dataset = self.dataset().assign(scores=(("example", "position"), self.padded(rows)))
        own = {"title": f"Attribution by {method}", "method": method}
        return Attribution(dataset, self.model._describe(self.prompts, self.examples) | own | info)


class Subject(Labels):
    """Prompts being explained, on a borrowed model.

    Attributes:
        notes: What the method that last ran adds to its result's `info`.
        extras: Likewise for further values, one per example.
        cost: Its forward and backward passes, beyond those that `reruns` counts.
    """

    def __init__(self, runs: Passes, metric: Any, memory: Any, progress: bool | None) -> None:
        super().__init__(runs.model, runs.prompts)
        self.runs, self.network, self.given_metric = runs, runs.network, metric
        self.memory, self.progress = memory, progress
        self.notes: dict[str, Any] = {}
        self.extras: dict[str, Array] = {}
        self.cost = 0.0

    @cached_property
    def reruns(self) -> Reruns:
        return Reruns(self.runs, self.examples, self.memory)

    def metric(self, alone: str = "logit", contrastive: str = "logit_diff") -> Metric:
        """The user's metric, else the method's usual one."""
        if self.model.encoder.independent:
            alone, contrastive = "logit", "logit_diff"
        usual = contrastive if self.prompts.foil else alone
        metric = choose_metric(self.given_metric or usual, self.prompts, self.model.encoder)
        self.notes["metric"] = metric.name
        return metric


@guarded
def subject_of(
    model: Model, prompts: Any, metric: Any, memory: Any, progress: bool | None
) -> Iterator[Subject]:
    """Without answers, the model's own predictions are explained."""
    prompts = as_prompts(prompts)
    if metric == "kl":
        raise CausalError(
            "KL has no target to explain. Give an answer, or let the prediction be one."
        )
    if prompts.answer is None:
        prompts = prompts.replace(answer=likeliest(model, prompts, 1)[1][:, 0])
    with passes(model, prompts, metric, memory=memory) as runs:
        yield Subject(runs, metric, memory, progress)
