"""What we run is the user's model, whatever its family and state."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import causal
from causal import Add, CausalError, Prompts, Site, Zero, cli
from causal.hooks.sites import KINDS
from tests import reference
from tests.census import models
from tests.census.cells import CELLS, FAULTS, survey
from tests.census.isolation import isolated_survey
from tests.census.table import listed, marks
from tests.conftest import close, unadvised
from tests.families import VOCAB, WIDTH, build, random_pairs, tiny, tokens

IDS, PAIRS = tokens(6), random_pairs()
ROW_NUMBERED = {"floor_scale": 256, "attn_scale": 1.0, "no_rope_layers": [0, 1, 0, 1]}
# One for each kind of wiring.
WIRINGS = {
    "causal/gpt2": "fused projections",
    "causal/llama": "grouped queries",
    "causal/gpt_neox": "parallel blocks",
    "causal/bloom": "attention of its own",
    "causal/gemma4_text": "per-layer inputs after the MLP, and shared keys",
    "causal/laguna": "gated attention and experts",
    "causal/deepseek_v32": "latent, sparse attention",
    "causal/qwen3_5_text": "linear attention",
    "causal/lfm2": "convolutions",
    "causal/falcon_h1": "a state-space layer beside attention",
    "causal/recurrent_gemma": "recurrences",
    "causal/mamba": "no attention, and another kind of cache",
    "causal/prophetnet": "further rows in the stream",
    "masked/bert": "norms on the stream",
    "masked/fnet": "a Fourier transform, which reads padding",
    "seq2seq/t5": "two stacks",
}


@pytest.mark.parametrize("family", WIRINGS)
def test_the_census_finds_what_the_manual_says(family):
    cells = survey(family)
    assert not {name: cell for name, cell in cells.items() if cell[0] in FAULTS}
    page = Path(__file__).parents[1].joinpath("docs/families.md").read_text("utf-8")
    assert marks(cells) == listed(page, family) and cells["logits"][0] == "right"
    assert all(reason for outcome, reason in cells.values() if outcome == "refused")


@pytest.mark.slow
def test_the_census_caps_each_family():
    cells = isolated_survey("causal/llama", seconds=0.01)
    assert cells == dict.fromkeys(CELLS, ("crash", "the process ran out of time or memory"))


@pytest.mark.parametrize(
    "family",
    ["qwen3_5_text", "falcon_h1", "recurrent_gemma", "mamba", "gemma4_text", "deepseek_v32"],
)
@pytest.mark.parametrize("method", ["erasure", "shapley"])
def test_a_removed_token_has_no_influence(family, method):
    model, ids = census_model(family), tokens(6 if method == "erasure" else 3)
    options = {"method": method, "metric": "logit_diff"}
    texts = [ids, [ids[0], 77, *ids[2:]]]
    if method == "shapley":
        texts[1][0] = 70
    prompts = Prompts(texts, 10, 11)
    scores, whole = causal.attribute(model, prompts, **options).scores, causal.score(model, prompts)
    removed = whole - (scores[:, 1] if method == "erasure" else scores.sum("position"))
    assert abs(whole[0] - whole[1]) > 1e-3
    close(removed[0], removed[1])


@functools.cache
def census_model(family):
    return causal.load(models.build(f"causal/{family}"))


def test_a_tensor_that_only_has_the_right_shape_is_refused():
    class Bypassed(torch.nn.Module):
        def __init__(self, mlp):
            super().__init__()
            self.mlp = mlp

        def forward(self, rows):
            return self.mlp(rows) + rows.flip(-1)

    hf = build("llama")
    hf.model.layers[1].mlp = Bypassed(hf.model.layers[1].mlp)
    model = causal.load(hf)
    assert model.describe().layers["neuron"] == [0, 2]
    with pytest.raises(CausalError, match=r"no Site\('neuron', 1\)"):
        model.run(IDS, Zero(Site("neuron", 1)))


def test_describe_lists_each_kind_with_its_layers_or_a_reason():
    table = tiny("neox").describe()
    assert list(table) == ["layers", "reason"] and list(table.index) == list(KINDS[:-1])
    assert table.loc["head"].tolist() == [[0, 1, 2], ""]
    assert table.layers["resid_mid"] == [] and "in parallel" in table.reason["resid_mid"]
    hybrid = census_model("qwen3_5_text").describe()
    assert hybrid.layers["pattern"] == [3] and hybrid.reason["pattern"]
    assert tiny("t5").describe().layers["cross", "head"] == [0, 1, 2]


def test_the_command_line_checks_a_model(tmp_path, capsys, monkeypatch):
    build("mixtral").save_pretrained(tmp_path)
    assert cli.main(["check", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("mixture of experts", "suffix", "engines agree"))

    def drifting(*args, engine, **options):
        result = causal.ablate(*args, engine=engine, **options)
        result.dataset["edited"] += engine == "plain"
        return result

    monkeypatch.setattr("causal.checking.ablate", drifting)
    assert cli.main(["check", str(tmp_path)]) == 1


@pytest.mark.parametrize("length", [16, 100])
def test_sparse_attention_stays_sparse(length):
    hf, ids = models.build("causal/deepseek_v32", index_topk=length // 4), (IDS * 20)[:length]
    close(causal.load(hf).run(ids).logits[0], hf(torch.tensor([ids])).logits[0, -1])


@unadvised
def test_a_block_that_reads_its_row_number_is_caught_in_a_full_batch():
    hf = models.build("causal/llama4_text", attention_chunk_size=64, **ROW_NUMBERED)
    model, pairs = causal.load(hf), random_pairs([16] * 8)
    fast, plain = (causal.patch(model, pairs, "head", engine=own) for own in ("auto", "plain"))
    close(fast.edited, plain.edited)
    assert fast.info["runner"] == "replay"
    assert causal.patch(model, pairs[0], Site("head", 0, head=0)).info["engine"] == "fast"


@pytest.mark.parametrize("wrap", [False, True])
def test_edits_apply_to_a_compiled_model(wrap):
    hf, edit = build("llama"), Zero(Site("head", 1, head=0))
    compiled = torch.compile(hf, backend="eager") if wrap else hf.compile(backend="eager") or hf
    with torch.no_grad():
        plain = compiled(torch.tensor([IDS])).logits[:, -1]
        model, expected = causal.load(compiled), tiny("llama").run(IDS, edit).logits
        close(model.run(IDS).logits, plain)
        close(model.run(IDS, edit).logits, expected)
        with model.edit(edit):
            close(compiled(torch.tensor([IDS])).logits[:, -1], expected)
        close(compiled(torch.tensor([IDS])).logits[:, -1], plain)


def test_a_hook_that_did_not_fire_is_an_error():
    model, edit = causal.load(build("llama")), Zero(Site("neuron", 1))
    mlp = model.hf.model.layers[1].mlp
    mlp.down_proj._call_impl = mlp.down_proj.forward
    with pytest.raises(CausalError, match="neuron"):
        model.run(IDS, edit)


@pytest.mark.parametrize("position", [0, "generated"])
def test_a_recurrent_cache_changes_no_steered_text(position):
    model, vector = census_model("mamba"), torch.linspace(-3, 3, WIDTH)
    options, edit = (
        {"max_new_tokens": 6, "eos_token_id": None},
        Add(Site("resid_pre", 1, position=position), vector),
    )
    cached, uncached = (
        model.generate(IDS, edit, use_cache=own, **options) for own in (True, False)
    )
    assert cached == uncached != model.generate(IDS, Add(Site("resid_pre", 1), vector), **options)


def test_workers_keep_the_live_generation_config(tmp_path):
    build("bart").save_pretrained(tmp_path)
    model, site = causal.load(tmp_path), Site("head", 1, stack="cross")
    before = causal.patch(model, PAIRS, site)
    model.hf.generation_config.forced_bos_token_id = 9
    expected = causal.patch(model, PAIRS, site)
    with ThreadPoolExecutor(1) as pool:
        close(causal.patch(model, PAIRS, site, executor=pool).edited, expected.edited)
    assert abs(expected.edited - before.edited).max() > 1e-3


@pytest.mark.parametrize(
    "options", [{}, {"forced_bos_token_id": 9}, {"decoder_start_token_id": 7}, {"num_beams": 2}]
)
def test_generation_options_act_as_in_the_models_own_generate(options):
    hf, texts = build("bart"), [IDS, tokens(4, 1)]
    hf.generation_config.update(forced_bos_token_id=5, forced_eos_token_id=None)
    options = options | {"max_new_tokens": 4, "eos_token_id": None}
    for got, ids in zip(causal.load(hf).generate(texts, **options), texts, strict=True):
        expected = hf.generate(torch.tensor([ids]), **options)[0].tolist()
        # The model's own forced token counts as the start of the output.
        skip = 1 if "forced_bos_token_id" in options else 2
        assert got[: 5 - skip] == expected[skip:]


def test_stop_strings_need_no_tokenizer_argument(gpt2):
    options = {"stop_strings": [" five"], "max_new_tokens": 10}
    assert gpt2.generate("one, two, three,", **options) == [" four, five"]


def test_a_token_that_is_added_after_load_is_scored():
    model = causal.load(build("gpt2"))
    model.hf.resize_token_embeddings(VOCAB + 1, mean_resizing=False)
    ids = [*IDS, VOCAB]
    close(causal.score(model, Prompts(ids, VOCAB))[0], reference.logprob(model.hf, ids, VOCAB))


def test_weights_made_under_inference_mode_run_and_are_handed_back():
    with torch.inference_mode():
        hf = build("llama")
    before = [(id(p), p.requires_grad) for p in hf.parameters()]
    model = causal.load(hf)
    for verb in (
        lambda own: causal.patch(own, PAIRS, "head").edited,
        lambda own: causal.attribute(own, PAIRS, "gradient_x_input").scores,
    ):
        close(verb(model), verb(tiny("llama")))
    assert [(id(p), p.requires_grad) for p in hf.parameters()] == before


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification"])
def test_independent_outputs_get_no_softmax(problem):
    model = causal.load(build("bert", num_labels=3, problem_type=problem))
    outputs = model.hf(torch.tensor([IDS])).logits[0]
    close(causal.score(model, Prompts(IDS, 2))[0], outputs[2])
    close(causal.score(model, Prompts(IDS, 2, 0))[0], outputs[2] - outputs[0])
    close(causal.logit_lens(model, Prompts(IDS, 2)).scores[-1, 0], outputs[2])
    slopes = causal.attribute(model, Prompts(IDS, 2), "gradient_x_input").scores
    by_hand = causal.attribute(model, IDS, "gradient_x_input", metric=lambda out, _: out[:, 2])
    close(slopes, by_hand.scores)
    assert causal.attribute(model, IDS).info["metric"] == "logit"
    assert causal.likely_foils(model, IDS).probability.isna().all()
    for call in (
        lambda: causal.score(model, Prompts(IDS, 2), metric="logprob"),
        lambda: causal.ablate(model, IDS, "head"),
        lambda: causal.smallest_set(model, IDS),
        lambda: causal.audit(model, IDS),
        lambda: causal.DiffMask(model),
    ):
        with pytest.raises(CausalError, match="one distribution"):
            call()


@pytest.mark.parametrize(
    "verb",
    [
        lambda m: causal.load(m.hf),
        lambda m: m.run(IDS),
        lambda m: m.generate(IDS),
        lambda m: causal.score(m, PAIRS),
        lambda m: causal.patch(m, PAIRS, "head"),
        lambda m: causal.screen(m, PAIRS, "neuron"),
        lambda m: causal.logit_lens(m, PAIRS),
        lambda m: causal.logit_attribution(m, PAIRS),
        lambda m: causal.score_edges(m, PAIRS),
        lambda m: causal.learn_mask(m, PAIRS, "head", size=2),
        lambda m: causal.attribute(m, PAIRS),
        lambda m: causal.attribute(m, PAIRS, "rollout"),
        lambda m: causal.attribute(m, PAIRS, "lrp"),
        lambda m: causal.DiffMask(m).fit(PAIRS.clean),
        lambda m: causal.concepts.direction(m, PAIRS, Site("resid_post", 2, position=-1)),
    ],
)
def test_a_nan_weight_is_named(verb):
    model = causal.load(build("llama"))
    for layer in (2, 1):
        model.hf.model.layers[layer].mlp.up_proj.weight.data[3, 3] = np.nan
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(CausalError, match="model.layers.1.mlp.up_proj.weight"):
            verb(model)


def test_a_model_that_is_noisy_or_couples_its_batch_is_refused():
    for change, words in (
        (lambda rows: rows + torch.rand_like(rows), "each time"),
        (lambda rows: rows + rows.mean(0), "others in its batch"),
    ):
        hf = build("llama")
        hf.model.layers[0].mlp.act_fn.forward = change
        with pytest.raises(CausalError, match=words):
            causal.load(hf)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "neox", "granite", "bert", "t5"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_confirms_the_same_sites(family, dtype):
    assert causal.load(build(family).to(dtype)).describe().equals(tiny(family).describe())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["falcon_h1", "doge", "llama4_text", "llama", "mixtral"])
@pytest.mark.filterwarnings("ignore::causal.CausalWarning")
def test_half_precisions_rounding_hides_no_wrong_runner(family, dtype):
    hf = models.build(f"causal/{family}", **ROW_NUMBERED if "llama4" in family else {})
    model, pairs = causal.load(hf.to(dtype)), random_pairs((12, 15, 9, 12, 16))
    before = [own.dtype for own in (*hf.parameters(), *hf.buffers())]
    runner = causal.patch(model, pairs, "resid_pre").info["runner"]
    assert runner == ("suffix" if family in ("llama", "mixtral") else "replay")
    assert [own.dtype for own in (*hf.parameters(), *hf.buffers())] == before


def test_the_self_check_is_made_again_for_new_weights():
    hf, trained = models.build("causal/falcon_h1"), census_model("falcon_h1").hf
    for block in hf.model.layers:
        block.mamba.out_proj.weight.data.zero_()
    model, pairs = causal.load(hf), random_pairs([7] * 3)
    assert causal.patch(model, pairs, "resid_pre").info["runner"] == "suffix"
    hf.load_state_dict(trained.state_dict())
    close(*(causal.patch(model, pairs, "resid_pre", engine=e).edited for e in ("auto", "plain")))


def test_gpt2_with_upcast_attention_has_its_heads():
    model = causal.load(build("gpt2", reorder_and_upcast_attn=True, attn_implementation="eager"))
    close(*(causal.patch(own, PAIRS, "q").edited for own in (model, tiny("gpt2"))))


def test_a_model_that_runs_only_at_some_lengths_is_refused():
    with pytest.raises(CausalError, match="at any length"):
        causal.load(build("bert", chunk_size_feed_forward=2))


def test_lengths_and_end_tokens_may_be_given_in_any_form():
    (new,) = tiny("llama").generate(IDS, max_new_tokens=None, max_length=9, eos_token_id=None)
    assert len(new) == 3
    assert tiny("llama").generate(IDS, eos_token_id=np.int64(new[0])) == [[]]
