import functools
import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import GPTJPreTrainedModel

import causal

A = "When Mary and John went to the store, John gave a drink to"
B = "When Mary and John went to the store, Mary gave a drink to"
S = "The capital of France is"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SST = "distilbert-base-uncased-finetuned-sst-2-english"
# For tests of the numbers alone, whose random prompts and edits draw these warnings.
unadvised = pytest.mark.filterwarnings(
    "ignore:.*(have (no|an) effect|had any effect|reads only the first|leaves their positions out"
    "|do not line up|is over a single prompt)"
)

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    # Notebook kernels too: with more threads than cores, they run several times slower.
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    # Else each full collection walks all of torch and transformers.
    gc.freeze()
    gc.set_threshold(20_000)


@functools.cache
def real(name):
    """Shared between tests, so never change it."""
    return causal.model.load(name)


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


# Those in which the fast engine skips layers but not positions.
WHOLE_SEQUENCES = ("gpt_neo", "bloom", "t5", "bart")
# GPT-J's attention became pluggable after transformers 5.23.
WHOLE_SEQUENCES += ("gptj",) * (not GPTJPreTrainedModel._supports_attention_backend)


def both(method, model, *args, tolerance=1e-4, runner=None, **options):
    fast, plain = (method(model, *args, engine=engine, **options) for engine in ("fast", "plain"))
    runner = runner or ("replay" if model.hf.config.model_type in WHOLE_SEQUENCES else "suffix")
    assert (fast.info["engine"], plain.info["engine"]) == ("fast", "plain")
    assert (fast.info["runner"], plain.info["runner"]) == (runner, "plain")
    close(fast.edited, plain.edited, tolerance)
    close(fast.baseline, plain.baseline, tolerance)
    return fast


def state(hf):
    hooks = [(list(m._forward_hooks), list(m._forward_pre_hooks)) for m in hf.modules()]
    modes = [(m.training, "forward" in vars(m), "generate" in vars(m)) for m in hf.modules()]
    return hooks, modes, [p.requires_grad for p in hf.parameters()], hf.config._attn_implementation


def numbers(result):
    """All of a result's numbers, in one array."""
    if isinstance(result, list | tuple):
        return np.concatenate([numbers(part) for part in result])
    if hasattr(result, "dataset"):
        return numbers([array for array in result.dataset.values() if array.dtype.kind in "fib"])
    if isinstance(result, causal.Circuit | causal.LearnedMask):
        result = result.to_frame()
    if hasattr(result, "select_dtypes"):
        result = result.select_dtypes("number").to_numpy(float, na_value=np.nan)
    return np.ravel(result.detach().cpu() if isinstance(result, torch.Tensor) else result).astype(
        float
    )


def pytest_collection_modifyitems(items):
    """The notebooks take longest. Run last, they would leave the other worker idle."""
    items.sort(key=lambda item: item.path.name != "test_manual.py")
