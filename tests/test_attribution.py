import itertools
import math

import networkx as nx
import numpy as np
import pytest
import torch

import causal
from causal import CausalError, Prompts, Site
from causal.attribution.flows import maximum_flows, with_residual
from causal.attribution.methods import METHODS
from tests import reference
from tests.conftest import SST, close, real
from tests.families import build, pairs_for, tiny, tokens
from tests.toys import WEIGHTS, keyed, keyed_classifier, linear

IDS = tokens(6)
ONE = Prompts(IDS, 3, 4)
UNTARGETED = ("attention", "rollout", "flow", "norm", "alti", "value_zeroing", "diffmask")


def scores(model, prompts, method, **options):
    return causal.attribute(model, prompts, method, **options).scores[0]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_gradients_equal_autograd(family):
    model = tiny(family)
    embedded = model.hf.get_input_embeddings()(torch.tensor([IDS])).detach().requires_grad_()
    logits = model.hf(inputs_embeds=embedded).logits[0, -1]
    for prompts, target in (
        (ONE, logits[3] - logits[4]),
        (Prompts(IDS, 3), logits[3]),
        (IDS, logits.max()),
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
        tiny("gpt2"), Prompts(IDS, 3), "integrated_gradients", baseline="zero"
    )
    close(result.scores, explainer.attribute(embedded).sum(-1))
    assert abs(result.completeness_error) < 1e-2
    with pytest.warns(causal.CausalWarning, match="Raise steps"):
        causal.attribute(tiny("gpt2"), ONE, "integrated_gradients", steps=1)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "neox", "bert", "t5", "bloom"])
def test_deeplift_is_complete(family):
    result = causal.attribute(tiny(family), pairs_for(family), "deeplift")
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


@torch.no_grad()
def margin(hf, ids, mask=None):
    chances = hf(torch.tensor([ids]), attention_mask=mask).logits[0, -1].softmax(-1)
    return float(chances[3] - chances[4])


@pytest.mark.parametrize("length", [6, 30])
def test_erasure_equals_loops_by_hand(length):
    model, ids = tiny("gpt2"), tokens(length)
    prompts, whole = Prompts(ids, 3, 4), margin(model.hf, ids)
    masked = [
        whole - margin(model.hf, ids, (torch.arange(length) != i)[None].long())
        for i in range(1, length)
    ]
    close(scores(model, prompts, "erasure")[1:], masked, 1e-6)
    for removal, put, options in (
        ("delete", [], {}),
        ("token", [9], {"token": 9}),
        ("background", [8], {"over": [[8]]}),
    ):
        expected = [whole - margin(model.hf, ids[:i] + put + ids[i + 1 :]) for i in range(length)]
        close(scores(model, prompts, "erasure", removal=removal, **options), expected, 1e-6)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "opt"])
def test_long_and_short_erasure_agree(family, monkeypatch):
    prompts = Prompts([IDS], [[3, 4]], [[5, 6]])
    short = scores(tiny(family), prompts, "erasure", metric="logit_diff")
    monkeypatch.setattr("causal.attribution.interventions._LONG", 0)
    close(scores(tiny(family), prompts, "erasure", metric="logit_diff"), short)


def test_infilling_draws_from_a_masked_model(gpt2):
    prompts, options = (
        Prompts("The capital of France is", " Paris"),
        {"removal": "infill", "filler": real("bert-base-uncased")},
    )
    found = scores(gpt2, prompts, "erasure", **options)
    assert (
        found[3] > 0.5 * causal.score(gpt2, prompts, metric="prob") and abs(found[2]) < found[3] / 4
    )


def test_exact_shapley_values_follow_their_definition():
    model, ids = tiny("gpt2"), IDS[:4]

    def value(kept):
        return reference.logit_diff(
            model.hf, [t if i in kept else 0 for i, t in enumerate(ids)], 3, 4
        )

    expected = np.zeros(4)
    for order in itertools.permutations(range(4)):
        for rank, player in enumerate(order):
            expected[player] += (value(order[: rank + 1]) - value(order[:rank])) / math.factorial(4)
    prompts = Prompts(ids, 3, 4)
    close(scores(model, prompts, "shapley", removal="token"), expected)
    close(
        scores(model, prompts, "shapley", removal="token", exact_up_to=0, samples=800),
        expected,
        0.1,
    )
    close(scores(model, prompts, "kernel_shap", removal="token", samples=3000), expected, 0.1)
    close(expected.sum(), value(range(4)) - value(()))


@pytest.mark.parametrize("method", ["shapley", "kernel_shap", "lime"])
def test_surrogates_recover_a_linear_model(method):
    close(
        scores(linear(), Prompts(IDS, 1), method, removal="token", samples=400), WEIGHTS[IDS], 0.02
    )


@pytest.mark.parametrize("method", [name for name in METHODS if name not in UNTARGETED])
def test_a_foil_equal_to_the_answer_gives_zero(method):
    assert not scores(tiny("llama"), Prompts(IDS, 3, 3), method).any()


@pytest.mark.filterwarnings("ignore:.*(Raise steps|add up)")
@pytest.mark.parametrize("family", ["llama", "bert", "t5"])
@pytest.mark.parametrize("method", METHODS)
def test_scores_do_not_depend_on_padding(method, family):
    prompts = pairs_for(family, lengths=(4, 7), answer_lengths=(2, 1)).clean
    if family == "t5" and method in UNTARGETED[1:-1]:
        with pytest.raises(CausalError, match="encoder-decoder"):
            causal.attribute(tiny(family), prompts, method)
        return
    options = {"steps": 5} if method == "diffmask" else {}
    together, alone = (
        scores(tiny(family), own, method, **options) for own in (prompts, prompts[0])
    )
    close(together[:4], alone, 1e-3)
    assert together[4:].isnull().all() and alone.any()


def test_rollout_and_flow_on_the_hand_worked_case():
    layer = with_residual(np.array([[1, 0], [0.5, 0.5]]))
    close(maximum_flows([layer, layer], 1), [0.5, 0.75], 1e-8)
    hf = build("llama", num_hidden_layers=2)
    for block in hf.model.layers:
        block.self_attn.q_proj.weight.data.zero_()
    model = causal.load(hf)
    close(scores(model, IDS[:2], "rollout"), [0.4375, 0.5625])
    close(scores(model, IDS[:2], "flow"), [0.4, 0.6])
    for method in ("rollout", "flow"):
        close(scores(model, IDS, method, correct=True), np.full(6, 1 / 6))


@pytest.mark.parametrize("family, readout", [("gpt2", 5), ("bert", 0)])
def test_flow_equals_networkx(family, readout):
    graph = causal.attention_graph(tiny(family), IDS)
    flows = np.array(
        [nx.maximum_flow_value(graph, (0, i), (3, readout), "weight") for i in range(6)]
    )
    close(scores(tiny(family), IDS, "flow"), flows / flows.sum(), 1e-6)


@torch.no_grad()
def test_norm_alti_and_value_zeroing_by_hand():
    model = tiny("gpt2")
    seen, out = reference.forward(model.hf, IDS)[1], model.hf.transformer.h[0].attn.c_proj
    terms = torch.einsum(
        "hk,khu,hud->kd", seen["pattern", 0][-1], seen["v", 0], out.weight.view(4, 8, 32)
    )
    close(scores(model, IDS, "attention", layer=0), seen["pattern", 0][-1].mean(0))
    close(scores(model, IDS, "norm", layer=0), terms.norm(dim=-1))
    terms[-1] += seen["resid_pre", 0][-1]
    total = seen["resid_mid", 0][-1]
    shares = (total.abs().sum() - (total - terms).abs().sum(-1)).clamp_min(0)
    close(scores(model, IDS, "alti", layer=0), shares / shares.sum())
    after = Site("resid_post", 1, position=-1)
    zeroed = torch.cat(
        [model.run(IDS, causal.Zero(Site("v", 1, position=i)), after)[after] for i in range(6)]
    )
    distances = 1 - torch.cosine_similarity(zeroed, seen["resid_post", 1][-1:])
    close(
        scores(model, IDS, "value_zeroing", layer=1, roll_out=False),
        distances / distances.sum(),
        1e-3,
    )


@pytest.mark.parametrize("family", ["gemma2", "bert"])
@torch.no_grad()
def test_attention_terms_add_up_through_norms(family):
    from causal.hooks.terms import KINDS, Terms

    hf = build(family)
    for name, parameter in hf.named_parameters():
        parameter.mul_(not name.endswith("bias"))
    model, sites = causal.load(hf), {kind: Site(kind, 1) for kind in (*KINDS, "resid_mid")}
    run = model.run(IDS, record=list(sites.values()))
    values = {
        kind: run[site][0].reshape(6, -1, run[site].shape[-1]) for kind, site in sites.items()
    }
    terms = Terms(model._network.anatomy, 1, values)
    ((rows, own),) = terms.blocks()
    close(
        terms.after(rows, own).sum(1) + terms.after(rows, terms.stream), values["resid_mid"][:, 0]
    )


@pytest.mark.parametrize("kind", ["attention", "routes"])
def test_graphs_prune_block_and_save(kind, tmp_path):
    model = tiny("llama")
    graph = causal.attention_graph(model, IDS, kind=kind)
    close([graph.in_degree(node, "weight") for node in graph if node[0]], np.ones(18))
    pruned = graph.pruned(0.05)
    assert 0 < pruned.number_of_edges() < graph.number_of_edges()
    assert all(nx.has_path(pruned, node, (3, 5)) for node in pruned)
    site = Site("pattern", 1, position=4, key=2)
    assert not model.run(IDS, graph.block((1, 2), (2, 4)), site)[site].any()
    pruned.save(tmp_path / "graph.nc")
    assert nx.utils.graphs_equal(causal.load_result(tmp_path / "graph.nc"), pruned)


def test_interactions_show_redundancy():
    result = causal.interactions(
        real(SST), Prompts("mediocre, maybe even bad", "NEGATIVE", "POSITIVE")
    )
    frame, words = result.to_frame(), result.dataset["tokens"][0].to_numpy().tolist()
    with_bad = frame[frame["other"] == words.index("bad")]
    assert with_bad.iloc[0]["position"] < words.index(",") and with_bad.iloc[0]["alone"] < -1
    assert causal.interactions(linear(), IDS, removal="token").strength.max() < 1e-8


@pytest.mark.filterwarnings("ignore:.*no such set")
@pytest.mark.parametrize("goal", ["keep", "anchor", "reduce", "flip"])
def test_smallest_sets_find_the_deciding_token(goal):
    model, (ids, labels, places) = keyed_classifier(), keyed(12, 0)
    found = causal.smallest_set(model, ids, goal, removal="token", token=20).scores.to_numpy()
    keys = np.eye(8, dtype=bool)[places]
    # Without its key the model still guesses one class, which then needs no token.
    guessed = model.hf(torch.tensor(np.where(keys, 20, ids))).logits.argmax(1).numpy() == labels
    blank = model.hf(torch.full((1, 8), 20)).logits.argmax().item() == labels
    decided = ~guessed & ~blank
    assert decided.sum() >= 6 and (found == keys)[decided].all()


@pytest.mark.parametrize("seed", range(3))
def test_the_smallest_set_of_a_linear_model_is_its_largest_weights(seed):
    ids = tokens(7, seed)
    weights = WEIGHTS[ids].numpy() * np.sign(WEIGHTS[ids].sum().item())
    order = np.argsort(-weights)
    needed = order[: (weights[order].cumsum() > weights.sum()).argmax() + 1]
    found = causal.smallest_set(linear(), ids, "flip", token=0).scores[0]
    assert np.flatnonzero(found).tolist() == sorted(needed)


def test_contrastive_projection_keeps_the_logit_difference():
    model, text = causal.load(build("bert", num_labels=4)), [IDS, IDS[:3]]
    data = causal.contrastive_projection(model, Prompts(text, 2, 0)).dataset
    close(data["logits"], model.run(text).logits)
    close(*(data[name][:, 2] - data[name][:, 0] for name in ("logits", "projected_logits")))
    assert np.linalg.matrix_rank(data["projected"], tol=1e-4) == 1


def test_foils_answer_tokens_and_words(gpt2):
    text = "Seoul is the unforgettable capital of"
    top = gpt2.run(text).logits[0].topk(3).indices.tolist()
    assert causal.likely_foils(gpt2, text, 2)["id"].tolist() == top[1:]
    close(
        scores(gpt2, text, "lrp", contrast=True), scores(gpt2, Prompts(text, top[0], top[1]), "lrp")
    )
    each = causal.attribute(gpt2, Prompts(text, " South Korea"), "gradient_norm", per_token=True)
    close(each.scores[1], scores(gpt2, Prompts(text + " South", " Korea"), "gradient_norm"), 1e-2)
    raw = causal.attribute(gpt2, [text, "Hi, can't"], "gradient_x_input")
    words = raw.words()
    assert words.to_frame()["token"].tolist() == [
        "Seoul",
        " is",
        " the",
        " unforgettable",
        " capital",
        " of",
        "Hi",
        ",",
        " can't",
    ]
    close(words.scores.sum("position"), raw.scores.sum("position"))
    close(abs(raw.normalized().scores).sum("position"), [1, 1])


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("name", ["gpt2", SST])
def test_text_shows_as_typed(name):
    from html.parser import HTMLParser

    text = "<script>A $x$ 😀 日本語 שלום"
    result = causal.compare(
        *(causal.attribute(real(name), text, m) for m in ("rollout", "gradient_norm"))
    )
    parser, seen = HTMLParser(), []
    parser.handle_data = seen.append
    parser.feed(result._repr_html_())
    assert "".join(seen).count(text) == 2 and "<script" not in result._repr_html_()
    drawn = result.plot().axes[0].texts
    assert "<script>A$x$😀日本語" in "".join(own.get_text() for own in drawn)
    assert not any(own.get_parse_math() for own in drawn)


def test_unknown_options_are_refused():
    with pytest.raises(CausalError, match="option of rollout 'steps'"):
        causal.attribute(tiny("gpt2"), IDS, "rollout", steps=3)


def test_a_neighbours_long_answer_changes_nothing():
    together = scores(tiny("gpt2"), Prompts([IDS, IDS], [[3], [4, 5]]), "gradient_x_input")
    close(together, scores(tiny("gpt2"), Prompts(IDS, 3), "gradient_x_input"))


def test_a_regression_model_is_explained_through_a_function():
    model = causal.load(build("bert", num_labels=1))
    result = causal.attribute(
        model, IDS, "shapley", removal="token", metric=lambda out, data: out[:, 0]
    )
    close(result.scores.sum(), (model.run(IDS).logits - model.run([0] * 6).logits)[0, 0])


def test_words_in_other_scripts_and_with_apostrophes():
    from causal.data.pieces import word_numbers

    found = ["[CLS]", "don", "'", "t", " '", "go", " 东", "京", "", " caf", "é"]
    assert word_numbers(found, [True] + [False] * 10) == [0, 1, 1, 1, 2, 3, 4, 5, 5, 6, 6]


@pytest.mark.parametrize("method", ["rollout", "flow"])
def test_the_correction_knows_sliding_windows(method):
    hf = build("mistral")
    for layer in hf.model.layers:
        layer.self_attn.q_proj.weight.data.zero_()
    found = causal.attribute(causal.load(hf), tokens(9), method, correct=True)
    close(found.scores, np.full((1, 9), 1 / 9))


@pytest.mark.parametrize("method", ["alti", "norm"])
def test_attention_terms_in_float64(method):
    found = causal.attribute(causal.load(build("neox").double()), IDS, method)
    close(found.scores, causal.attribute(tiny("neox"), IDS, method).scores)


def test_per_token_rows_are_named_and_do_not_move_an_edit():
    model, prompt = tiny("llama"), Prompts([IDS], [[7, 8]])
    frame = causal.attribute(model, prompt, per_token=True).to_frame()
    assert set(frame.source) == {0} and frame.target.nunique() == 2
    with model.edit(causal.Zero(Site("mlp_out", position=-1))):
        with pytest.raises(CausalError, match="would move"):
            causal.attribute(model, prompt, per_token=True)


def test_an_mlps_share_of_a_route_follows_its_formula():
    model, kinds = tiny("llama"), [Site("resid_mid", 1), Site("mlp_out", 1)]
    stream, mlp = (own[0, 4] for own in model.run(IDS, record=kinds)[kinds])
    near = [max(0, (stream + mlp).abs().sum() - other.abs().sum()) for other in (stream, mlp)]
    close(causal.attention_graph(model, IDS, kind="routes").nodes[2, 4]["mlp"], near[0] / sum(near))
