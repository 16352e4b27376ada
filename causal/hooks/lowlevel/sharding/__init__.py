"""Runs a model whose weights are split between processes, as if it were whole.

Each process is a *rank*. Tensor parallelism, expert parallelism and FSDP2 all leave a weight as a
`DTensor`, which says which block of it each rank holds. That is all that is used here. During a
call, each layer with such a weight gets a *stand-in* that multiplies by the rank's own block and
adds up the results of all ranks. A pass moves no weight of a large layer.

The stand-ins can treat the tensors between two layers in two ways:

- They are *whole* by default. Every rank then sees the activations of the unsharded model, so all
  of the library works unchanged, and every site is found in that model's numbering.
- They are kept *apart* in the passes that only edit and record sites. Each rank then has only its
  own heads and neurons, as under transformers' tensor parallelism, and a block communicates twice.

`parts` says what a rank holds, `sums` has the communication, `layers` and `experts` have the
stand-ins, and `model` installs them. `hooks/runtime/checks/shards.py` confirms both ways on the
model at hand, and `hooks/interventions/shard_visits.py` applies edits to a tensor that is apart.
`unsharded` lets a model's identity be the same however the model is split.
"""

from causal.hooks.lowlevel.sharding.parts import is_sharded, whole

__all__ = ["is_sharded", "whole"]
