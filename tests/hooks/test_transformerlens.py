"""TransformerLens's hook names give its tensors."""

import warnings

import pytest
import torch
import transformers as tf

import causal
from causal import CausalError
from tests.census.cells import word_tokenizer
from tests.families import build, tiny, tokens

# The last is the mask token, for BERT.
IDS = [*tokens(7, 1), 3]


def bridge_of(family, folder, **changes):
    bridges = pytest.importorskip("transformer_lens.model_bridge")
    hf = build(family, **changes)
    hf = tf.BertForMaskedLM(hf.config).eval() if family == "bert" else hf
    hf.save_pretrained(folder)
    tokenizer = word_tokenizer()
    return bridges.TransformerBridge.boot_transformers(
        str(folder), device="cpu", hf_model=hf, tokenizer=tokenizer
    )


@pytest.mark.parametrize(
    "family, changes, refused",
    [
        ("gpt2", {}, []),
        ("llama", {}, ["attn.hook_q"]),
        ("gemma2", {}, ["attn.hook_q"]),
        ("opt", {}, ["attn.hook_q"]),
        ("granite", {"embedding_multiplier": 3.0}, ["hook_embed"]),
        ("bert", {}, ["hook_attn_out"]),
    ],
)
@torch.no_grad()
def test_a_hook_name_gives_the_bridges_tensor_or_is_refused(family, changes, refused, tmp_path):
    from causal.hooks.transformerlens import _IN_BLOCK

    bridge = bridge_of(family, tmp_path, **changes)
    model = causal.load(bridge)
    if compared := family in ("gpt2", "llama", "gemma2"):
        bridge.set_use_attn_result(True)
    cache = bridge.run_with_cache(torch.tensor([IDS]))[1]
    names, right = {"hook_embed", *(f"blocks.1.{name}" for name in _IN_BLOCK)}, []
    if family in ("opt", "bert"):  # Their bridges give the weights under this name.
        names.remove("blocks.1.attn.hook_attn_scores")
    for name in sorted(names & cache.keys()):
        try:
            with warnings.catch_warnings(action="ignore"):
                got = model.run(IDS, record=name)[name]
        except CausalError:
            continue
        got = got.transpose(1, 2) if "pattern" in name or "scores" in name else got
        assert torch.allclose(got.flatten(), cache[name].flatten(), atol=1e-4), name
        right.append(name.removeprefix("blocks.1."))
    assert len(right) >= 8 and not set(refused) & set(right)
    kinds = {_IN_BLOCK.get(name) for name in right}
    assert not compared or kinds >= {"attn_in", "scores", "head_out", "mlp_in", "neuron_pre"}


@pytest.mark.parametrize("name", ["hook_mlp_in", "hook_attn_in", "ln1.hook_normalized"])
def test_a_name_on_the_other_side_of_a_norm_is_refused(name):
    with pytest.raises(CausalError, match="norm.*_in'"):
        causal.Site(f"blocks.0.{name}")


def test_the_axes_of_hook_pattern_are_pointed_out():
    with pytest.warns(causal.CausalWarning, match="head") as caught:
        tiny("gpt2").run(IDS, record="blocks.1.attn.hook_pattern")
    assert len(caught) == 1
