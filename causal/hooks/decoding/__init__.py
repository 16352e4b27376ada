"""Decodes many edited variants of some prompts in one batch.

The model's own `generate` prepares the inputs, the cache, the logits processors and the stopping
criteria. The loop is ours, for two things that its loop cannot do: each row draws from a random
stream of its own, and rows that must be equal in a block go through it once (`shared_rows`).
"""
