"""`Patch(origin=)`, against hand-written hooks."""

import pytest
import torch
from torch import nn

import causal
from causal import CausalError, Patch, Prompts, Site
from causal.hooks import HookManager
from tests import reference
from tests.conftest import both, close
from tests.families import tiny, tokens

IDS, SOURCE, TWIN = tokens(6), tokens(9, 1), tokens(6, 2)
ALL = slice(None)
# The site, the origin, and for each cell that is written, the cell that is read.
MOVES = {
    "layer": (Site("resid_pre", 0), Site("resid_pre", 2), TWIN, [(0, ALL, 2, ALL)]),
    "position": (
        Site("mlp_out", 1, position=2),
        Site("mlp_out", position=-1),
        SOURCE,
        [(1, 2, 1, 8)],
    ),
    "one to all": (
        Site("resid_pre", 1),
        Site("resid_pre", 2, position=7),
        SOURCE,
        [(1, ALL, 2, 7)],
    ),
    "in order": (
        Site("resid_pre", [0, 1], position=[1, 3]),
        Site("resid_pre", [2, 0], position=[8, 0]),
        SOURCE,
        [(0, [1, 3], 2, [8, 0]), (1, [1, 3], 0, [8, 0])],
    ),
    "kind": (Site("resid_pre", 1, position=-1), Site("attn_out", 2), TWIN, [(1, 5, 2, 5)]),
    "head": (Site("head", 0, head=1), Site("head", 2, head=3), TWIN, [(0, (ALL, 1), 2, (ALL, 3))]),
    "unit": (Site("neuron", 1, unit=4), Site("neuron", unit=9), TWIN, [(1, (ALL, 4), 1, (ALL, 9))]),
    "fused": (Site("neuron", 1), Site("neuron_pre", 0), TWIN, [(1, ALL, 0, ALL)]),
    "pattern": (
        Site("pattern", 1, head=0),
        Site("pattern", 0, head=2),
        TWIN,
        [(1, (ALL, 0), 0, (ALL, 2))],
    ),
    "the same prompt": (Site("resid_pre", 1), Site("resid_pre", 2), IDS, [(1, ALL, 2, ALL)]),
}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("name", MOVES)
@torch.no_grad()
def test_a_value_moves_as_by_hand(name, family, monkeypatch):
    monkeypatch.setattr("causal.hooks.lowlevel.products.SMALLEST", 0)
    model, (site, origin, source, cells) = tiny(family), MOVES[name]
    values = reference.forward(model.hf, source)[1]

    def change(kind, layer, tensor, seen):
        for at, index, their_layer, their_index in cells:
            if (kind, layer) == (site.kind, at):
                tensor[index] = values[origin.kind, their_layer][their_index]

    edit = Patch(site, source, origin=origin)
    close(model.run(IDS, edit).logits[0], reference.forward(model.hf, IDS, change)[0][-1])
    effects = both(causal.sweep, model, Prompts(IDS, 7, 8), {0: edit})
    close(effects.edited.item(), reference.logit_diff(model.hf, IDS, 7, 8, change))


def test_an_origin_can_fill_generated_positions():
    model, origin = tiny("llama"), Site("resid_pre", 2, position=3)
    site, options = Site("resid_pre", 1, position="generated"), {"eos_token_id": None}
    expected = model.generate(
        IDS, causal.Set(site, model.run(SOURCE, record=origin)[origin][0]), **options
    )
    edit = Patch(site, SOURCE, origin=origin)
    assert model.generate(IDS, edit, **options) == expected
    assert model.sample(IDS, edit, do_sample=False, **options).text == expected


@pytest.mark.parametrize(
    "site, origin, message",
    [
        (Site("resid_pre", 1, position=0), Site("resid_pre", position=[1, 2]), "2 positions"),
        (Site("resid_pre", 1), Site("resid_pre", [0, 2]), "reads 2 layers and writes 1"),
        (Site("resid_pre", 1), Site("neuron", 1), "reads 1 x 48 values"),
        (Site("resid_pre", 1), Site("resid_pre", position=20), "position 20 is outside"),
        (Site("pattern", 1), Site("pattern", key=1), "takes one site"),
    ],
)
def test_an_origin_that_does_not_fit_is_refused(site, origin, message):
    with pytest.raises(CausalError, match=message):
        tiny("llama").run(IDS, Patch(site, TWIN, origin=origin))


def test_a_bare_module_takes_an_origin_too():
    net, (given, source) = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 2, 3, 4)
    edit = Patch(Site("module", path="0"), source, origin=Site("module", path="1", position=1))
    expected = net[1](net(source)[:, 1:2].expand(2, 3, 4))
    close(HookManager(net).run(given, edits=edit).output, expected)
