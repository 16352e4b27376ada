"""Gradient methods against autograd, Captum and their conservation laws."""

from functools import partial

import pytest
import torch

import causal
from causal import CausalError, Prompts
from causal.hooks.lowlevel.attention import configs_of
from tests.conftest import close
from tests.families import build, pairs_for, random_pairs, tiny, tokens
from tests.toys import WEIGHTS, linear

IDS = tokens(6)
ONE = Prompts(IDS, 3, 4)


def scores(model, prompts, method, **options):
    return causal.attribute(model, prompts, method, **options).scores[0]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_gradients_equal_autograd(family):
    model = tiny(family)
    embedded = model.hf.get_input_embeddings()(torch.tensor([IDS])).detach().requires_grad_()
    logits = model.hf(inputs_embeds=embedded).logits[0, -1]
    for prompts, target in (
        (ONE, logits[3] - logits[4]),
        (Prompts(IDS, 3), logits.softmax(0)[3].logit()),
        (IDS, logits.softmax(0).max().logit()),
    ):
        (slope,) = torch.autograd.grad(target, embedded, retain_graph=True)
        close(scores(model, prompts, "gradient_norm"), slope[0].abs().sum(-1))
        close(scores(model, prompts, "gradient_x_input"), (slope * embedded)[0].sum(-1))
        close(scores(model, prompts, "smoothgrad", noise=0, samples=3), slope[0].abs().sum(-1))


def test_integrated_gradients_equal_captums():
    from captum.attr import IntegratedGradients

    hf = tiny("gpt2").hf
    embedded = hf.transformer.wte(torch.tensor([IDS])).detach()
    explainer = IntegratedGradients(lambda x: hf(inputs_embeds=x).logits[:, -1, 3])
    result = causal.attribute(
        tiny("gpt2"),
        Prompts(IDS, 3),
        "integrated_gradients",
        baseline="zero",
        steps=50,
        metric="logit",
    )
    close(result.scores, explainer.attribute(embedded).sum(-1))
    assert abs(result.completeness_error) < 1e-2
    with pytest.warns(causal.CausalWarning, match="Raise steps"):
        causal.attribute(tiny("gpt2"), ONE, "integrated_gradients", steps=1)


def test_steps_are_added_until_integrated_gradients_add_up():
    # The path is flat but for one steep place, which falls between fixed steps.
    def steep(logits, data):
        return logits[:, 1] + 3 * torch.tanh(150 * (logits[:, 1] - 0.37 * total))

    total = WEIGHTS[IDS].sum()
    explain = partial(causal.attribute, linear(), method="integrated_gradients", metric=steep)
    ends = steep(torch.tensor([[0, 0], [0, total]]), {})
    expected = WEIGHTS[IDS] * (ends[1] - ends[0]) / total
    found = explain(Prompts([IDS[:2], IDS], 1), baseline="zero")
    assert abs(found.scores[1] / expected.numpy() - 1).max() < 0.01
    with pytest.warns(causal.CausalWarning, match="Raise steps"):
        explain(Prompts(IDS, 1), baseline="zero", steps=50)


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5"])
def test_added_steps_agree_with_many_fixed_ones(family):
    prompts = pairs_for(family, lengths=(4, 7), answer_lengths=(2, 1))
    found, expected = (
        causal.attribute(tiny(family), prompts, "integrated_gradients", steps=steps).scores
        for steps in (None, 400)
    )
    assert (abs(found - expected).sum("position") < 0.02 * abs(expected).sum("position")).all()


@pytest.mark.slow
def test_integrated_gradients_add_up_on_gpt2(gpt2):
    prompt = Prompts("Can you stop the dog from", " barking")
    found = causal.attribute(gpt2, prompt, "integrated_gradients")
    ids = gpt2.tokenizer(prompt.text[0]).input_ids
    logits = gpt2.hf(torch.tensor([[gpt2.tokenizer.eos_token_id] * len(ids), ids])).logits[:, -1]
    odds = logits.double().softmax(-1)[:, gpt2.tokenizer(" barking").input_ids[0]].logit()
    assert found.scores.sum().item() == pytest.approx(odds.diff().item(), rel=0.01)


@pytest.mark.parametrize("metric", [None, "log_odds", "logprob", "prob_diff"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "neox", "bert", "t5", "bloom"])
def test_deeplift_is_complete(family, metric):
    result = causal.attribute(tiny(family), pairs_for(family), "deeplift", metric=metric)
    assert abs(result.completeness_error).max() < 1e-3 < abs(result.dataset["difference"]).max()


def test_lrp_conserves_relevance_where_nothing_absorbs_it():
    hf = build("llama")
    for block in hf.model.layers:
        block.self_attn.o_proj.weight.data.zero_()
    model = causal.load(hf)
    close(scores(model, ONE, "lrp").sum(), causal.score(model, ONE)[0])


def test_lrp_with_fixed_attention_conserves_all_relevance():
    model = tiny("llama")
    close(scores(model, ONE, "lrp", fixed_attention=True).sum(), causal.score(model, ONE)[0])


def test_lrp_gives_values_half():
    hf = build("llama", num_hidden_layers=1)
    hf.model.layers[0].self_attn.q_proj.weight.data.zero_()
    hf.model.layers[0].mlp.down_proj.weight.data.zero_()
    model = causal.load(hf)
    direct = {
        s: causal.logit_attribution(model, ONE, s, by=()).effect[0] for s in ("embed", "attn_out")
    }
    close(scores(model, ONE, "lrp").sum(), direct["embed"] + direct["attn_out"] / 2)


@pytest.mark.parametrize("fixed_attention", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5", "bart"])
def test_lrp_around_the_fused_kernel_equals_lrp_through_each_step(family, fixed_attention):
    found = []
    for backend in ("sdpa", "eager"):
        hf = build(family)
        for config in configs_of(list(hf.modules())):
            config._attn_implementation = backend
        model, prompts = causal.load(hf), pairs_for(family)
        found.append(causal.attribute(model, prompts, "lrp", fixed_attention=fixed_attention))
    close(found[0].scores, found[1].scores)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_deeplift_refuses_experts_that_the_baseline_is_not_routed_to(experts):
    hf = build("mixtral")
    hf.set_experts_implementation(experts)
    with pytest.raises(CausalError, match="another route"):
        causal.attribute(causal.load(hf), random_pairs([5, 4]).clean, "deeplift")
