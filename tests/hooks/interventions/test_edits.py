"""Each site selector and edit against a hand-written hook or a closed form."""

import pytest
import torch

import causal
from causal import Add, Apply, Block, CausalError, Mean, Noise, Patch, Prompts, Set, Site, Zero
from tests import reference
from tests.conftest import close, unadvised
from tests.families import DECODERS, WIDTH, build, random_pairs, tiny, tokens

IDS, OTHER = tokens(8, 1), tokens(8, 2)
DIRECTIONS = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0))


def by_hand(model, kind, layer, function, ids=IDS):
    def change(at_kind, at_layer, tensor, seen):
        if at_kind == kind and layer in (None, at_layer):
            function(tensor)

    return reference.forward(model.hf, ids, change)[0][-1]


def test_zero_set_and_add():
    model, vector = tiny("llama"), DIRECTIONS[0]
    expected = by_hand(model, "neuron", 1, lambda t: t[2:4, 5].zero_())
    close(model.run(IDS, Zero(Site("neuron", 1, unit=5, position=[2, 3]))).logits[0], expected)
    expected = by_hand(model, "mlp_out", 0, lambda t: t[-2].copy_(vector))
    close(model.run(IDS, Set(Site("mlp_out", 0, position=-2), vector)).logits[0], expected)
    expected = by_hand(model, "resid_mid", None, lambda t: t.add_(vector))
    close(model.run(IDS, Add("resid_mid", vector)).logits[0], expected)


def test_edits_apply_in_the_order_given():
    model, site = tiny("gpt2"), Site("mlp_out", 1)
    assert (model.run(IDS, [Set(site, 1), Add(site, 2)], site)[site] == 3).all()
    assert (model.run(IDS, [Add(site, 2), Set(site, 1)], site)[site] == 1).all()


def test_values_may_differ_by_example():
    model, site = tiny("gpt2"), Site("resid_post", 0, position=-1)
    together = model.run([IDS, OTHER[:4]], Add(site, DIRECTIONS)).logits
    close(together[1], model.run(OTHER[:4], Add(site, DIRECTIONS[1])).logits[0])


def test_directions_confine_an_edit_to_their_span():
    model, basis = tiny("gpt2"), torch.linalg.qr(DIRECTIONS.T).Q
    site = Site("resid_pre", 1, directions=DIRECTIONS)
    close(
        model.run(IDS, Zero(site)).logits[0],
        by_hand(model, "resid_pre", 1, lambda t: t.sub_(t @ basis @ basis.T)),
    )
    source = reference.forward(model.hf, OTHER)[1]["resid_pre", 1]
    expected = by_hand(model, "resid_pre", 1, lambda t: t.add_((source - t) @ basis @ basis.T))
    close(model.run(IDS, Patch(site, OTHER)).logits[0], expected)
    apart = [site.replace(directions=row) for row in DIRECTIONS]
    close(model.run(IDS, Patch(apart, OTHER)).logits[0], expected)
    pairs = causal.Pairs(OTHER, IDS, 3, 4)
    swept = causal.patch(model, pairs, site, by="direction")
    close(swept.edited[1], causal.score(model, pairs.corrupt, Patch(apart[1], OTHER)))


def test_a_list_is_a_union_and_complement_is_the_rest():
    model = tiny("gpt2")
    overlapping = [Site("head", 1, head=[0, 1]), Site("head", 1, head=[1, 2])]
    close(
        model.run(IDS, Add(overlapping, 1.0)).logits,
        model.run(IDS, Add(Site("head", 1, head=range(3)), 1.0)).logits,
    )

    def keep_two(kind, layer, tensor, seen):
        if kind == "head":
            kept = torch.zeros_like(tensor)
            kept[:, 2], kept[-1, 0] = layer == 0, layer == 2
            tensor.mul_(kept)

    rest = causal.complement([Site("head", 0, head=2), Site("head", 2, head=0, position=-1)])
    close(model.run(IDS, Zero(rest)).logits[0], reference.forward(model.hf, IDS, keep_two)[0][-1])


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_block_renormalises(family):
    def knock_out(pattern):
        pattern[5:, :, 3:5] = 0
        pattern /= pattern.sum(-1, keepdim=True)

    prompts = Prompts(IDS, spans={"from": (3, 5), "to": (5, 8)})
    got = tiny(family).run(prompts, Block(Site("pattern", 1, position="to", key="from")))
    close(got.logits[0], by_hand(tiny(family), "pattern", 1, knock_out))
    with pytest.raises(CausalError, match="nothing to attend to"):
        tiny(family).run(IDS, Block(Site("pattern", 1, key=0)))


def test_noise_has_its_scale_and_ignores_the_batch():
    model, site = tiny("gpt2"), Site("resid_pre", 0)
    added = model.run(IDS, Noise(site, 2.0), site)[site] - model.run(IDS, record=site)[site]
    assert added.std() == pytest.approx(2, rel=0.15)
    close(
        model.run([OTHER[:3], IDS], Noise(site, 2.0)).logits[1],
        model.run(IDS, Noise(site, 2.0)).logits[0],
    )
    assert not torch.equal(*(model.run(IDS, Noise(site, 2.0, seed)).logits for seed in (0, 1)))


def test_apply_is_told_each_rows_place():
    site = Site("mlp_out", 1, unit=0)
    edit = Apply(site, lambda rows, where: (10.0 * where.example + where.position).to(rows))
    assert tiny("opt").run([IDS[:3], IDS[:2]], edit, site)[site].tolist() == [
        [0, 1, 2],
        [10, 11, 0],
    ]


def test_features_keep_the_reconstruction_error():
    sae_lens = pytest.importorskip("sae_lens")
    torch.manual_seed(0)
    model, sae = (
        tiny("gpt2"),
        sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=WIDTH, d_sae=20)),
    )
    site = Site("resid_pre", 1, features=sae)
    features = sae.encode(reference.forward(model.hf, IDS)[1]["resid_pre", 1])
    close(model.run(IDS, record=site)[site][0], features)
    unit = int(features.sum(0).argmax())
    expected = by_hand(
        model, "resid_pre", 1, lambda t: t.sub_(features[:, unit, None] * sae.W_dec[unit])
    )
    close(model.run(IDS, Zero(site.replace(unit=unit))).logits[0], expected)
    swept = causal.ablate(model, Prompts(IDS, 3, 4), site, by="unit")
    close(swept.edited[unit, 0], expected[3] - expected[4])


def test_gradients_reach_an_edit_and_not_the_weights():
    model, vector = causal.load(build("llama")), torch.zeros(WIDTH, requires_grad=True)
    model.run(IDS, Add(Site("resid_mid", 1), vector)).logits[0, 5].backward()
    assert all(p.grad is None and p.requires_grad for p in model.hf.parameters())
    (expected,) = torch.autograd.grad(
        by_hand(model, "resid_mid", 1, lambda t: t.add_(vector))[5], vector
    )
    close(vector.grad, expected)


@pytest.mark.parametrize("family", [*DECODERS, "granite", "bloom", "gptj", "mixtral"])
def test_branches_add_up_to_the_stream(family):
    kinds = ["resid_pre", "attn_out", "mlp_out", "resid_post"]
    *parts, after = tiny(family).run(IDS, record=kinds)[kinds]
    close(sum(parts), after)


@pytest.mark.parametrize("family", ["neox", "neox-sequential"])
def test_attention_feeds_its_own_mlp_only_in_a_sequential_block(family):
    site = Site("mlp_out", 1)
    before, after = (tiny(family).run(IDS, e, site)[site] for e in ((), Zero(Site("attn_out", 1))))
    assert torch.equal(before, after) == (family == "neox")


def test_grouped_queries_have_fewer_value_heads():
    assert causal.patch(tiny("llama"), random_pairs(), "v").edited.sizes["head"] == 2


def test_records_are_copies_of_only_what_was_asked(gpt2):
    site = Site("resid_pre", 0, position=100)
    recorded = gpt2.run(list(range(512)), Zero(Site("resid_mid", 0)), site)[site]
    assert recorded.untyped_storage().nbytes() == 768 * 4
    close(recorded[0], gpt2.hf.transformer.wte.weight[100] + gpt2.hf.transformer.wpe.weight[100])


@unadvised
def test_metrics_follow_their_formulas():
    model, prompts = tiny("gpt2"), Prompts([IDS], [[3, 4]], [[5]], data={"token": [7]})
    answer, foil = (reference.logprob(model.hf, IDS, target).detach() for target in ([3, 4], [5]))
    logits = reference.forward(model.hf, IDS)[0][-1]
    for metric, expected in {
        "logit_diff": answer - foil,
        "logprob": answer,
        "prob": answer.exp(),
        "prob_diff": answer.exp() - foil.exp(),
        "foil_odds": (foil - answer / 2).exp(),
        lambda out, data: out.gather(1, data["token"][:, None])[:, 0]: logits[7],
    }.items():
        close(causal.score(model, prompts, metric=metric)[0], expected, 1e-5)
    close(causal.score(model, Prompts(IDS, 7), metric="logit")[0], logits[7])
    edited = by_hand(model, "head", 1, lambda t: t.zero_()).log_softmax(-1)
    kl = (logits.softmax(-1) * (logits.log_softmax(-1) - edited)).sum()
    close(causal.score(model, IDS, Zero(Site("head", 1)))[0], kl)


def test_held_edits_stay_out_of_source_runs():
    model, pairs, held = tiny("llama"), causal.Pairs(OTHER, IDS, 3, 4), Zero(Site("head", 0))
    result = causal.patch(model, pairs, Site("resid_post", 2), by=(), edits=held)
    close(result.baseline, causal.score(model, pairs.corrupt, held))
    close(result.edited, causal.score(model, pairs))


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda m: Site("heads"), "Did you mean 'head'"),
        (lambda m: m.run(IDS, Zero(Site("head", 3))), "layer 3 is out of range"),
        (lambda m: m.run(IDS, Zero(Site("k", 0, head=2))), "2 key/value heads"),
        (lambda m: m.run(IDS, Zero(Site("head", position="who"))), "Unknown span 'who'"),
        (lambda m: m.run([IDS, IDS[:2]], Zero(Site("head", position=4))), "Example 1"),
        (lambda m: m.run(IDS, Zero(Site("head", position="generated"))), "selects nothing"),
        (lambda m: m.run(IDS, Add("mlp_out", torch.ones(5))), "does not broadcast"),
        (lambda m: m.run([IDS, [3] * 65]), "Example 1.*context length of 64"),
        (lambda m: m.run("text"), "no tokenizer"),
        (lambda m: Prompts(["a", ""]), "Example 1 is an empty prompt"),
        (lambda m: causal.Pairs(["a", "b"], ["c"] * 3), "clean has 2, corrupt has 3"),
        (lambda m: causal.patch(m, IDS, "head"), "Pass causal.Pairs"),
        (lambda m: causal.patch(m, random_pairs(), "head", by="heads"), "Did you mean 'head'"),
        (lambda m: causal.patch(m, random_pairs(), "head", memory="lots"), "not a size"),
        (lambda m: causal.patch(m, random_pairs(), "head", checkpoints="x"), "'checkpoint'"),
        (lambda m: causal.score(m, IDS, metric="logprob"), "needs answer="),
        (lambda m: m.run(IDS, Zero("expert")), "no mixture of experts"),
        (lambda m: tiny("t5").run(IDS, Zero("head")), "needs stack="),
        (lambda m: m.run(IDS, Zero("blocks.0.attn.hook_q")), "hook_rot_q"),
    ],
)
def test_bad_input_names_its_cause(make, words):
    with pytest.raises(CausalError, match=words):
        make(tiny("llama"))


def test_a_mean_at_a_prompt_position_ignores_answers():
    model, run = tiny("llama"), Prompts(IDS, 9)
    over, site = Prompts([tokens(4), OTHER], [[5, 6, 7]] * 2), Site("mlp_out", 1, position=4)
    # Only the longer prompt has a later token in that place, so all later tokens stand in.
    values = (reference.forward(model.hf, list(ids))[1]["mlp_out", 1][1:] for ids in over.text)
    expected = causal.score(model, run, Set(site, torch.cat(list(values)).mean(0)))
    close(causal.score(model, run, Mean(site, over)), expected)
    swept = causal.ablate(model, run, Site("mlp_out", 1), by="position", to="mean", over=over)
    close(swept.edited.sel(position=4), expected)


def test_setting_an_answers_values_on_its_foil_warns():
    model, pairs = tiny("llama"), random_pairs((5, 9), answer_lengths=(3, 3))
    site = Site("resid_pre", 1)
    with pytest.warns(causal.CausalWarning, match="foil's tokens"):
        causal.score(model, pairs, Set(site, model.run(pairs, record=site)[site]))


@pytest.mark.parametrize(("kind", "axis"), [("mlp_out", "position"), ("pattern", "key")])
def test_a_position_named_twice_has_one_gradient(kind, axis):
    def slope(selector):
        size = torch.tensor(0.1, requires_grad=True)
        logits = tiny("llama").run(IDS, Add(Site(kind, 1, **{axis: selector}), size)).logits
        return torch.autograd.grad(logits[0, 3], size)[0]

    close(slope([-1, 2, 7]), slope([2, 7]))


def test_a_causal_classifier_is_read_before_its_trailing_pad_tokens():
    model, prompt = tiny("gpt2-classifier"), Prompts([9, 12, 33, 0], 0, 1)
    named, counted = (Zero(Site("resid_post", -1, position=p)) for p in ("readout", 2))
    close(causal.score(model, prompt, named), causal.score(model, prompt, counted))
    assert causal.score(model, prompt, named) != causal.score(model, prompt)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_directions_are_projected_out_in_half_precision(dtype):
    model, whole = causal.load(build("llama").to(dtype)), Site("resid_pre", 1)
    basis = torch.linalg.qr(torch.randn(WIDTH, 2, generator=torch.Generator().manual_seed(0))).Q
    before, after = (
        model.run([5, 6, 7], e, whole)[whole].float()
        for e in ((), Zero(whole.replace(directions=basis.T)))
    )
    close(after, before - before @ basis @ basis.T, 0.05)
    assert (before @ basis).abs().max() > 0.2
