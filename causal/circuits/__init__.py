"""Circuits: scoring edges, neurons or features, choosing some, and testing the choice."""

from causal.circuits.circuit import Circuit
from causal.circuits.node_scoring import score_nodes
from causal.circuits.ranking import EdgeScores, NodeScores
from causal.circuits.scoring import score_edges
from causal.circuits.search import find_circuit

__all__ = ["Circuit", "EdgeScores", "NodeScores", "find_circuit", "score_edges", "score_nodes"]
