"""The user's model under `model.edit` and `generate`, and afterwards."""

import gc

import pytest
import torch
from torch import nn
from transformers import GenerationConfig

import causal
from causal import Add, Apply, CausalError, Patch, Site, Zero
from causal.hooks import HookManager
from tests import reference
from tests.conftest import A, S, close
from tests.families import WIDTH, build, random_pairs, tiny, tokens

IDS = tokens(6)
VECTOR = 2 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))


def state(hf):
    hooks = [(list(m._forward_hooks), list(m._forward_pre_hooks)) for m in hf.modules()]
    modes = [(m.training, "forward" in vars(m), "generate" in vars(m)) for m in hf.modules()]
    return hooks, modes, [p.requires_grad for p in hf.parameters()], hf.config._attn_implementation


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


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("position", [2, -1, "generated", None])
@pytest.mark.parametrize("kind", ["resid_pre", "v"])
def test_generation_equals_a_loop_by_hand_with_or_without_a_cache(family, position, kind):
    model, prompts = tiny(family), [IDS, tokens(4, 1)]
    vector = VECTOR if kind == "resid_pre" else 2 * VECTOR[:8]
    edit, expected = Add(Site(kind, 1, position=position), vector), []
    for prompt in prompts:
        ids, n = list(prompt), len(prompt)
        at = {-1: n - 1, "generated": slice(n, None), None: slice(None)}.get(position, position)

        def change(at_kind, layer, tensor, seen, at=at):
            if (at_kind, layer) == (kind, 1):
                tensor[at] += vector

        for _ in range(5):
            ids.append(int(reference.forward(model.hf, ids, change)[0][-1].argmax()))
        expected.append(ids[n:])
    options = {"max_new_tokens": 5, "eos_token_id": None}
    for cache in (True, False):
        assert model.generate(prompts, edit, use_cache=cache, **options) == expected
    padded = torch.tensor([prompts[0], [0, 0, *prompts[1]]])
    with model.edit(edit):
        own = model.hf.generate(
            padded, attention_mask=(padded > 0).long(), do_sample=False, **options
        )
    assert own[:, 6:].tolist() == expected


def test_steered_text_does_not_depend_on_its_batch(gpt2):
    edit = Zero(Site("head", 9, head=9))
    assert gpt2.generate([S, A], edit, max_new_tokens=10) == [
        gpt2.generate(text, edit, max_new_tokens=10)[0] for text in (S, A)
    ]


def test_patterns_under_sdpa_are_causal_and_sum_to_one(gpt2):
    patterns = gpt2.run(S, record=Site("pattern", 3))[Site("pattern", 3)][0].transpose(0, 1)
    close(patterns.sum(-1), torch.ones(12, 5))
    assert not patterns.triu(1).any() and gpt2.hf.config._attn_implementation == "sdpa"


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
    result = causal.patch(model, pairs, "head")
    assert result.info["runner"] == "suffix"
    close(
        result.edited,
        causal.patch(tiny("llama"), pairs, "head").edited,
        25 * torch.finfo(dtype).eps,
    )
    with pytest.warns(causal.CausalWarning, match="not finite"):
        causal.score(model, pairs, Add("mlp_out", 1e39))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.out = (
            nn.Embedding(61, 8),
            nn.LSTM(8, 6, batch_first=True),
            nn.Linear(6, 2),
        )

    def forward(self, ids):
        return self.out(self.lstm(self.embed(ids))[0][:, -1])


def test_hook_manager_on_an_lstm():
    net, ids, other = Tagger(), torch.tensor([IDS]), torch.tensor([tokens(6, 3)])
    hooks, site = HookManager(net), Site("module", path="lstm", unit=3, position=-1)
    last = net.lstm(net.embed(ids))[0][:, -1]
    close(hooks.run(ids, record=site)[site], last[:, 3])
    with hooks.edit(Zero(site)):
        close(net(ids), net.out(last * (torch.arange(6) != 3)))
    close(hooks.run(ids, edits=Patch(Site("module", path="embed"), other)).output, net(other))
    with pytest.raises(CausalError, match="Did you mean 'lstm'"):
        hooks.run(ids, edits=Zero(Site("module", path="ltsm")))


def test_a_generation_config_is_obeyed():
    model, config = tiny("llama"), GenerationConfig(max_new_tokens=3, min_new_tokens=3)
    expected = model.hf.generate(torch.tensor([IDS]), generation_config=config)[0, 6:].tolist()
    assert model.generate(IDS, generation_config=config) == [expected] and len(expected) == 3


def test_gradient_checkpointing_is_refused_under_an_edit():
    model = causal.load(build("llama").train())
    model.hf.activation_checkpointing_enable()
    with model.edit(Zero("mlp_out")), pytest.raises(CausalError, match="checkpointing"):
        model.hf(torch.tensor([IDS]))


@pytest.mark.parametrize("path", ["", "linear1"])
def test_a_time_first_transformer_layer(path):
    layer, inputs = nn.TransformerEncoderLayer(8, 2, 8).eval(), torch.ones(5, 3, 8).cumsum(0)
    hooks, whole = HookManager(layer), Site("module", path=path)
    assert hooks.run(inputs, record=whole)[whole].shape == (3, 5, 8)
    with pytest.raises(CausalError, match="source has 1 positions"):
        hooks.run(inputs, edits=Patch(whole, inputs[:1]))
