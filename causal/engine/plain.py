"""The plain runner: one whole forward pass for each variant. The fast ones must agree with it.

The *baseline* is the run without the edits that are being compared, and a *variant* is a run with
some. A variant is a list of *actions*, which are hook functions, and a `Program` is all the actions
of one pass. A *read* is a sequence and a position whose logits the metric needs. A *row* is one
token of one run.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from causal.data.sequences import TokenSequence
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.interventions.actions import Action, Program
from causal.hooks.interventions.positions import NEVER
from causal.hooks.lowlevel.tensors import Snapshots
from causal.hooks.runtime.hooked_model import HookedModel
from causal.metrics.scorer import Scorer
from causal.support.arrays import Array, Ints

# The actions of one edited run.
Variant = Sequence[Action]
Within = AbstractContextManager[object]


class ChangedReads(NamedTuple):
    """Some of the places where variants may have changed the logits.

    Attributes:
        row_variants: The index of the variant, for each row of `logits`.
        reads: The index of the read, for each row of `logits`.
    """

    row_variants: Ints
    reads: Ints
    logits: Tensor


class PlainRunner:
    """Runs variants of some sequences. It is also the interface of the fast runners.

    Call `baseline` once, and then `run` as often as needed.

    Attributes:
        join_points: The hook points at which a variant may first differ from the baseline.
        reads: The sequences and positions whose logits the metric needs.
        outputs: What a pass returns there: all logits, a few, or an activation.
        snapshots: Copies of the baseline's tensors, shared by all that keep them.
        keeps_shards: Whether every pass leaves each process of a sharded model with its own heads.
    """

    def __init__(
        self,
        hooked: HookedModel,
        seqs: Sequence[TokenSequence],
        scorer: Scorer,
        join_points: set[HookPoint],
        keeps_shards: bool,
    ) -> None:
        self.hooked = hooked
        self.seqs = seqs
        self.join_points = join_points
        self.keeps_shards = keeps_shards
        self.reads = scorer.reads
        self.outputs = scorer.outputs
        self.snapshots = Snapshots()

    def baseline(self, program: Program, within: Within) -> Tensor:
        """Returns the baseline's logits at the reads. A fast runner keeps parts of this pass.

        The model runs inside the context `within`, which sees every row of each layer.
        """
        # `around` makes a context that is entered once the hooks are in place.
        return self._whole_pass(program, around=lambda _: within)

    def unchanged(self) -> Within:
        """Returns a context for variants that change no value, and run only for their gradients."""
        return nullcontext()

    def cost(self, variant: Variant) -> int:
        """Returns the rows that a variant adds to a pass. Here each needs a pass of its own."""
        return NEVER  # This is more than any limit on rows.

    def run(
        self,
        shared: Variant,
        variants: Sequence[Variant],
        logit_rows: int,
        only: Array | None = None,
    ) -> Iterator[ChangedReads]:
        """Runs the variants, and yields the logits of every read that they may have changed.

        Args:
            shared: The actions that are in the baseline and in every variant.
            logit_rows: The most rows to unembed at once. With 0, the run is only for the actions
                that record activations, and may yield nothing.
            only: A mask `[variant, seq]`. Sequences outside it may be left out.
        """
        reads = np.arange(len(self.reads))
        for index, actions in enumerate(variants):
            is_wanted = only is None or only[index].any()
            if actions and is_wanted:
                program = Program([*shared, *actions])
                yield ChangedReads(np.full_like(reads, index), reads, self._whole_pass(program))

    def _whole_pass(self, program: Program, **forward_options: Any) -> Tensor:
        """Runs every sequence through every layer, and returns the outputs at the reads."""
        return self.hooked.forward(
            self.seqs,
            np.arange(len(self.seqs)),
            program,
            (self.reads.seq, self.reads.position),
            outputs=self.outputs,
            keeps_shards=self.keeps_shards,
            **forward_options,
        )
