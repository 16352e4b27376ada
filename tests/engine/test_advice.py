"""Warnings about numbers that would mislead."""

import pytest

import causal
from causal import Add, Block, CausalWarning, Patch, Prompts, Site, Zero
from tests.conftest import close
from tests.families import random_pairs, tiny, tokens

IDS, PAIRS = tokens(6), random_pairs()


@pytest.mark.parametrize(
    "edit, reason",
    [
        (Zero(Site("mlp_out", -1, position=0)), "last layer"),
        (Zero(Site("head", -1, position=[1, 2])), "last layer"),
        (Zero(Site("pattern", 0, position=1, key=3)), "keys come after"),
        (Block(Site("pattern", -1, position=2, key=1)), "last layer"),
        (Patch(Site("resid_pre", 1, position=1), [*IDS[:3], 9, 9, 9]), "same tokens"),
    ],
)
def test_an_edit_that_can_do_nothing_warns_once(edit, reason):
    model, prompts = tiny("llama"), Prompts(IDS, 3, 4)
    with pytest.warns(CausalWarning, match=f"no effect.*{reason}") as caught:
        edited = causal.score(model, prompts, edit)
    assert len(caught) == 1
    close(edited, causal.score(model, prompts))
    with pytest.warns(CausalWarning, match=reason) as caught:
        causal.sweep(model, prompts, {0: edit, 1: edit})
    assert len(caught) == 1


def test_a_sweep_warns_only_if_no_cell_can_matter():
    with pytest.warns(CausalWarning, match="No cell.*last layer"):
        causal.ablate(tiny("llama"), PAIRS, Site("head", -1, position=0))
    assert abs(causal.ablate(tiny("llama"), PAIRS, Site("head", position=0)).effect).max() > 0
    with pytest.warns(CausalWarning, match="had any effect"):
        causal.sweep(tiny("llama"), PAIRS, {"nothing": Add("mlp_out", 0.0)})


@pytest.mark.parametrize(
    "call",
    [
        lambda m, p: causal.score(m, p, metric="kl"),
        lambda m, p: causal.patch(m, p, "head", metric=lambda logits, data: logits[:, 3]),
        lambda m, p: causal.patch(m, p, "resid_pre"),
    ],
)
def test_reading_less_than_the_answer_warns_once(call):
    with pytest.warns(CausalWarning, match="11 tokens.*per_token=") as caught:
        call(tiny("gpt2"), random_pairs([5, 5], answer_lengths=(11, 1)))
    assert len(caught) == 1
