"""Path patching (Wang et al. 2022), and self-repair, which compares it with plain patching."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

from causal.data.prompts import Pairs, require_pairs
from causal.engine.jobs import Job
from causal.engine.measure import measure
from causal.engine.options import Resources, may_dry_run
from causal.errors import CausalError, check_choice, warn
from causal.hooks.anatomy import Anatomy
from causal.hooks.edits import Edit, Freeze, Relay
from causal.hooks.sites import Site, SiteLike, as_sites
from causal.model import Model
from causal.patching import DIRECTIONS, patching_job
from causal.results.effects import Effects
from causal.results.mediation import SelfRepair
from causal.sweeps import Cells, Layout


@dataclass
class _Paths:
    """Each sender patched with the rest frozen; the receivers, if any, pass on what they get."""

    senders: Cells
    freeze: Freeze
    receivers: tuple[Site, ...]

    def _wrapped(self, sent: Sequence[Edit]) -> Sequence[Edit]:
        via = (self.freeze, *sent)
        return [Relay(self.receivers, via)] if self.receivers else via

    @property
    def cover(self) -> Sequence[Edit]:
        return self._wrapped(self.senders.cover)

    @property
    def identity(self) -> Any:
        return self.senders.identity, self.freeze, self.receivers

    def __len__(self) -> int:
        return len(self.senders)

    def __getitem__(self, index: int) -> Sequence[Edit] | None:
        sent = self.senders[index]
        return None if sent is None else self._wrapped(sent)


@may_dry_run
def path_patch(
    model: Model,
    pairs: Pairs,
    sender: SiteLike,
    receiver: SiteLike = "logits",
    *,
    by: Any = None,
    mode: str = "noise",
    freeze: str = "attention",
    metric: Any = None,
    edits: Any = (),
    engine: str = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> Effects:
    """Patch each sender, but let the change reach only the receivers.

        causal.path_patch(model, pairs, "head", Site("q", 9, head=[6, 9]))

    One run patches the sender with all other heads frozen, and notes what the receivers get. A
    second gives the receivers that, and nothing else is edited.

    Args:
        sender: The site that is swept, as in `patch`.
        receiver: `"logits"`, or sites: `q`, `k`, `v`, `head` for all three, a stream, and
            `mlp_out` or `neuron` for what an MLP reads.
        freeze: `"attention"` lets paths go through MLPs, as Wang et al. do. `"all"` freezes
            those too, which leaves the direct path.

    The other arguments are those of `patch`.
    """
    layout, job = patching_job(
        model, require_pairs(pairs, "path_patch"), sender, by, mode, metric, edits
    )
    given = list(receiver) if isinstance(receiver, list | tuple) else [receiver]
    (measured,) = measure(
        model, [_path_job(layout, job, given, freeze)], engine, progress, **resources
    )
    names = (
        "logits"
        if given == ["logits"]
        else f"{len(given)} receivers"
        if len(given) > 1
        else str(given[0])
    )
    title = f"Path patching to {names}:\n{DIRECTIONS[mode].format(layout.name)}"
    own = {
        "method": "path_patch",
        "mode": mode,
        "freeze": freeze,
        "receiver": list(map(str, given)),
    }
    effects: Effects = layout.effects(measured, title=title, **own)
    return effects


def _path_job(layout: Layout, job: Job, given: list[Any], freeze: str) -> Job:
    check_choice("freeze", freeze, ("attention", "all"))
    anatomy, kinds = layout.scope.anatomy, {site.kind for site in layout.sites}
    if inner := kinds & {"q", "k", "v", "pattern"}:
        raise CausalError(
            f"A {inner.pop()!r} sender would be frozen with its head. Send from 'head'."
        )
    receivers = () if given == ["logits"] else tuple(_receivers(anatomy, given, "neuron" in kinds))
    taps = anatomy.taps
    sent, received = (
        [taps[p].time for s in own for p in anatomy.points(s)] for own in (layout.sites, receivers)
    )
    if below := bool(received) and max(received) < min(sent):
        warn("The senders can have no effect: every receiver comes before them. Swap the two.")
    # A neuron must be frozen before it is patched, not after, at the MLP's output.
    wanted = ("head", "neuron" if "neuron" in kinds else "mlp_out")[: 1 + (freeze == "all")]
    stacks = dict.fromkeys(point.stack for point in anatomy.taps)
    frozen = [Site(k, stack=s) for k in wanted for s in stacks if k == "head" or s != "cross"]
    assert isinstance(job.variants, Cells)
    return replace(job, variants=_Paths(job.variants, Freeze(frozen), receivers), advise=not below)


def _receivers(anatomy: Anatomy, given: list[Any], from_neurons: bool) -> list[Site]:
    if "logits" in given:
        warn("'logits' takes the whole final stream, so the other receivers add nothing to it.")
        return [Site("resid_post", -1, stack=anatomy.stacks[-1].name)]
    sites = []
    for site in as_sites(given):
        if site.kind in ("attn_out", "embed"):
            raise CausalError(f"No path can reach {site}. Receive at 'q', 'k', 'v' or 'head'.")
        if site.kind == "mlp_out" and from_neurons:
            if site.unit is not None or site.directions is not None or site.features is not None:
                raise CausalError(f"From neurons, receive at whole MLPs or neurons, not {site}.")
            site = site._narrow(kind="neuron")
        sites.append(site)
    return sites


@may_dry_run
def self_repair(
    model: Model,
    pairs: Pairs,
    site: SiteLike = "head",
    *,
    by: Any = None,
    mode: str = "noise",
    metric: Any = None,
    edits: Any = (),
    engine: str = "auto",
    progress: bool | None = None,
    **resources: Unpack[Resources],
) -> SelfRepair:
    """Each cell's direct effect on the logits, beside its total effect.

        causal.self_repair(model, pairs, "head").repair.top(5)

    Where the total is the smaller, later parts make up for the loss, and plain patching
    understates the cell. The arguments are those of `patch`.
    """
    layout, job = patching_job(
        model, require_pairs(pairs, "self_repair"), site, by, mode, metric, edits
    )
    jobs = [job, _path_job(layout, job, ["logits"], "all")]
    total, direct = measure(model, jobs, engine, progress, **resources)
    title = "Self-repair: " + DIRECTIONS[mode].format(layout.name)
    result: SelfRepair = layout.effects(
        total, SelfRepair, title=title, method="self_repair", mode=mode
    )
    edited = result.dataset["edited"]
    result.dataset["held"] = edited.copy(data=direct.edited.reshape(edited.shape))
    return result
