"""Decodes many edited variants of some prompts in one batch.

Each row of the batch is one sample of one variant of one prompt. The model's own `generate`
prepares the inputs, the cache, the logits processors and the stopping criteria. The loop is ours,
for two things that its loop cannot do: each row draws from its own random stream
(`token_choice.py`), and rows that must be equal in a block go through it once (`shared_rows.py`).

Start with `Decoder`, which compiles the edits and cuts the rows into batches, and then read
`DecodingLoop`, which runs one batch. With `compile=True`, its steps go to `compiled/`.
"""
