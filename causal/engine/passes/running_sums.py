"""`RunningSums`: sums of large tensors over the examples, which survive a killed job.

Under `torchrun`, each *replica* of the model adds up its own examples. Their sums are merged only
to be saved, and at the end.
"""

import time
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from causal.engine.checkpoints.folder import Checkpoint
from causal.support.ranks import Ranks, add_up

# The sums are saved this often. They are large, so it is seldom.
SECONDS_BETWEEN_SUMS = 30.0


class RunningSums:
    """Sums of tensors over examples, which resume from a checkpoint.

    Attributes:
        examples: The numbers of the examples that this rank knows to be in some replica's sums.
        sums: This replica's part of the sums, and after `finish` the whole of them.
    """

    def __init__(self, checkpoint: Checkpoint | None, ranks: Ranks, device: torch.device) -> None:
        # The checkpoint's one record holds `"examples"`, and the sums under `"0"`, `"1"` and so on.
        saved = dict(next(checkpoint.records(), {})) if checkpoint else {}
        self.examples = set(saved.pop("examples", ()))
        self.sums = [torch.from_numpy(saved.pop(str(number))) for number in range(len(saved))]
        self._checkpoint = checkpoint
        self._ranks = ranks
        self._device = device
        self._last_write = time.monotonic()
        # This is true while every replica holds the whole sums, as it does those just read.
        self._is_merged = True

    def add(self, terms: list[Tensor], examples: Iterable[int]) -> None:
        """Adds one batch's terms. Their memory is taken over, and the list is emptied."""
        self._keep_only_own_part()
        for number, term in enumerate(terms):
            if number < len(self.sums):
                self.sums[number] = term.add_(self.sums[number].to(term))
            else:
                self.sums.append(term)
        terms.clear()
        self.examples.update(examples)

    def save_if_due(self) -> None:
        """Saves the sums if the last save was long ago. All ranks must call it together."""
        if self._checkpoint is None:
            return
        if self._ranks.first(time.monotonic() - self._last_write > SECONDS_BETWEEN_SUMS):
            self.finish()

    def finish(self) -> None:
        """Gives every rank the sums of all the examples so far, and saves them."""
        if self._ranks.n_replicas > 1:
            self._merge()
        if self._checkpoint is not None:
            record = {str(number): total.cpu().numpy() for number, total in enumerate(self.sums)}
            record["examples"] = np.array(sorted(self.examples))
            self._checkpoint.write([record], "sums")
            self._last_write = time.monotonic()

    def _keep_only_own_part(self) -> None:
        """Leaves merged sums to the first replica alone, so that they count once."""
        if self._is_merged and self._ranks.replica_index > 0:
            self.sums = []
        self._is_merged = False

    def _merge(self) -> None:
        ranks = self._ranks
        self._keep_only_own_part()
        self.examples = set().union(*ranks.gather(self.examples))
        # A replica that has had no batch does not know the sums' shapes and dtypes.
        layouts = ranks.gather([(total.shape, total.dtype) for total in self.sums])
        layout = next(filter(None, layouts))
        everyone = torch.distributed.group.WORLD
        assert everyone is not None
        # Of the backends, only gloo adds up tensors on the host, and it knows no MPS device.
        device = "cpu" if torch.distributed.get_backend() == "gloo" else self._device
        for number, (shape, dtype) in enumerate(layout):
            if number == len(self.sums):
                self.sums.append(torch.zeros(shape, dtype=dtype))
            total = self.sums[number].to(device).contiguous()
            if ranks.rank != ranks.replica[0]:  # The replica's first rank holds the same sum.
                total.zero_()
            add_up(total, everyone)
            self.sums[number] = total
        self._is_merged = True
