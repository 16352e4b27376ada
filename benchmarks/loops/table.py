"""Prints each row as it is measured, and at the end all rows with the worst ratios first."""

import math

import pandas as pd

LEGEND = """\
new, repeated: our warm call on new prompts, and on the prompts of the call before.
new/loop, repeated/loop, new/peer: our time over theirs, so less is better.
first excess: a first call less a warm one, in plain passes over the same number of prompts.
difference: the largest from float32 hooks, on the cells that the loop ran.
scaled: the loop and peers ran a few of their equal steps, and the rest are scaled from those.
passes: the loop is only the passes that the method's definition needs."""
# Each column's width. A negative one is of text, which is aligned on the left.
_WIDTHS = {
    "model": -22,
    "size": -5,
    "length": -6,
    "case": -30,
    "new/loop": 8,
    "repeated/loop": 13,
    "first excess": 12,
    "new s": 8,
    "repeated s": 10,
    "first s": 8,
    "loop s": 8,
    "peer s": 8,
    "new/peer": 8,
    "peer": -15,
    "difference": 10,
    "notes": -1,
}


def _line(row):
    cells = []
    for column, width in _WIDTHS.items():
        value = row.get(column, "")
        text = value if isinstance(value, str) else f"{value:.3g}"
        if column == "model":
            text = text[:-width]
        cells.append(text.ljust(-width) if width < 0 else text.rjust(width))
    return " ".join(cells).rstrip()


class Table:
    def __init__(self, csv=None):
        self.csv = csv
        self.rows = []

    def header(self):
        print(_line({column: column for column in _WIDTHS}), flush=True)

    def add(self, row):
        self.rows.append(row)
        print(_line(row), flush=True)
        if self.csv:
            pd.DataFrame(self.rows, columns=list(_WIDTHS)).to_csv(self.csv, index=False)

    def worst_first(self):
        """Cases that raised have no ratio, and come before all others."""
        self.header()
        for row in sorted(self.rows, key=lambda row: -row.get("new/loop", math.inf)):
            print(_line(row))
