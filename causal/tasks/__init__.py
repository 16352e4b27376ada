"""Ready-made tasks, from templates and word lists of our own, and readers for public ones."""

from causal.tasks.ioi import ioi

__all__ = ["ioi"]
