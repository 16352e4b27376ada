"""Counts a call's operations, bytes and kernels, none of which depend on the machine."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from causal.hooks.lowlevel.products import cpu_has_bfloat16

_HALVES = (torch.bfloat16, torch.float16)
# Which argument of each product holds the rows.
_ROWS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_linear_pointwise": 0, "_grouped_mm": 0}
# They read only as much of their first argument as they write.
_GATHERS = ("embedding", "index", "index_select", "gather")
_NO_KERNEL = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh")


@dataclass(frozen=True)
class Machine:
    """Operations a second in half precision and in float32, bytes a second, and a kernel's cost."""

    half: float
    float32: float
    bandwidth: float
    kernel_seconds: float

    def seconds(self, operations, in_half, moved):
        """A kernel takes as long as the slowest of its arithmetic, its memory and its launch."""
        rate = self.half if in_half else self.float32
        return max(operations / rate, moved / self.bandwidth, self.kernel_seconds)


class HalfProducts(TorchDispatchMode):
    """What bfloat16 hardware does: exact products, summed in float32 and rounded once.

    A CPU without those instructions would take several times as long.
    """

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name in _ROWS and args[0].is_cpu and args[0].dtype in _HALVES and not cpu_has_bfloat16():
            wide = tree_map_only(torch.Tensor, _widened, (args, kwargs))
            return func(*wide[0], **wide[1]).to(args[0].dtype)
        return func(*args, **kwargs)


def _widened(tensor):
    return tensor.float() if tensor.dtype in _HALVES else tensor


class Counts(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self.machine, self.totals = machine, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name, outputs = func.overloadpacket.__name__, _tensors(result)
        if func.is_view or not outputs:
            return result
        inputs = _tensors((args, kwargs))
        written = sum(map(_bytes, outputs))
        if not func._schema.is_mutable:
            self.totals["allocations"] += len(outputs)
            self.totals["GB allocated"] += written / 1e9
        if name in _NO_KERNEL:
            return result
        if name in _GATHERS:
            moved = 2 * written
        elif name in ("index_copy_", "index_add_", "index_put_"):
            moved = 2 * _bytes(inputs[-1])
        else:
            moved = written + sum(map(_bytes, inputs[name == "copy_" :]))
        rows = args[_ROWS[name]] if name in _ROWS else None
        operations = 0 if rows is None else 2 * outputs[0].numel() * rows.shape[-1]
        in_half = rows is not None and rows.dtype in _HALVES
        self.totals["half GFLOP" if in_half else "float32 GFLOP"] += operations / 1e9
        self.totals["GB moved"] += moved / 1e9
        self.totals["kernels"] += 1
        self.totals["predicted s"] += self.machine.seconds(operations, in_half, moved)
        return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _bytes(tensor):
    """A broadcast axis is read once."""
    if tensor.is_mkldnn:
        return tensor.numel() * tensor.itemsize
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return torch.Size(sizes).numel() * tensor.itemsize


def counted(call, machine, times=1):
    """The counts of a call that is made so many times."""
    with HalfProducts(), Counts(machine) as counts:
        call()
    names = "half GFLOP,float32 GFLOP,GB moved,allocations,GB allocated,kernels,predicted s"
    return {name: times * counts.totals[name] for name in names.split(",")}
