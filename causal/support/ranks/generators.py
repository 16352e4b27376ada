"""The global random generators, which `generate` and the user's functions draw from.

Each process starts with a seed of its own, so the ranks of a replica would sample different tokens
and add different noise.
"""

from __future__ import annotations

import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# These are the states by the name of their generator. As bytes they can be compared.
States = dict[str, bytes]
_ACCELERATORS = ("cuda", "xpu")


def generator_states() -> States:
    """Returns the states of Python's, NumPy's and torch's generators, and of this rank's GPU's."""
    states = {
        "python": pickle.dumps(random.getstate()),
        "numpy": pickle.dumps(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state().numpy().tobytes(),
    }
    for name in _ACCELERATORS:
        if getattr(torch, name).is_initialized():
            states[name] = getattr(torch, name).get_rng_state().numpy().tobytes()
    return states


def set_generator_states(states: States) -> None:
    for name, state in states.items():
        if name == "python":
            random.setstate(pickle.loads(state))
        elif name == "numpy":
            np.random.set_state(pickle.loads(state))
        else:
            owner = torch if name == "torch" else getattr(torch, name)
            owner.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


@contextmanager
def drawing_as(first: States) -> Iterator[None]:
    """Draws the first rank's random numbers inside the block.

    A generator that the user has seeded alike on both ranks just moves on, and so stays alike. Any
    other is put back afterwards.
    """
    own = generator_states()
    different = [name for name in own if own[name] != first.get(name, own[name])]
    try:
        set_generator_states({name: first[name] for name in different})
        yield
    finally:
        set_generator_states({name: own[name] for name in different})


def draw_apart(replica_index: int) -> None:
    """Seeds every replica but the first anew, so that their examples do not get the same noise."""
    if replica_index:
        seed = zlib.crc32(b"".join(generator_states().values()), replica_index)
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
