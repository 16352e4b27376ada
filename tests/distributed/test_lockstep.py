"""No rank of a sharded model decides alone, whatever happens to it or is given to it."""

import contextlib
import itertools
import os
import random
import signal
import warnings
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

import causal
from causal import Add, Apply, CausalError, Mean, Site, Zero
from causal.circuits.subsets.learning import FallingSize
from causal.engine import memory
from causal.engine.sweeps.trials import _TrialPrecision
from causal.hooks.lowlevel.sharding import sums
from causal.metrics import generated
from causal.support.ranks.ledger import LEDGER
from tests.conftest import close, numbers
from tests.distributed.models import loaded, save
from tests.families import WIDTH, random_pairs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::causal.CausalWarning")]
PAIRS = random_pairs([5, 4, 5, 5])
TEXT = {"max_new_tokens": 4, "eos_token_id": None}
CALLS = {
    "patch": lambda model: causal.patch(model, PAIRS, Site("head", head=[0, 7])),
    "means": lambda model: causal.score(model, PAIRS, Mean("mlp_out", PAIRS.corrupt)),
    "gradient": lambda model: model.gradient(PAIRS, "mlp_out"),
    "generate": lambda model: model.generate(PAIRS, **TEXT),
}


@pytest.fixture(scope="module")
def path(folder):
    return save("llama", folder)


def on_shards(function, path, *args):
    """Calls a test's function with a model that pairs of ranks share."""
    with warnings.catch_warnings(action="ignore"):
        return function(loaded(path, tp_size=2), *args)


def all_equal(results):
    for result in results:
        np.testing.assert_equal(result, results[0])
    return results[0]


@contextlib.contextmanager
def accident(happen=None, at=None):
    """Calls `happen` on rank 1 at one of the moments around the sums, which it counts."""
    moments = itertools.count()
    add_up = sums.add_up

    def moment():
        if next(moments) == at and dist.get_rank() == 1:
            happen()

    def add_up_with_accident(tensor, group):
        moment()
        add_up(tensor, group)
        moment()

    with patch.object(sums, "add_up", add_up_with_accident):
        yield moments


def run_out():
    raise torch.OutOfMemoryError("CUDA out of memory.")


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def out_of_memory_at_many_moments(model, name, n_tries):
    CALLS[name](model)
    with accident() as moments:
        CALLS[name](model)
    n_moments = min(gathered(next(moments)))
    results = []
    for at in np.linspace(0, n_moments - 1, n_tries, dtype=int).tolist():
        CALLS[name](model)  # The self-checks, which one process does not retry either, run here.
        with accident(run_out, at):
            results.append(numbers(CALLS[name](model)))
    return results


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.parametrize("name", CALLS)
def test_one_rank_may_run_out_of_memory_in_mid_pass(two, path, name):
    expected = numbers(CALLS[name](loaded(path)))
    for result in all_equal(two.run(on_shards, out_of_memory_at_many_moments, path, name, 3)):
        close(result, expected, 1e-4)


def test_one_rank_of_one_replica_may_run_out_of_memory(four, path):
    expected = numbers(CALLS["patch"](loaded(path)))
    for result in all_equal(four.run(on_shards, out_of_memory_at_many_moments, path, "patch", 2)):
        close(result, expected, 1e-4)


def fail_and_go_on(model):
    def metric(logits, data):
        if dist.get_rank() == 1:
            raise LookupError("Only here.")
        return logits[:, 0]

    with pytest.raises(LookupError, match="Only here"):
        causal.patch(model, PAIRS, "head", metric=metric)
    model._hooked.forget_findings()
    with pytest.raises(torch.OutOfMemoryError), accident(run_out, at=5):
        model.gradient(PAIRS, "mlp_out")  # The check of the model's gradients fails.
    return [numbers(CALLS[name](model)) for name in ("patch", "gradient")]


def test_an_error_on_one_rank_is_raised_on_all_and_leaves_the_model_usable(four, path):
    results = all_equal(four.run(on_shards, fail_and_go_on, path))
    for result, name in zip(results, ("patch", "gradient"), strict=True):
        close(result, numbers(CALLS[name](loaded(path))), 1e-4)


def train(model):
    """Each batch has one example, so halving the batches does not change what is learned."""
    return causal.learn_mask(model, PAIRS, "head", size=3, steps=6, batch_size=1, refine=0)


def train_with(model, happen):
    steps = []
    step = torch.optim.Adam.step

    def step_with_accident(optimiser):
        # Rank 0 has no collective left in this step, and finishes it.
        steps.append(None)
        if len(steps) == 4 and dist.get_rank() == 1:
            happen()
        step(optimiser)

    with patch.object(torch.optim.Adam, "step", step_with_accident):
        mask = train(model)
    return numbers(mask.to_frame()), mask.info.get("interrupted")


def test_interrupted_training_keeps_the_steps_that_all_ranks_finished(two, path):
    learned, note = all_equal(two.run(on_shards, train_with, path, press_ctrl_c))
    assert note == "Training was interrupted after 3 of 6 steps."
    draw = FallingSize.draw

    def draw_three_times(schedule, gates, step):
        if step == 3:
            raise KeyboardInterrupt
        return draw(schedule, gates, step)

    with patch.object(FallingSize, "draw", draw_three_times):
        close(learned, numbers(train(loaded(path)).to_frame()), 1e-4)


def test_a_step_in_which_one_rank_ran_out_of_memory_is_taken_once(two, path):
    learned, note = all_equal(two.run(on_shards, train_with, path, run_out))
    assert note is None
    close(learned, numbers(train(loaded(path)).to_frame()), 1e-4)


class Unreadable:
    def __call__(self, rows, where):
        return rows

    def to_numpy(self):
        raise NotImplementedError


def differing_calls(model):
    rank = dist.get_rank()
    vector = torch.full((WIDTH,), float(rank))
    own_pairs = random_pairs([5, 4, 5, 5], seed=rank)
    circuit = causal.score_edges(model, PAIRS).top(20 + 10 * rank)

    def edit_block():
        with model.edit(Zero(Site("head", 0, head=rank))):
            pass

    def own_tokens():
        with model.edit(Zero("mlp_out")):
            model.hf(torch.tensor([[5, 6, 7 + rank]]))

    def with_a_hook():
        block = model.hf.model.layers[0]
        with block.register_forward_hook(lambda module, inputs, output: output + vector):
            model.run(PAIRS)

    def with_more_threads():
        with patch.object(torch, "get_num_threads", lambda: 1 + rank):
            model.run(PAIRS)

    refused = {
        r"patch\(\) on rank 0; ablate\(\) on rank 1": lambda: (causal.patch, causal.ablate)[rank](
            model, PAIRS, "head"
        ),
        r"In patch\(\), rank 1 and rank 0 differ in pairs=": lambda: causal.patch(
            model, own_pairs, "head"
        ),
        r"Model.run\(\), .* edits=": lambda: model.run(PAIRS, Add("resid_pre", vector)),
        r"score\(\), .* edits=": lambda: causal.score(
            model, PAIRS, Apply("resid_pre", lambda rows, where: rows + vector)
        ),
        "differ in max_new_tokens=": lambda: model.generate(PAIRS, max_new_tokens=2 + rank),
        "differ in self=": lambda: circuit.faithfulness(model, PAIRS),
        r"Model.edit\(\), .* edits=": edit_block,
        "must all run the same inputs": own_tokens,
        "number of threads: 1 and 2": with_more_threads,
        "its own clock": lambda: model.generate(PAIRS, max_time=1.0),
        "gave different values on ranks 0 and 1": lambda: causal.patch(
            model, PAIRS, "head", metric=lambda logits, data: logits[:, dist.get_rank()]
        ),
        "differ in metric=": lambda: causal.score(
            model, PAIRS, metric=lambda logits, data: logits[:, rank]
        ),
        "differ in prompts=": lambda: causal.score(model, PAIRS.clean.replace(data={"x": rank})),
        "differ in the hooks on the model": with_a_hook,
        "cannot compare edits=": lambda: model.run(PAIRS, Apply("mlp_out", Unreadable())),
    }
    for message, call in refused.items():
        with pytest.raises(CausalError, match=message):
            call()

    # These differ only in what is natural to a rank.
    device = f"cuda:{rank}"
    names_device = Apply("resid_pre", lambda rows, where: rows * bool(device))
    causal.score(model, PAIRS, names_device, progress=None if rank else False)
    circuit = causal.score_edges(model, PAIRS).top(20)
    if rank == 0:
        assert circuit.graph.edges and len(model.describe()) and repr(model)
    circuit.faithfulness(model, PAIRS)
    return numbers(CALLS["patch"](model))


def test_calls_that_differ_are_refused_on_every_rank(two, path):
    result = all_equal(two.run(on_shards, differing_calls, path))
    close(result, numbers(CALLS["patch"](loaded(path))), 1e-4)


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


def random_calls(model, seeds):
    def add_noise(rows, where):
        return rows + torch.randn_like(rows) * random.random() * np.random.rand()

    seed(seeds[dist.get_rank() if dist.is_initialized() else 0])
    noise = Apply(Site("resid_pre", 1), add_noise)
    texts = model.generate(PAIRS, do_sample=True, **TEXT)
    logits = model.run(PAIRS, noise).logits
    with model.edit(noise):
        own_logits = model.hf(torch.tensor([[5, 6, 7]])).logits
    return numbers([texts, logits, own_logits.detach()]), draws()


def test_all_ranks_draw_the_first_ranks_random_numbers(two, path):
    with torch.random.fork_rng():
        expected, next_draws = random_calls(loaded(path), [0])
        seed(1)
        untouched_draws = draws()
    for seeds, second_draws in (([0, 1], untouched_draws), ([0, 0], next_draws)):
        results, later_draws = zip(*two.run(on_shards, random_calls, path, seeds), strict=True)
        close(all_equal(results), expected, 1e-4)
        assert later_draws == (next_draws, second_draws)


def noise_on_replicas(path):
    model = loaded(path, tp_size=1)
    noise = Apply("resid_pre", lambda rows, where: rows + torch.randn_like(rows))
    seed(0)
    return numbers(causal.score(model, PAIRS[[0, 0]], noise)), draws()


def test_replicas_give_their_examples_different_noise(two, path):
    scores, _ = all_equal(two.run(noise_on_replicas, path))
    assert abs(scores[0] - scores[1]) > 1e-3


def with_a_judge_that_is_not_repeatable(model):
    metric = generated(lambda texts, data: list(os.urandom(len(texts))), **TEXT)
    return numbers(causal.sweep(model, PAIRS, {"zero": Zero("mlp_out")}, metric=metric))


def test_all_ranks_take_the_first_ranks_judge(two, path):
    assert all_equal(two.run(on_shards, with_a_judge_that_is_not_repeatable, path)).any()


def with_little_memory_and_a_failed_trial(model):
    is_unlucky = dist.get_rank() == 1
    model._hooked.forget_findings()
    with contextlib.ExitStack() as stack:
        if is_unlucky:
            stack.enter_context(patch.object(memory, "_room_in_cgroups", lambda: [200_000]))
            stack.enter_context(patch.object(_TrialPrecision, "difference", lambda *_: 1e9))
        effects = CALLS["patch"](model)
    model._hooked.forget_findings()
    return numbers(effects), effects.info["runner"]


def test_the_worst_off_rank_decides_the_batches_and_the_runner(two, path):
    effects, runner = all_equal(two.run(on_shards, with_little_memory_and_a_failed_trial, path))
    assert runner == "plain"
    close(effects, numbers(CALLS["patch"](loaded(path))), 1e-4)


def agreements_in_a_sweep(model, engine):
    def count():
        return sum(account.count for account in LEDGER.accounts.values())

    causal.patch(model, PAIRS, "head", engine=engine)
    before = count()
    with accident() as moments:
        causal.patch(model, PAIRS, "head", engine=engine)
    return count() - before - next(moments) // 2


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_a_sweep_of_one_batch_takes_a_few_agreements(two, path, engine):
    assert all_equal(two.run(on_shards, agreements_in_a_sweep, path, engine)) <= 5
