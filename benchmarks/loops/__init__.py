"""Every function that runs the model, beside a hand-written loop: python -m benchmarks.loops

A case is a function from a `Setup` (a model and some prompts) to a `Trial` (our call, and the loop
that a user would write for the same result). Start reading at `cases.py`, and then at any file of
cases, such as `sweeps.py`. `plain.py` has the torch hooks that the loops are written in, and
`measuring.py` says what is timed.

A loop is batched over the examples, keeps no key/value cache unless it generates, unembeds the last
token only, and has frozen weights. Where it repeats equal passes, a few are timed and the rest are
scaled from them. For a compound method the loop may be only the passes that its definition needs.
"""
