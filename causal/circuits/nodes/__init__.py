"""Neurons, experts and features as the nodes of a circuit, and passes that ablate some."""
