"""Draws examples without repeats, which would make intervals too narrow."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any


def combinations(
    choices: Mapping[str, Sequence[Any]], n: int, draw: random.Random
) -> list[dict[str, Any]]:
    """`n` rows with one item of each list. None comes twice before all have come once."""
    total, rows = math.prod(map(len, choices.values())), list[dict[str, Any]]()
    while len(rows) < n:
        for number in draw.sample(range(total), min(total, n - len(rows))):
            rows.append({})
            for name, items in choices.items():
                number, index = divmod(number, len(items))
                rows[-1][name] = items[index]
    return rows
