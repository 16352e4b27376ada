"""The model is checked when it is borrowed, and handed back as it was."""

import gc

import pytest
import torch

import causal
from causal import Add, Apply, CausalError, Site, Zero
from tests.conftest import S, close, state
from tests.families import WIDTH, build, random_pairs, tiny, tokens

IDS = tokens(6)
VECTOR = 2 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("kind", ["pattern", "resid_mid"])
def test_nothing_leaks_after_an_exception(error, kind):
    hf = build("gpt2", hidden_size=192).train()
    hf.lm_head.weight.requires_grad_(False)
    model, before = causal.load(hf), state(hf)
    logits = model.run(IDS).logits

    def fail(rows, where):
        raise error

    def inside():
        with model.edit(edit):
            hf(torch.tensor([IDS]))

    edit = Apply(Site(kind, 1), fail)
    for call in (
        model.run,
        model.generate,
        lambda ids, e: causal.sweep(model, ids, {0: e}),
        lambda *_: inside(),
    ):
        with pytest.raises(error):
            call(IDS, edit)
        assert state(hf) == before
    assert torch.equal(model.run(IDS).logits, logits)


def test_dropout_is_not_read_as_an_effect():
    hf = build("gpt2").train()
    with pytest.warns(causal.CausalWarning, match="same tokens"):
        result = causal.patch(causal.load(hf), causal.Pairs(IDS, IDS, 3, 4), "head", engine="plain")
    assert abs(result.effect).max() < 1e-6 and hf.training


def test_edit_nests_and_reaches_source_runs_and_the_users_hooks():
    model, pairs = causal.load(build("llama")), random_pairs()
    outer, inner = Zero(Site("head", 0, head=1)), Add(Site("resid_pre", 2, position=-1), VECTOR)
    with model.hf.model.layers[1].mlp.register_forward_hook(lambda m, a, out: out * 2):
        expected = model.run(IDS, [outer, inner]).logits[0]
        edited_clean = causal.score(model, pairs, outer)
        with model.edit(outer):
            with model.edit(inner):
                close(model.hf(torch.tensor([IDS])).logits[0, -1], expected)
            close(model.run(IDS, inner, "head").logits[0], expected)
            close(causal.patch(model, pairs, Site("resid_post", 2), by=()).edited, edited_clean)
    assert not torch.allclose(model.run(IDS, [outer, inner]).logits[0], expected)


def test_patterns_under_sdpa_are_causal_and_sum_to_one(gpt2):
    patterns = gpt2.run(S, record=Site("pattern", 3))[Site("pattern", 3)][0].transpose(0, 1)
    close(patterns.sum(-1), torch.ones(12, 5))
    assert not patterns.triu(1).any() and gpt2.hf.config._attn_implementation == "sdpa"


@pytest.mark.slow
def test_memory_does_not_creep():
    def tensors():
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    model, pairs, site = tiny("gpt2"), random_pairs(), Site("head", 1, head=0)
    causal.patch(model, pairs, site)
    gc.collect()
    gc.disable()
    try:
        before = tensors()
        for _ in range(200):
            causal.patch(model, pairs, site)
        assert tensors() <= before + 20
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.filterwarnings("ignore:The largest mean effect")
def test_half_precision_is_near_float32_and_overflow_is_reported(dtype):
    model, pairs = causal.load(build("llama").to(dtype)), random_pairs()
    result = causal.patch(model, pairs, "head", precision="full")
    assert result.info["runner"] == "suffix"
    close(
        result.edited,
        causal.patch(tiny("llama"), pairs, "head").edited,
        25 * torch.finfo(dtype).eps,
    )
    with pytest.warns(causal.CausalWarning, match="not finite"):
        causal.score(model, pairs, Add("mlp_out", 1e39))


def test_gradient_checkpointing_is_refused_under_an_edit():
    model = causal.load(build("llama").train())
    model.hf.activation_checkpointing_enable()
    with model.edit(Zero("mlp_out")), pytest.raises(CausalError, match="checkpointing"):
        model.hf(torch.tensor([IDS]))
