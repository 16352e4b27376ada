"""The digest by which a saved result knows a model's weights, the same on any device.

`weights_digest` and `digest_of` are quicker digests that hold on one device only, so they serve to
notice a change. `exact_digest` hashes every bit of a tensor. `plain_tensors` gives the ordinary
tensors in which a weight is stored, which are several for some quantised ones.

Each *rank* of a distributed job holds only its shards of the weights. `weights_identity` digests
those, and `whole_identity` gives the digest that the model would have in one process.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor, nn

from causal.hooks.lowlevel.float32 import without_widening
from causal.hooks.lowlevel.quantised import plain_tensors, tensors_beside_parameters
from causal.hooks.lowlevel.repacked import as_loaded
from causal.hooks.lowlevel.sharding import is_sharded, whole
from causal.hooks.lowlevel.weights_digest import digest_of, exact_digest, weights_digest
from causal.support.errors import CausalError
from causal.support.ranks import Ranks

# About this many entries of each weight are looked at each time.
_SAMPLED_ENTRIES = 32


@dataclass
class _LastSeen:
    """What was last seen of a model's weights, from the cheapest sign of a change to the dearest.

    Attributes:
        sample: The result of `_sample_weights`, with the caller's hint.
        quick_digest: The result of `weights_digest`, which took `seconds`.
        identity: The result of `_portable_digest`.
        whole: For a distributed model, the digest of the whole weights.
        gathered_at: What `identity` was when those were gathered.
    """

    sample: object = None
    quick_digest: object = None
    seconds: float = 0.0
    identity: str = ""
    whole: str = ""
    gathered_at: str = ""


_last_seen = WeakKeyDictionary[nn.Module, _LastSeen]()


def weights_identity(model: nn.Module, seconds: float = math.inf, hint: object = None) -> str:
    """Returns a digest of every bit of the weights.

    Reading all the weights takes as long as a short forward pass. So if that would take more than
    `seconds`, the last digest stands unless torch has counted a write, a sample of the entries has
    changed, or the caller's `hint` has.
    """
    last = _last_seen.setdefault(model, _LastSeen())
    # The weights must be read as they are stored, even while the model is being run in float32.
    with without_widening(), torch.no_grad():
        sample = (_sample_weights(model), hint)
        if sample != last.sample or last.seconds <= seconds:
            start = time.perf_counter()
            quick_digest = weights_digest(model)
            last.seconds = time.perf_counter() - start
            if quick_digest != last.quick_digest:
                last.identity = _portable_digest(weights_of(model))
            last.quick_digest = quick_digest
            last.sample = sample
    return last.identity


def has_changed_since_gathered(model: nn.Module) -> bool:
    """Returns whether `weights_identity` has seen a change that `whole_identity` has not."""
    last = _last_seen[model]
    return last.identity != last.gathered_at


def whole_identity(model: nn.Module, ranks: Ranks) -> str:
    """Returns the digest of the unsharded model. All ranks call it, after `weights_identity`.

    Gathering the weights is slow, so it is repeated only if some rank's shards have changed. Ranks
    that should hold the same weights, and do not, are refused.
    """
    last = _last_seen[model]
    if any(ranks.gather(has_changed_since_gathered(model))):
        with ranks.together(), without_widening():
            by_rank = ranks.gather(_portable_digest(weights_of(model, gathered=True)))
        if len(set(by_rank)) > 1:
            raise CausalError(
                "The ranks hold different weights for one model, so their numbers would not belong "
                "together. Make any change to the weights on every rank, and call "
                "torch.manual_seed with the same seed before you make random ones."
            )
        last.whole = by_rank[0]
        last.gathered_at = last.identity
    return last.whole


def weights_of(hf: nn.Module, gathered: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Yields the `stored_weights` as plain tensors, with any repacking by bitsandbytes undone.

    On some CPUs that library reorders its 4-bit weights at the first pass, which is no real change.
    A sharded weight gives this rank's shard, unless all ranks ask to have it `gathered`.
    """
    for name, weight in stored_weights(hf):
        for tensor in plain_tensors(whole(weight) if gathered else weight):
            yield name, as_loaded(tensor)


def stored_weights(hf: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields a name and a plain tensor for each parameter, and for a quantised layer's scales.

    Offloaded parameters are fetched, and sharded ones stay as they are.
    """
    for path, module in hf.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            # accelerate leaves an offloaded parameter on the meta device, and its values in this
            # hook.
            offloading_hook: Any = getattr(module, "_hf_hook", None)
            weight = offloading_hook.weights_map[name] if parameter.is_meta else parameter
            for tensor in [weight] if is_sharded(weight) else plain_tensors(weight):
                yield f"{path}.{name}", tensor
        for tensor in tensors_beside_parameters(module):
            yield path, tensor


def _portable_digest(weights: Iterable[tuple[str, Tensor]]) -> str:
    """Returns a digest of the weights that holds on any device and in any version of transformers.

    transformers renames and reorders its modules, so only the numbers in a weight's name count.
    """
    digests = [(re.findall(r"\d+", name), exact_digest(tensor)) for name, tensor in weights]
    return xxhash.xxh3_128_hexdigest(repr(sorted(digests)).encode())


def _sample_weights(model: nn.Module) -> object:
    """Returns torch's count of the writes to each weight, and digests of a few entries of each."""
    parameters = [
        parameter
        for module in model.modules()
        for parameter in module._parameters.values()
        if parameter is not None
    ]
    weights = [tensor for parameter in parameters for tensor in plain_tensors(parameter)]
    # A write to a sharded weight is counted on that, and not on the shard inside it.
    counted = [*weights, *filter(is_sharded, parameters)]
    # torch counts no writes to a tensor that was made in inference mode.
    write_counts = [0 if weight.is_inference() else weight._version for weight in counted]
    samples: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for weight in weights:
        if not weight.is_meta and weight.is_contiguous():
            # An odd step meets every column, where an even one may stay in the first.
            odd_step = (weight.numel() // _SAMPLED_ENTRIES) | 1
            entries = weight.as_strided([weight.numel() // odd_step], [odd_step])
            samples.setdefault((weight.device, weight.dtype), []).append(entries)
    return write_counts, [(key, digest_of(torch.cat(parts))) for key, parts in samples.items()]
