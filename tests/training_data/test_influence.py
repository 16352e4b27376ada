import copy
import functools
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from captum.influence import TracInCP
from sklearn.linear_model import LogisticRegression

import causal
from causal import CausalError, Prompts
from causal.training_data.gradients import ExampleGradients
from tests.conftest import close, state
from tests.families import build, quick_first, tiny, tokens

TEXTS = [tokens(length, seed) for seed, length in enumerate([5, 3, 7, 4, 6, 5])]
LABELLED, ASKED = Prompts(TEXTS, [0, 1] * 3), Prompts(TEXTS[:3], [1, 1, 0])
PENALTY = 0.01


def logprob(hf, ids, answer=None):
    """Of the answer's tokens or class; without one, of the text."""
    ids = torch.tensor([ids])
    if "Classification" in type(hf).__name__:
        return hf(ids).logits[0].log_softmax(0)[answer]
    if hf.config.is_encoder_decoder:
        return -hf(ids, labels=torch.tensor([answer])).loss * len(answer)
    whole = torch.cat([ids, torch.tensor([answer or []]).long()], 1)
    each = hf(whole).logits[0, :-1].log_softmax(1).gather(1, whole[0, 1:, None])
    return each[-len(answer or each) :].sum()


def gradients(hf, layers, values):
    parameters = [p for path in layers for p in hf.get_submodule(path).parameters()]
    rows = (torch.autograd.grad(v, parameters, materialize_grads=True) for v in values)
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows]).double()


def relatively_close(got, expected, tolerance=1e-4):
    scale = float(abs(expected).max())
    close(got / scale, expected / scale, tolerance)


@pytest.mark.parametrize(
    "family",
    quick_first(["gpt2", "llama", "opt", "mixtral", "bloom", "bert", "distilbert", "bart", "t5"]),
)
@pytest.mark.parametrize("tests", [1, 3])
@pytest.mark.filterwarnings("ignore:.*are left out, first .*mlp")
def test_tracin_is_the_product_of_autograds_gradients(family, tests):
    model = tiny(family)
    classes, before = model.encoder.task == "classifier", state(model.hf)
    answers = [0, 1] * 3 if classes else [tokens(1 + i % 2, i) for i in range(6)]
    foils = [1, 0, 1] if classes else [[9, 8]] * 3
    test = Prompts(TEXTS[:3], answers[:3], foils)[:tests]
    found = causal.influence(model, Prompts(TEXTS, answers), test, "tracin")
    of = functools.partial(logprob, model.hf)
    train = gradients(model.hf, found.info["layers"], map(of, TEXTS, answers))
    margins = (of(t, a) - of(t, f) for t, a, f in zip(TEXTS, answers, foils[:tests], strict=False))
    relatively_close(found.scores, gradients(model.hf, found.info["layers"], margins) @ train.T)
    assert state(model.hf) == before and all(p.grad is None for p in model.hf.parameters())


def test_texts_need_no_answers_and_a_lower_loss_counts_as_help():
    model, options = tiny("gpt2"), {"method": "tracin", "parameters": "*.mlp"}
    on_self = causal.influence(model, TEXTS, **options)
    each = gradients(model.hf, on_self.info["layers"], (logprob(model.hf, ids) for ids in TEXTS))
    relatively_close(on_self.scores[0], each.square().sum(1))
    found = causal.influence(model, TEXTS, TEXTS[:1], metric="loss", normalize=True, **options)
    relatively_close(found.scores[0], each[0] @ each.T / 4 / each.norm(dim=1))
    assert found.top(1)["train"].item() == 0 and len(on_self.info["layers"]) == 6


def test_top_ranks_the_training_examples_for_each_test_example():
    result = causal.influence(tiny("bert"), LABELLED, ASKED, "tracin", parameters="classifier")
    rising = np.sort(result.scores.to_numpy(), 1)
    helpful = result.top(2)
    assert helpful["test"].tolist() == [0, 0, 1, 1, 2, 2]
    assert helpful["score"].tolist() == rising[:, [-1, -2]].ravel().tolist()
    assert result.top(2, harmful=True)["score"].tolist() == rising[:, :2].ravel().tolist()
    assert len(result.top(100)) == 3 * 6
    with pytest.raises(CausalError, match="k"):
        result.top(0)


def test_snapshots_give_captums_tracin(tmp_path):
    models, rates = [build("bert", seed) for seed in (1, 2)], [0.5, 0.1]
    ids, labels = torch.tensor([tokens(5, seed) for seed in range(6)]), torch.tensor([0, 1] * 3)

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.hf = build("bert")

        def forward(self, ids):
            return self.hf(ids).logits

    def restore(net, number):
        net.hf.load_state_dict(models[int(number)].state_dict())
        return rates[int(number)]

    captum = TracInCP(
        Logits(), torch.utils.data.TensorDataset(ids, labels), ["0", "1"], restore,
        ["hf.classifier", "hf.bert.pooler.dense"], torch.nn.CrossEntropyLoss(reduction="none"),
    )  # fmt: skip
    models[1].save_pretrained(tmp_path)
    found = causal.influence(
        tiny("bert"), Prompts(ids, labels), Prompts(ids[:3], labels[:3]), "tracin",
        parameters=["classifier", "*.pooler"],
        snapshots=[(causal.load(models[0]), rates[0]), (tmp_path, rates[1])],
    )  # fmt: skip
    relatively_close(found.scores, captum.influence((ids[:3], labels[:3])))


@functools.cache
def convex(n=150):
    """A classifier whose last layer is fitted to its optimum, with or without some examples."""
    generator, base = np.random.default_rng(0), build("bert", num_labels=3)
    ids, seen = generator.integers(3, 59, (n + 4, 5)), []
    with base.classifier.register_forward_pre_hook(lambda m, args: seen.append(args[0].detach())):
        base(torch.tensor(ids))
    features = np.pad(seen[0].double().numpy(), ((0, 0), (0, 1)), constant_values=1)
    signal = (features - features.mean(0)) @ generator.normal(size=(33, 3))
    labels = (signal / signal.std() + generator.normal(size=signal.shape)).argmax(1)

    def trained(part):
        rows, hf = part.data["row"], copy.deepcopy(base)
        fitted = LogisticRegression(
            C=1 / (PENALTY * n), fit_intercept=False, solver="newton-cg", tol=1e-9
        )
        weights = torch.tensor(fitted.fit(features[rows], labels[rows]).coef_).float()
        hf.classifier.weight.data, hf.classifier.bias.data = (
            weights[:, :-1].clone(),
            weights[:, -1].clone(),
        )
        return hf

    everything = Prompts(ids, labels, data={"row": range(n + 4)})
    return causal.load(trained(everything[:n])), everything[:n], everything[n:], trained


def on_the_last_layer(method, test=True, **options):
    model, train, asked, _ = convex()
    options = {"parameters": "classifier", "damping": PENALTY} | options
    return causal.influence(model, train, asked if test else None, method, **options)


def test_influence_on_a_convex_layer_is_leave_one_out_retraining():
    model, train, test, trained = convex()
    ids, labels, left = torch.tensor(test.text), torch.tensor(test.answer)[:, None], range(40)
    after = [trained(train[np.arange(len(train)) != i])(ids).logits for i in left]
    true = [
        (model.hf(ids).logits.log_softmax(1) - logits.log_softmax(1)).gather(1, labels)
        for logits in after
    ]
    true = torch.cat(true, 1).detach().flatten()
    for method, least in (("exact", 0.99), ("ekfac", 0.95)):
        found = on_the_last_layer(method).scores[:, left].to_numpy().ravel()
        assert np.corrcoef(found, true)[0, 1] > least
        assert np.polyfit(found, true, 1)[0] == pytest.approx(1, abs=0.2)


def test_exact_is_the_gauss_newton_matrix_across_layers_and_tokens():
    hf = build(
        "gpt2", vocab_size=7, hidden_size=4, num_attention_heads=1, num_hidden_layers=1
    ).double()
    texts, layers = (
        [[3, 4, 5], [6, 3], [5, 5, 4, 6]],
        ["transformer.h.0.attn.c_proj", "transformer.h.0.mlp.c_fc"],
    )
    options = {"method": "exact", "parameters": layers, "damping": 0.01}
    found = causal.influence(causal.load(hf), texts, texts, metric="loss", **options)
    curvature = 0
    for ids, position in ((text, p) for text in texts for p in range(len(text) - 1)):
        logits = [hf(torch.tensor([ids])).logits[0, position] for _ in range(7)]
        jacobian = gradients(hf, layers, (row[i] for i, row in enumerate(logits)))
        p = logits[0].softmax(0).detach()
        curvature += jacobian.T @ (p.diag() - p.outer(p)) @ jacobian
    each = gradients(hf, layers, (logprob(hf, ids) for ids in texts))
    expected = each @ torch.linalg.solve(curvature + 0.03 * torch.eye(len(curvature)), each.T)
    relatively_close(found.scores * np.array([[2], [1], [3]]), expected, 1e-6)
    relatively_close(
        causal.influence(causal.load(hf), texts, **options).scores[0], expected.diag(), 1e-6
    )


def test_ekfac_is_near_exact_inside_the_model_and_agrees_with_its_own_self_influence():
    model, train, test, _ = convex()
    layer = {"parameters": "*.layer.1.attention.output.dense"}
    exact, ekfac = (
        causal.influence(model, train, train[:8], m, **layer).scores for m in ("exact", "ekfac")
    )
    tracin = causal.influence(model, train, train[:8], "tracin", **layer).scores
    agreement = [np.corrcoef(np.ravel(exact), np.ravel(scores))[0, 1] for scores in (tracin, ekfac)]
    assert agreement[1] > max(0.85, agreement[0] + 0.1)
    relatively_close(causal.influence(model, train, **layer).scores[0, :8], np.diag(ekfac))


@pytest.mark.parametrize(
    "options", [{}, {"normalize": True}, {"metric": "loss"}, {"test": False}], ids=str
)
def test_verify_retrains_and_finds_the_predicted_change(options, tmp_path):
    sizes, trained = [], convex()[-1]
    found = on_the_last_layer("exact", **options)
    found = found.sel(test=[1, 3]) if "test" not in options else found
    checked = found.verify(lambda part: (sizes.append(len(part)), trained(part))[1], k=2)
    table = checked.to_frame()
    assert sizes == [150] + ([149] * 4 if "test" in options else [148] * 3)
    np.testing.assert_allclose(table["true"], table["predicted"], rtol=0.4, atol=0.004)
    top, random = (
        table[table["condition"] == name]["true"].abs().mean() for name in ("top", "random")
    )
    assert top > 1.5 * random
    for result in (checked, found):
        result.save(tmp_path / "saved.nc")
        assert causal.load_result(tmp_path / "saved.nc").to_frame().equals(result.to_frame())
    with pytest.raises(CausalError, match="Call influence again"):
        causal.load_result(tmp_path / "saved.nc").verify(trained)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"method": "ekfac", "parameters": None, "damping": None}, "damping= does not give"),
        ({"method": "tracin", "damping": None}, "no curvature"),
        ({"method": "ekfac", "parameters": ["classifier", "*.pooler"]}, "how layers make up"),
        ({"method": "exact", "damping": 1e-5}, "too few examples"),
        ({"method": "exact", "damping": 5 * PENALTY}, "not at the minimum"),
    ],
)
def test_sizes_that_cannot_hold_are_presented_as_a_ranking(options, reason):
    found = on_the_last_layer(**options)[0]
    assert not found.predicts_changes and reason in repr(found)
    assert "ranking score" in found.plot().axes[0].get_xlabel()
    checked = found.verify(convex()[-1], k=1)
    assert checked.to_frame()["score"][0] == found.scores.max()
    assert "predicted" not in repr(checked) + checked.plot().axes[0].get_xlabel()


def test_sizes_at_the_minimum_of_a_convex_loss_are_presented_as_changes():
    found = on_the_last_layer("ekfac")
    assert found.predicts_changes and "predicted fall in logprob" in repr(found)
    assert not on_the_last_layer("ekfac", normalize=True).predicts_changes


def test_a_penalty_so_strong_that_the_mean_loss_matters_gives_a_ranking():
    """Each class has one text, so all gradients agree, and the mean score is as large as any."""
    hf, texts, labels = build("bert"), TEXTS[:2] * 10, [0, 1] * 10
    weights = [weight.detach().zero_().requires_grad_() for weight in hf.classifier.parameters()]
    logits = torch.cat([hf(torch.tensor([ids])).logits for ids in TEXTS[:2]])
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1]))
    gradients = torch.autograd.grad(loss, list(hf.classifier.parameters()))
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.data -= gradient / 1000
    options = {"parameters": "classifier", "damping": 1000}
    found = causal.influence(causal.load(hf), Prompts(texts, labels), ASKED, "exact", **options)
    assert not found.predicts_changes and "so strong a penalty" in repr(found)


def test_saved_scores_of_unknown_scale_are_a_ranking():
    folder = Path(__file__).parents[1] / "saved/0.2.0"
    assert not causal.load_result(folder / "Influence.nc").predicts_changes
    close(causal.load_result(folder / "Retraining.nc").to_frame()["score"], [0.5343, -0.2833])


def test_an_adapters_parameters_are_the_default():
    config = peft.LoraConfig(
        r=2, target_modules=["query"], init_lora_weights=False, task_type="SEQ_CLS"
    )
    lora = peft.get_peft_model(build("bert"), config).eval()
    found = causal.influence(model := causal.load(lora), LABELLED, ASKED, "tracin")
    assert found.info["parameters"] == lora.get_nb_trainable_parameters()[0]
    train, test = (
        gradients(
            model.hf,
            found.info["layers"],
            map(functools.partial(logprob, model.hf), p.text, p.answer),
        )
        for p in (LABELLED, ASKED)
    )
    relatively_close(found.scores, test @ train.T)


def test_a_dora_adapters_matrices_have_autograds_gradients():
    config = peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False, use_dora=True)
    model = causal.load(peft.get_peft_model(build("bert"), config).eval())
    with pytest.warns(causal.CausalWarning, match="left out, first .*lora_magnitude_vector"):
        found = causal.influence(model, LABELLED, ASKED, "tracin")
    assert len(layers := found.info["layers"]) == 6
    train, test = (
        gradients(model.hf, layers, map(functools.partial(logprob, model.hf), p.text, p.answer))
        for p in (LABELLED, ASKED)
    )
    relatively_close(found.scores, test @ train.T)


@pytest.mark.parametrize("method", ["tracin", "ekfac"])
def test_bfloat16_gives_the_scores_of_the_same_weights_in_float32(method):
    half = build("llama").bfloat16()
    found, expected = (
        causal.influence(causal.load(hf), TEXTS, Prompts(TEXTS[:3], 5), method).scores
        for hf in (half, copy.deepcopy(half).float())
    )
    relatively_close(found, expected.to_numpy(), 1e-3)


def test_a_small_budget_takes_the_tests_in_turns_and_changes_no_number():
    def weighted(logits, data):
        return logits[:, 0] * data["weight"]

    test = ASKED.replace(data={"weight": [1.0, 2.0, -3.0]})
    run = functools.partial(
        causal.influence, tiny("bert"), LABELLED, test, parameters="*.intermediate", metric=weighted
    )
    relatively_close(run(memory="600kB").scores, run().scores.to_numpy(), 1e-3)
    with pytest.raises(CausalError, match="Name fewer layers"):
        run(memory="300kB")


def test_an_interrupted_curvature_resumes_from_its_sums(tmp_path, monkeypatch):
    monkeypatch.setattr("causal.engine.passes.running_sums.SECONDS_BETWEEN_SUMS", 0)
    expected = on_the_last_layer("ekfac").scores
    seen = []
    sampled_curvature_factors = ExampleGradients.sampled_curvature_factors

    def counted(self, batch, seed):
        if len(seen) == 2:
            seen.append([])
            raise KeyboardInterrupt
        seen.append(batch.examples)
        return sampled_curvature_factors(self, batch, seed)

    monkeypatch.setattr(ExampleGradients, "sampled_curvature_factors", counted)
    with pytest.raises(KeyboardInterrupt):
        on_the_last_layer("ekfac", checkpoint=tmp_path, memory="8MB")
    relatively_close(
        on_the_last_layer("ekfac", checkpoint=tmp_path).scores, expected.to_numpy(), 1e-3
    )
    assert sorted(sum(seen, [])) == sorted([*range(150)] * 2)


def test_a_weight_that_is_also_used_outside_its_layer_is_left_out():
    hf = build("bert")
    hf.classifier.register_forward_pre_hook(lambda m, args: args[0] @ hf.bert.pooler.dense.weight)
    run = functools.partial(causal.influence, causal.load(hf), LABELLED, ASKED, "tracin")
    with pytest.warns(causal.CausalWarning, match="in 1 layers, first 'bert.pooler.dense'"):
        assert len(run().info["layers"]) == 19
    with pytest.raises(CausalError, match="cannot be confirmed"):
        run(parameters="*.pooler")


@pytest.mark.parametrize("expert", range(4))
def test_an_experts_rows_are_never_given_to_other_examples(expert):
    torch.manual_seed(0)
    config = tf.SwitchTransformersConfig(
        vocab_size=61, d_model=16, d_ff=16, d_kv=4, num_heads=2, num_layers=2, num_decoder_layers=1,
        num_sparse_encoder_layers=1, num_sparse_decoder_layers=0, num_experts=4,
        decoder_start_token_id=0,
    )  # fmt: skip
    model = causal.load(tf.SwitchTransformersForConditionalGeneration(config))
    chosen = ["encoder.block.0.*.q", f"encoder.*.expert_{expert}"]
    with pytest.warns(causal.CausalWarning, match=f"expert_{expert}"):
        found = causal.influence(
            model,
            Prompts([tokens(6, seed) for seed in range(4)], 5),
            method="tracin",
            parameters=chosen,
        )
    assert len(found.info["layers"]) == 1


def test_an_open_edit_holds_in_snapshots_and_retrained_models():
    model, twin, edit = tiny("gpt2"), build("gpt2"), causal.Zero(causal.Site("head", 1, head=0))
    run = functools.partial(causal.influence, model, TEXTS, Prompts(TEXTS[0], 5), "tracin")
    with model.edit(edit):
        found = run(snapshots=[(twin, 1)])
    relatively_close(found.scores, run(edits=edit).scores.to_numpy())
    before = found.verify(lambda part: twin, 1).to_frame()["before"][0]
    close(before, causal.score(model, Prompts(TEXTS[0], 5), edit)[0])


@pytest.mark.parametrize(
    ("family", "train", "options", "message"),
    [
        ("bert", LABELLED[0], {}, "there is one"),
        ("bert", LABELLED[::2], {}, "all of one class"),
        ("bert", TEXTS, {}, "need their labels"),
        ("bert", LABELLED, {"parameters": "clasifier"}, "Did you mean"),
        ("bert", LABELLED, {"parameters": "*.LayerNorm"}, "over linear layers"),
        ("gpt2", TEXTS, {"parameters": "lm_head"}, "unembedding"),
        ("bert", LABELLED, {"damping": 0}, "above 0"),
        ("bert", LABELLED, {"snapshots": ["a"], "method": "tracin"}, "learning rate"),
        ("bert", LABELLED, {"normalize": True}, "Give test="),
        ("bert", LABELLED, {"test": ASKED, "metric": "kl"}, "no gradient"),
        ("gpt2", [tokens(20)] * 2, {"method": "exact", "parameters": "*.0.attn.c_proj"}, "'ekfac'"),
    ],
)
def test_bad_input_is_refused(family, train, options, message):
    with pytest.raises(CausalError, match=message):
        causal.influence(tiny(family), train, **options)


def test_chosen_parameters_that_are_left_out_are_named():
    with pytest.warns(causal.CausalWarning, match="4 parameters .* 'transformer.h.0.ln_1"):
        causal.influence(tiny("gpt2"), TEXTS, method="tracin", parameters="transformer.h.0")
    with pytest.warns(causal.CausalWarning, match="9 parameters are left out"):
        causal.influence(tiny("mixtral"), TEXTS, method="tracin")
