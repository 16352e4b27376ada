"""Compares a way of running a model with the untouched model, and says how close is close enough.

Two correct runs still differ by rounding, and by how much depends on the model. That is measured:
the embeddings are moved by their last bit, and a multiple of the change in the logits is allowed.

Half precision's rounding moves logits by several percent, and would hide a fault of that size. So a
half-precision model is compared in float32 wherever it can run so.

A *probe* is a short made-up sequence. To *widen* is to compute in float32 with half-precision
weights, so `hooked.dtype`, the dtype of the computation, may differ from `hooked.hf.dtype`.
`hooked.capabilities` and `hooked.verified` keep what the checks find. `hooked.forward` is the
library's own forward pass. An *extractor* is a question-answering model. `attempt` returns the
error that a function raises, in place of its result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from causal.data.sequences import TokenSequence
from causal.hooks.architecture.forward_trace import relative_error
from causal.hooks.edits import Where
from causal.hooks.interventions.actions import Program
from causal.hooks.lowlevel.attention import route
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.float32 import HALVES, can_widen, in_float32
from causal.hooks.lowlevel.quantised import INT8_STEP
from causal.hooks.lowlevel.torch_precision import without_autocast
from causal.hooks.runtime.checks.modules import inner_step
from causal.hooks.runtime.forward import ForwardRunner
from causal.support.arrays import Ints
from causal.support.errors import CausalError
from causal.support.interrupts import guarded
from causal.support.ranks import agreed, attempt_together

_SHORTEST_PROBE = 12
_LONGEST_PROBE_AT_LOAD = 68
_POSITIONS_COMPARED = 8


class Comparison:
    """The untouched model's logits on one sequence, to compare other runs with.

    Use it without user hooks or gradients, as inside `hooked.unhooked()`.

    Attributes:
        positions: The positions that are compared, which are the last few.
        expected: The untouched model's logits there, `[position, output]`.
        dtype: The dtype that those were computed in.
    """

    def __init__(self, hooked: ForwardRunner, seq: TokenSequence) -> None:
        self.hooked = hooked
        self.seq = seq
        self.dtype = hooked.dtype
        if hooked.encoder.task == "extractor":
            self.positions = np.arange(2)  # These stand for the answer's start and end.
        elif self.classifies:
            self.positions = np.arange(seq.lengths[-1])[-1:]
        else:
            self.positions = np.arange(seq.lengths[-1])[-_POSITIONS_COMPARED:]
        self.expected = self.untouched_logits()

    @property
    def classifies(self) -> bool:
        return self.hooked.encoder.task == "classifier"

    def untouched_logits(self) -> Tensor:
        """Returns the logits `[position, output]` with the model's original attention."""
        hooked = self.hooked
        with Changes() as changes:
            # The library sends attention through its own function, which is undone for this pass.
            route(changes, list(hooked.hf.modules()), "untouched")
            # A long prompt's logits might not fit in memory. So once it has proved safe, the
            # unembedding gets only the compared positions. At load it gets all.
            if hooked.capabilities.trims:
                return self.hooked_logits()
            logits = hooked.all_logits(hooked.arguments_for(self.seq))
        hooked.watch_for_nan(logits)  # A NaN here has the weights searched for one later.
        by_token = hooked.encoder.task not in ("classifier", "extractor")
        if by_token and logits.shape[:-1] != (1, self.seq.lengths[-1]):
            raise CausalError(
                f"{type(hooked.hf).__name__} does not give one row of logits for each token, so "
                "it has no readout. causal.hooks.HookManager edits any module."
            )
        return logits[0, -len(self.positions) :]  # They are `[seq, position, output]`.

    def hooked_logits(
        self,
        neighbours: Sequence[TokenSequence] = (),
        program: Program | None = None,
        tokens: Ints | None = None,
    ) -> Tensor:
        """Returns the logits as the library computes them, in a batch after `neighbours`.

        `program` holds any hook functions, and `tokens` are the only outputs wanted, if given.
        """
        seqs = [*neighbours, self.seq]
        # The logits are read in the last batch row, at the compared positions.
        where = (np.full_like(self.positions, len(neighbours)), self.positions)
        all_seqs = np.arange(len(seqs))
        return self.hooked.forward(seqs, all_seqs, program or Program(), where, outputs=tokens)

    def agrees(
        self, run: Callable[[], Tensor], tokens: Ints | slice = slice(None), times: int = 1
    ) -> bool:
        """Returns whether `run` gives the expected logits, within `times` the allowed error.

        A run that raises does not agree. `tokens` are the outputs that it returns.
        """
        error = attempt_together(lambda: relative_error(run(), self.expected[:, tokens]))
        return agreed(isinstance(error, float) and error <= times * allowed_error(self.hooked))

    def measure_slack(self) -> float:
        """Returns the error to allow, from how far the embeddings' last bit moves the logits."""
        hooked = self.hooked
        with Changes() as changes:
            perturb_embeddings(changes, hooked)
            change = relative_error(self.untouched_logits(), self.expected)
        # `step` is the coarsest relative rounding anywhere in the model.
        step = max(torch.finfo(self.dtype).eps, rounding_step(hooked))
        if hooked.quantised.rounding:  # These layers round their inputs to 8 bits.
            step = max(step, INT8_STEP)
        if step < 1e-6:
            # Even a float64 model often computes attention and norms in float32.
            return max(10 * change, 1e-4)
        return max(3 * change, 8 * step)


def allowed_error(hooked: ForwardRunner) -> float:
    """Returns the relative error to allow in logits, in the dtype that is now computed in."""
    if hooked.dtype == hooked.hf.dtype:
        return hooked.capabilities.tolerance
    return rounding_in_float32(hooked) or hooked.capabilities.tolerance


def probe_length_at_load(hooked: ForwardRunner) -> int:
    """Returns a length that is past twice every small window in the model's config.

    A window is a size, such as that of sliding attention, past which the model may compute
    otherwise.
    """
    lengths = (2 * window + 4 for window in hooked.capabilities.windows)
    affordable = [length for length in lengths if length <= _LONGEST_PROBE_AT_LOAD]
    return max([_SHORTEST_PROBE, *affordable])


def scramble(rows: Tensor, where: Where) -> Tensor:
    """Is a function for `Apply`, so drastic that a way of running which drops the edit shows."""
    return -2 * rows.flip(-1)


# Rounding that the model's dtype does not show


def rounding_step(hooked: ForwardRunner) -> float:
    """Returns the relative step to which autocast or a module's kernel rounds, or else 0."""
    step = hooked.capabilities.inner_step
    device_type = hooked.device.type
    if torch.is_autocast_enabled(device_type):
        return max(step, torch.finfo(torch.get_autocast_dtype(device_type)).eps)
    return step


def rounds_inside(hooked: ForwardRunner) -> bool:
    """Returns whether autocast, a kernel or a quantised layer rounds more than the dtype does."""
    return bool(rounding_step(hooked) or hooked.quantised.rounding)


def perturb_embeddings(changes: Changes, hooked: ForwardRunner) -> None:
    """Moves the embeddings by the last bit that is kept, so that all after them rounds anew."""
    generator = torch.Generator().manual_seed(0)
    step = rounding_step(hooked)

    def perturb(module: nn.Module, args: object, output: object) -> Tensor | None:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return None
        signs = torch.randint(-1, 2, output.shape, generator=generator).to(output)
        return output * (1 + max(torch.finfo(output.dtype).eps, step) * signs)

    changes.after(hooked.hf.get_input_embeddings(), perturb)


# Half-precision models in float32


@guarded  # This is `contextmanager`, with a guard against interrupts.
def most_exact(hooked: ForwardRunner) -> Iterator[None]:
    """Makes the model compute as exactly as it can, so that a fault does not pass for rounding."""
    with without_autocast(hooked.device), in_float32_if_able(hooked):
        yield


def in_float32_if_able(hooked: ForwardRunner) -> AbstractContextManager[None]:
    """Makes a half-precision model compute in float32, if it has been shown to run so."""
    if hooked.hf.dtype in HALVES and rounding_in_float32(hooked) is not None:
        return in_float32(hooked.hf)
    return nullcontext()


def rounding_in_float32(hooked: ForwardRunner) -> float | None:
    """Returns the error to allow a half-precision model in float32. `None` means it cannot run."""
    if "float32" not in hooked.verified:
        hooked.verified["float32"] = None  # `repeat_in_float32` replaces this if it succeeds.
        if can_widen(hooked.hf):
            with hooked.unhooked(), without_autocast(hooked.device):
                seq = hooked.probe_sequence(probe_length_at_load(hooked))
                repeat_in_float32(Comparison(hooked, seq))
    tolerance: float | None = hooked.verified["float32"]
    return tolerance


def repeat_in_float32(in_half: Comparison) -> Comparison | None:
    """Returns a half-precision model's comparison made in float32, or `None` if it cannot run so.

    The error to allow in float32 is kept for `rounding_in_float32`.
    """
    hooked = in_half.hooked
    if hooked.hf.dtype not in HALVES or not can_widen(hooked.hf):
        return None
    hooked.verified["float32"] = None
    with in_float32(hooked.hf):
        widened = attempt_together(lambda: Comparison(hooked, in_half.seq))
        # A custom kernel may not take float32, or may round it where no widening can reach, which
        # `inner_step` detects.
        if isinstance(widened, Exception) or inner_step(hooked):
            return None
        tolerance = widened.measure_slack()
    # The bound is loose, as tokens may be routed to other experts.
    if not in_half.agrees(lambda: widened.expected, times=10):
        return None
    hooked.verified["float32"] = tolerance
    return widened
