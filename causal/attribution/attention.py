"""Attribution from how each layer mixes tokens. None of it depends on the answer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from causal.attribution.flows import maximum_flows, with_residual
from causal.data.sequences import Array, TokenSequence
from causal.engine.batch import Batch, to_numpy
from causal.engine.call import Call
from causal.engine.checkpoints.folder import Record
from causal.errors import CausalError
from causal.explained import ExplainedPrompts
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.gradients.attention_terms import TERM_SITES, AttentionTerms
from causal.hooks.interventions.batch_actions import Capture, Transform
from causal.hooks.sites import Site

# Is handed each layer's `[query, key]` matrix in turn.
Sink = Callable[[Array], None]
Mixing = Callable[[ExplainedPrompts, Batch, Sequence[int], Sink], None]
# Gives a row of scores for each sequence of a batch.
Score = Callable[[Batch], list[Array]]


def alone(explained: ExplainedPrompts, *seqs: TokenSequence) -> Batch:
    """These prompts, without the further tokens of their answers and foils."""
    explained.cost += len(seqs)
    bare = [replace(seq, answer=seq.answer[:1], foil=(), members=()) for seq in seqs]
    return explained.passes.batch(bare)


def points(
    call: Call, kind: str, layers: Sequence[int], stack: str | None = None
) -> list[HookPoint]:
    if len(call.arch.stacks) == 2 and stack is None:
        raise CausalError(
            "This method follows one stream from the input to the readout, and an encoder-decoder "
            "has two. Use 'attention' for its cross-attention, or a gradient or removal method."
        )
    return call.arch.points(Site(kind, layers, stack=stack))


def patterns(
    explained: ExplainedPrompts,
    batch: Batch,
    layers: Sequence[int],
    sink: Sink,
    stack: str | None = None,
) -> None:
    """In each layer, `sink` is handed the matrix of one sequence after another."""

    def mean_over_heads(weights: Tensor) -> None:
        for seq, mean in zip(batch.seqs, to_numpy(weights.float().mean(2)), strict=True):
            sink(mean[: seq.lengths[-1], : seq.lengths[0]])

    batch.visit(
        [Transform(p, mean_over_heads) for p in points(explained.call, "pattern", layers, stack)]
    )


def each_layers_terms(
    explained: ExplainedPrompts,
    batch: Batch,
    layers: Sequence[int],
    use: Callable[[AttentionTerms], None],
) -> None:
    values: dict[str, Tensor] = {}

    def keep(point: HookPoint, tensor: Tensor) -> None:
        # A block's input may still be on the device of the block before it.
        values.update({kind: kept.to(tensor.device) for kind, kept in values.items()})
        values[point.kind] = tensor[0].clone()
        if point.kind == TERM_SITES[-1]:
            assert isinstance(point.layer, int)
            use(AttentionTerms(explained.call.arch, point.layer, values))

    batch.visit(
        [
            Transform(p, partial(keep, p))
            for kind in TERM_SITES
            for p in points(explained.call, kind, layers)
        ]
    )


def closeness(total: Tensor, terms: Tensor) -> Tensor:
    """How much of a sum's L1 norm each term `[query, ..., unit]` accounts for."""
    total = total.float().view(len(total), *[1] * (terms.ndim - 2), -1)
    return (total.abs().sum(-1) - (total - terms).abs().sum(-1)).clamp_min(0)


def _rows_to_one(matrix: Array) -> Array:
    sums = matrix.sum(1, keepdims=True)
    return np.where(sums > 0, matrix / np.where(sums > 0, sums, 1), np.eye(len(matrix)))


def _norms(explained: ExplainedPrompts, batch: Batch, layers: Sequence[int], sink: Sink) -> None:
    def use(terms: AttentionTerms) -> None:
        sink(to_numpy(torch.cat([block.float().norm(dim=-1) for _, block in terms.blocks()])))

    each_layers_terms(explained, batch, layers, use)


def _contributions(
    explained: ExplainedPrompts, batch: Batch, layers: Sequence[int], sink: Sink
) -> None:
    def blocks(terms: AttentionTerms) -> Iterator[Tensor]:
        for rows, block in terms.blocks():
            block.diagonal(rows.start, 0, 1).add_(terms.stream[rows].T)
            yield closeness(terms.total[rows], terms.after(rows, block))

    def use(terms: AttentionTerms) -> None:
        sink(_rows_to_one(to_numpy(torch.cat(list(blocks(terms))))))

    each_layers_terms(explained, batch, layers, use)


def _zeroings(explained: ExplainedPrompts, batch: Batch, layers: Sequence[int], sink: Sink) -> None:
    """One pass serves all layers, as each is given its clean input again."""
    before, values, after = (
        points(explained.call, kind, layers) for kind in ("resid_pre", "v", "resid_post")
    )
    clean = {point: Capture(point) for point in (*before, *after)}
    batch.visit(list(clean.values()))
    n = batch.seqs[0].lengths[0]
    columns: dict[HookPoint, list[Tensor]] = {point: [] for point in after}

    def reset(point: HookPoint, stream: Tensor) -> Tensor:
        return clean[point].value.repeat(len(stream), 1, 1, 1)

    def compare(point: HookPoint, stream: Tensor) -> None:
        alike = torch.cosine_similarity(
            stream.cpu().double(), clean[point].value.cpu().double(), dim=-1
        )
        columns[point].append((1 - alike[..., 0]).clamp_min(0))

    def silence(kept: Tensor, values: Tensor) -> Tensor:
        return values * kept.to(values)[..., None, None]

    for kept in (1 - torch.eye(n)).split(max(1, explained.passes.size.tokens // n)):
        actions = [Transform(point, partial(reset, point)) for point in before]
        actions += [Transform(point, partial(compare, point)) for point in after]
        actions += [Transform(point, partial(silence, kept)) for point in values]
        batch.logits(actions, copies=len(kept))
        explained.cost += len(kept)
    for point in after:
        matrix = to_numpy(torch.cat(columns[point]).T)
        sink(_rows_to_one(np.tril(matrix) if explained.call.arch.causal else matrix))


def _each_example(explained: ExplainedPrompts, score: Score, batched: bool = False) -> Array:
    """Unless `batched`, `score` is given one example at a time."""

    def rows(given: Batch) -> Record:
        groups: dict[object, list[TokenSequence]] = {}
        for example in given.examples:
            seq = explained.examples[example]
            # The batch was cut by its lengths with the answers, which are dropped here.
            groups.setdefault(None if explained.call.may_pad else seq.lengths, []).append(seq)
        width = max(seq.lengths[0] for seqs in groups.values() for seq in seqs)
        scores = np.full((len(given.examples), width), np.nan)
        for seqs in groups.values():
            for seq, row in zip(seqs, score(alone(explained, *seqs)), strict=True):
                scores[given.examples.index(seq.example), : len(row)] = row
        return {"scores": scores}

    if not explained.examples[0].inputs[-1].readout:
        raise CausalError("This model is read at every token. Use a gradient or removal method.")
    explained.notes["untargeted"] = True
    return explained.map(rows, alone=not batched)["scores"]


def _at_readouts(batch: Batch, matrices: Sequence[Array]) -> list[Array]:
    pairs = zip(batch.seqs, matrices, strict=True)
    return [matrix[seq.inputs[-1].readout[0]].copy() for seq, matrix in pairs]


def _one_layer(
    explained: ExplainedPrompts, mixing: Mixing, layer: int, batched: bool = False
) -> Array:
    def score(batch: Batch) -> list[Array]:
        found: list[Array] = []
        mixing(explained, batch, [layer], found.append)
        return _at_readouts(batch, found)

    return _each_example(explained, score, batched)


def _up_to(explained: ExplainedPrompts, layer: int, correct: bool) -> range:
    if correct and not explained.call.arch.causal:
        raise CausalError("correct=True undoes a drift that only decoders have. Drop it.")
    last = points(explained.call, "resid_post", [layer])[0].layer
    assert isinstance(last, int)
    return range(last + 1)


def _evenly(explained: ExplainedPrompts, batch: Batch, layers: Sequence[int], sink: Sink) -> None:
    """As if every token attended evenly to all that it may, which can be a sliding window."""
    patterns(explained, batch, layers, lambda weights: sink(_rows_to_one(1.0 * (weights > 0))))


def _corrected(scores: Array, control: Array) -> Array:
    ratios = np.divide(scores, control, np.zeros_like(scores), where=control > 0)
    return ratios / ratios.sum()


def _rolled(
    explained: ExplainedPrompts,
    mixing: Mixing,
    layer: int,
    correct: bool,
    skip: bool = False,
    batched: bool = False,
) -> Array:
    layers = _up_to(explained, layer, correct)

    def rows_of(batch: Batch, mixing: Mixing, skip: bool) -> list[Array]:
        products = [np.eye(seq.lengths[0]) for seq in batch.seqs]
        turns = itertools.cycle(products)

        def multiply(matrix: Array) -> None:
            product = next(turns)
            product[:] = (with_residual(matrix) if skip else matrix) @ product

        mixing(explained, batch, layers, multiply)
        return _at_readouts(batch, products)

    def score(batch: Batch) -> list[Array]:
        rows = rows_of(batch, mixing, skip)
        return list(map(_corrected, rows, rows_of(batch, _evenly, True))) if correct else rows

    return _each_example(explained, score, batched)


def attention(explained: ExplainedPrompts, layer: int = -1) -> Array:
    stack = "cross" if len(explained.call.arch.stacks) == 2 else None
    return _one_layer(explained, partial(patterns, stack=stack), layer, batched=True)


def norm(explained: ExplainedPrompts, layer: int = -1) -> Array:
    return _one_layer(explained, _norms, layer)


def rollout(explained: ExplainedPrompts, layer: int = -1, correct: bool = False) -> Array:
    return _rolled(explained, patterns, layer, correct, skip=True, batched=True)


def alti(explained: ExplainedPrompts, layer: int = -1, correct: bool = False) -> Array:
    return _rolled(explained, _contributions, layer, correct)


def value_zeroing(
    explained: ExplainedPrompts, layer: int = -1, correct: bool = False, roll_out: bool = True
) -> Array:
    if not roll_out and correct:
        raise CausalError("A single layer has no drift to correct. Drop correct= or roll_out=.")
    if roll_out:
        return _rolled(explained, _zeroings, layer, correct)
    return _one_layer(explained, _zeroings, layer)


def flow(explained: ExplainedPrompts, layer: int = -1, correct: bool = False) -> Array:
    layers = _up_to(explained, layer, correct)

    def flows_of(batch: Batch, readout: int, mixing: Mixing) -> Array:
        found: list[Array] = []
        mixing(explained, batch, layers, lambda weights: found.append(with_residual(weights)))
        return maximum_flows(found, readout)

    def score(batch: Batch) -> list[Array]:
        readout = batch.seqs[0].inputs[-1].readout[0]
        flows = flows_of(batch, readout, patterns)
        control = flows_of(batch, readout, _evenly) if correct else np.ones_like(flows)
        return [_corrected(flows, control)]

    return _each_example(explained, score)
