"""Prompts, pairs, spans, their tokens, and the files that they come from."""
