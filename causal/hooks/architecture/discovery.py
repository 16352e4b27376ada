"""Works out a model's architecture from the values that flowed through one short forward pass.

Nothing here knows a family by name. A branch's output is whichever module output, added to the
stream, gives a tensor that a later module reads. That finds norms and multipliers on a branch,
post-norm blocks and parallel ones. The heads are the input of whichever linear layer falls silent
just where heads are silenced. A site with no such evidence is left out, with the reason, and
`runtime/site_checks.py` tests the rest by editing them.
"""

from __future__ import annotations

import itertools
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from causal.errors import CausalError
from causal.hooks.architecture.aliases import misnamed
from causal.hooks.architecture.forward_trace import (
    AttentionUse,
    ModuleCall,
    Trace,
    same,
    trace_forward,
    unsilenced,
)
from causal.hooks.architecture.hook_points import (
    Architecture,
    HookPoint,
    Layer,
    Location,
    Projection,
    Stack,
)

_UNCONFIRMED = "no module's output could be confirmed as what the block adds to the stream"


def discover(model: nn.Module, inputs: dict[str, Any]) -> Architecture:
    trace, silenced = trace_forward(model, inputs), trace_forward(model, inputs, silence=True)
    token_ids = [
        inputs[name].cpu() for name in ("input_ids", "decoder_input_ids") if name in inputs
    ]
    arch = Architecture(type(model).__name__)
    arch.selects_keys = trace.selects
    found = _block_lists(model, trace)
    if len(found) != len(token_ids):
        raise CausalError(
            f"{arch.name} does not run {len(token_ids)} list(s) of separate blocks (found "
            f"{len(found)}), so it has no layers to name. causal.hooks.HookManager edits any "
            "module."
        )
    names = (None,) if len(found) == 1 else ("encoder", "decoder")
    for name, blocks, ids in zip(names, found, token_ids, strict=True):
        owner = _owner(trace, blocks[0], ids)
        reader = _StackReader(arch, trace, silenced, name, ids)
        layers = [reader.block(index, block) for index, block in enumerate(blocks)]
        reader.handovers(blocks, layers)
        reader.embedding(owner)
        reader.modules(owner)
        arch.stacks.append(Stack(name, owner.module, layers))
    arch.misnamed = dict(misnamed(arch, trace))
    return arch


def _owner(trace: Trace, block: ModuleCall, ids: Tensor) -> ModuleCall:
    """The innermost model around the blocks that is given the token ids, not their embeddings."""
    around = [c for c in trace.calls if block.inside(c) and hasattr(c.module, "base_model")]
    tables = [c for c in trace.calls if isinstance(c.module, nn.Embedding) and same(c.input, ids)]
    return ([call for call in around if any(table.inside(call) for table in tables)] or around)[-1]


def _block_lists(model: nn.Module, trace: Trace) -> list[list[ModuleCall]]:
    """Outermost lists of modules that each run once and hand a stream to the next."""
    once = {call.module: call for call in trace.calls if call.only_call}
    lists: list[list[ModuleCall]] = []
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

    branch: ModuleCall
    scale: float
    total: Tensor
    reader: ModuleCall | None


class _StackReader:
    def __init__(
        self, arch: Architecture, trace: Trace, silenced: Trace, name: str | None, ids: Tensor
    ) -> None:
        self.arch, self.trace, self.name, self.ids = arch, trace, name, ids
        self.silenced = {call.module: call.input for call in silenced.calls}
        self.weighted = {use.module for use in silenced.attention_uses if use.weighted}

    def handovers(self, blocks: list[ModuleCall], layers: list[Layer]) -> None:
        """What goes from block to block, besides the stream."""
        for index, (block, layer) in enumerate(zip(blocks, layers, strict=True)):
            later = [arg for call in blocks[index + 1 :] for arg in call.given]
            passed = [
                value for value in block.returned[1:] if any(value is other for other in later)
            ]
            # A tensor that the block was given itself, such as a position bias, is not its work.
            made = [
                t for t in passed if isinstance(t, Tensor) and all(t is not g for g in block.given)
            ]
            layer.fills_table = any(
                isinstance(arg, MutableMapping | list) and arg for arg in block.given
            )
            layer.shares_state = layer.fills_table or bool(made)
            following = blocks[index + 1].input if later else block.output
            layer.additive &= same(block.output, following)
            if any(value.shape == block.returned[0].shape for value in made):
                for kind, at in itertools.product(("resid_pre", "resid_post"), range(len(blocks))):
                    self.arch.refuse(
                        HookPoint(self.name, kind, at), "its blocks pass on two streams"
                    )

    def embedding(self, owner: ModuleCall) -> None:
        point = HookPoint(self.name, "embed", None)
        self.arch.missing[point] = "no embedding table reads its token ids"
        for call in self.trace.calls:
            table = isinstance(call.module, nn.Embedding)
            if table and call.inside(owner) and same(call.input, self.ids):
                assert call.output is not None
                within = None if call.only_call else owner.module
                width = call.output.shape[-1]
                self.arch.locations[point] = Location(
                    call.module, "output", call.end, width, within=within
                )
                return

    def modules(self, owner: ModuleCall) -> None:
        for call in self.trace.calls:
            shape: Any = () if call.output is None else call.output.shape
            if call.only_call and call.inside(owner) and self._row_per_token(call.output):
                location = Location(call.module, "output", call.end, shape[-1])
                self.arch.locations[HookPoint(self.name, "module", call.path)] = location

    def _row_per_token(self, tensor: Tensor | None) -> bool:
        if tensor is None or not tensor.is_floating_point():
            return False
        return tensor.shape[:-1] in (self.ids.shape, (self.ids.numel(),))

    def block(self, index: int, block: ModuleCall) -> Layer:
        assert block.input is not None
        self.index, self.call, self.width = index, block, block.input.shape[-1]
        self.inner = [call for call in self.trace.calls if call.inside(block)]
        linears = [call for call in self.inner if call.linear and call.only_call]
        linears = [call for call in linears if not any(map(call.inside, linears))]
        layer = Layer(block.module, block.start, block.end, block.tuple_length)
        layer.projections = [self._projection(call) for call in linears]
        self._found("resid_pre", Location(block.module, "input", block.start, self.width))
        self._found("resid_post", Location(block.module, "output", block.end, self.width))
        layer.attends = any(call.attends for call in self.inner)
        attention_uses = [m for m in self.trace.attention_uses if block.start < m.time < block.end]
        attention_uses = [use for use in attention_uses if use.queries == self.ids.shape[1]]
        if len(attention_uses) == 1 and attention_uses[0].tensors:
            layer.attention, layer.attention_time = attention_uses[0].module, attention_uses[0].time
        stacks = (self.name, "cross") if self.name == "decoder" else (self.name,)
        closed = "no attention weights are computed in the open in this block"
        if len(attention_uses) > len(stacks):
            closed = "this block computes attention more than once"
        for stack, kind in itertools.product(stacks, ("q", "k", "v", "pattern", "head")):
            self._missing(kind, closed, stack)
        for stack, kind in itertools.product(stacks, ("attn_out", "resid_mid")):
            self._missing(kind, _UNCONFIRMED, stack)
        self._missing("mlp_out", _UNCONFIRMED)
        self._missing(
            "neuron", "no MLP follows attention that is computed in the open in this block"
        )
        if len(attention_uses) == len(stacks):
            outs = [
                self._attention(*pair, linears) for pair in zip(stacks, attention_uses, strict=True)
            ]
            if len(projections := [out for out in outs if out is not None]) == len(stacks):
                self._stream(layer, stacks, projections)
                self._neurons(layer, linears, projections[-1])
        return layer

    def _found(self, kind: str, location: Location, stack: str | None = None) -> None:
        """This block has that kind of site, there."""
        self.arch.locations[HookPoint(stack or self.name, kind, self.index)] = location

    def _missing(self, kind: str, reason: str, stack: str | None = None) -> None:
        self.arch.missing[HookPoint(stack or self.name, kind, self.index)] = reason

    def _projection(self, linear: ModuleCall) -> Projection:
        after = next((call for call in self.inner if call.start > linear.end), None)
        follows = after and after.only_call and same(after.input, linear.output)
        bare = after and not list(after.module.parameters())
        activation = after.module if after and follows and bare else None
        return Projection(
            linear.module, linear.end, not self._row_per_token(linear.input), activation
        )

    def _attention(
        self, stack: str | None, use: AttentionUse, linears: list[ModuleCall]
    ) -> ModuleCall | None:
        """Returns the first linear layer that the heads can feed."""
        later = [call for call in linears if call.start > use.time]
        out = next((call for call in later if self._reads_heads(call, use)), None)
        if out is not None and out.input is not None:
            width = out.input.shape[-1] // use.heads
            self._found("head", Location(out.module, "input", out.start, width, use.heads), stack)
        else:
            self._missing("head", "no linear layer reads the heads' outputs side by side", stack)
        keys = use.tensors.get("k")
        only_tokens = keys is None or stack == "cross" or keys.shape[2] == use.queries
        for offset, kind in enumerate("qkv"):
            if (tensor := use.tensors.get(kind)) is None:
                self._missing(kind, "its attention does not go through AttentionInterface", stack)
            elif kind == "q" or only_tokens:
                time, (_, heads, _, width) = use.time - 3 + offset, tensor.shape
                self._found(kind, Location(use.module, "attention", time, width, heads), stack)
            else:
                self._missing(kind, "its keys are not one for each token", stack)
        if only_tokens and (use.module in self.weighted if use.tensors else out is not None):
            side: Any = "attention" if use.tensors else "softmax"
            self._found("pattern", Location(use.module, side, use.time, 0, use.heads), stack)
        else:
            self._missing(
                "pattern", "no softmax could be confirmed as the weights on tokens", stack
            )
        return out or next(iter(later), None)

    def _reads_heads(self, call: ModuleCall, use: AttentionUse) -> bool:
        silenced = self.silenced.get(call.module)
        if not self._row_per_token(call.input) or call.input is None or silenced is None:
            return False
        if call.input.shape[-1] % use.heads or silenced.shape != call.input.shape:
            return False
        clean, heard = (
            tensor.reshape(use.queries, use.heads, -1).any(-1) for tensor in (call.input, silenced)
        )
        # A head that has been pruned to zero is silent either way.
        expected = unsilenced(use.queries, use.heads) & clean.any(0)
        return not (heard & ~expected).any() and bool((heard.any(0) == expected.any(0)).all())

    def _neurons(self, layer: Layer, linears: list[ModuleCall], attention_out: ModuleCall) -> None:
        if any("expert" in name.lower() for name, _ in self.call.module.named_modules()):
            self._missing(
                "neuron", "its MLP has no single down projection, as in a mixture of experts"
            )
            return
        self._missing("neuron", "no linear layer could be confirmed as the MLP's down projection")
        end = self.arch.locations.get(HookPoint(self.name, "mlp_out", self.index))
        inside = [c for c in linears if attention_out.end < c.start < (end.time if end else c.end)]
        if len(inside) < 2 and not layer.parallel or not inside:
            return
        down = inside[-1]
        if not self._wide(down.output) or not self._row_per_token(down.input) or down.input is None:
            return
        if end is None:
            holders = [c for c in self.inner if down.inside(c) and not attention_out.inside(c)]
            if not holders or not holders[0].only_call or not self._wide(holders[0].output):
                return
            layer.mlp = Location(holders[0].module, "output", holders[0].end, self.width)
        self._found("neuron", Location(down.module, "input", down.start, down.input.shape[-1]))

    def _wide(self, tensor: Tensor | None) -> bool:
        return tensor is not None and self._row_per_token(tensor) and tensor.shape[-1] == self.width

    def _outputs(self, since: int) -> list[ModuleCall]:
        """Candidates for a branch's end, latest first: the last one is what the block adds."""
        calls = (c for c in self.inner if c.only_call and c.end >= since and self._wide(c.output))
        return sorted(calls, key=lambda call: -call.end)

    def _find_sum(self, stream: Tensor, since: int) -> _Sum | None:
        readers: list[ModuleCall | None] = [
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
        self._found(
            kind, Location(call.module, "output", call.end, self.width, scale=found.scale), stack
        )

    def _stream(self, layer: Layer, stacks: Sequence[str | None], outs: list[ModuleCall]) -> None:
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
            middle = Location(reader.module, "shared", reader.start, self.width)
            if following is None and self._wide(reader.output):
                assert reader.output is not None
                layer.additive = False
                following = self._find_sum(reader.output, max(since, reader.end + 1))
                middle = Location(reader.module, "output", reader.end, self.width)
            if following is None:
                layer.additive = False
                return
            if reader.only_call:
                self._found("resid_mid", middle, stack)
            found = following
        self._branch("mlp_out", found)
        layer.additive &= same(found.total, self.call.output)

    def _parallel(self, layer: Layer, out: ModuleCall) -> None:
        assert self.call.input is not None and self.call.output is not None
        attention = next((c for c in self._outputs(out.end) if same(c.output, out.output)), None)
        for mlp in self._outputs(0) if attention else ():
            assert attention is not None and attention.output is not None and mlp.output is not None
            if _misfit(self.call.output, (self.call.input, attention.output, mlp.output)) < 3:
                self._branch("attn_out", _Sum(attention, 1.0, self.call.output, None))
                self._branch("mlp_out", _Sum(mlp, 1.0, self.call.output, None))
                self._missing("resid_mid", "attention and the MLP run in parallel on resid_pre")
                layer.parallel = layer.additive = True
                return
