"""Scores for input tokens: why this word, and not that one.

Start at `methods.py`, which has `attribute` and the table of its methods. Each method is a function
of `ExplainedPrompts`, and works from gradients, from removing tokens, or from attention.
"""
