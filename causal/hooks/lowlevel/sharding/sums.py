"""The two operations by which ranks communicate, each of which is the other's gradient.

A tensor is *replicated* if every rank has the same one, and then every rank has its whole gradient
too. `summed` turns each rank's term into a replicated sum. `shared` marks a replicated tensor from
which each rank goes on to compute something else. A *group* is the ranks along one dimension of a
device mesh.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from causal.support.ranks import add_up

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Groups = Sequence["ProcessGroup"]


def summed(term: Tensor, groups: Groups) -> Tensor:
    """Returns the sum of the terms of all ranks in the groups."""
    if not _needs_gradient(term):
        return _total(term, groups)
    total: Tensor = _Summed.apply(term, groups)
    return total


def shared(replicated: Tensor, groups: Groups) -> Tensor:
    """Returns the same values. Their gradient is the sum of what each rank's use contributes."""
    if not _needs_gradient(replicated):
        return replicated
    same: Tensor = _Shared.apply(replicated, groups)
    return same


def _needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _total(term: Tensor, groups: Groups) -> Tensor:
    # A function mode, such as that of mixed precision, could hand the collective a copy to fill.
    with torch._C.DisableTorchFunction():
        total = term.clone(memory_format=torch.contiguous_format)
        for group in groups:
            add_up(total, group)
    return total


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, term: Tensor, groups: Groups) -> Tensor:
        return _total(term, groups)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, replicated: Tensor, groups: Groups) -> Tensor:
        context.groups = groups
        return replicated.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _total(gradient, context.groups), None
