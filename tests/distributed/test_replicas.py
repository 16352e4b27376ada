"""Replicas share out the work, and every rank gets what one process does."""

import contextlib
import functools
import io
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from tqdm import tqdm

import causal
from causal import CausalError, Mean, Site, Zero
from causal.checking import check_model
from causal.engine.sweeps.sweep_job import SweepJob
from causal.hooks.runtime.means import MeanActivations
from causal.metrics import generated
from causal.training_data.gradients import ExampleGradients
from tests.conftest import close, numbers
from tests.distributed.models import loaded, save
from tests.engine.test_devices import CALLS, IDS, SHORT, TEXT
from tests.families import build, random_pairs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::causal.CausalWarning")]
PAIRS = random_pairs([5, 4, 7, 5, 6, 7], answer_lengths=(2, 1))
# Every record then ends a round, so that these tiny jobs have many.
SHORT_ROUNDS = patch("causal.engine.jobs.replicas._LONGEST_ROUND_SECONDS", 0)
FIRST_ROUND = patch("causal.engine.jobs.replicas.SHORTEST_ROUND_SECONDS", 0)
# Between them these have every kind of job. The others take the same paths.
QUICK = (
    *("patch", "ablate", "screen", "steer", "sweep, on text", "logit_lens", "score_edges"),
    *("score_nodes", "circuit", "find_circuit", "learn_mask", "erase", "head_roles", "influence"),
)


@functools.cache
def model_of(family="llama", dtype=torch.float32):
    """A replica on a rank, and in the test's own process an ordinary model."""
    return causal.load(build(family, num_hidden_layers=2).to(dtype), distributed_config={})


def quietly(function, *args):
    with warnings.catch_warnings(action="ignore"), SHORT_ROUNDS, FIRST_ROUND:
        return function(*args)


def agree(results, expected, tolerance=1e-4):
    for result in results:
        np.testing.assert_array_equal(result, results[0])
    close(results[0], expected, tolerance)


def verb(name):
    family, function = CALLS[name]
    return numbers(function(model_of(family)))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else [pytest.mark.full])
        for name in CALLS
        if name != "collect"  # Its case gives each rank a folder of its own.
    ],
)
def test_a_verb_gives_one_process_numbers(two, name):
    expected = verb(name)
    # Influences are far larger than other results.
    scale = abs(expected).max() if name.startswith("influence") else 1
    agree(two.run(quietly, verb, name), expected, 1e-4 * scale)


def watched_sweep(model, n_pairs, **options):
    """The effects, and the pairs of example and variant that this rank ran."""
    cells = []
    run = SweepJob.run

    def watched(self, seqs, steps):
        for record in run(self, seqs, steps):
            cells.extend((e, v) for e in record["examples"] for v in record["variants"])
            yield record

    with patch.object(SweepJob, "run", watched):
        return numbers(causal.patch(model, PAIRS[:n_pairs], "head", **options)), cells


def sweep_of_replicas(n_pairs):
    return watched_sweep(model_of(), n_pairs)


@pytest.mark.parametrize("n_pairs", [1, 6])
def test_each_cell_runs_on_one_replica(four, n_pairs):
    expected, all_cells = sweep_of_replicas(n_pairs)
    effects, cells = zip(*four.run(quietly, sweep_of_replicas, n_pairs), strict=True)
    agree(effects, expected)
    assert sorted(sum(cells, [])) == sorted(all_cells)
    assert all(0 < len(share) <= len(all_cells) / 3 for share in cells)


def sweep_of_shards(path, sizes):
    model = loaded(path, **sizes)
    is_wrapped = any("FSDP" in type(module).__name__ for module in model.hf.modules())
    return *watched_sweep(model, 6), is_wrapped


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("neox", {"tp_size": 2}),  # It has no plan for FSDP.
        ("mixtral", {"tp_size": 2, "ep_size": 2}),
        ("llama", {"fsdp_size": 2}),
    ],
)
def test_spare_ranks_become_replicas_of_a_sharded_model(four, folder, family, sizes):
    path = save(family, folder)
    expected, all_cells, _ = sweep_of_shards(path, {})
    results = four.run(quietly, sweep_of_shards, path, sizes)
    effects, cells, are_wrapped = zip(*results, strict=True)
    agree(effects, expected)
    assert cells[0] == cells[1] and cells[2] == cells[3] and cells[0] and cells[2]
    assert sorted(cells[0] + cells[2]) == sorted(all_cells)
    assert set(are_wrapped) == {"fsdp_size" in sizes}


def half_precision_sweep():
    effects = causal.patch(model_of(dtype=torch.bfloat16), PAIRS, "head")
    return np.append(numbers(effects), effects.info["noise_floor"])


def test_a_half_precision_model_has_one_noise_floor(two):
    agree(two.run(quietly, half_precision_sweep), half_precision_sweep())


def mean_ablation():
    averaged = []
    sum_batch = MeanActivations._sum_batch

    def watched(self, batch, *args):
        averaged.extend(batch)
        return sum_batch(self, batch, *args)

    edits = {"mean": Mean("mlp_out", IDS[:3], per="token")}
    with patch.object(MeanActivations, "_sum_batch", watched):
        return numbers(causal.sweep(model_of(), PAIRS, edits)), averaged


def test_replicas_share_the_prompts_of_a_mean(four):
    effects, averaged = zip(*four.run(quietly, mean_ablation), strict=True)
    agree(effects, mean_ablation()[0])
    assert averaged == ([0], [1], [2], [])


def nested_and_random():
    model = model_of()

    def metric(logits, data):
        # Only some batches make this call, so it must not wait for the other replica.
        extra = [numbers(causal.score(model_of("gpt2"), SHORT)).sum() * w for w in data["w"] if w]
        return logits[:, 3] + sum(extra) * torch.as_tensor(data["w"])

    def judge(texts, data):
        return np.random.default_rng().random(len(texts))

    model_of("gpt2")
    prompts = SHORT.clean.replace(data={"w": [0, 0, 0, 1]})
    edits = {"none": Zero(Site("head", 0, head=0))}
    nested = causal.sweep(model, prompts, edits, metric=metric, engine="plain")
    judged = causal.sweep(model, SHORT, edits, metric=generated(judge, **TEXT))
    return numbers(nested), numbers(judged)


def test_a_metric_may_make_a_call_and_a_judge_may_be_random(two):
    nested, judged = zip(*two.run(quietly, nested_and_random), strict=True)
    agree(nested, nested_and_random()[0])
    np.testing.assert_array_equal(*judged)


def failing_sweep(checkpoint):
    """The last rank fails in its third batch. Returns the error, and the cells on the disk then."""
    run = SweepJob.run
    batches = []

    def failing(self, seqs, steps):
        batches.append(seqs)
        if len(batches) == 3 and dist.get_rank() == 1:
            raise ValueError("The device is gone.")
        return run(self, seqs, steps)

    with patch.object(SweepJob, "run", failing), pytest.raises(Exception, match="device is gone"):
        causal.patch(model_of(), PAIRS, "head", checkpoint=checkpoint, memory=1)


def resumed_sweep(checkpoint):
    shown = io.StringIO()
    with contextlib.redirect_stderr(shown), patch("tqdm.auto.tqdm", shown_tqdm()):
        return *watched_sweep(model_of(), 6, checkpoint=checkpoint, progress=True), shown.getvalue()


def shown_tqdm():
    return functools.partial(tqdm, disable=False)  # TQDM_DISABLE may be set.


def test_a_failed_sweep_keeps_all_replicas_work_and_resumes_on_more_ranks(two, four, tmp_path):
    expected, all_cells = sweep_of_replicas(6)
    two.run(quietly, failing_sweep, tmp_path)
    effects, cells, bars = zip(*four.run(quietly, resumed_sweep, tmp_path), strict=True)
    agree(effects, expected)
    # Each of the two replicas had finished two of the six examples.
    total = len(all_cells)
    assert len(sum(cells, [])) == total // 3
    counts = re.findall(rf"(\d+)/{total}", bars[0])
    assert (int(counts[0]), int(counts[-1])) == (total * 2 // 3, total)
    assert not any(bars[1:])


def curvature(checkpoint, fails):
    """The influences, or nothing after a failure, and the examples that this rank summed."""
    seen = []
    factors = ExampleGradients.sampled_curvature_factors

    def watched(self, batch, seed):
        if fails and len(seen) == 2:
            raise ValueError("The device is gone.")
        seen.extend(batch.examples)
        return factors(self, batch, seed)

    with (
        patch.object(ExampleGradients, "sampled_curvature_factors", watched),
        patch("causal.engine.passes.running_sums.SECONDS_BETWEEN_SUMS", 0),
        patch("causal.engine.passes.whole_passes.gradient_tokens", lambda *_: 1),
        contextlib.suppress(ValueError),
    ):
        options = {"parameters": "*.1.self_attn.k_proj", "checkpoint": checkpoint}
        return numbers(causal.influence(model_of(), IDS[:7], SHORT, "ekfac", **options)), seen
    return None, seen


def test_running_sums_count_each_example_once_across_a_failure(two, four, tmp_path):
    expected, all_seen = curvature(None, False)
    _, before = zip(*two.run(quietly, curvature, tmp_path, True), strict=True)
    # Three examples are left, so one of four replicas has none.
    scores, after = zip(*four.run(quietly, curvature, tmp_path, False), strict=True)
    agree(scores, expected, 1e-4 * abs(expected).max())
    assert [len(seen) for seen in before] == [2, 2]
    assert sorted(sum(before + after, [])) == sorted(all_seen)


def collected(path):
    return causal.collect(model_of(), IDS, Site("resid_post", 1), path)["resid_post"].to_numpy()


def test_collect(two, tmp_path):
    agree(two.run(quietly, collected, tmp_path / "two"), collected(tmp_path / "one"))


def estimate():
    # A timed sample then seems to take one second on every rank.
    with patch.object(SweepJob, "seconds", lambda self: 1.0):
        return causal.patch(model_of(), PAIRS, "head", dry_run=True)


def test_a_dry_run_expects_replicas_to_share_the_time(two):
    first, second = two.run(quietly, estimate)
    assert first == second and first.seconds == estimate().seconds / 2


def refused(path):
    def refuses(message, function, *args, **options):
        with pytest.raises(CausalError, match=message):
            function(*args, **options)

    for message, sizes in {
        "multiple of 3": {"tp_size": 3},
        "Leave it out": {"tp_size": 2, "dp_replicate_size": 2},
        "no plan for tensor parallelism": {"tp_size": 2},
    }.items():
        refuses(message, causal.load, path, distributed_config=sizes)
    own_weights = build("llama", seed=dist.get_rank())
    refuses("different weights", causal.load, own_weights, distributed_config={})
    refuses("cannot be split", causal.load, own_weights, distributed_config={"tp_size": 2})

    model = causal.load(path, distributed_config={})
    refuses("one process", check_model, model)
    with ThreadPoolExecutor(1) as pool, pytest.raises(CausalError, match="executor="):
        causal.patch(model, PAIRS, "head", executor=pool)
    return str(model.hf.dtype)


def test_what_is_refused_on_ranks(two, tmp_path):
    build("gpt2").to(torch.bfloat16).save_pretrained(tmp_path)
    assert two.run(quietly, refused, tmp_path) == ["torch.float32"] * 2


def own_prompts():
    return numbers(causal.patch(causal.load(build("llama")), PAIRS[[dist.get_rank()]], "head"))


def test_without_a_config_each_rank_runs_its_own_prompts(two):
    model = causal.load(build("llama"))
    for rank, effects in enumerate(two.run(quietly, own_prompts)):
        close(effects, numbers(causal.patch(model, PAIRS[[rank]], "head")))
