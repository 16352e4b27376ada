"""Turns a memory budget into sizes of chunks and batches."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import ByteSize, TypeAdapter, ValidationError

from causal.data.lines import Line, batches
from causal.engine.memory import free_memory
from causal.errors import CausalError
from causal.hooks.anatomy import Point
from causal.hooks.network import Network

# Matrix products gain nothing from more rows than these, and a CPU's caches lose.
_CPU_ROWS, _DEVICE_ROWS, _LOGIT_ROWS = 1024, 32768, 256
# The allocator holds on to freed blocks, so tensors may fill only this share of the budget.
_FILL = 0.6
_SIZE = TypeAdapter(ByteSize)


@dataclass(frozen=True)
class Limits:
    """Attributes:
    tokens: Of the examples in a chunk, whose baseline and source runs are kept.
    rows: Of the variants in a batch.
    logit_rows: That are read at once over the whole vocabulary.
    reorder: Whether a packed copy of the weights fits.
    peak: The expected bytes.
    """

    tokens: int
    rows: int
    logit_rows: int = _LOGIT_ROWS
    reorder: bool = False
    peak: int = 0

    def halved(self) -> Limits:
        sizes = {
            name: max(1, getattr(self, name) // 2) for name in ("tokens", "rows", "logit_rows")
        }
        return replace(self, **sizes)  # type: ignore[arg-type]


def readable(size: float) -> str:
    return ByteSize(int(size)).human_readable(decimal=True, separator=" ")


def budget_of(memory: Any, device: torch.device) -> int:
    if memory is None:
        if device.type == "cuda":
            return torch.cuda.mem_get_info(device)[0] // 2
        return max(1, free_memory() // 2)
    try:
        budget = int(_SIZE.validate_python(memory))
    except ValidationError:
        budget = 0
    if budget < 1:
        raise CausalError(f"memory={memory!r} is not a size. Give bytes, or text such as '2GB'.")
    return budget


def require_room(numbers: int, what: str, way_out: str) -> None:
    """Refuse a result that cannot be held along with the two copies that reading it makes."""
    size, free = 8 * numbers, free_memory()
    if 3 * size > free:
        raise CausalError(
            f"The result of {what} would take {readable(size)}, and working with it three times "
            f"that, but {readable(free)} is free. {way_out}"
        )


class Sizes:
    """Bytes per token of the tensors that running these lines makes."""

    def __init__(self, network: Network, lines: Sequence[Line]) -> None:
        self.anatomy, self.item = network.anatomy, network.hf.dtype.itemsize
        self.lengths = [sum(line.lengths) for line in lines]
        self.depth, self.longest = len(self.anatomy.layers), max(self.lengths)
        self.stream = self._widest("resid_pre")
        self.hidden = self._widest("neuron") or 4 * self.stream
        self.pattern = self._widest("pattern")
        self.logits = 4 * network.encoder.vocabulary
        reads = sum(max(1, len(line.answer), len(line.foil)) for line in lines)
        self.logits_per_token = self.logits * reads / sum(self.lengths)

    def of(self, point: Point) -> int:
        tap = self.anatomy.taps[point]
        return int(self.item * tap.heads * (self.longest if point.kind == "pattern" else tap.width))

    def _widest(self, kind: str) -> int:
        return max((self.of(point) for point in self.anatomy.taps if point.kind == kind), default=0)

    @property
    def block(self) -> int:
        """Alive at once inside one block."""
        return 12 * self.stream + 4 * self.hidden + 3 * self.pattern


def sweep_limits(
    network: Network, lines: Sequence[Line], points: Collection[Point], budget: int
) -> Limits:
    sizes, room = Sizes(network, lines), _FILL * budget
    weights = sum(p.nbytes for p in network.hf.parameters()) if network.device.type == "cpu" else 0
    reorder = 0 < weights <= room / 2
    room -= weights * reorder
    logit_rows = int(min(_LOGIT_ROWS, max(1, room / 8 // (3 * sizes.logits))))
    inside = any(point.kind not in ("embed", "resid_pre", "resid_post") for point in points)
    cached = sizes.depth * (3 * sizes.stream + inside * (6 * sizes.stream + 2 * sizes.hidden))
    # A point is held for the source run, and perhaps frozen or relayed too.
    per_token = cached + 2 * sum(map(sizes.of, points)) + 3 * sizes.logits_per_token
    per_row = sizes.block + 2 * sizes.logits_per_token
    most = _CPU_ROWS if network.device.type == "cpu" else _DEVICE_ROWS
    rows = int(min(most, max(1, room * 3 / 8 // per_row)))
    tokens = int(min(rows, max(1, room / 2 // per_token)))
    held = min(max(tokens, sizes.longest), sum(sizes.lengths))
    peak = held * per_token + max(rows, sizes.longest) * per_row + 3 * logit_rows * sizes.logits
    return Limits(tokens, rows, logit_rows, reorder, int(peak + weights * reorder))


def gradient_tokens(network: Network, lines: Sequence[Line], memory: Any, extra: int = 0) -> int:
    """Tokens per batch where a backward pass keeps every block, and `extra` streams per token."""
    sizes = Sizes(network, lines)
    per_token = sizes.depth * 1.5 * sizes.block + extra * sizes.stream + 4 * sizes.logits_per_token
    most = _CPU_ROWS // 2 if network.device.type == "cpu" else _DEVICE_ROWS
    return int(min(most, max(1, _FILL * budget_of(memory, network.device) // per_token)))


def chunks(lines: Sequence[Line], tokens: int, pad: bool) -> list[list[Line]]:
    """Whole examples of similar length, about `tokens` tokens at most in each chunk."""
    by_example: dict[int, list[Line]] = {}
    for line in lines:
        by_example.setdefault(line.example, []).append(line)
    groups = list(by_example.values())
    sizes = [max(line.lengths for line in own) for own in groups]
    return [
        [line for index in sorted(batch) for line in groups[index]]
        for batch in batches(sizes, tokens, pad, [len(own) for own in groups])
    ]


def examples_of(lines: Sequence[Line]) -> list[int]:
    return [line.example for line in lines if not line.spare]
