"""`align` on a module network for the question whether a > b and c > d."""

import pytest
import torch
from torch import nn

import causal
from causal import CausalError, Site, concepts
from tests.conftest import close
from tests.families import random_pairs, tiny

TURN = torch.linalg.qr(torch.randn(4, 4, generator=torch.Generator().manual_seed(0))).Q


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Network(nn.Module):
    """If it `cheats`, `left` does all the work, and the answer is still right."""

    def __init__(self, cheats=False):
        super().__init__()

        def greater(x):
            return (x[:, :1] > x[:, 1:2]).float()

        self.left = Step(lambda x: greater(x) * (greater(x[:, 2:]) if cheats else 1))
        self.right = Step(lambda x: greater(x[:, 2:]) + (1 - greater(x[:, 2:])) * cheats)
        self.mixed = Step(lambda left, right, x: torch.cat([left, right, x[:, :2]], 1) @ TURN)

    def forward(self, x):
        both = self.mixed(self.left(x), self.right(x), x) @ TURN.T
        return 8 * (both[:, 0] + both[:, 1] - 1.5)


def pairs(n=200, seed=0):
    """The label is the answer with the corrupt input's `a > b`."""
    clean, corrupt = torch.randn(2, n, 4, generator=torch.Generator().manual_seed(seed))
    return clean, corrupt, (corrupt[:, 0] > corrupt[:, 1]) & (clean[:, 2] > clean[:, 3])


def test_an_interchange_tells_whether_a_module_does_what_its_name_says():
    (clean, corrupt, labels), left = pairs(), Site("module", path="left")
    assert torch.equal(Network()(clean) > 0, Network(True)(clean) > 0)
    honest, cheat = (concepts.align(Network(c), pairs(), left, None) for c in (False, True))
    assert honest.accuracy.sel(condition="whole site") == 1 and honest.site == left
    close(cheat.accuracy[0], ((Network()(corrupt) > 0) == labels).float().mean())
    close(honest.accuracy[1], ((Network()(clean) > 0) == labels).float().mean())
    assert cheat.accuracy[0] < 0.85 and honest.plot().axes


def test_the_search_finds_a_variable_in_a_turned_space():
    hooks, site = causal.hooks.HookManager(Network()), Site("module", path="mixed")
    found = concepts.align(hooks, pairs(), site, held_out=pairs(100, 1), steps=200)
    accuracy = found.accuracy.to_series()
    assert accuracy["learned"] >= 0.98 and accuracy.drop("learned").max() < 0.9
    assert (found.site.directions @ TURN[0]).abs().item() > 0.95
    assert concepts.align(hooks, pairs(), site, steps=1).dataset.sizes["example"] == 50


def test_without_a_rank_a_models_whole_site_is_patched():
    model, twins, site = tiny("llama"), random_pairs([5, 5, 5]), Site("mlp_out", 0)
    found = concepts.align(model, twins, site, None).dataset["edited"]
    close(found[0], causal.score(model, twins, causal.Patch(site, twins.corrupt)))
    close(found[1], causal.score(model, twins))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (pairs()[:2], "clean, corrupt, labels"),
        ((*pairs()[:2], [0, 1]), "a row a pair"),
        ((*pairs()[:2], ["yes"] * 200), "number of the class"),
        ((*pairs()[:2], [2] * 200), "from 0 to 1"),
        (random_pairs(), "causal.load"),
    ],
)
def test_bad_pairs_are_refused(given, message):
    with pytest.raises(CausalError, match=message):
        concepts.align(Network(), given, Site("module", path="left"))
