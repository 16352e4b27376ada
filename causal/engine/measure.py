"""The engine's entry: check a job, cut it into chunks, run them, and gather the values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from causal.data.lines import Line, batches
from causal.engine.check import choose, prepared
from causal.engine.chunk import Chunk, flattened, values_of
from causal.engine.jobs import Job, Measured
from causal.errors import check_choice, warn
from causal.metrics import choose_metric
from causal.model import Model
from causal.progress import progress_bar

ROWS = 1024


def measure(model, jobs, *a, **k):
    return [_m(model, j, *a) for j in jobs]
def _m(model: Model, job: Job, engine: str = "auto", progress: bool | None = None) -> Measured:
    check_choice("engine", engine, ("auto", "fast", "plain"))
    network, n = model._network, len(job.prompts)
    with network.borrowed(), torch.no_grad():
        metric = choose_metric(job.metric, job.prompts, network.encoder)
        lines = network.encoder.lines(job.prompts)
        sources = model._sources()
        sources.open(lines, n).bind([*job.held, *flattened(job.variants.cover)])
        strategy = choose(network, job, metric, lines, engine)
        edited = np.full((len(job.variants), n), np.nan)
        baseline, source = np.full(n, np.nan), np.full(n, np.nan)
        with prepared(network, strategy, True), progress_bar(edited.size, progress) as bar:
            for own in chunks(lines, ROWS, network.may_pad):
                examples = [line.example for line in own if not line.spare]
                chunk = Chunk(sources, job, metric, own, strategy)
                baseline[examples] = chunk.baseline.cpu().numpy()
                if chunk.source_values is not None:
                    source[examples] = chunk.source_values.cpu().numpy()
                for piece in chunk.pieces(range(len(job.variants)), ROWS):
                    edited[np.ix_(piece.variants, examples)] = values_of(piece)
                    bar.update(piece.present.size)
    info = model._describe() | {"metric": metric.name, "engine": strategy.engine, "s": repr(strategy)}
    return Measured(edited, baseline, None if job.source is None else source, info)


def chunks(lines: Sequence[Line], tokens: int, pad: bool) -> Iterator[list[Line]]:
    by_example: dict[int, list[Line]] = {}
    for line in lines:
        by_example.setdefault(line.example, []).append(line)
    groups = list(by_example.values())
    sizes = [max(line.lengths for line in own) for own in groups]
    for batch in batches(sizes, tokens, pad, [len(own) for own in groups]):
        yield [line for index in sorted(batch) for line in groups[index]]
