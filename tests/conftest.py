import functools
import os
from pathlib import Path

import pytest
import torch

import causal

A = "When Mary and John went to the store, John gave a drink to"
B = "When Mary and John went to the store, Mary gave a drink to"
S = "The capital of France is"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SST = "distilbert-base-uncased-finetuned-sst-2-english"
# For tests of the numbers alone, whose random prompts and edits draw these warnings.
unadvised = pytest.mark.filterwarnings(
    "ignore:.*(have (no|an) effect|had any effect|reads only the first|leaves their positions out"
    "|do not line up)"
)

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    # Notebook kernels too: with more threads than cores, they run several times slower.
    os.environ["OMP_NUM_THREADS"] = "1"


@functools.cache
def real(name):
    """Shared between tests, so never change it."""
    return causal.load(name)


@pytest.fixture
def gpt2():
    return real("gpt2")


@pytest.fixture
def pair():
    return causal.Pairs(A, B, " Mary", " John")


@pytest.fixture
def data():
    if "CAUSAL_DATA" not in os.environ:
        pytest.skip("CAUSAL_DATA does not name a folder of the public data sets")
    return Path(os.environ["CAUSAL_DATA"])


def close(got, expected, tolerance=1e-4):
    got, expected = (
        torch.as_tensor(v.to_numpy().copy() if hasattr(v, "to_numpy") else v)
        .detach()
        .cpu()
        .double()
        for v in (got, expected)
    )
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance / 10, equal_nan=True)
