"""Adding one vector to every row of the unembedding changes no probability, and so no default."""

import functools

import pytest
import torch

import causal
from causal import AnyOf, Prompts
from causal.attribution.methods import METHODS
from tests.conftest import close
from tests.families import build, tokens

TEXTS = [tokens(5, seed) for seed in range(10)]
PROMPTS = {
    "the prediction": Prompts(TEXTS[:2]),
    "answers of unequal lengths": Prompts(TEXTS[:2], [[3], [4, 5]]),
    "a longer foil": Prompts(TEXTS[:1], [[3]], [[4, 5]]),
    "any of two": Prompts(TEXTS[:1], AnyOf([3, 4])),
}


@functools.cache
def twins(family):
    """The same model twice, but for a shared offset of the second's logits."""
    options = {"num_labels": 4} if family == "bert" else {"tie_word_embeddings": False}
    plain, shifted = build(family, **options), build(family, **options)
    head = shifted.classifier if family == "bert" else shifted.lm_head
    head.weight.data += torch.randn(head.in_features, generator=torch.Generator().manual_seed(0))
    models = causal.load(plain), causal.load(shifted)
    gaps = models[0].run(TEXTS).logits - models[1].run(TEXTS).logits
    assert gaps.abs().mean() > 0.5
    return models


@pytest.mark.filterwarnings("ignore:.*Raise steps|Without a foil, diffmask")
@pytest.mark.parametrize(
    "family, case", [*(("gpt2", c) for c in PROMPTS), ("bert", "the prediction")]
)
@pytest.mark.parametrize("method", METHODS)
def test_attributions(method, family, case):
    options = {"steps": 5} if method == "diffmask" else {}
    found = (causal.attribute(m, PROMPTS[case], method, **options) for m in twins(family))
    close(*(result.scores for result in found), 2e-3)


def _audit(model):
    tests = ["perturbation", "polarity", "predictive_power"]
    return causal.audit(model, TEXTS, tests=tests).dataset["values"]


OTHERS = {
    "interactions": lambda m: causal.interactions(m, TEXTS[:1]).strength,
    "smallest_set": lambda m: causal.smallest_set(m, TEXTS[:2]).scores,
    "likely_foils": lambda m: causal.likely_foils(m, TEXTS)["probability"],
    "audit": _audit,
}
ON_DECODERS = {
    "logit_attribution": lambda m: causal.logit_attribution(m, Prompts(TEXTS, 3)).effect,
    "its remainder": lambda m: causal.logit_attribution(m, Prompts(TEXTS, 3)).remainder,
    "logit_lens": lambda m: causal.logit_lens(m, Prompts(TEXTS, 3)).scores,
}


@pytest.mark.parametrize("name", OTHERS | ON_DECODERS)
def test_other_explanations(name):
    explain = (OTHERS | ON_DECODERS)[name]
    for family in ["gpt2"] if name in ON_DECODERS else ["gpt2", "bert"]:
        close(*map(explain, twins(family)), 2e-3)


def test_the_contrastive_projection():
    plain, shifted = (causal.contrastive_projection(m, TEXTS).dataset for m in twins("bert"))
    for name in ("projected", "logits", "projected_logits"):
        close(plain[name], shifted[name])
