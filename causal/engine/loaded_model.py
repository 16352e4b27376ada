"""`LoadedModel`: a hooked model that knows where it came from, so that a worker can load it too."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch

from causal.hooks.architecture.loading import load_by_name
from causal.hooks.architecture.revisions import loaded_revisions
from causal.hooks.lowlevel.sharding.refusals import in_distributed_job
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.model_identity import ModelIdentity, digest_of_weights
from causal.support.errors import CausalError
from causal.support.ranks import Ranks

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class Origin(NamedTuple):
    """The name or folder that a model is loaded from, and the options of `load` for it."""

    name: str
    options: dict[str, Any]


class LoadedModel(HookedModel):
    """What the engine runs. The user's `Model` is a handle on one of these.

    Attributes:
        origin: Where the model was loaded from, or `None` for one that the user had in memory.
        identity: Its name, revision and weights, as results record them.

    Args:
        load_processor: Returns the processor for images or sound, when that is first needed.
        guard: Runs at the start of every call, and may raise to refuse it.
    """

    def __init__(
        self,
        hf: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        load_processor: Callable[[], object] = lambda: None,
        guard: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(hf, tokenizer, load_processor, guard)
        self.origin: Origin | None = None
        self.identity = ModelIdentity(self)

    @classmethod
    def from_origin(cls, origin: Origin, tokenizer: PreTrainedTokenizerBase | None = None) -> Self:
        """Loads the model, and notes the revisions of its files for results to record."""
        options = dict(origin.options)
        processor = options.pop("processor", None)
        device = options.pop("device", None)
        dtype = options.pop("dtype", None)
        # `load_by_name` returns `hf`, `tokenizer` and `load_processor`.
        model = cls(*load_by_name(origin.name, tokenizer, processor, device, dtype, options))
        model.origin = origin
        if options.get("distributed_config") is not None:
            model.join_replicas()
        model.identity = ModelIdentity(model, loaded_revisions(origin.name, model.hf, options))
        return model

    def join_replicas(self) -> None:
        """Makes a whole model one of the job's replicas, if this process is connected to others."""
        if self.ranks is not None:  # A sharded model has found its ranks already.
            return
        if not in_distributed_job() or torch.distributed.get_world_size() == 1:
            return
        self.ranks = Ranks([torch.distributed.get_rank()])
        digest_of_weights(self)  # This refuses ranks that hold different weights.

    def require_fit_for_executor(self) -> None:
        """Refuses to send a distributed model's work to an executor."""
        if self.ranks is not None:
            raise CausalError(
                "executor= cannot run a model that was loaded with distributed_config=. Drop it, "
                "and start more ranks: they become replicas, which share out the examples."
            )


class ModelHandle:
    """The base class of the user's `Model`, by which the engine knows one inside a `Patch`."""

    def __init__(self, hooked: LoadedModel) -> None:
        self._hooked = hooked
