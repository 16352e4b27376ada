"""`compile=True`, against eager decoding. A warning of eager decoding fails a test.

Most tests give torch a backend that runs each graph as it is, and counts.
"""

import functools
import gc
import threading
import weakref
from collections import Counter
from concurrent.futures import Executor

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from transformers import CompileConfig

import causal
from causal import Add, Apply, CausalError, CausalWarning, Mean, Noise, Patch, Set, Site, Zero
from causal.hooks.decoding.compiled import edit_schedule
from causal.hooks.lowlevel import products
from tests.chat import said, tokenizer
from tests.conftest import close, state
from tests.families import WIDTH, build, tiny, tokens

PROMPTS = [tokens(6), tokens(4, 1), tokens(9, 2)]
VECTORS = 2 * torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0))
VECTOR = VECTORS[0]
STREAM = Site("resid_pre", 1)
NEW = STREAM.replace(position="generated")
STEER = Add(NEW, VECTOR)
ENDLESS = {"max_new_tokens": 8, "eos_token_id": None}
COUNTS = Counter()


@torch._dynamo.register_backend
def counting(graph, example_inputs):
    COUNTS["graphs"] += 1

    def run(*inputs):
        COUNTS["steps"] += 1
        return graph(*inputs)

    return run


@pytest.fixture(autouse=True)
def from_zero():
    COUNTS.clear()


def compiling(hf, backend="counting", **options):
    hf.generation_config.compile_config = CompileConfig(backend=backend)
    return causal.load(hf, **options)


def small(family="llama", backend="counting", **changes):
    return compiling(build(family, num_hidden_layers=2, **changes), backend)


@functools.cache
def shared():
    """Its graphs serve many tests, so never change it."""
    return small()


def same_samples(model, edits, prompts=PROMPTS, tolerance=1e-4, **options):
    options = ENDLESS | options
    got, expected = (model.sample(prompts, edits, compile=way, **options) for way in (True, False))
    assert got.text == expected.text
    assert list(got.finished) == list(expected.finished)
    close(got.logprobs, expected.logprobs, tolerance)
    return got


def same_texts(model, edits, prompts=PROMPTS, **options):
    texts = []
    for way in (True, False):
        torch.manual_seed(0)
        texts.append(model.generate(prompts, edits, compile=way, **ENDLESS | options))
    assert texts[0] == texts[1]
    return texts[0]


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


# The same tokens


@pytest.mark.parametrize("family", ["gemma2", *slow("gpt2", "qwen3", "neox", "mixtral", "granite")])
def test_a_family_gives_the_eager_tokens(family):
    """Gemma's window is 4 tokens, and Granite scales what its MLPs write."""
    model = small(family)
    untouched = state(model.hf)
    edits = [STEER, Zero(Site("head", 0, head=1)), Add(Site("mlp_out", 0), VECTORS[1])]
    edited = same_samples(model, edits)
    assert COUNTS["steps"] >= ENDLESS["max_new_tokens"] - 1
    assert edited.text != model.sample(PROMPTS, **ENDLESS).text
    same_texts(model, edits)
    assert state(model.hf) == untouched


REFERENCE = [tokens(20, seed) for seed in range(10)]
ALONG = NEW.replace(directions=VECTORS[1:3])
EDITS = {
    "in order": [
        Add(NEW, VECTOR),
        Zero(ALONG),
        Set(NEW.replace(unit=[1, 2]), 3.0),
        Set(STREAM.replace(directions=VECTORS[3:4]), 2.0),
        Add(ALONG, VECTORS[4]),
    ],
    "mean along directions": Mean(ALONG, REFERENCE),
    "mean by position": Mean(NEW.replace(unit=list(range(16))), REFERENCE),
    "mean of all tokens": Mean(NEW, REFERENCE, per="token"),
    "one late position": Set(STREAM.replace(position=10), VECTOR),
    "a vector for each example": Add(NEW, VECTORS[:3, None]),
    "a vector for each token": Add(NEW, VECTORS),
    "holes": Zero(NEW.replace(without=STREAM.replace(position=[7, 11], unit=[0, 1, 2, 3]))),
    "overlapping sites": Add([NEW, STREAM.replace(position=[-1, 10])], VECTOR),
    "the prompt alone": Add(STREAM.replace(position="prompt"), VECTOR),
    "others in the prompt": [Noise(STREAM.replace(position=-1), 3.0), STEER],
    "a patch in the prompt": Patch(
        STREAM.replace(position=-1), [tokens(len(ids), 7) for ids in PROMPTS]
    ),
    "none": [],
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_means_what_it_does_eagerly(name, monkeypatch):
    monkeypatch.setattr(edit_schedule, "_MOST_STEPS_AHEAD", 3)
    same_samples(shared(), EDITS[name])
    assert COUNTS["steps"] >= ENDLESS["max_new_tokens"] - 1
    if name != "a vector for each token":  # `generate` never has a slot for its last token.
        same_texts(shared(), EDITS[name])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_every_kind_that_is_compiled(family):
    model = small(family)
    kinds = ["attn_in", "q", "head", "attn_out", "resid_mid", "mlp_in", "mlp_out", "resid_post"]
    kinds += ["neuron_pre", "neuron"] if family == "llama" else ["router"]
    sites = [Site(kind, 1, position="generated") for kind in kinds]
    sites += [Site("embed", position="generated"), Site("module", path="model.norm")]
    edits = [Add(site, 0.3) for site in sites]
    same_samples(model, edits)
    same_texts(model, edits)
    # Each edit by itself is new data for the same graph.
    COUNTS.clear()
    for site in sites:
        same_samples(model, Set(site, 0.5))
    assert COUNTS["graphs"] == 0


@pytest.mark.parametrize("family", ["llama", *slow("gpt2", "mixtral")])
def test_mixed_precision_is_as_exact_as_eagerly(family, monkeypatch):
    monkeypatch.setattr(products, "SMALLEST", 0)  # These weights then take large ones' products.
    model = compiling(build(family, num_hidden_layers=2).bfloat16())
    mixed = same_samples(model, STEER)
    assert COUNTS["graphs"] == 1
    full = same_samples(model, STEER, tolerance=0.1, precision="full")
    assert COUNTS["graphs"] == 2
    assert (mixed.logprobs - full.logprobs).abs().max() > 1e-3


def test_seeds_and_options_of_sampling_hold():
    options = {"do_sample": True, "temperature": 1.5, "top_p": 0.9, "no_repeat_ngram_size": 2}
    first = same_samples(shared(), STEER, PROMPTS[:2], n=2, seed=3, **options)
    assert first.text != same_samples(shared(), STEER, PROMPTS[:2], n=2, seed=4, **options).text
    same_texts(shared(), STEER, PROMPTS[:2], num_return_sequences=2, **options)


def test_texts_end_where_they_do_eagerly():
    end = shared().generate(PROMPTS[0], STEER, **ENDLESS)[0][3]
    texts = same_texts(shared(), STEER, eos_token_id=end)
    assert len(set(map(len, texts))) > 1
    assert any(same_samples(shared(), STEER, do_sample=False, eos_token_id=end).finished)


@pytest.mark.parametrize("verb", ["generate", "sample"])
def test_an_edit_that_no_text_reaches_is_still_warned_of(verb):
    text = shared().generate(PROMPTS[0], **ENDLESS)[0]
    assert text[3] not in text[:3]
    late = Add(STREAM.replace(position=len(PROMPTS[0]) + 5), VECTOR)
    call = functools.partial(getattr(shared(), verb), PROMPTS[0], late, do_sample=False)
    with pytest.warns(CausalWarning, match="changed nothing"):
        call(compile=True, max_new_tokens=8, eos_token_id=text[3])
    call(compile=True, **ENDLESS)


@pytest.mark.slow
def test_a_conversation_stops_at_a_string():
    hf = build("llama", num_hidden_layers=2, vocab_size=259, max_position_embeddings=256)
    model = compiling(hf, tokenizer=tokenizer())
    prompts = [said("user", "Hello there"), said("user", "Hi")]
    whole = same_texts(model, STEER, prompts, max_new_tokens=16)
    stop = next(letter for letter in whole[0][3:-2] if letter.isascii() and letter.isprintable())
    options = {"max_new_tokens": 16, "stop_strings": stop}
    assert len(same_texts(model, STEER, prompts, **options)[0]) < len(whole[0])
    assert same_samples(model, STEER, prompts, do_sample=False, **options).finished[0]


def test_samples_are_repeated_with_compiled_steps():
    samples = shared().sample(PROMPTS, STEER, compile=True, **ENDLESS)
    COUNTS.clear()
    assert samples.rerun(shared()).text == samples.text
    assert COUNTS["steps"] > 0


def test_open_edit_blocks_apply():
    with shared().edit(Zero(NEW.replace(unit=[0, 1, 2]))):
        inside = same_samples(shared(), STEER)
        same_texts(shared(), STEER)
    assert inside.text != same_samples(shared(), STEER).text


def token_sum(texts, data):
    return [float(sum(text)) for text in texts]


def test_steering_compiles_once_for_nine_strengths_and_is_repeated(tmp_path):
    model = small()
    steer = functools.partial(causal.steer, model, PROMPTS[:2], NEW, **ENDLESS)
    got, expected = (steer(VECTOR, range(-4, 5), compile=way) for way in (True, False))
    assert got.text.equals(expected.text)
    close(got.kl, expected.kl)
    steer(VECTORS[1], np.linspace(0, 1, 9), compile=True)
    assert COUNTS["graphs"] == 1
    assert got.info["generation"]["compile"] and "compile" not in expected.info["generation"]
    got.save(tmp_path / "steered.nc")
    COUNTS.clear()
    assert causal.load_result(tmp_path / "steered.nc").rerun(model).text.equals(got.text)
    assert COUNTS["steps"] > 0


def test_a_sweep_scores_the_eager_texts_and_shares_their_checkpoint(tmp_path):
    model = small()
    # Each variant has other directions, and in another layer, after an edit that all share.
    cells = {n: Zero(ALONG.replace(layer=n % 2, directions=VECTORS[n : 2 * n])) for n in (1, 2, 3)}

    def sweep(way, **options):
        metric = causal.metrics.generated(token_sum, compile=way, **ENDLESS)
        held = Set(NEW.replace(directions=VECTOR[None]), 4.0)
        return causal.sweep(model, PROMPTS, cells, metric=metric, edits=held, **options)

    got = sweep(True, checkpoint=tmp_path)
    assert COUNTS["graphs"] == 1
    close(got.edited, sweep(False).edited, 0)
    close(got.edited, sweep(False, checkpoint=tmp_path).edited, 0)
    assert len(np.unique(got.edited)) > len(PROMPTS)
    assert got.info["generation"]["compile"]


# Compiling rarely


def test_new_values_places_and_prompts_compile_nothing_and_no_step_has_a_break():
    model = small()
    counters.clear()
    head = Site("head", 0, head=1)
    texts = [same_texts(model, [Add(NEW, size * VECTOR), Zero(head)]) for size in range(9)]
    assert len(set(map(str, texts))) > 4
    others = [Set(STREAM.replace(layer=0, position=9), VECTOR), Zero(head.replace(head=[0, 3]))]
    same_texts(model, others)
    same_texts(model, STEER, [tokens(30), tokens(30, 1)], max_new_tokens=11)
    same_texts(model, [], PROMPTS[0])
    assert COUNTS["graphs"] == 1
    assert not counters["graph_break"]


@pytest.mark.slow
def test_more_shapes_than_torch_would_recompile_for_are_all_compiled():
    model = compiling(build("llama", num_hidden_layers=1))
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
        for n_prompts in (1, 2, 3, 5, 9):
            COUNTS.clear()
            same_texts(model, [], [tokens(5, seed) for seed in range(n_prompts)])
            assert COUNTS["graphs"] == 1 and COUNTS["steps"] >= ENDLESS["max_new_tokens"] - 1


# Never a stale or a wrong graph


def test_a_changed_model_is_followed():
    model = small()
    mlp = model.hf.model.layers[1].mlp
    same_samples(model, STEER)
    with torch.no_grad():
        mlp.up_proj.weight.mul_(2)
    mlp.gate_proj.weight.data = mlp.gate_proj.weight.data.flip(0)
    same_samples(model, STEER)
    assert COUNTS["graphs"] == 1
    # These two are too slight for a comparison of logits to show.
    mlp.down_proj.weight = torch.nn.Parameter(mlp.down_proj.weight * (1 + 1e-7))
    same_samples(model, STEER)
    assert COUNTS["graphs"] == 2
    model.hf.model.norm.variance_epsilon *= 1.001
    same_samples(model, STEER)
    assert COUNTS["graphs"] == 3


@pytest.mark.slow
def test_an_adapter_is_followed_when_it_is_scaled_or_disabled():
    peft = pytest.importorskip("peft")
    hf = build("llama", num_hidden_layers=2)
    hf.generation_config.compile_config = CompileConfig(backend="counting")
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    lora = peft.get_peft_model(hf, config).eval()
    model = causal.load(lora)
    adapted = same_samples(model, STEER)
    hf.model.layers[0].mlp.up_proj.scaling["default"] *= 1 + 1e-7
    same_samples(model, STEER)
    assert COUNTS["graphs"] == 2
    with lora.disable_adapter():
        assert same_samples(model, STEER).text != adapted.text


def test_a_change_that_only_the_logits_show_compiles_again(monkeypatch):
    model = small()
    same_samples(model, STEER)
    rotary = "transformers.models.llama.modeling_llama.rotate_half"
    monkeypatch.setattr(rotary, lambda values: values.flip(-1))
    same_samples(model, STEER, PROMPTS[:1] * 3)
    assert COUNTS["graphs"] == 2


def test_a_batch_that_rounds_otherwise_costs_no_other_its_compiled_step():
    model = small()
    # Eagerly these round the stream away. In a buffer they cancel.
    there_and_back = [Add(NEW, 1e7 * VECTOR), Add(NEW, -1e7 * VECTOR)]
    for _ in range(2):
        with pytest.warns(CausalWarning, match="does not give the logits of the eager"):
            same_samples(model, there_and_back)
        same_samples(model, STEER)
    assert COUNTS["graphs"] == 1


def test_a_graph_that_loses_an_edit_is_not_used():
    def deaf(graph, example_inputs):
        """Takes the edits' offsets, `[row, 1, unit]`, for zeros."""
        return lambda *inputs: graph(*(x * 0 if x.shape[1:] == (1, WIDTH) else x for x in inputs))

    # The edit comes after the first step, so repeating that step would not show the fault.
    with pytest.warns(CausalWarning, match="does not give the logits of the eager"):
        same_samples(small(backend=deaf), Add(STREAM.replace(position=10), VECTOR))


def test_a_window_that_a_text_outgrows_later_is_kept_to_or_else_not_compiled():
    same_samples(small("mistral", sliding_window=12), STEER)
    # Llama's mask knows no window, but transformers' eager cache follows the config.
    with pytest.warns(CausalWarning, match="sliding window"):
        same_samples(small("llama", sliding_window=12), STEER)


@pytest.mark.slow
def test_a_call_in_inference_mode_does_not_spoil_a_later_one():
    model = small()
    with torch.inference_mode():
        same_samples(model, STEER)
    COUNTS.clear()
    same_samples(model, STEER)
    assert COUNTS["steps"] >= ENDLESS["max_new_tokens"] - 1


@pytest.mark.slow
def test_weights_from_inference_mode_compile_once_and_are_followed():
    with torch.inference_mode():
        hf = build("llama", num_hidden_layers=2)
    model = compiling(hf)
    same_samples(model, STEER)
    same_samples(model, STEER)
    assert COUNTS["graphs"] == 1
    with torch.inference_mode():  # This is too slight for a comparison of logits to show.
        hf.lm_head.weight.data = hf.lm_head.weight * (1 + 1e-7)
    same_samples(model, STEER)
    assert COUNTS["graphs"] == 2


@pytest.mark.slow
def test_a_model_that_the_user_has_compiled_is_edited():
    hf = build("llama", num_hidden_layers=2)
    for module in (hf, hf.model.layers[1]):
        module.compile(backend="eager")
    model = compiling(hf)
    assert same_texts(model, STEER) != same_texts(model, [])


# What runs eagerly


@pytest.mark.parametrize("same", [same_samples, same_texts])
@pytest.mark.parametrize(
    "edit, cause",
    [
        (Noise(STREAM, 1.0), "Noise.* acts on new tokens"),
        (Apply(NEW, lambda rows, where: -rows), "Apply.* acts on new tokens"),
        (Zero(Site("v", 1, position=0)), "kind 'v'"),
        (Zero(Site("pattern", 1, key=0)), "kind 'pattern'"),
        (Zero(Site("head_out", 1, head=0)), "kind 'head_out'"),
        # No first step has this position, so repeating one would not show a wrong edit.
        (Zero(STREAM.replace(position=10, without=ALONG)), "leaves out directions"),
    ],
    ids=["noise", "apply", "v", "pattern", "head_out", "all but directions"],
)
def test_another_edit_runs_eagerly_and_says_so(same, edit, cause):
    with pytest.warns(CausalWarning, match=f"runs eagerly.*{cause}"):
        same(shared(), [STEER, edit])
    assert not COUNTS


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"num_beams": 2}, "without beams"),
        ({"prefill_chunk_size": 2}, "prefill_chunk_size"),
        ({"use_cache": False}, "without a cache"),
        ({"cache_implementation": "static"}, "special cache"),
    ],
)
def test_another_way_of_generating_runs_eagerly_and_says_so(options, cause):
    with pytest.warns(CausalWarning, match=cause):
        same_texts(shared(), STEER, **options)
    assert not COUNTS


@pytest.mark.parametrize("family, cause", [("t5", "single causal"), ("gpt-neo", "as one graph")])
def test_another_model_runs_eagerly_and_says_so(family, cause):
    with pytest.warns(CausalWarning, match=cause):
        same_samples(tiny(family), [])


def test_autocast_runs_eagerly_and_says_so():
    with torch.autocast("cpu", torch.bfloat16), pytest.warns(CausalWarning, match="autocast"):
        same_samples(shared(), STEER)


def test_the_users_hooks_keep_running():
    model = small()
    with model.hf.model.layers[0].register_forward_hook(lambda module, args, stream: 2 * stream):
        with pytest.warns(CausalWarning, match="hooks"):
            same_texts(model, STEER)


def test_code_that_branches_on_values_runs_eagerly_and_says_so():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000.0}
    with pytest.warns(CausalWarning, match="cannot be made one graph"):
        same_samples(small(rope_parameters=rope), STEER)


def test_the_caller_is_warned_when_workers_will_decode_eagerly():
    class Unreachable(Executor):
        def submit(self, *args, **kwargs):
            raise RuntimeError("no workers")

    metric = causal.metrics.generated(token_sum, compile=True)
    with pytest.warns(CausalWarning, match="Noise"), pytest.raises(RuntimeError, match="workers"):
        causal.sweep(
            tiny("llama"), PROMPTS, {0: Noise(NEW, 1.0)}, metric=metric, executor=Unreachable()
        )


def test_compile_is_true_or_false():
    with pytest.raises(CausalError, match="compile"):
        shared().generate(PROMPTS, compile="max-autotune")


# The user's model afterwards


def attributes(hf):
    return [sorted(vars(owner)) for owner in (*hf.modules(), hf.config)]


@pytest.mark.parametrize("verb", ["generate", "sample"])
@pytest.mark.parametrize("during", ["recording", "compiling", "a step"])
def test_an_interrupt_leaves_the_model_as_it_was(verb, during, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    def backend(graph, example_inputs):
        return interrupt() if during == "compiling" else interrupt

    model = compiling(build("llama", num_hidden_layers=1), backend)
    call = functools.partial(getattr(model, verb), PROMPTS, **ENDLESS)
    ids = torch.tensor(PROMPTS[:1])
    logits = model.hf(ids).logits
    before = state(model.hf), attributes(model.hf), torch._dynamo.eval_frame._stance
    if during == "recording":
        monkeypatch.setattr("transformers.cache_utils.StaticLayer.update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        call(Add(Site("resid_pre", 0), VECTOR), compile=True)
    assert (state(model.hf), attributes(model.hf), torch._dynamo.eval_frame._stance) == before
    assert torch.equal(model.hf(ids).logits, logits)


def test_neither_plain_calls_nor_the_users_compiled_code_see_an_edit():
    model = small()
    ids = torch.tensor(PROMPTS[:1])
    logits = model.hf(ids).logits
    texts = model.generate(PROMPTS, **ENDLESS)
    before = attributes(model.hf)
    assert same_texts(model, STEER) != texts
    assert attributes(model.hf) == before
    assert model.generate(PROMPTS, compile=True, **ENDLESS) == texts
    assert torch.equal(model.hf(ids).logits, logits)
    close(torch.compile(model.hf, backend="eager")(ids).logits, logits, 1e-6)


def test_compiled_code_stays_off_in_other_threads_during_a_step():
    """Another thread may be in a call on a model that the user has compiled."""
    ran_compiled = []
    probe = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")

    def backend(graph, example_inputs):
        def run(*inputs):
            thread = threading.Thread(target=lambda: ran_compiled.append(probe(torch.zeros(()))))
            thread.start()
            thread.join()
            return graph(*inputs)

        return run

    same_texts(compiling(build("llama", num_hidden_layers=1), backend), [])
    assert ran_compiled and not any(ran_compiled)
    assert probe(torch.zeros(()))


def test_a_kept_step_keeps_no_model_alive():
    model = small()
    same_samples(model, STEER)
    weight = weakref.ref(model.hf.lm_head.weight)
    del model
    gc.collect()
    gc.collect()
    assert weight() is None


@pytest.mark.slow
def test_inductor_gives_the_eager_tokens_with_one_compilation(monkeypatch):
    monkeypatch.setattr(products, "SMALLEST", 0)
    model = causal.load(build("llama", num_hidden_layers=2).bfloat16())
    counters.clear()
    for strength in range(9):
        same_samples(model, [Add(NEW, strength * VECTOR), Zero(ALONG)])
    assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"] and not counters["graph_break"]
