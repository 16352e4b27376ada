"""Corrupt prompts that are found, not written."""

from causal.counterfactual.search import counterfactuals

__all__ = ["counterfactuals"]
