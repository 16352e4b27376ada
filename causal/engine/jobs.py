"""What the engine is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from causal.data.lines import Array
from causal.data.prompts import Prompts
from causal.hooks.edits import Edit


class Variants(Protocol):
    """Lists of edits, made one at a time so that their number costs no memory."""

    @property
    def cover(self) -> Sequence[Edit]:
        """Edits that between them name every site and source that a variant does."""

    @property
    def identity(self) -> Any:
        """Values that between them fix every variant."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sequence[Edit] | None:
        """`None` for a cell that does not exist."""


@dataclass
class Listed:
    """Variants that are spelled out."""

    variants: Sequence[Sequence[Edit]]

    @property
    def cover(self) -> Sequence[Edit]:
        return list(dict.fromkeys(edit for edits in self.variants for edit in edits))

    @property
    def identity(self) -> Any:
        return self.variants

    def __len__(self) -> int:
        return len(self.variants)

    def __getitem__(self, index: int) -> Sequence[Edit]:
        return self.variants[index]


@dataclass
class Job:
    """Attributes:
    held: Edits in the baseline and every variant.
    source: Prompts whose unedited metric is wanted too.
    clean: The prompts whose unedited run KL compares with, if not `prompts`.
    advise: Whether the edits are the user's, so that warnings about them are of use.
    prompt_only: Whether it sweeps the prompt's positions for want of being told which.
    """

    prompts: Prompts
    variants: Variants
    metric: Any = None
    held: tuple[Edit, ...] = ()
    source: Prompts | None = None
    clean: Prompts | None = None
    advise: bool = True
    prompt_only: bool = False


@dataclass
class Measured:
    """`edited` is `[variant, example]`, NaN where a variant selects nothing."""

    edited: Array
    baseline: Array
    source: Array | None
    info: dict[str, Any]
