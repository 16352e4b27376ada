"""`Model.sample`, against a plain loop with hooks and no cache."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import causal
from causal import Add, Block, CausalError, CausalWarning, Noise, Patch, Prompts, Site, Zero
from tests import multimodal, reference
from tests.chat import chat_model, said
from tests.conftest import SMOL, close, real, state
from tests.families import DECODERS, VOCAB, WIDTH, build, quick_first, tiny, tokens

PROMPTS = [tokens(6), tokens(4, 1), tokens(9, 2)]
VECTOR = 2 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
STEER = Add(Site("resid_pre", 1), VECTOR)
ENDLESS = {"max_new_tokens": 6, "eos_token_id": None}


@pytest.mark.filterwarnings("ignore:.*ended before its position")
@pytest.mark.parametrize("family", quick_first(DECODERS))
@pytest.mark.parametrize(
    "kind, position", [("resid_pre", None), ("mlp_out", "generated"), ("v", -1), ("k", 2)]
)
def test_greedy_text_equals_a_loop_by_hand(family, kind, position):
    model = tiny(family)
    vector = VECTOR[: model.run(PROMPTS[0], record=kind)[kind].shape[-1]]
    edit, untouched = Add(Site(kind, 1, position=position), vector), state(model.hf)
    end = model.generate(PROMPTS[0], edit, **ENDLESS)[0][3]
    out = model.sample(PROMPTS, edit, do_sample=False, max_new_tokens=6, eos_token_id=end)
    for row, prompt in enumerate(PROMPTS):
        n = len(prompt)
        at = {-1: n - 1, "generated": slice(n, None), None: slice(None)}.get(position, position)

        def change(at_kind, layer, tensor, seen, at=at):
            if (at_kind, layer) == (kind, 1):
                tensor[at] += vector

        ids, logprobs = reference.greedy(model.hf, prompt, 6, change, end)
        assert out.text[row] == ids and out.finished[row] == (len(ids) < 6)
        close(out.logprobs[row, : len(ids)], logprobs, 1e-3)
        assert out.logprobs[row, len(ids) :].isnan().all()
    assert state(model.hf) == untouched


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_what_is_recorded_is_a_run_of_the_finished_text(family):
    model, sites = tiny(family), [Site("head"), Site("resid_post", 2), Site("pattern", 1)]
    edits = [STEER, Block(Site("pattern", 0, position="generated", key=3)), Noise("mlp_out", 0.1)]
    out = model.sample(
        PROMPTS, edits[:2], record=sites, n=2, eos_token_id=[5, 9, 13], min_new_tokens=1
    )
    finished = out.as_prompts()
    assert len({len(ids) for ids in out.ids}) > 1
    assert finished.text == [(*PROMPTS[row // 2], *ids) for row, ids in enumerate(out.ids)]
    run = model.run(finished, edits[:2], sites, logits="all")
    for site in (*sites, Site("head", 1, position="generated")):
        close(out[site], run[site])
    for row, ids in enumerate(out.ids):
        start = len(PROMPTS[row // 2]) - 1
        expected = run.logits[row, start:].log_softmax(-1)[range(len(ids)), ids]
        close(out.logprobs[row, : len(ids)], expected, 1e-3)
    # Noise is the same in decoding as in the pass that records.
    noisy = model.sample(PROMPTS[0], edits, record="all", **ENDLESS)
    logits = model.hf.lm_head(
        model.hf.base_model.get_submodule("ln_f" if family == "gpt2" else "norm")(
            noisy[Site("resid_post", 2)]
        )
    )
    logits = logits if family == "gpt2" else 3 * torch.tanh(logits / 3)
    close(noisy.logprobs[0], logits[0, 5:].log_softmax(-1)[range(6), noisy.ids[0]], 1e-3)


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5}, {"top_p": 0.8, "top_k": 0}])
def test_an_examples_samples_do_not_depend_on_its_neighbours(options):
    model, before = tiny("llama"), torch.get_rng_state()
    together = model.sample(PROMPTS, STEER, n=3, seed=4, **options).text
    assert together == [
        t for p in PROMPTS for t in model.sample(p, STEER, n=3, seed=4, **options).text
    ]
    assert together[:2] == model.sample(PROMPTS[0], STEER, n=2, seed=4, **options).text
    assert together != model.sample(PROMPTS, STEER, n=3, seed=5, **options).text
    assert len(set(map(tuple, together))) == 9 and torch.equal(before, torch.get_rng_state())


def test_samples_follow_the_models_distribution():
    model = tiny("llama")
    out = model.sample(
        PROMPTS[0], n=3000, max_new_tokens=2, temperature=0.7, top_k=8, eos_token_id=None
    )
    first, second = np.array(out.ids).T
    common = np.bincount(first).argmax()
    for prompt, drawn in ((PROMPTS[0], first), ([*PROMPTS[0], common], second[first == common])):
        top = (model.run(prompt).logits[0].double() / 0.7).topk(8)
        counts = np.bincount(drawn, minlength=VOCAB)[top.indices]
        assert counts.sum() == len(drawn)
        assert chisquare(counts, top.values.softmax(0) * len(drawn)).pvalue > 0.01


def test_a_patch_covers_the_prompt_and_blocks_of_edits_hold():
    model, greedy = tiny("llama"), ENDLESS | {"do_sample": False}
    patch = Patch(Site("resid_pre", 1), [tokens(len(prompt), 7) for prompt in PROMPTS])
    expected = model.generate(PROMPTS, [Zero("attn_out"), patch], **greedy)
    assert model.sample(PROMPTS, [Zero("attn_out"), patch], **greedy).text == expected
    with model.edit(Zero(Site("head", 0))):
        assert model.sample(PROMPTS, patch, **greedy).text == model.generate(
            PROMPTS, patch, **greedy
        )


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_samples(family):
    model, options = tiny(family), ENDLESS | {"do_sample": False, "forced_eos_token_id": None}
    edits = [
        Add(Site("resid_pre", 1, stack="encoder", position=-1), VECTOR),
        Zero(Site("v", 0, stack="cross", position=1)),
        Add(Site("resid_pre", 1, stack="decoder", position="generated"), VECTOR),
    ]
    out = model.sample(PROMPTS, edits, record=Site("head", 1, stack="cross"), **options)
    assert out.text == model.generate(PROMPTS, edits, use_cache=False, **options)
    close(causal.score(model, out.as_prompts(), edits), out.logprobs.sum(1), 1e-3)


@pytest.mark.parametrize("family", ["llava", "whisper"])
def test_a_model_of_images_or_sound_samples(family):
    model, options = multimodal.tiny(family), ENDLESS | {"do_sample": False}
    if family == "llava":
        prompts = Prompts(said("user", "what is shown"), images=[*map(multimodal.picture, (0, 1))])
        edit = Zero(Site("head", 0, stack="vision", head=0))
    else:
        prompts = Prompts(audio=[*map(multimodal.sound, (0, 1))])
        edit = Zero(Site("head", 0, stack="encoder", head=0))
    out = model.sample(prompts, edit, **options)
    assert out.text == model.generate(prompts, edit, **options)
    close(causal.score(model, out.as_prompts(), edit), out.logprobs.sum(1), 1e-3)


def test_a_half_precision_model_samples_as_in_float32():
    half = causal.load(build("llama").bfloat16())
    out, expected = (
        model.sample(PROMPTS, STEER, n=2, **ENDLESS)
        for model in (half, causal.load(build("llama").bfloat16().float()))
    )
    assert out.text == expected.text
    close(out.logprobs, expected.logprobs, 1e-2)
    assert len(half.sample(PROMPTS, STEER, precision="full")) == 3


def test_generated_text_keeps_its_turns_and_columns():
    prompts = Prompts([said("system", "Hm", "user", "Hi"), "Ho"], data={"group": [1, 2]}, chat=True)
    out = chat_model().sample(prompts, n=2, **ENDLESS)
    finished = out.as_prompts()
    assert finished.data == {"group": [1, 1, 2, 2]} == out.to_frame()[["group"]].to_dict("list")
    shown = chat_model().run(finished, record="embed").labelled(Site("embed", position="user"))
    assert shown["token"].values.tolist() == [["H", "i"]] * 2 + [["H", "o"]] * 2
    effects = causal.ablate(chat_model(), finished, Site("mlp_out", 0), by="span")
    assert effects.edited["span"].values.tolist() == ["user.0", "context", "generated", "readout"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"num_beams": 2}, "without num_beams"),
        ({"num_return_sequences": 2}, "Pass n="),
        ({"temprature": 2}, "Did you mean 'temperature'"),
        ({"n": 2, "do_sample": False}, "would all be the same"),
        ({"max_new_tokens": 60}, "context length"),
        ({"record": Site("head", 9)}, "layer"),
        ({"edits": Zero(Site("head", position="subject"))}, "Unknown span"),
        ({"edits": Patch(Site("head", position="generated"), PROMPTS[0])}, "no generated tokens"),
        ({"edits": Patch(Site("head", position=8), PROMPTS[0])}, "only the prompt's positions"),
        ({"edits": Add("mlp_out", torch.inf)}, "not finite"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(CausalError, match=message):
        tiny("llama").sample(PROMPTS[0], **options)


def test_an_edit_that_is_never_reached_warns():
    (end,) = tiny("llama").generate(PROMPTS[0], max_new_tokens=1)
    with pytest.warns(CausalWarning, match="ended before its position"):
        tiny("llama").sample(
            PROMPTS[0], Zero(Site("head", position=9)), eos_token_id=end, do_sample=False
        )


def test_stop_strings_end_each_row_apart(gpt2):
    out = gpt2.sample(
        ["one, two, three,", "two, three, four,"], stop_strings=[" five"], do_sample=False
    )
    assert out.text == [" four, five", " five"] and out.finished.all()


@pytest.mark.slow
def test_a_real_chat_models_greedy_text_equals_the_loop_by_hand():
    model, vector = real(SMOL), 3 * torch.randn(576, generator=torch.Generator().manual_seed(0))
    talks = [said("user", "Name a colour."), said("system", "Be brief.", "user", "What is 2 + 2?")]
    out = model.sample(talks, Add(Site("resid_pre", 15), vector), do_sample=False, max_new_tokens=6)

    def change(kind, layer, tensor, seen):
        if (kind, layer) == ("resid_pre", 15):
            tensor += vector

    for talk, ids in zip(talks, out.ids, strict=True):
        prompt = model.tokenizer.apply_chat_template(talk, add_generation_prompt=True)["input_ids"]
        assert ids == reference.greedy(model.hf, prompt, 6, change, 2)[0]
