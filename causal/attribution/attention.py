"""Attribution from how each layer mixes tokens. None of it depends on the answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from causal.attribution.flows import maximum_flows, with_residual
from causal.data.lines import Array, Line
from causal.engine.passes import Batch, fetched
from causal.errors import CausalError
from causal.hooks.anatomy import Point
from causal.hooks.sites import Site
from causal.hooks.terms import KINDS, Terms
from causal.hooks.whole import Keep, Whole
from causal.progress import progress_bar
from causal.subjects import Subject

# Is handed each layer's `[query, key]` matrix in turn.
Sink = Callable[[Array], None]
Mixing = Callable[[Subject, Batch, Sequence[int], Sink], None]


def alone(subject: Subject, line: Line) -> Batch:
    subject.cost += 1
    return subject.runs.batch([replace(line, answer=line.answer[:1], foil=())])


def points(subject: Subject, kind: str, layers: Sequence[int]) -> list[Point]:
    anatomy = subject.network.anatomy
    if len(anatomy.stacks) == 2:
        raise CausalError(
            "This method follows one stream from the input to the readout, and an encoder-decoder "
            "has two. Use 'attention' for its cross-attention, or a gradient or removal method."
        )
    return anatomy.points(Site(kind, layers))


def patterns(
    subject: Subject, batch: Batch, layers: Sequence[int], sink: Sink, stack: str | None = None
) -> None:
    found = (
        subject.network.anatomy.points(Site("pattern", layers, stack=stack))
        if stack
        else points(subject, "pattern", layers)
    )
    keys = batch.lines[0].lengths[0]
    batch.visit(
        [
            Whole(p, lambda values: sink(fetched(values[0, ..., :keys].float().mean(1))))
            for p in found
        ]
    )


def each_layers_terms(
    subject: Subject, batch: Batch, layers: Sequence[int], use: Callable[[Terms], None]
) -> None:
    values: dict[str, Tensor] = {}

    def keep(point: Point, tensor: Tensor) -> None:
        # A block's input may still be on the device of the block before it.
        values.update({kind: own.to(tensor.device) for kind, own in values.items()})
        values[point.kind] = tensor[0].clone()
        if point.kind == KINDS[-1]:
            assert isinstance(point.layer, int)
            use(Terms(subject.network.anatomy, point.layer, values))

    batch.visit(
        [Whole(p, partial(keep, p)) for kind in KINDS for p in points(subject, kind, layers)]
    )


def closeness(total: Tensor, terms: Tensor) -> Tensor:
    """How much of a sum's L1 norm each term `[query, ..., unit]` accounts for."""
    total = total.float().view(len(total), *[1] * (terms.ndim - 2), -1)
    return (total.abs().sum(-1) - (total - terms).abs().sum(-1)).clamp_min(0)


def _rows_to_one(matrix: Array) -> Array:
    sums = matrix.sum(1, keepdims=True)
    return np.where(sums > 0, matrix / np.where(sums > 0, sums, 1), np.eye(len(matrix)))


def _norms(subject: Subject, batch: Batch, layers: Sequence[int], sink: Sink) -> None:
    def use(terms: Terms) -> None:
        sink(fetched(torch.cat([own.float().norm(dim=-1) for _, own in terms.blocks()])))

    each_layers_terms(subject, batch, layers, use)


def _contributions(subject: Subject, batch: Batch, layers: Sequence[int], sink: Sink) -> None:
    def blocks(terms: Terms) -> Iterator[Tensor]:
        for rows, own in terms.blocks():
            own.diagonal(rows.start, 0, 1).add_(terms.stream[rows].T)
            yield closeness(terms.total[rows], terms.after(rows, own))

    each_layers_terms(
        subject,
        batch,
        layers,
        lambda terms: sink(_rows_to_one(fetched(torch.cat(list(blocks(terms)))))),
    )


def _zeroings(subject: Subject, batch: Batch, layers: Sequence[int], sink: Sink) -> None:
    """One pass serves all layers, as each is given its clean input again."""
    before, values, after = (
        points(subject, kind, layers) for kind in ("resid_pre", "v", "resid_post")
    )
    clean = {point: Keep(point) for point in (*before, *after)}
    batch.visit(list(clean.values()))
    n = batch.lines[0].lengths[0]
    columns: dict[Point, list[Tensor]] = {point: [] for point in after}

    def reset(point: Point, stream: Tensor) -> Tensor:
        return clean[point].value.repeat(len(stream), 1, 1, 1)

    def compare(point: Point, stream: Tensor) -> None:
        alike = torch.cosine_similarity(
            stream.cpu().double(), clean[point].value.cpu().double(), dim=-1
        )
        columns[point].append((1 - alike[..., 0]).clamp_min(0))

    for kept in (1 - torch.eye(n)).split(max(1, subject.runs.tokens // n)):
        actions = [Whole(p, partial(reset, p)) for p in before] + [
            Whole(p, partial(compare, p)) for p in after
        ]
        actions += [Whole(p, lambda v, kept=kept: v * kept.to(v)[..., None, None]) for p in values]  # type: ignore[misc]
        batch.logits(actions, copies=len(kept))
        subject.cost += len(kept)
    for point in after:
        matrix = fetched(torch.cat(columns[point]).T)
        sink(_rows_to_one(np.tril(matrix) if subject.network.anatomy.causal else matrix))


def _each_example(subject: Subject, score: Callable[[Batch, int], Array]) -> Sequence[Array]:
    rows = []
    with (
        torch.no_grad(),
        progress_bar(len(subject.examples), subject.progress, unit="example") as bar,
    ):
        for line in subject.examples:
            rows.append(score(alone(subject, line), line.tracks[-1].readout[0]))
            bar.update()
    subject.notes["untargeted"] = True
    return rows


def _one_layer(subject: Subject, mixing: Mixing, layer: int) -> Sequence[Array]:
    def score(batch: Batch, readout: int) -> Array:
        found: list[Array] = []
        mixing(subject, batch, [layer], found.append)
        return found[0][readout]

    return _each_example(subject, score)


def _up_to(subject: Subject, layer: int, correct: bool) -> range:
    if correct and not subject.network.anatomy.causal:
        raise CausalError("correct=True undoes a drift that only decoders have. Drop it.")
    last = points(subject, "resid_post", [layer])[0].layer
    assert isinstance(last, int)
    return range(last + 1)


def _evenly(subject: Subject, batch: Batch, layers: Sequence[int], sink: Sink) -> None:
    """As if every token attended evenly to all that it may, which can be a sliding window."""
    patterns(subject, batch, layers, lambda weights: sink(_rows_to_one(1.0 * (weights > 0))))


def _corrected(scores: Array, control: Array) -> Array:
    ratios = np.divide(scores, control, np.zeros_like(scores), where=control > 0)
    return ratios / ratios.sum()


def _rolled(
    subject: Subject, mixing: Mixing, layer: int, correct: bool, skip: bool = False
) -> Sequence[Array]:
    layers = _up_to(subject, layer, correct)

    def product_of(batch: Batch, mixing: Mixing, skip: bool) -> Array:
        product = np.eye(batch.lines[0].lengths[0])

        def multiply(matrix: Array) -> None:
            product[:] = (with_residual(matrix) if skip else matrix) @ product

        mixing(subject, batch, layers, multiply)
        return product

    def score(batch: Batch, readout: int) -> Array:
        row: Array = product_of(batch, mixing, skip)[readout].copy()
        return _corrected(row, product_of(batch, _evenly, True)[readout]) if correct else row

    return _each_example(subject, score)


def attention(subject: Subject, layer: int = -1) -> Sequence[Array]:
    stack = "cross" if len(subject.network.anatomy.stacks) == 2 else None
    return _one_layer(subject, partial(patterns, stack=stack), layer)


def norm(subject: Subject, layer: int = -1) -> Sequence[Array]:
    return _one_layer(subject, _norms, layer)


def rollout(subject: Subject, layer: int = -1, correct: bool = False) -> Sequence[Array]:
    return _rolled(subject, patterns, layer, correct, skip=True)


def alti(subject: Subject, layer: int = -1, correct: bool = False) -> Sequence[Array]:
    return _rolled(subject, _contributions, layer, correct)


def value_zeroing(
    subject: Subject, layer: int = -1, correct: bool = False, roll_out: bool = True
) -> Sequence[Array]:
    if not roll_out and correct:
        raise CausalError("A single layer has no drift to correct. Drop correct= or roll_out=.")
    return (
        _rolled(subject, _zeroings, layer, correct)
        if roll_out
        else _one_layer(subject, _zeroings, layer)
    )


def flow(subject: Subject, layer: int = -1, correct: bool = False) -> Sequence[Array]:
    layers = _up_to(subject, layer, correct)

    def flows_of(batch: Batch, readout: int, mixing: Mixing) -> Array:
        found: list[Array] = []
        mixing(subject, batch, layers, lambda weights: found.append(with_residual(weights)))
        return maximum_flows(found, readout)

    def score(batch: Batch, readout: int) -> Array:
        flows = flows_of(batch, readout, patterns)
        control = flows_of(batch, readout, _evenly) if correct else np.ones_like(flows)
        return _corrected(flows, control)

    return _each_example(subject, score)
