"""Which training examples made a prediction, and whether retraining bears that out."""

from causal.training_data.scoring import influence

__all__ = ["influence"]
