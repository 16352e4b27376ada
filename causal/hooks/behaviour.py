"""Compares each of our ways of running a model with the untouched model itself.

A way that gives other logits is given up. A model that leaves none is refused.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from causal.data.lines import Line, Track
from causal.errors import CausalError, is_out_of_memory
from causal.hooks.actions import Program
from causal.hooks.anatomy import Point
from causal.hooks.attention import route
from causal.hooks.changes import Changes
from causal.hooks.plumbing import first_tensor
from causal.hooks.probe import gap
from causal.hooks.traits import call_model, probe_tokens, stretches_positions
from causal.hooks.whole import Keep
from causal.hooks.widening import can_widen, in_float32

if TYPE_CHECKING:
    from causal.hooks.network import Network

_SHORTEST, _LONGEST_AT_LOAD, _READS = 12, 68, 8


@dataclass
class Behaviour:
    """What has been shown to leave the model's logits as they are.

    Attributes:
        routes: Sending attention through our backend.
        trims: Giving the unembedding only the rows that are read.
        narrows: Using only a few rows of the unembedding.
        reads: Running the model from its last block's output.
        pads: Padding on the right.
        slack: The `gap` that its own rounding can make.
        length: Of the longest prompt compared so far.
        windows: The sizes in its config that may change how longer prompts are computed.
        batch_rows: For each fast runner, the most rows it got right, and the fewest it did not.
    """

    routes: bool = False
    trims: bool = False
    narrows: bool = False
    reads: bool = False
    pads: bool = False
    slack: float = 0.0
    length: int = 0
    windows: tuple[int, ...] = ()
    batch_rows: dict[str, tuple[int, int]] = field(default_factory=dict)

    def covers(self, length: int) -> bool:
        """A window is tried once a prompt is past it, and again at twice its size."""
        return not any(self.length <= n < length for w in self.windows for n in (w, 2 * w))


def probe_line(network: Network, length: int, shift: int = 0) -> Line:
    """The two stacks of an encoder-decoder get different lengths, which tells them apart."""
    encoder = network.encoder
    length = min(length, encoder.context or length)
    lengths = (length, max(2, min(length - 2, 64)))[: 1 + (encoder.task == "seq2seq")]
    ids = (probe_tokens(encoder, n, shift + 3 * track) for track, n in enumerate(lengths))
    return Line(0, tuple(Track(own, len(own)) for own in ids))


class Comparison:
    """The untouched model's logits on one line. Use it without the user's hooks or gradients."""

    def __init__(self, network: Network, line: Line) -> None:
        self.network, self.line = network, line
        self.positions = np.arange(line.lengths[-1])[-_READS:]
        self.positions = self.positions[-1:] if self.classifies else self.positions
        self.expected = self.untouched()

    @property
    def classifies(self) -> bool:
        return self.network.encoder.task == "classifier"

    def untouched(self) -> Tensor:
        network = self.network
        with Changes() as changes:
            route(changes, list(network.hf.modules()), "untouched")
            # At load nothing is trimmed. Later, a long prompt's logits might not fit.
            if network.behaviour.trims:
                return self.ours()
            inputs = network.inputs([self.line], np.zeros(1, np.int64))[0]
            logits: Tensor = call_model(network.hf, inputs).logits
        network.watch_for_nan(logits)
        if not self.classifies and logits.shape[:-1] != (1, self.line.lengths[-1]):
            raise CausalError(
                f"{type(network.hf).__name__} does not give one row of logits for each token, so "
                "it has no readout. causal.hooks.HookManager edits any module."
            )
        return logits if self.classifies else logits[0, -len(self.positions) :]

    def ours(self, others: Sequence[Line] = (), **options: Any) -> Tensor:
        lines, program = [*others, self.line], options.pop("program", None) or Program()
        where = (np.full_like(self.positions, len(others)), self.positions)
        return self.network.forward(lines, np.arange(len(lines)), program, where, **options)

    def agrees(self, run: Callable[[], Tensor], columns: Any = slice(None), times: int = 1) -> bool:
        try:
            return gap(run(), self.expected[:, columns]) <= times * self.network.behaviour.slack
        except Exception as error:  # Whatever a model's own code raises rules this way out.
            if is_out_of_memory(error):
                raise
            return False

    def rounding(self, dtype: torch.dtype) -> float:
        """How far the logits move when the embeddings are off by their last bit."""
        with Changes() as changes:
            perturb_embeddings(changes, self.network)
            moved = gap(self.untouched(), self.expected)
        eps = torch.finfo(dtype).eps
        # Attention and norms are often in float32 whatever the model's dtype.
        return max(10 * moved, 1e-4) if eps < 1e-6 else max(3 * moved, 8 * eps)


def perturb_embeddings(changes: Changes, network: Network) -> None:
    """By their last bit, so that everything after them rounds another way."""
    generator = torch.Generator().manual_seed(0)

    def perturb(module: Any, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return None
        signs = torch.randint(-1, 2, output.shape, generator=generator).to(output)
        return output * (1 + torch.finfo(output.dtype).eps * signs)

    changes.after(network.hf.get_input_embeddings(), perturb)


def compare_backends(network: Network) -> Comparison:
    """Before the anatomy is known, since finding it depends on whether attention is routed."""
    behaviour = network.behaviour
    behaviour.windows = tuple(sorted(set(_windows(network.hf.config.to_dict()))))
    small = [2 * w + 4 for w in behaviour.windows if 2 * w + 4 <= _LONGEST_AT_LOAD]
    line = probe_line(network, max([_SHORTEST, *small]))
    comparison, behaviour.length = Comparison(network, line), line.lengths[0]
    if not comparison.expected.nan_to_num(nan=torch.inf, neginf=0).abs().lt(1e38).all():
        return comparison
    if (
        gap(comparison.untouched(), comparison.expected)
        > 8 * torch.finfo(network.hf.dtype).eps + 1e-4
    ):
        raise CausalError(
            f"{type(network.hf).__name__} gives other logits each time that it runs, even without "
            "dropout, so noise would pass for effects. Fix its seed in its config, if it has one."
        )
    behaviour.slack = comparison.rounding(network.hf.dtype)
    with Changes() as changes:
        route(changes, list(network.hf.modules()))
        behaviour.routes = comparison.agrees(comparison.ours)
    return comparison


def rounding_in_float32(network: Network) -> float | None:
    """The slack of a half-precision model under `in_float32`. `None` if it cannot run so."""
    if "float32" not in network.verified:
        network.verified["float32"] = None
        if can_widen(network.hf):
            with network.unhooked():
                own = Comparison(network, probe_line(network, _SHORTEST))
                with in_float32(network.hf):
                    # Kernels of its own may not take float32. Routes to experts may differ.
                    if own.agrees(own.untouched, times=10):
                        wide = Comparison(network, own.line)
                        network.verified["float32"] = wide.rounding(torch.float32)
    slack: float | None = network.verified["float32"]
    return slack


def compare_shortcuts(comparison: Comparison) -> None:
    network, behaviour = comparison.network, comparison.network.behaviour
    hf, line = network.hf, comparison.line
    head = None if comparison.classifies else hf.get_output_embeddings()
    behaviour.trims = head is not None
    behaviour.trims = behaviour.trims and comparison.agrees(comparison.ours)
    if behaviour.trims and type(head) is torch.nn.Linear and not hasattr(head, "_hf_hook"):
        tokens = np.linspace(0, comparison.expected.shape[1] - 1, 16).astype(np.int64)
        behaviour.narrows = comparison.agrees(lambda: comparison.ours(vocabulary=tokens), tokens, 3)
    network.anatomy.causal = network.encoder.task != "seq2seq" and _looks_left(comparison)
    behaviour.reads = comparison.agrees(lambda: _from_the_last_block(comparison))
    if not comparison.agrees(
        lambda: comparison.ours([probe_line(network, line.lengths[0], 5)]), times=20
    ):
        raise CausalError(
            f"{network.anatomy.name}'s logits for one prompt depend on the others in its batch, so "
            "no result would hold. If experts have a capacity, raise it in the config."
        )
    pools_by_pad = comparison.classifies and network.anatomy.causal
    unpadded = pools_by_pad and getattr(hf.config, "pad_token_id", None) is None
    unpadded |= network.anatomy.selects_keys
    behaviour.pads = not (stretches_positions(hf.config) or unpadded) and _pads(network, line)


def compare_at(network: Network, length: int) -> None:
    """Windows and top-k selections bite only on prompts that are longer than they are."""
    behaviour, line = network.behaviour, probe_line(network, length)
    comparison = Comparison(network, line)
    if not comparison.agrees(comparison.ours, times=3):
        raise CausalError(
            f"On {length} tokens, {network.anatomy.name} does not give its own logits when its "
            "attention is tapped. Load it with attn_implementation='eager', or use shorter prompts."
        )
    behaviour.pads = behaviour.pads and _pads(network, line)
    behaviour.length = length


def _windows(settings: dict[str, Any]) -> Iterator[int]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _windows(value) if "vision" not in name and "audio" not in name else ()
        elif re.search("window|top_?k|chunk|block_size|floor|local_|budget", str(name)):
            yield from [value] if type(value) is int and value > 1 else ()


def _pads(network: Network, line: Line) -> bool:
    """Whether a line beside a longer one gives the logits that it gives alone."""
    lengths = [max(1, n - 5) for n in line.lengths]
    tracks = (Track(t.ids[-n:], n) for t, n in zip(line.tracks, lengths, strict=True))
    short = Comparison(network, replace(line, tracks=tuple(tracks)))
    padded = cache(lambda: short.ours([line]))
    if not short.agrees(padded):
        return False
    # In half precision a small leak would hide in the rounding. But runs of one shape round
    # alike, so other tokens under the mask must change next to nothing.
    if short.classifies and network.anatomy.causal:
        return True  # It finds its last token by the padding's id.
    with Changes() as changes:
        changes.set(network, "padding", line.tracks[0].ids[0])
        return gap(short.ours([line]), padded()) <= min(network.behaviour.slack, 2e-3)


def _from_the_last_block(comparison: Comparison) -> Tensor:
    stack = comparison.network.anatomy.stacks[-1]
    keep = Keep(Point(stack.name, "resid_post", len(stack.layers) - 1))
    comparison.ours(program=Program([keep]))
    first = comparison.classifies and not comparison.network.anatomy.causal
    return comparison.network.read(keep.value[0, comparison.positions * (not first), 0])


def _looks_left(comparison: Comparison) -> bool:
    """Whether changing the later tokens leaves the stream before them exactly as it was."""
    network, (track,) = comparison.network, comparison.line.tracks
    seen, kept = list[Any](), len(track.ids) // 2 + 1
    changed = replace(track, ids=track.ids[:kept] + track.ids[: len(track.ids) - kept])
    rows = np.zeros(1, np.int64)
    with Changes() as changes:
        last = network.anatomy.layers[-1].module
        changes.after(last, lambda module, args, output: seen.append(first_tensor(output)))
        for own in (track, changed):
            network.forward([Line(0, (own,))], rows, Program(), (rows, rows))
    before, after = (tensor[:, :kept].float() for tensor in seen)
    # Routing to experts regroups rows, which moves the last bits.
    rounding = 32 * torch.finfo(network.hf.dtype).eps * before.abs().amax(-1, keepdim=True)
    rounding = rounding / 4 if network.hf.dtype.itemsize < 4 else rounding
    close = bool(((before - after).abs() <= rounding).all())
    return torch.equal(before, after) or (close and network.encoder.task == "decoder")
