"""Warnings about a job whose numbers would not mean what they seem to."""

from __future__ import annotations

from collections.abc import Sequence

from causal.data.lines import Line, Reads
from causal.engine.chunk import flattened
from causal.engine.jobs import Job, Listed
from causal.errors import warn
from causal.hooks.futility import futility, warn_if_futile
from causal.hooks.sources import Run
from causal.metrics import Metric

_EACH_TOKEN = "attribute(..., per_token=True) explains each token of an answer"


def warn_if_partly_read(metric: Metric, lines: Sequence[Line], prompt_only: bool = False) -> None:
    """`prompt_only` is for a sweep by position that was not told which positions to cover."""
    longest = max(lines, key=lambda line: len(line.answer))
    if not metric.scores_tokens and len(longest.answer) > 1:
        warn(
            f"Example {longest.example}'s answer has {len(longest.answer)} tokens, but "
            f"{metric.name} reads only the first. 'logprob' and 'logit_diff' sum over them all, "
            f"and {_EACH_TOKEN}."
        )
    elif prompt_only and metric.scores_tokens and longest.tracks[-1].continuation:
        warn(
            f"Example {longest.example}'s answer has {len(longest.answer)} tokens, and a sweep by "
            "position leaves their positions out. Give the site position='generated' for those, or "
            f"position='prompt' to say that you mean this; {_EACH_TOKEN}."
        )


def warn_of_futile_edits(run: Run, job: Job, metric: Metric) -> bool:
    """Whether it did. Some cells of a sweep are always out of reach, so only all of them count."""
    reads = Reads(run.scope.lines, only_first=not metric.scores_tokens)
    held = run.bind(job.held)
    if warn_if_futile(run, [held], reads):
        return True
    run.binder.hold(held)
    if isinstance(job.variants, Listed):
        return warn_if_futile(run, (run.bind(own) for own in job.variants.variants), reads)
    cover = list(flattened(job.variants.cover))
    for kind in dict.fromkeys(map(type, cover)):
        edits = [edit for edit in cover if type(edit) is kind]
        if reason := futility(run, run.bind(edits), reads):
            warn(f"No cell of {edits[0].sites[0]} can have an effect on the metric: {reason}")
            return True
    return False
