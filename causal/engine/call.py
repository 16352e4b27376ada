"""`Call`: one call of a public function, which a method hands to the engine.

A call only holds its parts together, and borrows the model for them:

- `call.model` is what a method may know of the model;
- `call.options` are the running options that the user gave;
- `call.precision` says which dtypes the call computes in;
- `call.context` and `call.cache` keep what would otherwise be computed twice.

`call_info.py` writes down how the call was made, for its result.

To *borrow* the user's model is to lock it, put it in eval mode, and restore it afterwards. In
`"mixed"` precision, a model with half-precision weights computes its activations in float32. A
*sweep* runs many edited variants of some prompts, and `precision.half` is the dtype, if any, in
which it multiplies their differences from the unedited run. `guarded` works as `contextmanager`.
"""

import threading
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn

from causal.data.tokenising.remembering_encoder import RememberingEncoder
from causal.engine.budget import KEPT_SHARE, budget_of
from causal.engine.fast.onednn import PackedExperts, PackedLinear
from causal.engine.loaded_model import LoadedModel
from causal.engine.model_view import ModelView
from causal.engine.options import Resources, RunOptions
from causal.engine.portable import Portable
from causal.engine.precision import PrecisionPolicy, choose_precision
from causal.hooks.edits import Edit, EditsLike, as_edits
from causal.hooks.lowlevel.changes import Changes, backward_hooks
from causal.hooks.lowlevel.float32 import HALVES, keeping_weights_narrow, without_widening
from causal.hooks.runtime.checks.comparison import rounding_in_float32
from causal.hooks.runtime.checks.gradients import confirm_gradients
from causal.hooks.runtime.edit_context import editing
from causal.hooks.runtime.lock import EditStack
from causal.hooks.runtime.precision import widened
from causal.hooks.runtime.prepared_run import CallContext
from causal.support.errors import CausalError
from causal.support.interrupts import guarded
from causal.support.ranks import ALONE, Ranks, current_ranks


class BareCall(Portable):
    """A call with no Hugging Face model to borrow, which is enough to train on a torch module."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options

    @property
    def may_pad(self) -> bool:
        """Whether sequences of different lengths may share a batch."""
        return False

    @property
    def is_borrowed(self) -> bool:
        """Whether this thread has borrowed the model, so that no other thread can."""
        return False

    def borrowed(self) -> AbstractContextManager[None]:
        return nullcontext()

    def with_options(self, **changes: Unpack[Resources]) -> Self:
        """Returns the same call with other running options. Its precision is already settled."""
        changed: dict[str, Any] = dict(changes)
        return self._copy(options=replace(self.options, **changed))

    def stage(self, name: str) -> Self:
        """Returns the call for one of a method's jobs, whose checkpoint is a subfolder."""
        folder = self.options.checkpoint
        return self if folder is None else self.with_options(checkpoint=Path(folder, name))

    def locally(self) -> Self:
        """Returns the call for work that is too brief to show, send to workers or checkpoint."""
        return self.with_options(checkpoint=None, executor=None, progress=False)

    def _copy(self, **changes: object) -> Self:
        """The copy shares the cached properties that are computed so far."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def __getstate__(self) -> dict[str, object]:
        # `Portable` leaves the cached properties out, so each worker computes its own.
        return Portable.__getstate__(self.locally())


@dataclass
class CallCache:
    """What the engine keeps for one call only, so that the next call sees changed weights.

    Attributes:
        packed_layers: Layers that are packed for oneDNN, by how they are packed.
        half_weights: Half-precision copies of the weights of linear layers.
        last_batch: By the `id` of its job, the batch whose baseline is kept for exact reruns.
    """

    packed_layers: dict[Hashable, dict[nn.Module, PackedLinear | PackedExperts]] = field(
        default_factory=dict
    )
    half_weights: dict[nn.Module, Tensor] = field(default_factory=dict)
    last_batch: dict[int, Any] = field(default_factory=dict)


class Call(BareCall):
    """One call on a Hugging Face model. Methods make it with `causal.model.start_call`.

    Attributes:
        hooked: The model with its hook points. Most methods need only `model`.
        edit_stack: The edits of the open `model.edit` blocks, followed by `edits`.
        edits: The edits that were given to `under`.
    """

    def __init__(self, hooked: LoadedModel, options: RunOptions) -> None:
        super().__init__(options)
        self.hooked = hooked
        if options.executor is not None:
            hooked.require_fit_for_executor()
        # A `model.edit` block covers only its own thread, which a worker thread is warned of.
        hooked.lock.warn_if_left_out()
        self.edit_stack = hooked.lock.edit_stack
        self.edits: tuple[Edit, ...] = ()
        self._shares_rows = False
        # Borrowing examines the model again if it has changed since the last call.
        with hooked.borrowed():
            self.precision = choose_precision(
                hooked, self.options.precision, self.options.checkpoint
            )
            # `differentiating` compares this with the model that it finds.
            self._had_backward_hooks = bool(backward_hooks(hooked.hf))
            self._encoder = RememberingEncoder.of(hooked.encoder)

    @property
    def model(self) -> ModelView:
        return ModelView(self.hooked, self._encoder, self.borrowed)

    @cached_property
    def _encoder(self) -> RememberingEncoder:
        """Tokenises each prompt once for the call. `__init__` sets it, except on a worker."""
        return RememberingEncoder.of(self.hooked.encoder)

    @cached_property
    def context(self) -> CallContext:
        return CallContext(self.hooked, self.edit_stack, self._encoder)

    @cached_property
    def cache(self) -> CallCache:
        return CallCache()

    @property
    def active_edits(self) -> list[Edit]:
        return [edit for edits in self.edit_stack for edit in edits]

    @property
    def may_pad(self) -> bool:
        return self.hooked.may_pad

    @property
    def ranks(self) -> Ranks:
        """The processes whose replicas of the model share out this call's jobs."""
        # Inside a replica's task, the running call's ranks are just that replica's. The running
        # call may also be one on another model, whose replicas are not this one's.
        running = current_ranks()
        own = self.hooked.ranks
        return running if own is not None and own.replica == running.replica else ALONE

    @property
    def budget(self) -> int:
        """The bytes that batches and cached runs may take."""
        return budget_of(self.options.memory, self.hooked.device)

    def under(self, edits: EditsLike) -> Self:
        """Returns the call as if inside `model.edit(edits)`. Results list them as its own edits."""
        edits = as_edits(edits)
        if not edits:
            return self
        return self.with_edit_stack((*self.edit_stack, edits))._copy(edits=edits)

    def with_edit_stack(self, edit_stack: EditStack) -> Self:
        """Returns the call as if these `model.edit` blocks were the open ones."""
        return self._copy(edit_stack=edit_stack)._with_new_context()

    def with_precision(self, precision: PrecisionPolicy) -> Self:
        return self._copy(precision=precision)

    def with_exact_products(self) -> Self:
        """Returns the call with sweeps that take no half-precision shortcut in their products."""
        return self.with_precision(replace(self.precision, half=None))

    def in_float32(self) -> Self | None:
        """Returns the call with every product in float32, or `None` if the model cannot do so."""
        exact = self.with_precision(replace(self.precision, name="mixed", half=None))
        if not self.precision.in_half:  # The activations are in float32 at least already.
            return exact
        with self.hooked.borrowed():
            # This tries the model in float32, and gives `None` if it fails there.
            if rounding_in_float32(self.hooked) is None:
                return None
        # The mean activations in this call's context were rounded to half precision.
        return exact._with_new_context()

    def sharing_rows(self) -> Self:
        """Returns a call whose passes look up linear layers' outputs for tokens that ran before.

        The last bits of a result then depend on earlier calls. Training would magnify those, so
        nothing that leads to training may use this.
        """
        # A user who has asked for `engine="plain"` does not get this shortcut.
        shares_rows = self._shares_rows or self.options.engine != "plain"
        # Reading `context` makes it now, so that both calls have the same one.
        return self._copy(_shares_rows=shares_rows, context=self.context)

    def _with_new_context(self) -> Self:
        """Returns a copy without the cached `context`, which its first use then makes anew."""
        copy = self._copy()
        vars(copy).pop("context", None)
        return copy

    @property
    def is_borrowed(self) -> bool:
        return self.hooked.lock.holder is threading.current_thread()

    @guarded
    def borrowed(self) -> Iterator[None]:
        """Borrows the model, and makes it compute in this call's precision."""
        hooked = self.hooked
        # To widen is to compute in float32 with half-precision weights.
        widens = self.precision.name == "mixed" and hooked.hf.dtype in HALVES
        with (
            hooked.borrowed(),
            widened(hooked) if widens else without_widening(),
            Changes() as changes,
        ):
            # `known_products` stores the linear layers' outputs for `sharing_rows`. It has no room,
            # unless an enclosing block gave it some.
            if self._shares_rows and not hooked.known_products.room:
                hooked.known_products.allow(changes, int(KEPT_SHARE * self.budget))
            yield

    @guarded
    def differentiating(self) -> Iterator[None]:
        """Borrows the model with gradients on, whatever the caller's mode.

        A model whose gradients differ from its finite differences is refused.
        """
        # The hooks are gone if this is a worker, which loaded its own copy of the model.
        if self._had_backward_hooks and not backward_hooks(self.hooked.hf):
            raise CausalError(
                "The model's backward hooks do not reach other processes. Drop executor=."
            )
        # Autograd's graph must keep half-precision weights, and not their float32 copies.
        with self.borrowed(), torch.enable_grad(), keeping_weights_narrow():
            confirm_gradients(self.hooked)
            yield

    @guarded
    def running_user_code(self) -> Iterator[None]:
        """Turns dropout off, and holds the call's edits however the user's code runs the model."""
        edited = editing(self.hooked, self.edits) if self.edits else nullcontext()
        # `held` keeps other threads out, and is what turns dropout off in these modules.
        with self.hooked.lock.held(list(self.hooked.hf.modules())), torch.enable_grad(), edited:
            yield
