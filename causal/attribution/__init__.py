"""Scores for input tokens: why this word, and not that one."""

from causal.attribution.adversarial import adversarial_attention
from causal.attribution.contrast import contrastive_projection, likely_foils
from causal.attribution.graphs import attention_graph
from causal.attribution.methods import METHODS, attribute
from causal.attribution.sets import interactions, smallest_set

__all__ = [
    "METHODS", "adversarial_attention",
    "attention_graph", "attribute", "contrastive_projection", "interactions", "likely_foils",
    "smallest_set",
]  # fmt: skip
