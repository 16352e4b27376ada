"""Which part of a weight or an activation this process holds.

Each process is a *rank*. A `DTensor` has a *placement* for each dimension of its device mesh, which
says along which axis, if any, the ranks of that dimension split it. Those ranks are a *group*.

A whole tensor is made from parts by padding each with zeros and adding them up. That is exact, and
unlike a gather it serves parts that are uneven, empty or interleaved.
"""

from __future__ import annotations

import copy
import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from causal.hooks.lowlevel.sharding.sums import Groups, shared, summed

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup
    from torch.distributed.tensor import DTensor


@dataclass(frozen=True, eq=False)
class Part:
    """The indices that this rank holds along one axis.

    Attributes:
        size: The length of the whole axis.
        indices: A range if they are consecutive, and otherwise a tensor on the rank's device.
        groups: The groups that split the axis. Without any, this rank holds all of it.
    """

    size: int
    indices: range | Tensor
    groups: tuple[ProcessGroup, ...]

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def longest(self) -> int:
        """About how many indices the rank with the most has. It is the same on every rank."""
        return math.ceil(self.size / math.prod(group.size() for group in self.groups))

    def take(self, tensor: Tensor, axis: int) -> Tensor:
        """Returns this rank's part of a whole tensor."""
        if not self.groups:
            return tensor
        if isinstance(self.indices, range):
            return tensor.narrow(axis, self.indices.start, len(self))
        return tensor.index_select(axis, self.indices)

    def padded(self, part: Tensor, axis: int) -> Tensor:
        """Returns a tensor of the whole size, with zeros where the other ranks' parts belong."""
        if not self.groups:
            return part
        shape = list(part.shape)
        shape[axis] = self.size
        padded = part.new_zeros(shape)
        if isinstance(self.indices, range):
            self.take(padded, axis).copy_(part)
            return padded
        return padded.index_copy_(axis, self.indices, part)

    def gathered(self, part: Tensor, axis: int) -> Tensor:
        """Returns the whole tensor from every rank's part. Gradients pass through."""
        return summed(self.padded(part, axis), self.groups) if self.groups else part

    def split(self, tensor: Tensor, axis: int) -> Tensor:
        """Works as `take` does, but gives the whole tensor the gradients of every rank's part."""
        return self.take(shared(tensor, self.groups), axis)

    def find(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Returns where some indices of the whole axis are in this part, and which of them are.

        An index that another rank holds gets the place 0.
        """
        numbered = self.padded(torch.arange(1, len(self) + 1, device=wanted.device), 0)
        numbers = numbered[wanted]
        return (numbers - 1).clamp_min(0), numbers > 0


def equal_share(size: int, group: ProcessGroup) -> Part:
    """Returns this rank's part of an axis that the group splits as `torch.chunk` does."""
    chunk = math.ceil(size / group.size())
    start = min(size, group.rank() * chunk)
    return Part(size, range(start, min(size, start + chunk)), (group,))


def is_sharded(tensor: object) -> TypeGuard[DTensor]:
    """Returns whether the tensor is a `DTensor`."""
    # There can be none before its module is imported, which is slow.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(weight: Tensor) -> Tensor:
    """Returns this rank's block of a weight, without a copy or a gradient."""
    return (weight._local_tensor if is_sharded(weight) else weight).detach()


def splitting_dimensions(weight: DTensor) -> dict[int, int]:
    """Returns the axis that each dimension of the mesh splits, for those that split one."""
    placements: Sequence[Any] = weight.placements
    return {
        dimension: placement.dim % weight.ndim
        for dimension, placement in enumerate(placements)
        if hasattr(placement, "dim") and weight.device_mesh.size(dimension) > 1
    }


def parts_of(weight: Tensor) -> list[Part]:
    """Returns what this rank holds of each axis of a weight. It needs no communication."""
    if not is_sharded(weight):
        return [Part(size, range(size), ()) for size in weight.shape]
    from torch.distributed.tensor import Replicate

    axis_of = splitting_dimensions(weight)
    parts = []
    for axis, size in enumerate(weight.shape):
        # These placements split a vector just as the weight's split this axis.
        placements = tuple(
            _along_first_axis(placement) if axis_of.get(dimension) == axis else Replicate()
            for dimension, placement in enumerate(weight.placements)
        )
        parts.append(_part_of_vector(size, weight.device_mesh, placements))
    return parts


def _along_first_axis(placement: Any) -> object:
    if hasattr(placement, "split_factor"):  # It deals out several stretches of the axis.
        return type(placement)(0, split_factor=placement.split_factor)
    return type(placement)(0)


@functools.cache
def _part_of_vector(size: int, mesh: DeviceMesh, placements: tuple[Any, ...]) -> Part:
    """Lets torch split the numbers from 0 to `size`, and returns those that this rank gets."""
    from torch.distributed.tensor import distribute_tensor

    groups = tuple(
        mesh.get_group(dimension)
        for dimension, placement in enumerate(placements)
        if not placement.is_replicate()
    )
    if not groups:
        return Part(size, range(size), ())
    with torch._C.DisableTorchFunction(), torch.inference_mode(False):
        numbers = torch.arange(size, device=mesh.device_type)
        indices = local(distribute_tensor(numbers, mesh, placements, src_data_rank=None))
        listed = indices.tolist()
    start = listed[0] if listed else 0
    consecutive = range(start, start + len(listed))
    return Part(size, consecutive if listed == list(consecutive) else indices, groups)


def groups_of(parts: Sequence[Part]) -> Groups:
    """Returns the groups that split any of these axes."""
    return tuple(group for part in parts for group in part.groups)


def padded_block(block: Tensor, parts: Sequence[Part]) -> Tensor:
    """Returns a tensor of the whole size that is zero outside this rank's block."""
    for axis, part in enumerate(parts):
        block = part.padded(block, axis)
    return block


def block_of(values: Tensor, weight: Tensor) -> Tensor:
    """Returns the same block of some values as this rank has of a weight of their shape."""
    for axis, part in enumerate(parts_of(weight)):
        values = part.take(values, axis)
    return values


def whole(weight: Tensor) -> Tensor:
    """Returns all of a sharded weight, which every rank must ask for. Others stay as they are."""
    return wholes([weight])[0] if is_sharded(weight) else weight


def wholes(weights: Sequence[Tensor]) -> list[Tensor]:
    """Returns all of each weight. Those with the same ranks and dtype are sent together."""
    results = []
    sent_together: dict[tuple[Groups, torch.dtype], list[int]] = {}
    # The weights keep the dtype in which they are stored, even under mixed precision.
    with torch._C.DisableTorchFunction():
        for index, weight in enumerate(weights):
            parts = parts_of(weight)
            results.append(padded_block(local(weight), parts))
            if groups := groups_of(parts):
                sent_together.setdefault((groups, weight.dtype), []).append(index)
        for (groups, _), indices in sent_together.items():
            terms = [results[index] for index in indices]
            # The sum is taken of the bytes, which keeps a minus zero and serves any dtype.
            as_bytes = torch.cat([term.flatten() for term in terms]).view(torch.uint8)
            total = summed(as_bytes, groups).view(terms[0].dtype)
            pieces = total.split([term.numel() for term in terms])
            for index, term, piece in zip(indices, terms, pieces, strict=True):
                results[index] = piece.view(term.shape)
    return results


def holders_of(weight: DTensor) -> frozenset[int]:
    """Returns the ranks that between them hold the copy of the weight of which this has a part."""
    mesh = weight.device_mesh
    splitting = splitting_dimensions(weight)
    coordinates = mesh.get_coordinate() or ()
    block = tuple(
        slice(None) if dimension in splitting else coordinate
        for dimension, coordinate in enumerate(coordinates)
    )
    return frozenset(mesh.mesh[block].flatten().tolist())


def unsharded_class(module: torch.nn.Module) -> type:
    """Returns the module's own class, from which FSDP derives another when it shards the module."""
    classes = type(module).__mro__
    return next(cls for cls in classes if not cls.__module__.startswith("torch.distributed"))


def local_copy(module: torch.nn.Module) -> Any:
    """Returns an ordinary module that does what this one does, with this rank's blocks as weights.

    It shares their memory, and has none of the module's hooks or replaced methods.
    """
    copied: Any = object.__new__(unsharded_class(module))
    vars(copied).update(vars(module), **vars(torch.nn.Module()))
    vars(copied).pop("forward", None)
    copied.training = False
    copied._modules = copy.copy(module._modules)
    copied._buffers = module._buffers
    for name, weight in module._parameters.items():
        block = None if weight is None else torch.nn.Parameter(local(weight), requires_grad=False)
        copied._parameters[name] = block
    return copied
