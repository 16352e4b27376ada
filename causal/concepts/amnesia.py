"""Amnesic probing (Elazar et al. 2021): does behaviour change when a concept is erased?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from causal.concepts.erasure import Shift, fit_shifts
from causal.concepts.probes import plain_site
from causal.concepts.samples import Samples
from causal.data.lines import Array, Ints, Line, Reads
from causal.data.prompts import part_of
from causal.engine.budget import chunks, examples_of
from causal.engine.passes import fetched
from causal.engine.training import held_apart
from causal.errors import CausalError
from causal.hooks.edits import Apply, Edit, Where
from causal.metrics import divergence
from causal.model import Model
from causal.patching import sweep
from causal.progress import progress_bar
from causal.results.concepts import Amnesia

CONDITIONS = ("erased", "random", "restored")


def amnesic(
    model: Model,
    prompts: Any,
    site: Any,
    labels: Any,
    method: str = "leace",
    *,
    held_out: float = 0.25,
    rounds: int = 20,
    seed: int = 0,
    metric: Any = None,
    memory: Any = None,
    progress: bool | None = None,
) -> Amnesia:
    """Erase a concept from one layer at a time, and measure the held-out examples.

        causal.concepts.amnesic(model, sentences, "resid_post", tags)

    Beside `erased` stand two controls. `random` removes as many random directions. `restored`
    erases, then adds back what the true label alone predicts of the loss: if behaviour
    recovers, the erasure was selective.

    The measure is the `metric`. With labels per word and neither answers nor a metric, it is
    the accuracy of the language model at every word, with the KL divergence beside it.
    """
    samples = Samples(model, prompts, plain_site(site, layers=True), labels, (), memory, progress)
    fitted, held = held_apart(samples.prompts._keys, held_out, seed)
    shifts, means = fit_shifts(samples, fitted.tolist(), method, rounds, seed)
    table = np.full((len(samples.table), max(map(len, samples.table)) + 1), -1)
    for row, classes in zip(table, samples.table, strict=True):
        row[: len(classes)] = classes
    generator, edits = torch.Generator().manual_seed(seed), list[Edit]()
    for point, shift, own in zip(samples.points, shifts, means, strict=True):
        at = samples.site._narrow(layer=point.layer if isinstance(point.layer, int) else None)
        basis = torch.linalg.qr(torch.randn(shift.writes.T.shape, generator=generator)).Q.T
        lost = torch.cat([(own - shift(own)) * own.any(1, keepdim=True), torch.zeros_like(own[:1])])
        functions = (
            shift,
            Shift(basis, basis, shift.centre),
            partial(_restored, shift, lost, torch.from_numpy(table)),
        )
        edits += [Apply(at, function) for function in functions]
    shape, variables = (len(shifts), len(CONDITIONS), len(held)), {}
    if samples.by_word and metric is None and samples.prompts.answer is None:
        accuracy, kl = _at_every_word(samples, held, edits)
        name, baseline, edited = "word accuracy", accuracy[0], accuracy[1:]
        variables["kl"] = (("layer", "condition", "example"), kl[1:].reshape(shape))
    else:
        swept = sweep(
            model,
            part_of(samples.prompts, held),
            dict(enumerate(edits)),
            metric=metric,
            memory=memory,
            progress=progress,
        )
        name, baseline, edited = (
            swept.info["metric"],
            swept.baseline.to_numpy(),
            swept.edited.to_numpy(),
        )
    layers = [point.layer if isinstance(point.layer, int) else 0 for point in samples.points]
    dataset = xr.Dataset(
        {
            "edited": (("layer", "condition", "example"), edited.reshape(shape)),
            "baseline": ("example", baseline),
            **variables,
        },
        {
            "layer": layers,
            "condition": list(CONDITIONS),
            "example": held,
            "rank": ("layer", [len(s.writes) for s in shifts]),
        },
    )
    return Amnesia(
        dataset,
        samples.info(
            title=f"Amnesic probing of {samples.site.kind} by {method}",
            method=method,
            metric=name,
            seed=seed,
        ),
    )


def _restored(shift: Shift, lost: Tensor, labels: Tensor, rows: Tensor, where: Where) -> Tensor:
    label = labels[where.example.cpu(), where.position.cpu().clamp_max(labels.shape[1] - 1)]
    return shift(rows) + lost[label].to(rows).view(rows.shape)


def _word_lines(samples: Samples, held: Ints) -> Iterator[Line]:
    """A masked model is read at each labelled token, and a decoder at the one before it."""
    task = samples.model.encoder.task
    if task not in ("masked", "decoder"):
        raise CausalError(
            "This model does not predict words. Give the prompts answers, or a metric=."
        )
    for number, example in enumerate(held):
        (track,), before = samples.lines[example].tracks, int(task == "decoder")
        places = [p for p in np.flatnonzero(samples.table[example] >= 0).tolist() if p >= before]
        if places:
            readout = tuple(place - before for place in places)
            yield Line(
                number,
                (replace(track, readout=readout),),
                tuple(track.ids[p] for p in places),
                origin=(int(example), len(samples.lines)),
            )


@torch.no_grad()
def _at_every_word(samples: Samples, held: Ints, edits: list[Edit]) -> Array:
    """Accuracy and KL, `[2, 1 + edit, example]`, of which the first run is unedited."""
    network, sources = samples.model._network, samples.model._sources()
    found = np.full((2, 1 + len(edits), len(held)), np.nan)
    with network.borrowed(), progress_bar(len(held), samples.progress, unit="example") as bar:
        for lines in chunks(list(_word_lines(samples, held)), 512, network.may_pad):
            run, reads, clean = sources.open(lines, len(held), lenient=True), Reads(lines), None
            for number, own in enumerate([[], *([edit] for edit in edits)]):
                logits = run.execute(run.bind(own), reads)
                assert logits is not None
                clean = logits if clean is None else clean
                for table, values in zip(
                    found,
                    (
                        fetched(logits.argmax(-1)) == reads.answer,
                        fetched(divergence(clean, logits)),
                    ),
                    strict=True,
                ):
                    table[number, examples_of(lines)] = np.bincount(
                        reads.example, values
                    ) / np.bincount(reads.example)
            bar.update(len(lines))
    return found
