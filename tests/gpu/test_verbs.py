"""Every verb gives, on the device and in each dtype, the numbers of a float32 model on a CPU."""

import functools

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

import causal
from causal.hooks.decoding.token_choice import hashed_noise
from causal.hooks.lowlevel import products
from tests.conftest import close, numbers
from tests.engine.test_devices import CALLS
from tests.families import WIDTH, build, tokens
from tests.gpu import DEVICE, ON_A_DEVICE

pytestmark = ON_A_DEVICE
# These run the model's own code, with the user's dtype and settings.
AS_LOADED = ("generate", "edit")


@functools.cache
def models(family, dtype):
    """On the device, and with the same weights in float32 on the CPU."""
    placed, wide = (build(family, num_hidden_layers=2).to(getattr(torch, dtype)) for _ in range(2))
    return causal.load(placed.to(DEVICE)), causal.load(wide.float())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", [name for name in CALLS if name not in AS_LOADED])
def test_a_verb_gives_the_cpus_numbers(name, dtype, monkeypatch):
    # Else these small weights would not take the products that large ones do.
    monkeypatch.setattr(products, "SMALLEST", 0)
    family, verb = CALLS[name]
    got, expected = (numbers(verb(model)) for model in models(family, dtype))
    assert expected.size
    close(got, expected, 2e-3)


@pytest.mark.parametrize("name", AS_LOADED)
def test_the_models_own_code_gives_the_cpus_numbers(name):
    family, verb = CALLS[name]
    got, expected = (numbers(verb(model)) for model in models(family, "float32"))
    close(got, expected, 0.02)


@pytest.mark.filterwarnings("error:Decoding runs eagerly")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_compiled_decoding_gives_the_eager_texts_from_one_graph(dtype, monkeypatch):
    monkeypatch.setattr(products, "SMALLEST", 0)
    model, _ = models("llama", dtype)
    prompts = [tokens(6), tokens(4, 1), tokens(9, 2)]
    vector = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
    site = causal.Site("resid_pre", 1, position="generated")
    counters.clear()
    for strength in range(9):
        edits = [causal.Add(site, strength * vector), causal.Zero(site.replace(unit=strength))]
        got, expected = (
            model.sample(prompts, edits, eos_token_id=None, compile=way) for way in (True, False)
        )
        assert got.text == expected.text
        close(got.logprobs, expected.logprobs, 2e-3)
    assert counters["stats"]["unique_graphs"] == 1
    if model.hf.device.type == "cuda":
        assert not counters["inductor"]["cudagraph_skips"]


def test_the_device_draws_the_noise_that_the_host_would():
    keys = np.array([0, 1, -1, 2**62])
    close(*(hashed_noise(keys, 262_144, torch.device(place)) for place in (DEVICE, "cpu")))
