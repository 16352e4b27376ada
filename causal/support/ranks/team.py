"""`Ranks`: which processes share a model, and the one collective that its layers use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Ranks:
    """The processes that run one model together. All of them must make it at the same point.

    Args:
        replica: The ranks that hold the same copy of the model as this one, itself included.
    """

    def __init__(self, replica: Sequence[int]) -> None:
        self.replica = tuple(replica)


def add_up(tensor: Tensor, group: ProcessGroup) -> None:
    """Replaces a contiguous tensor by its sum over the ranks of the group."""
    torch.distributed.all_reduce(tensor, group=group)
