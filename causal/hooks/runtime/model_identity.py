"""What a result records of the model that made it."""

from __future__ import annotations

import math
from typing import Any

from causal.hooks.architecture.adapters import active_adapters
from causal.hooks.architecture.revisions import matching_revision
from causal.hooks.lowlevel.changes import Changes, has_user_hooks
from causal.hooks.lowlevel.float32 import as_stored
from causal.hooks.lowlevel.weights_identity import weights_identity
from causal.hooks.runtime.hooked_model import HookedModel
from causal.hooks.runtime.lock import EditStack


class ModelIdentity:
    """Args:
    loaded: What `load` knows of a model that it loaded by name: its `revision`, and an adapter's
        `adapter_source` and `adapter_revision`.
    """

    def __init__(self, hooked: HookedModel, loaded: dict[str, Any] | None = None) -> None:
        self.hooked, self.loaded = hooked, loaded or {}
        self._revisions: dict[str, str | None] = {}

    @property
    def name(self) -> str:
        hf = self.hooked.hf
        name = str(hf.config.name_or_path or type(hf).__name__)
        return f"{name} with an adapter" if active_adapters(hf) else name

    @property
    def edit_blocks(self) -> EditStack:
        """The edits of each `model.edit` block that this thread has open."""
        return self.hooked.lock.edit_stack

    def brief(self) -> dict[str, Any]:
        """The entries that need no look at the weights."""
        hf = self.hooked.hf
        adapter = ", ".join(active_adapters(hf)) or None
        about = {"model": self.name, "revision": self.loaded.get("revision"), "adapter": adapter}
        about["dtype"] = str(hf.dtype).removeprefix("torch.")
        return about if adapter is None else about | self.loaded

    def whole(self, seconds: float = math.inf) -> dict[str, Any]:
        """Also the digest of the `weights`, for which `weights_identity` may take `seconds`."""
        hooked = self.hooked
        with Changes() as changes, as_stored():
            hooked.lock.take_turn(changes)
            weights = weights_identity(hooked.hf, seconds, hint=hooked.known.weights_seen)
            hooks = has_user_hooks(list(hooked.hf.modules()))
            about = self.brief() | {"weights": weights, "hooks": hooks}
            if about["revision"] is None:
                if weights not in self._revisions:
                    self._revisions = {weights: matching_revision(hooked.hf)}
                about["revision"] = self._revisions[weights]
        return about
