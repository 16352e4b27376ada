"""Compiles sites and edits into actions on tensors. Nothing here runs a model."""
