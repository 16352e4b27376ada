"""Counts a call's collectives, and those that its passes would make with no edit in them."""

from contextlib import ExitStack
from unittest import mock

import torch.distributed as dist

from causal.hooks.lowlevel.sharding.experts import ShardedExperts
from causal.hooks.lowlevel.sharding.layers import ShardedEmbedding, ShardedLinear

COLLECTIVES = (
    "all_reduce all_gather all_gather_into_tensor all_gather_object all_to_all_single barrier "
    "broadcast broadcast_object_list gather reduce reduce_scatter_tensor"
).split()
# transformers communicates once in each of these layers, and in no other.
COMMUNICATING = ("embed_tokens", "o_proj", "down_proj", "experts", "lm_head")


def collectives(model, call):
    """Returns how many collectives `call()` makes, and how many its plain passes would."""
    layers = {module for path, module in model.hf.named_modules() if path.endswith(COMMUNICATING)}
    counts = {"all": 0, "passes": 0}

    def counted(owner, name, key, applies):
        function = getattr(owner, name)

        def count(*args, **kwargs):
            counts[key] += applies(*args)
            return function(*args, **kwargs)

        return mock.patch.object(owner, name, count)

    # A few rows of the unembedding stand in for all of it where only those logits are read.
    methods = [(cls, "__call__") for cls in (ShardedLinear, ShardedEmbedding, ShardedExperts)]
    methods.append((ShardedLinear, "rows_of_weight"))
    with ExitStack() as stack:
        for name in COLLECTIVES:
            stack.enter_context(counted(dist, name, "all", lambda *_: 1))
        for cls, name in methods:
            stack.enter_context(
                counted(cls, name, "passes", lambda layer, *_: layer.module in layers)
            )
        call()
    return counts["all"], counts["passes"]
