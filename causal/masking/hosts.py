"""The two things that DiffMask can mask: a Hugging Face model, and any module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from causal.data.lines import Line
from causal.data.prompts import as_prompts
from causal.engine.budget import chunks, examples_of
from causal.engine.fingerprint import signature
from causal.engine.passes import passes
from causal.engine.removal import stand_in
from causal.errors import CausalError
from causal.hooks.edits import Set
from causal.hooks.manager import HookManager
from causal.hooks.plumbing import first_tensor
from causal.hooks.sites import Site, as_sites
from causal.hooks.whole import Keep, Whole
from causal.interrupts import guarded
from causal.metrics import require_distribution
from causal.model import Model
from causal.subjects import Labels


@dataclass
class Clean:
    """A batch's clean run.

    Attributes:
        states: At each depth, `[example, position, unit]`.
        real, free: `[example, position]`: where there is a token, and where it may be masked.
        rerun: From a depth and its new state to logits.
    """

    examples: list[int]
    states: list[Tensor]
    real: Tensor
    free: Tensor
    logits: Tensor
    rerun: Callable[[int, Tensor], Tensor]


@dataclass
class Data:
    """Examples on a host. `batches(examples, size)` gives functions that each make a clean run."""

    n: int
    batches: Callable[[Sequence[int], int], list[Callable[[], Clean]]]
    labels: Callable[[], xr.Dataset]
    info: dict[str, Any]


class ModelHost:
    """Depth 0 is the token embedding, and depth `l + 1` the stream after `l` blocks."""

    def __init__(self, model: Model, sites: Any) -> None:
        self.model, anatomy = model, model._network.anatomy
        if sites is not None:
            raise CausalError("sites= is for bare modules; a Model's layers are known. Drop it.")
        if len(anatomy.stacks) == 2:
            raise CausalError(
                "DiffMask follows one stream, and an encoder-decoder has two. Use attribute."
            )
        require_distribution(model.encoder, "DiffMask")
        depths = (Site("embed"), Site("resid_pre"), Site("resid_post", -1))
        self.points = [point for site in depths for point in anatomy.points(site)]
        self.layers = list(range(-1, len(self.points) - 1))

    def record(self) -> dict[str, Any]:
        hf = self.model.hf
        return {"model": hf.config.name_or_path or type(hf).__name__, "signature": signature(hf)}

    def start(self) -> Tensor | None:
        ids = torch.tensor([stand_in(self.model)], device=self.model._network.device)
        return self.model.hf.get_input_embeddings()(ids)[0].detach()

    @guarded
    def data(self, prompts: Any, mask: Any, memory: Any) -> Iterator[Data]:
        if mask is not None:
            raise CausalError("mask= is for bare modules; a Model's padding is known. Drop it.")
        prompts = as_prompts(prompts).replace(answer=None, foil=None)
        with passes(self.model, prompts, "kl", memory=memory) as runs:
            labels, network = Labels(self.model, prompts), runs.network

            @torch.no_grad()
            def clean(lines: Sequence[Line]) -> Clean:
                batch, kept = runs.batch(lines), [Keep(point) for point in self.points]
                logits, real = batch.logits(kept), batch.real()
                free = real.clone()
                for row, line in zip(free, lines, strict=True):
                    row[: line.lengths[0]] = torch.from_numpy(~labels.special[line.example])

                def rerun(depth: int, state: Tensor) -> Tensor:
                    swap = Whole(self.points[depth], lambda _: state[:, :, None])
                    return batch.logits(
                        [swap], around=lambda _: network.skipping(depth - 1), since=swap.point
                    )

                return Clean(
                    examples_of(lines), [k.value[:, :, 0] for k in kept], real, free, logits, rerun
                )

            def batches(examples: Sequence[int], size: int) -> list[Callable[[], Clean]]:
                lines = [runs.lines[example] for example in examples]
                tokens = min(runs.tokens, size * int(np.ceil(np.mean(labels.lengths))))
                return [partial(clean, own) for own in chunks(lines, tokens, network.may_pad)]

            yield Data(len(prompts), batches, labels.dataset, runs.info())


class ModuleHost:
    """Each site is a depth. Inputs are a tensor, or a tuple of them, with examples first."""

    def __init__(self, hooks: HookManager, sites: Any) -> None:
        if sites is None:
            raise CausalError(
                "Say which submodules' outputs to read: sites=[Site('module', path=...)]."
            )
        self.hooks, self.sites = hooks, as_sites(sites)
        self.layers = list(range(len(self.sites)))

    def record(self) -> dict[str, Any]:
        return {
            "model": type(self.hooks.module).__name__,
            "signature": signature(self.hooks.module),
        }

    def start(self) -> Tensor | None:
        return None

    @guarded
    def data(self, inputs: Any, mask: Any, memory: Any) -> Iterator[Data]:
        inputs = inputs if isinstance(inputs, tuple) else (inputs,)
        given = (*inputs, *([] if mask is None else [mask := torch.as_tensor(mask).bool()]))
        if not all(isinstance(own, Tensor) and len(own) == len(inputs[0]) for own in given):
            raise CausalError(
                "Give the module's inputs, and mask=, as tensors with one row per example."
            )

        def logits_of(output: Any) -> Tensor:
            logits = first_tensor(output)
            if logits is None or logits.ndim > 2:
                raise CausalError(
                    "The module must return logits as [example, class], or [example]."
                )
            logits = logits.reshape(len(logits), -1)
            return logits if logits.shape[1] > 1 else torch.nn.functional.pad(logits, (1, 0))

        @torch.no_grad()
        def clean(examples: list[int]) -> Clean:
            args = [own[examples] for own in inputs]
            run = self.hooks.run(*args, record=self.sites)
            states = run[self.sites]
            if any(state.ndim != 3 or state.shape[:2] != states[0].shape[:2] for state in states):
                raise CausalError(
                    "Each site must give [example, position, unit], over the same positions."
                )
            real = (
                torch.ones_like(states[0][..., 0]).bool()
                if mask is None
                else mask[examples].to(states[0].device)
            )

            def rerun(depth: int, state: Tensor) -> Tensor:
                return logits_of(self.hooks.run(*args, edits=Set(self.sites[depth], state)).output)

            return Clean(examples, states, real, real, logits_of(run.output), rerun)

        def batches(examples: Sequence[int], size: int) -> list[Callable[[], Clean]]:
            return [
                partial(clean, list(examples[i : i + size])) for i in range(0, len(examples), size)
            ]

        def labels() -> xr.Dataset:
            n, width = len(inputs[0]), clean([0]).real.shape[1]
            ids = next(
                (own for own in inputs if own.shape == (n, width)),
                torch.arange(width).expand(n, -1),
            )
            tokens, dims = ids.cpu().numpy().astype(str).astype(object), ("example", "position")
            variables = {
                "tokens": (dims, tokens), "text": (dims, " " + tokens),
                "special": (dims, np.zeros((n, width), bool)), "length": ("example", [width] * n),
                "target": ("example", np.full(n, "", object)),
            }  # fmt: skip
            return xr.Dataset(variables, {"example": np.arange(n), "position": np.arange(width)})

        with torch.inference_mode(False), torch.enable_grad():
            yield Data(len(inputs[0]), batches, labels, {"model": self.record()["model"]})
