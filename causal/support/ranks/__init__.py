"""The processes of a `torchrun` job, and how they stay in step.

Each process is a *rank*, and every rank runs the user's whole program. A *replica* is the ranks
that between them hold one copy of the model.
"""

from causal.support.ranks.team import ALONE, Ranks, add_up, current_ranks, gather_into

__all__ = ["ALONE", "Ranks", "add_up", "current_ranks", "gather_into"]
