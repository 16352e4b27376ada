"""What is free, and keeping to it."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import causal
from causal.engine import memory
from tests.families import build

# An example's number can be read from its first token.
IDS = np.column_stack([np.arange(3, 23), np.random.default_rng(0).integers(23, 59, (20, 3))])
NUMBERED = causal.Pairs(IDS, np.column_stack([IDS[:, :-1], IDS[:, -1] ^ 1]), 3, 4)


@pytest.mark.filterwarnings("ignore::causal.CausalWarning")
def test_learn_mask_keeps_to_its_budget_to_the_end():
    model, sizes = causal.load(build("llama")), []
    with model.hf.model.embed_tokens.register_forward_hook(
        lambda m, a, out: sizes.append(len(out))
    ):
        causal.learn_mask(model, NUMBERED, "head", size=2, steps=2, memory=1)
    assert max(sizes) <= 2


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 9000, "memory.current": 5000, "memory.stat": "inactive_file 1000"},
        {"job/memory.max": 6000, "job/memory.current": 1000, "job/step/memory.max": "max"},
        {"memory/job/memory.limit_in_bytes": 7000, "memory/job/memory.usage_in_bytes": 2000},
    ],
)
def test_the_default_budget_obeys_a_containers_limit(files, tmp_path, monkeypatch):
    from causal.engine.budget import budget_of

    for name, content in (files | {"membership": "0::/job/step"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    assert budget_of(None, torch.device("cpu")) == 5000 // 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -d")
def test_a_result_past_a_ulimit_is_refused_at_once():
    code = """
import resource, causal
from tests.families import build
model = causal.load(build("gpt2", n_inner=4096))
resource.setrlimit(resource.RLIMIT_DATA, (4_500_000 * 1024,) * 2)
prompts = causal.Prompts([list(range(3, 59))] * 1000, 1)
causal.ablate(model, prompts, "neuron", by=("layer", "unit", "position"))
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "CausalError" in printed and "5.5 GB" in printed
