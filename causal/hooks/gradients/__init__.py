"""Backward passes with other rules, and edits that gradients can turn on by degrees."""
