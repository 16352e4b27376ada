"""Finds where each kind of site is on a model, by tracing one forward pass."""
