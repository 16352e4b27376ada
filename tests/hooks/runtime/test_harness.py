"""lm-evaluation-harness inside `model.edit`, against the harness on a copy edited by hand."""

import functools

import pytest
import torch

import causal
from causal import Add, Apply, Block, Mean, Noise, Patch, Set, Site, Zero
from tests import chat, reference
from tests.conftest import close, state
from tests.families import HEADS, WIDTH, build, random_pairs

lm_eval = pytest.importorskip("lm_eval", reason="lm-eval is only in the dev extra")

# A token is a byte. The lengths differ, and the last item's one-token answers share a pass.
ITEMS = [
    {"text": "Ice is", "choices": [" cold", " very hot"], "label": 0},
    {"text": "The sky at noon is", "choices": [" green", " blue"], "label": 1},
    {"text": "Cows say", "choices": [" moo", " woof"], "label": 0},
    {"text": "2 + 2 = ", "choices": ["3", "4", "5"], "label": 1},
]
CHOOSING = {"doc_to_choice": "choices", "doc_to_target": "label", "target_delimiter": ""}
TASKS = {
    "multiple_choice": CHOOSING,
    "loglikelihood": {"doc_to_target": "{{choices[label]}}"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{text * 3}}"},
    "generate_until": {
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "do_sample": False},
    },
}
WINDOW = 32  # The longest text of the rolling task takes two windows.
VECTOR = 3 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
TEXTS = ["Snow is white", "Grass is green", "Dogs bark", "1 + 1 = 2"]


def fresh(family="llama", dtype=torch.float32):
    return build(family, vocab_size=259).to(dtype)


@functools.cache
def loaded(family="llama", dtype=torch.float32):
    return causal.load(fresh(family, dtype), tokenizer=chat.tokenizer())


def answers(hf, kind, batch_size=3):
    """The harness's answer to each request: a text, or a log-likelihood."""
    from datasets import Dataset
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    task = {
        "task": "local",
        "custom_dataset": lambda **_: {"test": Dataset.from_list(ITEMS)},
        "test_split": "test",
        "output_type": kind,
        "doc_to_text": "text",
        "metric_list": [{"metric": "bypass", "aggregation": "bypass", "higher_is_better": True}],
    } | TASKS[kind]
    options = {"batch_size": batch_size, "max_length": WINDOW, "softmax_dtype": "float32"}
    lm = HFLM(hf, tokenizer=chat.tokenizer(), **options)
    tasks = TaskManager(include_defaults=False).load([task])
    samples = lm_eval.evaluate(lm, tasks, bootstrap_iters=0)["samples"]["local"]
    found = [answer for sample in samples for answer in sample["filtered_resps"]]
    return [answer[0] if isinstance(answer, tuple) else answer for answer in found]


def same(got, expected):
    if isinstance(expected[0], str):
        assert got == expected
    else:
        close(got, expected)


def after_first_layer(hf, function):
    hf.model.layers[0].register_forward_hook(lambda module, args, stream: function(stream))
    return hf


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("kind", TASKS)
def test_the_harness_scores_the_edited_model_and_then_the_plain_one(kind, batch_size, dtype):
    model = loaded(dtype=dtype)
    by_hand = after_first_layer(fresh(dtype=dtype), lambda stream: stream + VECTOR.to(dtype))
    by_hand.model.layers[1].self_attn.o_proj.weight.data[:, : WIDTH // HEADS] = 0
    before = state(model.hf)
    with model.edit(Add(Site("resid_post", 0), VECTOR), Zero(Site("head", 1, head=0))):
        edited = answers(model.hf, kind, batch_size)
    same(edited, answers(by_hand, kind, batch_size))
    plain = answers(fresh(dtype=dtype), kind, batch_size)
    assert answers(model.hf, kind, batch_size) == plain != edited
    assert state(model.hf) == before


@pytest.mark.parametrize("kind", ["multiple_choice", "loglikelihood_rolling"])
def test_an_index_counts_from_the_start_in_a_padded_batch(kind):
    def add(stream):
        return stream + VECTOR * (torch.arange(stream.shape[1]) == 2)[:, None]

    model = loaded()
    with model.edit(Add(Site("resid_post", 0, position=2), VECTOR)):
        same(answers(model.hf, kind), answers(after_first_layer(fresh(), add), kind, 1))


def test_a_mean_over_tokens_is_scored():
    model = loaded()
    runs = [reference.forward(fresh(), model.tokenizer.encode(text))[1] for text in TEXTS]
    streams = [run["resid_post", 0].detach() for run in runs]
    first = torch.stack([stream[0] for stream in streams]).mean(0)
    rest = torch.cat([stream[1:] for stream in streams]).mean(0)

    def to_means(stream):
        stream[:, 0, :8] = first[:8]
        stream[:, 1:, :8] = rest[:8]

    with model.edit(Mean(Site("resid_post", 0, unit=range(8)), TEXTS, per="token")):
        edited = answers(model.hf, "multiple_choice")
    same(edited, answers(after_first_layer(fresh(), to_means), "multiple_choice", 1))


@pytest.mark.parametrize("position", [-1, 2, "prompt", "generated", [-1, "generated"]], ids=str)
def test_positions_keep_their_meaning_in_left_padded_generation(position):
    def add(stream):
        named = position if isinstance(position, list) else [position]
        is_step = stream.shape[1] == 1
        for item in named:
            if item == ("generated" if is_step else "prompt"):
                stream += VECTOR
            elif isinstance(item, int) and not is_step:
                stream[:, item] += VECTOR

    model = loaded()
    with model.edit(Add(Site("resid_post", 0, position=position), VECTOR)):
        edited = answers(model.hf, "generate_until")
    assert edited == answers(after_first_layer(fresh(), add), "generate_until", 1)
    assert edited != answers(model.hf, "generate_until")


def test_an_encoder_has_its_last_position_and_a_decoder_has_not():
    def add(module, args, output):
        output[0][:, -1] += VECTOR

    model, by_hand = loaded("t5"), fresh("t5")
    by_hand.encoder.block[0].register_forward_hook(add)
    with model.edit(Add(Site("resid_post", 0, position=-1, stack="encoder"), VECTOR)):
        same(answers(model.hf, "multiple_choice"), answers(by_hand, "multiple_choice", 1))
    with model.edit(Add(Site("resid_post", 0, position=-1, stack="decoder"), VECTOR)):
        with pytest.raises(causal.CausalError, match="where the prompt ends"):
            answers(model.hf, "multiple_choice")


STREAM = Site("resid_post", 0)
NEEDING_THE_END = [
    *(
        Zero(STREAM.replace(position=position))
        for position in (-1, [0, -2], "prompt", "readout", "generated", "subject", ("subject", 0))
    ),
    Zero(causal.complement(STREAM.replace(position=-1))),
    Block(Site("pattern", 0, key=-2)),
    Apply(STREAM.replace(position=-1), lambda rows, where: 2 * rows),
    Mean(STREAM, TEXTS),
    Noise(STREAM, 1),
]


@pytest.mark.parametrize("edit", NEEDING_THE_END, ids=str)
@pytest.mark.parametrize("kind, batch_size", [("multiple_choice", 1), ("loglikelihood_rolling", 3)])
def test_scoring_refuses_an_edit_that_needs_the_prompts_end(edit, kind, batch_size):
    model = loaded()
    before = state(model.hf)
    with pytest.raises(causal.CausalError, match="where the prompt ends"), model.edit(edit):
        answers(model.hf, kind, batch_size)
    assert state(model.hf) == before


def a_circuit():
    pairs = random_pairs([5] * len(ITEMS))
    return causal.score_edges(loaded(), pairs, "eap").top(5).as_edit(pairs)


@pytest.mark.parametrize(
    "make_edit",
    [
        lambda: Patch(STREAM.replace(position=2), TEXTS),
        lambda: Set(STREAM.replace(position=2), torch.eye(len(ITEMS), WIDTH)),
        lambda: Add(STREAM, torch.eye(len(ITEMS), WIDTH)[:, None]),
        a_circuit,
    ],
    ids=["patch", "set", "add", "circuit"],
)
@pytest.mark.parametrize("kind", ["loglikelihood", "generate_until"])
def test_an_edit_for_each_example_is_refused_even_if_it_fits_the_batch(make_edit, kind):
    model, edit = loaded(), make_edit()
    with model.edit(edit), pytest.raises(causal.CausalError, match="reorders its requests"):
        answers(model.hf, kind, len(ITEMS))
