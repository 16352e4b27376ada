"""Circuits: scoring the edges between heads and MLPs, choosing some, and testing the choice."""

from causal.circuits.circuit import Circuit
from causal.circuits.ranking import EdgeScores
from causal.circuits.scoring import score_edges
from causal.circuits.search import find_circuit

__all__ = ["Circuit", "EdgeScores", "find_circuit", "score_edges"]
