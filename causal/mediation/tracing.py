"""Causal tracing (Meng et al. 2022)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import torch

from causal.data.prompts import Prompts, as_prompts, part_of
from causal.engine.jobs import Job, Measured
from causal.engine.measure import measure
from causal.engine.options import Resources, may_dry_run
from causal.errors import CausalError, check_choice, check_count
from causal.hooks.edits import Edit, Freeze, Noise, Patch, as_edits
from causal.hooks.sites import Site, SiteLike
from causal.model import Model
from causal.results.tracing import Trace, widened
from causal.sweeps import Cells, Layout


@dataclass
class _Restorations:
    """One token restored over a window of layers, with its `sever` site pinned as corrupted."""

    cells: Cells
    window: int
    depth: int
    sever: Site | None

    @property
    def cover(self) -> Sequence[Edit]:
        whole = [edit._at((edit.sites[0]._narrow(layer=None),)) for edit in self.cells.cover]
        restored = whole if self.window > 1 else self.cells.cover
        return [*restored, *([] if self.sever is None else [Freeze(self.sever)])]

    @property
    def identity(self) -> Any:
        return self.cells.identity, self.window, self.sever

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: int) -> Sequence[Edit] | None:
        sites = self.cells.grid.cell(index)
        if not sites:
            return None
        restore = self.cells.edit._at(
            tuple(widened(site, self.window, self.depth) for site in sites)
        )
        if self.sever is None:
            return [restore]
        return [Freeze(self.sever._narrow(position=sites[0].position)), restore]


@may_dry_run
def trace(
    model: Model,
    prompts: Any,
    span: str,
    site: SiteLike = "resid_post",
    *,
    window: int = 1,
    noise: float = 3.0,
    samples: int = 10,
    sever: str | None = None,
    seed: int = 0,
    std: float | None = None,
    metric: Any = None,
    edits: Any = (),
    engine: str = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> Trace:
    """Drown a span's embeddings in noise, then restore one layer at one token.

        causal.trace(model, causal.tasks.facts(8), "subject").by_role()

    Args:
        span: The name of the span to corrupt.
        site: What is restored.
        window: Restore this many layers around each: from `l - window // 2` on.
        noise: The noise's standard deviation, as a multiple of `std`.
        samples: Draws of noise, the same for every cell. The metric is averaged over them.
        sever: `"mlp_out"` or `"attn_out"`: pin that at the restored token, in all layers, to
            its corrupted values.
        std: By default, that of the embedding entries of all these prompts' spans, each
            tokenised alone. Fix it to make examples independent of one another.
        metric: By default `"prob"`.

    The other arguments are those of `patch`.
    """
    prompts = as_prompts(prompts)
    check_count("window", window)
    check_count("samples", samples)
    check_choice("span", span, prompts.spans)
    check_choice("sever", sever, (None, "mlp_out", "attn_out"))
    layout = Layout(model, prompts, site, ("layer", "position"))
    anatomy, stack = layout.scope.anatomy, layout.sites[0].stack
    noised = Site("embed", position=span, stack=anatomy.stacks[0].name)
    table = layout.scope.positions(span, 0).table[[not line.spare for line in layout.scope.lines]]
    std = _spread(model, prompts, span) if std is None else std
    repeated = part_of(prompts, np.arange(len(prompts)).repeat(samples))
    pinned = None if sever is None else Site(sever, stack=stack)
    variants = _Restorations(
        Cells(layout.grid, Patch(layout.sites, repeated)), window, anatomy.depth(stack), pinned
    )
    held = (*as_edits(edits), Noise(noised, noise * std, seed))
    job = Job(repeated, variants, "prob" if metric is None else metric, held, repeated)
    (drawn,) = measure(model, [job], engine, progress, **resources)
    parts: Any = (drawn.edited, drawn.baseline, drawn.source)
    edited, baseline, source = (
        part.reshape(*part.shape[:-1], -1, samples).mean(-1) for part in parts
    )
    title = f"Causal trace: clean {layout.name} restored" + f" over {window} layers" * (window > 1)
    title += f", {sever} severed" * (sever is not None)
    own: dict[str, Any] = {
        "window": window,
        "std": std,
        "noise_scale": noise,
        "samples": samples,
        "seed": seed,
    }
    own |= {"span": span, "sever": sever, "depth": variants.depth, "method": "trace"}
    result: Trace = layout.effects(
        Measured(edited, baseline, source, drawn.info), Trace, title=title, **own
    )
    if anatomy.points(layout.sites[0])[0].track == 0 or len(anatomy.stacks) == 1:
        lengths = [line.tracks[0].prompt for line in layout.scope.lines if not line.spare]
        for name, column in (("first", table[:, 0]), ("last", table.max(1)), ("length", lengths)):
            result.dataset[name] = ("example", column)
    return result


def _spread(model: Model, prompts: Prompts, span: str) -> float:
    ids: list[int] = []
    for text, where in zip(prompts._keys, prompts.spans[span], strict=True):
        assert where is not None
        ids += model.encoder.piece(text[slice(*where)])
    with torch.no_grad():
        table = model.hf.get_input_embeddings()
        spread = float(table(torch.tensor(ids, device=model._network.device)).float().std())
    if not spread > 0:
        raise CausalError(f"The embeddings of {span!r} do not vary, so give the scale as std=.")
    return spread
