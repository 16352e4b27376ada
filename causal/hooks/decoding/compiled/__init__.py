"""Runs the steps of decoding as one compiled graph, for `compile=True`.

A *step* is the forward pass on one new token of each row. The prompt and the first step of a batch
run eagerly, under the usual hooks. Their keys and values are then copied to a static cache, and the
compiled graph repeats that first step. It takes over only if it gives the same logits.

The graph has no edit in it. It reads the edits from fixed buffers (`edit_buffers.py`), which are
filled before each step by running the edits' usual actions (`edit_schedule.py`). So a new strength,
vector, position, head or layer is only new data.

Hooks never reach `torch.compile`, which would neither notice a new one nor forget an old one. The
hooked step is first recorded as plain tensor operations, and that record is compiled
(`static_step.py`). Nothing compiled is left on the model, so no other call can run our edits.

Start with `CompiledSteps` in `steps.py`. `obstacles.py` says what has to run eagerly,
`confirmation.py` makes and tries a graph, and `kept_steps.py` keeps it for later calls.
"""
