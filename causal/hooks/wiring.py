"""Works out a model's anatomy from the values that flowed through one short forward pass.

Nothing here knows a family by name. A branch's output is whichever module output, added to the
stream, gives a tensor that a later module reads. That finds norms and multipliers on a branch,
post-norm blocks and parallel ones. A site whose wiring cannot be confirmed is left out, with
the reason.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from causal.errors import CausalError
from causal.hooks.anatomy import Anatomy, Layer, Point, Projection, Stack, Tap
from causal.hooks.probe import Call, Mixing, Trace, same, watch

_UNCONFIRMED = "no module's output could be confirmed as what the block adds to the stream"


def discover(model: nn.Module, inputs: dict[str, Any]) -> Anatomy:
    trace = watch(model, inputs)
    token_ids = [
        inputs[name].cpu() for name in ("input_ids", "decoder_input_ids") if name in inputs
    ]
    anatomy = Anatomy(type(model).__name__)
    anatomy.rotates = any("rotary" in path for path, _ in model.named_modules())
    found = _block_lists(model, trace)
    if len(found) != len(token_ids):
        raise CausalError(
            f"{anatomy.name} does not run {len(token_ids)} list(s) of separate blocks (found "
            f"{len(found)}), so it has no layers to name. causal.hooks.HookManager edits any "
            "module."
        )
    names = (None,) if len(found) == 1 else ("encoder", "decoder")
    for name, blocks, ids in zip(names, found, token_ids, strict=True):
        owner = [c for c in trace.calls if blocks[0].inside(c) and hasattr(c.module, "base_model")][
            -1
        ]
        reader = _StackReader(anatomy, trace, name, ids)
        layers = [reader.block(index, block) for index, block in enumerate(blocks)]
        reader.embedding(owner)
        reader.modules(owner)
        anatomy.stacks.append(Stack(name, owner.module, layers))
    return anatomy


def _block_lists(model: nn.Module, trace: Trace) -> list[list[Call]]:
    """Outermost lists of modules that each run once and hand a stream to the next."""
    once = {call.module: call for call in trace.calls if call.only_call}
    lists: list[list[Call]] = []
    for container in model.modules():
        if isinstance(container, nn.ModuleList) and len(container):
            calls = [once[child] for child in container if child in once]
            if len(calls) < len(container) or any(calls[0].inside(c) for k in lists for c in k):
                continue
            shapes = {getattr(t, "shape", ()) for c in calls for t in (c.input, c.output)}
            if len(shapes) == 1 and len(shapes.pop()) == 3:
                lists.append(calls)
    return sorted(lists, key=lambda calls: calls[0].start)


def _misfit(total: Tensor, terms: Sequence[Tensor]) -> float:
    """How far `total` is from the sum of `terms`, in units of rounding error."""
    parts = [term.flatten().double() for term in terms]
    size = sum(part.abs() for part in parts) + total.flatten().abs().double()
    error = (total.flatten().double() - sum(parts)).abs()
    kind = torch.finfo(total.dtype)
    return float((error / (size * max(kind.eps, 1e-7) + kind.tiny)).max())


@dataclass
class _Sum:
    """An addition to the stream: the branch's last module, and who first reads the result."""

    branch: Call
    scale: float
    total: Tensor
    reader: Call | None


class _StackReader:
    def __init__(self, anatomy: Anatomy, trace: Trace, name: str | None, ids: Tensor) -> None:
        self.anatomy, self.trace, self.name, self.ids = anatomy, trace, name, ids

    def embedding(self, owner: Call) -> None:
        point = Point(self.name, "embed", None)
        self.anatomy.missing[point] = "no embedding table reads its token ids"
        for call in self.trace.calls:
            table = isinstance(call.module, nn.Embedding)
            if table and call.inside(owner) and same(call.input, self.ids):
                assert call.output is not None
                within = None if call.only_call else owner.module
                width = call.output.shape[-1]
                self.anatomy.taps[point] = Tap(
                    call.module, "output", call.end, width, within=within
                )
                return

    def modules(self, owner: Call) -> None:
        for call in self.trace.calls:
            shape: Any = () if call.output is None else call.output.shape
            if call.only_call and call.inside(owner) and self._per_token(call.output):
                tap = Tap(call.module, "output", call.end, shape[-1])
                self.anatomy.taps[Point(self.name, "module", call.path)] = tap

    def _per_token(self, tensor: Tensor | None) -> bool:
        if tensor is None or not tensor.is_floating_point():
            return False
        return tensor.shape[:-1] in (self.ids.shape, (self.ids.numel(),))

    def block(self, index: int, block: Call) -> Layer:
        assert block.input is not None
        self.index, self.call, self.width = index, block, block.input.shape[-1]
        self.inner = [call for call in self.trace.calls if call.inside(block)]
        linears = [call for call in self.inner if call.linear and call.only_call]
        linears = [call for call in linears if not any(map(call.inside, linears))]
        layer = Layer(block.module, block.start, block.end, block.tuple_length)
        layer.projections = [self._projection(call) for call in linears]
        self._tap("resid_pre", Tap(block.module, "input", block.start, self.width))
        self._tap("resid_post", Tap(block.module, "output", block.end, self.width))
        mixings = [m for m in self.trace.mixings if block.start < m.time < block.end]
        if len(mixings) == 1 and mixings[0].shapes:
            layer.attention, layer.attention_time = mixings[0].module, mixings[0].time
        stacks = (self.name, "cross") if self.name == "decoder" else (self.name,)
        for stack, kind in itertools.product(stacks, ("q", "k", "v", "pattern", "head")):
            self._lack(kind, "no attention weights are computed in the open in this block", stack)
        for stack, kind in itertools.product(stacks, ("attn_out", "resid_mid")):
            self._lack(kind, _UNCONFIRMED, stack)
        self._lack("mlp_out", _UNCONFIRMED)
        self._lack("neuron", "its MLP has no single down projection, as in a mixture of experts")
        outs = [next((c for c in linears if c.start > m.time), None) for m in mixings]
        if len(mixings) == len(stacks) and all(outs):
            projections = [out for out in outs if out is not None]
            for stack, mixing, out in zip(stacks, mixings, projections, strict=True):
                self._attention(stack, mixing, out)
            self._neurons(linears, projections[-1])
            self._stream(layer, stacks, projections)
        return layer

    def _tap(self, kind: str, tap: Tap, stack: str | None = None) -> None:
        self.anatomy.taps[Point(stack or self.name, kind, self.index)] = tap

    def _lack(self, kind: str, reason: str, stack: str | None = None) -> None:
        self.anatomy.missing[Point(stack or self.name, kind, self.index)] = reason

    def _projection(self, linear: Call) -> Projection:
        after = next((call for call in self.inner if call.start > linear.end), None)
        follows = after and after.only_call and same(after.input, linear.output)
        bare = after and not list(after.module.parameters())
        activation = after.module if after and follows and bare else None
        return Projection(linear.module, linear.end, not self._per_token(linear.input), activation)

    def _attention(self, stack: str | None, mixing: Mixing, out: Call) -> None:
        for offset, kind in enumerate("qkv"):
            if shape := mixing.shapes.get(kind):
                tap = Tap(mixing.module, "attention", mixing.time - 3 + offset, shape[3], shape[1])
                self._tap(kind, tap, stack)
            else:
                self._lack(kind, "this family does not use transformers' AttentionInterface", stack)
        side: Any = "attention" if mixing.shapes else "softmax"
        self._tap("pattern", Tap(mixing.module, side, mixing.time, 0, mixing.heads), stack)
        if out.input is not None and out.input.shape[-1] % mixing.heads == 0:
            width = out.input.shape[-1] // mixing.heads
            self._tap("head", Tap(out.module, "input", out.start, width, mixing.heads), stack)

    def _neurons(self, linears: list[Call], attention_out: Call) -> None:
        down = linears[-1]
        routed = any("expert" in name.lower() for name, _ in self.call.module.named_modules())
        if down is not attention_out and not routed and self._per_token(down.input):
            assert down.input is not None
            self._tap("neuron", Tap(down.module, "input", down.start, down.input.shape[-1]))

    def _wide(self, tensor: Tensor | None) -> bool:
        return tensor is not None and self._per_token(tensor) and tensor.shape[-1] == self.width

    def _outputs(self, since: int) -> list[Call]:
        """Candidates for a branch's end, latest first: the last one is what the block adds."""
        calls = (c for c in self.inner if c.only_call and c.end >= since and self._wide(c.output))
        return sorted(calls, key=lambda call: -call.end)

    def _find_sum(self, stream: Tensor, since: int) -> _Sum | None:
        readers: list[Call | None] = [
            c for c in self.inner if c.start > since and self._wide(c.input)
        ]
        for reader in [*readers, None]:
            total = self.call.output if reader is None else reader.input
            assert total is not None
            added = total.flatten().double() - stream.flatten().double()
            fits: list[tuple[float, int, _Sum]] = []
            for call in self._outputs(since):
                if (reader is not None and call.end > reader.start) or same(call.output, total):
                    continue
                assert call.output is not None
                branch = call.output.flatten().double()
                fitted = float(added @ branch / (branch @ branch).clamp_min(1e-300))
                # Rounding lets a fitted multiplier win narrowly, so it must win clearly.
                for scale, handicap in ((1.0, 0.0), (fitted, 1.0)):
                    misfit = _misfit(total, (stream, scale * branch)) + handicap
                    if abs(scale) > 1e-3 and not same(total, stream) or not branch.any():
                        fits.append((misfit, len(fits), _Sum(call, scale, total, reader)))
            if fits and min(fits)[0] < 3:
                return min(fits)[2]
        return None

    def _branch(self, kind: str, found: _Sum, stack: str | None = None) -> None:
        call = found.branch
        self._tap(kind, Tap(call.module, "output", call.end, self.width, scale=found.scale), stack)

    def _stream(self, layer: Layer, stacks: Sequence[str | None], outs: list[Call]) -> None:
        assert self.call.input is not None
        found = self._find_sum(self.call.input, outs[0].end)
        if found is None or found.reader is None:
            self._parallel(layer, outs[0])
            return
        layer.additive = True
        for index, stack in enumerate(stacks):
            reader = found.reader
            if reader is None:
                return
            self._branch("attn_out", found, stack)
            since = outs[index + 1].end if index + 1 < len(outs) else reader.start
            following = self._find_sum(found.total, since)
            middle = Tap(reader.module, "shared", reader.start, self.width)
            if following is None and self._wide(reader.output):
                assert reader.output is not None
                layer.additive = False
                following = self._find_sum(reader.output, max(since, reader.end + 1))
                middle = Tap(reader.module, "output", reader.end, self.width)
            if following is None:
                layer.additive = False
                return
            if reader.only_call:
                self._tap("resid_mid", middle, stack)
            found = following
        self._branch("mlp_out", found)
        layer.additive &= same(found.total, self.call.output)

    def _parallel(self, layer: Layer, out: Call) -> None:
        assert self.call.input is not None and self.call.output is not None
        attention = next((c for c in self._outputs(out.end) if same(c.output, out.output)), None)
        for mlp in self._outputs(0) if attention else ():
            assert attention is not None and attention.output is not None and mlp.output is not None
            if _misfit(self.call.output, (self.call.input, attention.output, mlp.output)) < 3:
                self._branch("attn_out", _Sum(attention, 1.0, self.call.output, None))
                self._branch("mlp_out", _Sum(mlp, 1.0, self.call.output, None))
                self._lack("resid_mid", "attention and the MLP run in parallel on resid_pre")
                layer.parallel = layer.additive = True
                return
