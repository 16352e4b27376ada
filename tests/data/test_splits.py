"""Examples keep their numbers when some are held out."""

import numpy as np
import pytest
import torch

import causal
from causal import Apply, Site, concepts
from tests.conftest import close
from tests.families import tiny

# An example's number can be read from its first token.
IDS = np.column_stack([np.arange(3, 23), np.random.default_rng(0).integers(23, 59, (20, 3))])
NUMBERED = causal.Pairs(IDS, np.column_stack([IDS[:, :-1], IDS[:, -1] ^ 1]), 3, 4)
LAST = Site("resid_post", 1, position=-1)


@pytest.mark.parametrize(
    "verb",
    [
        lambda m: causal.learn_mask(m, NUMBERED, "head", size=2, steps=3),
        lambda m: causal.find_circuit(m, NUMBERED, 0.2, method="eap"),
        lambda m: concepts.align(m, NUMBERED, LAST, steps=3),
        lambda m: concepts.amnesic(m, NUMBERED.clean, LAST, IDS[:, -1] % 2),
        lambda m: concepts.amnesic(m, IDS, Site("resid_post", 1), (IDS % 2).tolist()),
    ],
)
@pytest.mark.filterwarnings("ignore::causal.CausalWarning")
def test_hold_out_splits_keep_each_examples_number(verb):
    model, seen = tiny("llama"), set()
    table = model.hf.get_input_embeddings().weight

    def note(rows, where):
        ids = torch.cdist(rows.detach(), table).argmin(1)
        seen.update(zip((ids - 3).tolist(), where.example.tolist(), strict=True))
        return rows

    with model.edit(Apply(Site("embed", position=0), note)):
        verb(model)
    assert seen == {(number, number) for number in range(20)}


@pytest.mark.filterwarnings("ignore::causal.CausalWarning")
def test_values_for_each_example_follow_it_into_the_held_out_part():
    model, vectors = tiny("llama"), torch.randn(20, 32, generator=torch.Generator().manual_seed(0))
    with model.edit(causal.Add(Site("resid_pre", 1, position=-1), vectors)):
        result = concepts.amnesic(model, NUMBERED.clean, LAST, IDS[:, -1] % 2)
        close(result.baseline, causal.score(model, NUMBERED)[result.dataset["example"].values])
