"""`Passes`: whole forward passes over batches, for methods that need gradients or read in bulk.

A method writes a function of one `Batch`. `Passes` cuts the prompts into batches, and gives the
function the same checkpoints, executors and retries that a sweep has.

*Held* edits are in every pass. A *record* is the dict of arrays that the function returns for one
batch, and a *site* is some activations as the user names them. The engine adds `"examples"`, the
numbers of the batch's examples, to each record. `call.budget` is the bytes that batches may take.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from causal.data.batches import BatchSize
from causal.data.prompts import Prompts
from causal.data.sequences import TokenSequence
from causal.engine.batch import Batch
from causal.engine.budget import Sizes, gradient_tokens, sweep_limits
from causal.engine.call import Call
from causal.engine.call_info import call_info
from causal.engine.checkpoints.folder import Identity, Record
from causal.engine.jobs.runner import MapJob, gathered, open_checkpoint, run_jobs
from causal.engine.passes.attention_memory import BACKWARD, Footprint, tokens_with_room
from causal.engine.passes.minibatches import Minibatches
from causal.engine.passes.running_sums import RunningSums
from causal.engine.portable import Portable
from causal.engine.sweeps.advice import warn_if_partly_read
from causal.hooks.edits import Edit, EditsLike, as_edits
from causal.hooks.sites import Site, SiteLike, as_sites
from causal.metrics import Metric, MetricLike, choose_metric
from causal.results.provenance.json_types import Info
from causal.support.arrays import Array

T = TypeVar("T")


class Passes(Portable):
    """Prompts with a metric and held edits, cut into batches that a backward pass has room for.

    Args:
        edits: Edits that are held in every pass.
        seqs: What to run, if not the sequences that score the prompts.
        extra: How many more vectors of the residual stream's size each token holds.
        records: The sites, if passes only record them. Batches are then larger.
    """

    def __init__(
        self,
        call: Call,
        prompts: Prompts,
        metric: Metric | MetricLike = None,
        edits: EditsLike = (),
        *,
        seqs: Sequence[TokenSequence] | None = None,
        extra: int = 0,
        records: SiteLike | None = None,
    ) -> None:
        self.call = call
        self.prompts = prompts
        self.held = as_edits(edits)
        if not isinstance(metric, Metric):
            metric = choose_metric(metric, prompts, call.model.encoder)
        self.metric = metric
        self.seqs = call.model.encoder.sequences(prompts) if seqs is None else seqs
        self._extra_streams = extra
        self._recorded_sites = records
        warn_if_partly_read(self.metric, self.seqs)
        # A metric that reads an activation has `checks`, which are edits at that site.
        self.check([*self.held, *self.metric.checks])

    @cached_property
    def size(self) -> BatchSize:
        """How many tokens a batch may have. It is halved if memory runs out."""
        hooked = self.call.hooked
        budget = self.call.budget
        if self._recorded_sites is None:
            return BatchSize(gradient_tokens(hooked, self.seqs, budget, self._extra_streams))
        sites = as_sites(self._recorded_sites)
        points = [point for site in sites for point in hooked.arch.points(site)]
        # Recording needs no backward pass, so batches may be as large as a patching sweep's.
        return sweep_limits(hooked, self.seqs, points, budget)

    def check(self, edits: Sequence[Edit]) -> None:
        """Refuses bad sites and spans in these edits now, whichever batch they are in."""
        with self.call.borrowed():
            # Compiling looks up each site and position, and its result is not needed.
            self.call.context.prepare(self.seqs, len(self.prompts)).compile(edits)

    def batch(self, seqs: Sequence[TokenSequence], metric: Metric | None = None) -> Batch:
        """Returns a batch of these sequences under the held edits, perhaps with another metric."""
        return Batch(self.call.context, seqs, len(self.prompts), metric or self.metric, self.held)

    def identity(self, key: object) -> Identity:
        """Returns what a checkpoint of these passes must match.

        Args:
            key: All else that decides the numbers: the method's name, and its options.
        """
        aspects: dict[str, object] = {
            # `metric.data` is the prompts' columns, which a user's metric may read.
            "data set": [self.seqs, self.metric.data],
            "metric": self.metric.key,
            "site or edit": self.held,
            "method or option": key,
        }
        return Identity(self.call, aspects)

    def stream(
        self,
        function: Callable[[Batch], Record],
        identity: Identity,
        consume: Callable[[Record], object],
        *,
        stage: str = "",
        gradients: bool = False,
        alone: bool = False,
        seqs: Sequence[TokenSequence] | None = None,
        footprint: Footprint | None = None,
        keep: Callable[[Record], Record] | None = None,
    ) -> None:
        """Applies `function` to each batch, and hands `consume` the records in any order.

        The function may run on a worker, and again after a failure, so only what it returns counts.

        Args:
            stage: The checkpoint's subfolder, and the progress bar's title.
            gradients: Whether the function takes gradients.
            alone: Whether each batch is one example.
            seqs: What to run, if not all the sequences.
            footprint: The attention weights that it holds, if more than a backward pass does.
            keep: Takes out of each new record what is too large to pass on, and returns the rest.
        """
        seqs = seqs or self.seqs
        if footprint is None and gradients:
            footprint = BACKWARD

        def batch_size() -> BatchSize:
            # Attention's weights grow with the square of the length, and may need smaller batches.
            if footprint is not None:
                tokens = tokens_with_room(self.call, seqs, footprint)
                self.size.tokens = min(self.size.tokens, tokens)
            return self.size

        def run_batch(batch_seqs: Sequence[TokenSequence]) -> Record:
            with self.call.differentiating() if gradients else torch.no_grad():
                return function(self.batch(batch_seqs))

        job = MapJob(seqs, run_batch, batch_size, alone, keep)
        run_jobs(self.call.stage(stage), [job], consume, identity, label=stage, unit="example")

    def map(
        self, function: Callable[[Batch], Record], key: object, **options: Any
    ) -> dict[str, Array]:
        """Applies `function` to each batch, and joins the arrays `[example, ...]` that it returns.

        `key` is as for `identity`, and `options` are those of `stream`.
        """
        records: list[Record] = []
        self.stream(function, self.identity(key), records.append, **options)
        return gathered(records, len(self.prompts))

    def total(
        self,
        function: Callable[[Batch], Iterable[Tensor]],
        key: object,
        stage: str,
        seqs: Sequence[TokenSequence],
    ) -> list[Tensor]:
        """Sums, over the batches, each of the tensors that `function` makes with gradients on.

        The tensors are too large to save or send for each batch. So they are added up where they
        are made, and only the running sums go to a checkpoint or to other replicas.
        """
        identity = self.identity(key)
        checkpoint = open_checkpoint(self.call.stage(stage), identity)
        totals = RunningSums(checkpoint, self.call.ranks, self.call.model.device)

        def terms(batch: Batch) -> Record:
            # This record is never saved or sent, so it may hold tensors in place of arrays.
            return cast("Record", {"terms": list(function(batch))})

        def add(record: Record) -> Record:
            totals.add(cast("list[Tensor]", record["terms"]), record["examples"])
            return {name: value for name, value in record.items() if name != "terms"}

        seqs_left = [seq for seq in seqs if seq.example not in totals.examples]
        if seqs_left:
            # `totals` does the saving, so the batches run here and with no checkpoint of their own.
            local = copy.copy(self)
            local.call = self.call.with_options(checkpoint=None, executor=None)
            local.stream(
                terms,
                identity,
                lambda _: totals.save_if_due(),
                stage=stage,
                gradients=True,
                seqs=seqs_left,
                keep=add,
            )
            totals.finish()
        return totals.sums

    def minibatches(
        self,
        examples: int,
        prepare: Callable[[Sequence[TokenSequence]], T],
        sites: Sequence[Site],
        kept: int = 0,
    ) -> Minibatches[T]:
        """Returns batches for training, of about so many `examples` each.

        Args:
            prepare: Makes what a training step needs from a batch's sequences.
            sites: The sites whose activations a prepared batch holds.
            kept: The further bytes that it holds for each token.
        """
        call = self.call
        sizes = Sizes(call.hooked, self.seqs)
        points = [point for site in sites for point in call.model.arch.points(site)]
        tokens = min(self.size.tokens, examples * sizes.longest)
        # Every batch is taken to be as large as a full one. `sizes` gives bytes for each token, and
        # prepared batches are kept between their uses while they fit in `room`.
        batch_bytes = tokens * (kept + sum(map(sizes.of, points)) + 2 * sizes.logits_per_token)
        room = call.budget // 2
        return Minibatches(self.seqs, tokens, call.may_pad, prepare, lambda _: batch_bytes, room)

    def info(self, **more: object) -> Info:
        """Returns what a result records about the call and its metric, and `more`."""
        info = call_info(self.call, self.prompts, self.seqs, self.held)
        return info | {"metric": self.metric.name} | more
