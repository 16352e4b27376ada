"""Labelled results, their statistics, and how they are saved."""
