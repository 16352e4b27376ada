"""Machinery over torch and transformers that knows nothing of sites."""
