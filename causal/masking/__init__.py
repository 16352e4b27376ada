"""Learned masks: over input tokens or hidden states, and over a model's components."""

from causal.masking.components import learn_mask
from causal.masking.diffmask import DiffMask
from causal.masking.learned import LearnedMask

__all__ = ["DiffMask", "LearnedMask", "learn_mask"]
