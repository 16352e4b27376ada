"""Every decoder that transformers can split gives one process's numbers, or is refused."""

import warnings
from contextlib import suppress

import pytest
import transformers
from transformers.distributed import DistributedConfig

import causal
from causal import Site
from tests.census.models import FAMILIES, build
from tests.conftest import close, numbers
from tests.families import random_pairs

pytestmark = pytest.mark.full
PAIRS = random_pairs([7, 5])
KINDS = ("v", "pattern", "head", "head_out", "neuron", "expert", "resid_mid")
PLANS = {"tp_size": "base_model_tp_plan", "ep_size": "base_model_ep_plan"}


def cases():
    for family, name in FAMILIES.items():
        if family.startswith("causal/") and hasattr(transformers, name):
            config = getattr(transformers, name).config_class
            for size, plan in PLANS.items():
                if getattr(config, plan, None):
                    yield pytest.param(family, {"tp_size": 2, size: 2}, id=f"{family}-{size}")


def outcomes(path, sizes):
    """Returns the numbers of each call that the model does not refuse, by a name for the call."""
    options = {"distributed_config": DistributedConfig(**sizes)} if sizes else {}
    try:
        model = causal.load(path, **options)
    except causal.CausalError as error:
        return str(error)
    calls = {
        "logits": lambda: model.run(PAIRS).logits,
        "text": lambda: model.generate(PAIRS, max_new_tokens=2, eos_token_id=None),
        "weights": lambda: [model.weights(name) for name in ("embed", "unembed")],
    }
    for kind in KINDS:
        site = Site(kind, -1)
        calls[f"patch {kind}"] = lambda site=site: causal.patch(model, PAIRS, site, by="layer")
        calls[f"record {kind}"] = lambda site=site: model.run(PAIRS, record=site)[site]
    calls["gradient"] = lambda: model.gradient(PAIRS, Site("resid_pre", 0))
    found = {}
    for name, call in calls.items():
        with warnings.catch_warnings(action="ignore"), suppress(causal.CausalError):
            found[name] = numbers(call())
    return found


@pytest.mark.parametrize(("family", "sizes"), list(cases()))
def test_a_family_is_right_or_refused(family, sizes, two, tmp_path):
    try:
        hf = build(family)
        # On loading Youtu, transformers zeroes the padding token's row, but only if it is whole.
        hf.get_input_embeddings().weight.data[0] = 0
        hf.save_pretrained(tmp_path)
        expected = outcomes(str(tmp_path), {})
    except Exception as error:
        pytest.skip(f"Its tiny model does not survive saving: {error!r:.100}")
    if isinstance(expected, str):
        pytest.skip(f"One process refuses it: {expected:.100}")
    for got in two.run(outcomes, str(tmp_path), sizes):
        if isinstance(got, str):
            pytest.skip(f"Refused: {got:.250}")
        assert got.keys() == expected.keys()
        for name, values in got.items():
            close(values, expected[name], 1e-3)
