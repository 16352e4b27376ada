"""Is a concept encoded, and is it used? Directions come back as ordinary sites and edits.

`labels` has one label per example, or one list per example with a label for each of its words,
as `text.split()` cuts them. It may also name a column of the prompts' `data`. All but `align`,
`amnesic` and `tuned_lens` take what `causal.collect` returned in place of `prompts`.
"""

from causal.concepts.alignment import align
from causal.concepts.amnesia import amnesic
from causal.concepts.erasure import Eraser, alter, erase
from causal.concepts.examples import nearest, top_examples
from causal.concepts.files import load, read_conllu, save
from causal.concepts.lenses import tuned_lens
from causal.concepts.probes import direction, probe
from causal.results.tuned_lens import TunedLens

__all__ = [
    "Eraser", "TunedLens", "align", "alter", "amnesic", "direction", "erase", "load", "nearest",
    "probe", "read_conllu", "save", "top_examples", "tuned_lens",
]  # fmt: skip
