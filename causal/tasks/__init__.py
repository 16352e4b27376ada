"""Ready-made tasks, from templates and word lists of our own, and readers for public ones."""

from causal.tasks.bias import gender_bias, read_professions, read_winobias, read_winogender
from causal.tasks.grammar import STRUCTURES, agreement, read_blimp
from causal.tasks.indirect_object import IOI_HEADS, IOI_NAMES, ioi
from causal.tasks.recall import facts, read_known_facts
from causal.tasks.years import greater_than, greater_than_metric

__all__ = [
    "IOI_HEADS", "IOI_NAMES", "STRUCTURES", "agreement", "facts", "gender_bias", "greater_than",
    "greater_than_metric", "ioi", "read_blimp", "read_known_facts", "read_professions",
    "read_winobias", "read_winogender",
]  # fmt: skip
