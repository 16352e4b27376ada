"""Tiny models in folders, which ranks load in shards and one process loads whole."""

import functools

import torch.distributed.fsdp  # noqa: F401 (The ranks are forked with it imported.)
import transformers.modeling_utils  # noqa: F401
from transformers.distributed import DistributedConfig

import causal
from tests.families import build

# Four ranks can split these heads, and any number the vocabulary, though not evenly.
SIZES = {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 4}


def save(family, folder, **changes):
    """Saves a family's tiny model in a new subfolder, and returns that as text."""
    path = folder / "-".join([family, *map(str, changes.values())])
    if not path.exists():
        build(family, **SIZES | changes).save_pretrained(path)
    return str(path)


@functools.cache
def loaded(path, dtype="float32", **sizes):
    """Returns the model as `DistributedConfig(**sizes)` splits it. Never change it."""
    options = {"distributed_config": DistributedConfig(**sizes)} if sizes else {}
    return causal.load(path, dtype=dtype, **options)
