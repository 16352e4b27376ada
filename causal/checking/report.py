"""The whole check of a model, as Markdown that can be pasted into a bug report.

Each check gives one row of a table, as a dict from column to value. A check that the library
refuses or that crashes still gives a row, with the reason, so the other checks always run.

A *site* is a kind of activation, such as the MLPs' outputs, in some layers. The *loop* is what a
user would write with plain torch hooks to get the same numbers.

`Sweep`, `Gradient`, `EdgeCircuit` and `Sampling` each pair one call of the library with its loop,
and `run_trial` times the two and judges their difference. `compare_engines` runs one sweep on both
the fast and the plain engine. A *stack* is the encoder or the decoder of a model that has both.
"""

from __future__ import annotations

import importlib.metadata
import platform
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import pandas as pd
import torch

from causal.checking.comparisons import (
    LENGTH,
    PAIRS,
    EdgeCircuit,
    Gradient,
    Probe,
    Sampling,
    Sweep,
    evenly_spaced,
)
from causal.checking.engines import compare_engines
from causal.checking.plain_hooks import PlainHooks
from causal.checking.trials import run_trial, timed
from causal.hooks.sites import Site
from causal.model import Model
from causal.support.errors import CausalError, CausalWarning

# A sweep takes as many layers as a hand-written loop would get through in this time.
_SWEEP_SECONDS = 120
_CHECK_COLUMNS = [
    "check", "verdict", "largest value", "our error", "allowed", "noise floor", "loop's error",
    "our seconds", "loop's seconds", "speed-up", "reason",
]  # fmt: skip
_SITE_COLUMNS = [
    "site", "layers", "verdict", "runner", "largest effect", "engines' difference", "reason",
]  # fmt: skip
_FAULTS = ("WRONG", "CRASHED")
_LEGEND = (
    f"Each check runs {PAIRS} prompts of {LENGTH} random tokens. Errors are the largest "
    "differences from plain hooks in float32. The loop is those hooks on the model as it is loaded."
)


@dataclass(frozen=True, repr=False)
class Report:
    """What `causal check` found. Printing it gives Markdown.

    Attributes:
        about: The model, the hardware and the versions.
        checks: A row for each comparison with plain hooks.
        sites: A row for each kind of site, with the layers that have it.
    """

    about: list[str]
    checks: pd.DataFrame
    sites: pd.DataFrame

    @property
    def passed(self) -> bool:
        """Whether nothing was wrong and nothing crashed. A refusal is neither."""
        return not any(table["verdict"].isin(_FAULTS).any() for table in (self.checks, self.sites))

    def __repr__(self) -> str:
        notes = [*_notes(self.checks, "check"), *_notes(self.sites, "site")]
        ending = "No check failed." if self.passed else "A check failed. Please report this table."
        parts = [
            "\n".join(f"- {line}" for line in self.about),
            _markdown(self.checks.drop(columns="reason")),
            _LEGEND,
            _markdown(self.sites.drop(columns="reason")),
            "\n".join(notes),
            ending,
        ]
        return "\n\n".join(part for part in parts if part)


def check_model(model: Model) -> Report:
    """Compares a sweep, a gradient, a circuit and sampling with plain hooks, and times them."""
    if model._hooked.ranks is not None:
        refuse_ranks()
    trials = {
        "sweep": lambda: run_trial(model, partial(Sweep, layers=_layers_to_sweep(model))),
        "gradient": lambda: run_trial(model, Gradient),
        "circuit": lambda: run_trial(model, EdgeCircuit),
        "sampling": lambda: run_trial(model, Sampling),
    }
    with warnings.catch_warnings(action="ignore", category=CausalWarning):
        checks = [{"check": name} | _run_check(trial) for name, trial in trials.items()]
        sites = [
            _site_row(model, name, layers, reason)
            for name, layers, reason in model.describe().itertuples()
        ]
    return Report(
        _describe_setup(model),
        pd.DataFrame(checks, columns=_CHECK_COLUMNS),
        pd.DataFrame(sites, columns=_SITE_COLUMNS),
    )


def refuse_ranks() -> NoReturn:
    """Raises the error for a check of a model that several processes run together."""
    raise CausalError(
        "The check compares with plain hooks on a whole model in one process, so it does not run "
        "under torchrun or with distributed_config=. Run it without them, on a smaller model of "
        "the family, or call check_model on one that is loaded with device_map='auto'."
    )


def _run_check(check: Callable[[], dict[str, object]]) -> dict[str, object]:
    """Returns the check's row, or a row that says why it failed, so that the rest still run."""
    try:
        return check()
    except CausalError as error:
        return {"verdict": "not run", "reason": str(error)}
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(frame.filename).name}, line {frame.lineno}"
        return {"verdict": "CRASHED", "reason": f"{type(error).__name__}: {error} ({where})"}


@torch.no_grad()
def _layers_to_sweep(model: Model) -> int:
    """Returns how many layers a loop of one pass for each head would sweep in `_SWEEP_SECONDS`."""
    # A probe holds random prompts. Measuring them under no hooks is one plain forward pass.
    probe = Probe(model, PAIRS, seed=0)
    forward_pass = partial(probe.measure, PlainHooks(model), probe.clean, {})
    with model._hooked.borrowed():  # The model is in eval mode in here, as in any call.
        # The pass is timed twice, as the first may pay for warming up.
        _, first_seconds = timed(forward_pass)
        _, second_seconds = timed(forward_pass)
    seconds = min(first_seconds, second_seconds)
    return max(2, int(_SWEEP_SECONDS / seconds / max(1, model.n_heads)))


def _site_row(
    model: Model, name: str | tuple[str, str], layers: list[int], reason: str
) -> dict[str, object]:
    """Compares the engines at one kind of site, in up to three of the layers that have it.

    The arguments are a row of `model.describe()`: the kind or `(stack, kind)`, its layers, and the
    reason why any other layers lack it.
    """
    stack, kind = name if isinstance(name, tuple) else (None, name)
    row: dict[str, object] = {
        "site": f"{stack} {kind}" if stack else kind,
        "layers": _format_layers(layers),
    }
    if reason:
        row["reason"] = f"elsewhere {reason}" if layers else reason
    if not layers:
        return row
    # The embeddings are in no layer, so their site takes none.
    site = Site(kind, None if kind == "embed" else evenly_spaced(layers, 3), stack=stack)
    return row | _run_check(partial(compare_engines, model, site))


def _format_layers(layers: list[int]) -> str:
    """Returns the layers as a range such as "0-11" if they have no gaps, and else as a list."""
    if not layers:
        return "none"
    if layers == list(range(layers[0], layers[-1] + 1)):
        return f"{layers[0]}-{layers[-1]}"
    return ", ".join(map(str, layers))


def _describe_setup(model: Model) -> list[str]:
    """Returns a line each on the model, the hardware and the versions."""
    hf = model.hf
    settings = [str(hf.dtype).removeprefix("torch."), f"{hf.config._attn_implementation} attention"]
    if quantizer := getattr(hf, "hf_quantizer", None):
        settings.append(f"quantised by {type(quantizer).__name__}")
    devices = sorted({weight.device for weight in hf.parameters()}, key=str)
    packages = ("causal-hooks", "torch", "transformers")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    return [
        f"{model}: {', '.join(settings)}",
        f"On {', '.join(map(_device_name, devices))}; {platform.system()} {platform.machine()}",
        f"Python {platform.python_version()}, {', '.join(versions)}",
    ]


def _device_name(device: torch.device) -> str:
    """Returns the device with what decides its speed: a GPU's name, or a CPU's instructions."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if device.type == "cpu":
        instructions = torch.backends.cpu.get_cpu_capability()
        return f"cpu ({instructions}, threads: {torch.get_num_threads()})"
    return str(device)


def _notes(table: pd.DataFrame, name_column: str) -> list[str]:
    """Returns a bullet for each row that has a reason, which would be too long for its table."""
    rows = table.dropna(subset="reason")
    return [
        f"- {name}: {reason}"
        for name, reason in zip(rows[name_column], rows["reason"], strict=True)
    ]


def _markdown(table: pd.DataFrame) -> str:
    """Returns the table with padded columns, so that it reads as well in a terminal."""
    rows = [list(table.columns), *table.map(_format_cell).to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _format_cell(value: str | float | None) -> str:
    """Returns a text as it is, a number to two significant digits, and a missing value as blank."""
    if value is None or pd.isna(value):
        return ""
    if isinstance(value, str):
        return value
    # Formatting the rounded number again writes 120 and not 1.2e+02.
    rounded = float(f"{value:.2g}")
    return f"{rounded:g}"
