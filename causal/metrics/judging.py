"""`Judge`: the user's function that scores texts, and the checks of what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from causal.data.columns import Columns
from causal.data.prompts import Prompts
from causal.hooks.lowlevel.float32 import without_widening
from causal.support.arrays import Array
from causal.support.errors import CausalError, attempt
from causal.support.ranks import current_ranks

# A judge gets texts and their examples' columns of `data`, and gives a score for each text. On a
# model with no tokenizer, each text is a list of token ids.
Judge: TypeAlias = Callable[[list[Any], Mapping[str, Any]], Tensor | ArrayLike]


def check_judge(judge: Judge) -> None:
    """Refuses a judge that cannot be called with two arguments."""
    # `attempt` returns an error instead of raising it. A judge with no signature to inspect gives a
    # `ValueError`, and is let pass.
    binding = attempt(lambda: inspect.signature(judge).bind([], {}))
    if isinstance(binding, TypeError):
        raise CausalError(
            f"A judge is a function (texts, data) that gives a score for each text, unlike "
            f"{judge!r:.60}. Write lambda texts, data: [len(text) for text in texts]."
        )


def name_of(judge: Judge) -> str:
    """Returns the name that results and messages give a judge."""
    name = getattr(judge, "__name__", type(judge).__name__)
    return "judge" if name == "<lambda>" else name


def judged(judge: Judge, texts: list[object], prompts: Prompts, examples: Iterable[int]) -> Array:
    """Returns the judge's score of each text, with NaN for one that it cannot score.

    A judge need not give the same scores twice, so all ranks take those of the first.

    Args:
        examples: For each text, the number of the prompt that it continues.
    """
    return current_ranks().first(_scores(judge, texts, prompts, examples))


def _scores(judge: Judge, texts: list[object], prompts: Prompts, examples: Iterable[int]) -> Array:
    with without_widening():  # A model that the judge runs keeps its own precision.
        returned: Any = judge(texts, Columns(prompts.data, list(examples)))
    if isinstance(returned, Tensor):
        returned = returned.detach().cpu().double()
    scores = attempt(lambda: [_as_float(score) for score in returned])
    # A mapping is refused because iterating over it gives its keys.
    if isinstance(scores, Exception) or isinstance(returned, Mapping) or len(scores) != len(texts):
        what = f"{len(scores)} scores" if isinstance(scores, list) else f"{returned!r:.80}"
        raise CausalError(
            f"The judge {name_of(judge)} returned {what} for {len(texts)} texts. Return one "
            "number for each text; do not average."
        )
    return np.array(scores, float)


def _as_float(score: object) -> float:
    """Converts a number, a boolean or an array of one value. `None` becomes NaN."""
    if score is None:
        return np.nan
    return float(torch.as_tensor(score, dtype=torch.float64).item())


def try_judge(judge: Judge, prompts: Prompts, has_tokenizer: bool) -> None:
    """Tries a judge on three stand-in texts, so that a wrong count shows before any generating."""
    texts: list[object] = (
        [" Yes.", " No, it is not.", " 12"] if has_tokenizer else [[3], [4, 5], [6]]
    )
    outcome = attempt(lambda: _scores(judge, texts, prompts, [0] * len(texts)))
    # Any other error may come from these very texts, so it is ignored.
    if isinstance(outcome, CausalError):
        raise outcome
