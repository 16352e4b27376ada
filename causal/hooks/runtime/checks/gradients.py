"""Confirms that a model's gradients are those of its forward pass, before the first is taken.

A quantised layer or a kernel may pass no gradient, or a wrong one. The skip path hides that: the
backward pass still works, and whatever feeds the cut branch scores 0. So each part of the model is
isolated, and its gradient is compared with a finite difference.

- The model is cut around every block and after every branch. Each cut hands on its usual tensor
  plus a step, so every part runs alone. At any depth, the work is that of three forward passes and
  one backward pass.
- Each linear layer that is not torch's own is also tried alone, since one projection may carry too
  small a share of its branch's gradient to show there.

`compare` makes a `Trial`, which holds both measures of one part's change over one step. A
`random_step` is a share of each token's norm, and `moved` adds it to a tensor. A *round* has a
trial of every part at one size of step. A *branch* is a block's attention or MLP, and a *stack* is
a list of blocks, such as an encoder. To *widen* is to compute in float32 with half-precision
weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from causal.data.sequences import TokenSequence
from causal.hooks.architecture.config import PROBE_LENGTH
from causal.hooks.architecture.hook_points import HookPoint, Layer
from causal.hooks.interventions.actions import Program
from causal.hooks.interventions.batch_actions import Transform
from causal.hooks.lowlevel.changes import Changes, patched_forward
from causal.hooks.lowlevel.finite_differences import Trial, compare, first_fault, moved, random_step
from causal.hooks.lowlevel.float32 import HALVES, in_float32, is_widening, keeping_weights_narrow
from causal.hooks.lowlevel.tensors import first_tensor, is_plainly_linear, swap_first
from causal.hooks.runtime.forward import ForwardRunner
from causal.support.errors import CausalError, attempt
from causal.support.ranks import agreed, attempt_together

# A part that is in doubt is tried again, in another round. These are the rounds' steps, as shares
# of a token's norm. Large ones get past the rounding of inputs.
_STEPS_IN_FLOAT32 = (2**-12, 2**-10, 2**-4, 2**-3)
_STEPS_IN_HALF = (2**-4, 2**-5, 2**-3, 2**-4)
_STEPS_OF_A_LINEAR_LAYER = (2**-2, 2**-3)


def confirm_gradients(hooked: ForwardRunner) -> None:
    """Refuses a model whose gradients are wrong in the precision that it now computes in.

    Call it inside `hooked.borrowed()`. The answer is kept until the model or its weights change.
    """
    autocast = torch.is_autocast_enabled(hooked.device.type)
    key = ("gradients", is_widening(), autocast)
    # `verified` keeps each check's answer: here a description of the fault, or `None`.
    if key not in hooked.verified:
        steps = _STEPS_IN_HALF if autocast or hooked.dtype in HALVES else _STEPS_IN_FLOAT32
        # To save memory, autograd keeps no float32 copies of widened weights.
        with _without_user_hooks(hooked), torch.enable_grad(), keeping_weights_narrow():
            model = _CutModel(hooked)
            rounds = (model.trials(size, shift=11 * number) for number, size in enumerate(steps))
            hooked.verified[key] = _faulty_linear_layer(hooked) or _fault_in(rounds, "its blocks")
    if fault := hooked.verified[key]:
        raise CausalError(
            f"{hooked.arch.name} has no true gradients: {fault}. Use a method that takes no "
            "gradient, such as patch or ablate. If the model is quantised or has custom kernels, "
            "you can also load it without them."
        )


@contextmanager
def _without_user_hooks(hooked: ForwardRunner) -> Iterator[None]:
    """Is `hooked.unhooked()` in the current precision, and without backward hooks too.

    A user's hook that changes a gradient is meant to, so it must not count as a fault.
    """
    precision = in_float32(hooked.hf) if is_widening() else nullcontext()
    with hooked.unhooked(), precision, Changes() as changes:
        for table in ("_backward_hooks", "_backward_pre_hooks"):
            for module in hooked.hf.modules():
                if getattr(module, table):
                    changes.set(module, table, {})
            if getattr(nn.modules.module, f"_global{table}"):
                changes.set(nn.modules.module, f"_global{table}", {})
        yield


def _faulty_linear_layer(hooked: ForwardRunner) -> str | None:
    """Describes the first unusual linear layer whose gradient is wrong, if there is one."""
    generator = torch.Generator().manual_seed(0)
    for path, module in _unusual_linear_layers(hooked):
        part = f"{path} ({_format_of(module)})"
        trials = (
            _try_linear_layer(hooked, module, part, size, generator)
            for size in _STEPS_OF_A_LINEAR_LAYER
        )
        if fault := _fault_in(trials, part):
            return fault
    return None


def _unusual_linear_layers(hooked: ForwardRunner) -> Iterator[tuple[str, nn.Module]]:
    """Yields the linear layers to try alone, which are those that do not run torch's own code.

    All the blocks' projections are tried. Of the others, which may be thousands of experts, one of
    each format is enough.
    """
    projections = {
        projection.module for layer in hooked.arch.layers for projection in layer.projections
    }
    formats = set[str]()
    for path, module in hooked.hf.named_modules():
        if not isinstance(getattr(module, "in_features", None), int):
            continue
        # An ordinary weight and an unchanged `forward` mean torch's own code.
        if is_plainly_linear(module):
            continue
        if module in projections or _format_of(module) not in formats:
            formats.add(_format_of(module))
            yield path, module


def _format_of(module: nn.Module) -> str:
    """Describes a layer's class, its weight's class, and whether its code was replaced."""
    words = type(module).__name__
    weight = module._parameters.get("weight")
    if weight is not None and type(weight) is not nn.Parameter:
        words += f" with a {type(weight).__name__} weight"
    if patched_forward(module) is not None:
        words += ", whose forward was replaced"
    return words


def _try_linear_layer(
    hooked: ForwardRunner, module: Any, part: str, size: float, generator: torch.Generator
) -> dict[str, Trial]:
    """Compares a layer's gradient with a finite difference, on random rows.

    Returns the trial under the name `part`, or nothing if the layer does not run on rows alone.
    """
    tensors = itertools.chain(module.parameters(), module.buffers())
    device = next((tensor.device for tensor in tensors if not tensor.is_meta), hooked.device)
    rows = torch.randn(4, module.in_features, generator=generator, device="cpu")
    rows = rows.to(hooked.dtype).to(device).requires_grad_()
    step = random_step(rows, size, generator)
    output = attempt(lambda: module(torch.stack([moved(rows, -step), rows, moved(rows, step)])))
    if not isinstance(output, Tensor) or output.shape[:-1] != (3, len(rows)):
        return {}
    below, middle, above = output
    return {part: compare(below, middle, above, [rows], [step])}


def _fault_in(rounds: Iterator[dict[str, Trial]], part: str) -> str | None:
    """Describes the first wrong gradient in the rounds, or the error that they raise, if any."""
    # `first_fault` names a part that disagrees in two rounds before it agrees in one. The rounds
    # run lazily, so their errors arise here, and `attempt_together` returns them.
    fault = attempt_together(lambda: agreed(first_fault(rounds)))
    if isinstance(fault, CausalError):
        raise fault
    if isinstance(fault, Exception):
        return f"differentiating {part} raises {type(fault).__name__} ({fault!s:.200})"
    return fault


def _cuts_in(stack: str | None, index: int, layer: Layer) -> Iterator[tuple[HookPoint, str]]:
    """Yields each point at which a block may be cut, with a name for the part that ends there."""
    # A mixer is a branch that moves information between tokens. Each is listed under the stack of
    # its hook points, which for cross-attention is "cross".
    mixers = {stack: "attention" if layer.attends else "token-mixing"}
    if stack == "decoder":
        mixers["cross"] = "cross-attention"
    for mixer_stack, mixer in mixers.items():
        for kind, projection in (("q", "query"), ("k", "key"), ("v", "value")):
            part = f"the {projection} projection in the {mixer} branch"
            yield HookPoint(mixer_stack, kind, index), part
        yield HookPoint(mixer_stack, "attn_out", index), f"the {mixer} branch"
    yield HookPoint(stack, "mlp_out", index), "the MLP branch"


class _CutModel:
    """The model, cut at its embeddings, at both ends of each block, and inside each block.

    A cut is named for the part of the model that ends there, in the words of the error message.

    Attributes:
        blocks: The name of each block.
        points: The name of the cut at each hook point.
    """

    def __init__(self, hooked: ForwardRunner) -> None:
        self.hooked = hooked
        self.generator = torch.Generator().manual_seed(0)
        self.blocks: dict[nn.Module, str] = {}
        self.points: dict[HookPoint, str] = {}
        locations = hooked.arch.locations
        for stack in hooked.arch.stacks:
            suffix = f" of the {stack.name}" if stack.name else ""
            embedding = HookPoint(stack.name, "embed", None)
            # `within` is set if the embedding module runs several times, as when an encoder and a
            # decoder share it. It then has no one output to cut at.
            if embedding in locations and locations[embedding].within is None:
                self.points[embedding] = f"the embedding{suffix}"
            for index, layer in enumerate(stack.layers):
                if not layer.runs:  # A block that attends to an image does not run on text alone.
                    continue
                block_name = f"layer {index}{suffix}"
                self.blocks[layer.module] = block_name
                for point, part in _cuts_in(stack.name, index, layer):
                    if point in locations:
                        self.points[point] = f"{part} of {block_name}"

    def trials(self, size: float, shift: int) -> dict[str, Trial]:
        """Makes one round: compares each part's gradient with its change over a step of `size`.

        Each `shift` gives other tokens, so that an awkward one spoils only one round.
        """
        seq = self.hooked.probe_sequence(PROBE_LENGTH, shift)
        inputs: dict[str, Tensor] = {}
        steps: dict[str, Tensor] = {}

        def start_new_graph(name: str, values: Tensor) -> Tensor:
            inputs[name] = values.detach().clone().requires_grad_()
            steps[name] = random_step(values, size, self.generator)
            return inputs[name].clone()

        outputs = self._run(seq, start_new_graph)
        with torch.no_grad():
            below = self._run(seq, lambda name, _: moved(inputs[name], -steps[name]))
            above = self._run(seq, lambda name, _: moved(inputs[name], steps[name]))
        return {
            name: compare(below[name], output, above[name], [*inputs.values()], [*steps.values()])
            for name, output in outputs.items()
        }

    def _run(
        self, seq: TokenSequence, replacement: Callable[[str, Tensor], Tensor]
    ) -> dict[str, Tensor]:
        """Runs the model, and returns what arrives at each cut, and the logits.

        After a cut, the pass goes on with `replacement(name of the cut, what arrived)`.
        """
        hooked = self.hooked
        outputs: dict[str, Tensor] = {}

        def cut(name: str, values: Tensor | None) -> Tensor:
            assert values is not None
            outputs[name] = values.clone().flatten(min(2, values.ndim - 1))  # Heads side by side.
            return replacement(name, values)

        def before_block(block: nn.Module, args: object, kwargs: object) -> object:
            name = f"what leads into {self.blocks[block]}"
            return swap_first((args, kwargs), cut(name, first_tensor((args, kwargs))))

        def after_block(block: nn.Module, args: object, output: object) -> object:
            return swap_first(output, cut(self.blocks[block], first_tensor(output)))

        @contextmanager
        def cutting_blocks(_: object) -> Iterator[None]:
            with Changes() as changes:
                for block in self.blocks:
                    changes.before(block, before_block)
                    changes.after(block, after_block)
                yield

        # A `Transform` is a hook that replaces the tensor at its point by a function of it.
        program = Program(
            Transform(point, partial(cut, name)) for point, name in self.points.items()
        )
        # The batch is the one sequence, and only its first position's logits are read, for a few
        # tokens if the model allows that (`narrows`). So `first` is the sequence's index, and then
        # the read's row and position. `around` is entered once the program's hooks are on.
        first = np.zeros(1, np.int64)
        tokens = np.arange(min(16, hooked.encoder.vocabulary)) if hooked.narrows else None
        outputs["the layers after its last block"] = hooked.forward(
            [seq], first, program, (first, first), outputs=tokens, around=cutting_blocks
        )
        return outputs
