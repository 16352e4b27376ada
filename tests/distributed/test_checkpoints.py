"""A checkpoint resumes under any number of ranks, after one of them is killed."""

import json
import os
import shutil
import signal
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch.distributed as dist

import causal
from causal import CausalError, Patch, Site
from causal.engine.checkpoints.folder import Checkpoint
from causal.engine.sweeps.sweep_job import SweepJob
from causal.engine.training.loop import TrainingState
from tests.conftest import close
from tests.distributed.models import loaded, save
from tests.distributed.processes import Processes
from tests.families import random_pairs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::causal.CausalWarning")]
PAIRS = random_pairs([5, 9, 7, 7, 6, 8, 4, 10])
HEADS = Site("head", 1)
# So little memory makes several batches, and so several pieces.
MEMORY = "100kB"
STEPS = 4
TWO_SHARDS = {"tp_size": 2}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def own(checkpoint):
    """Gives the other ranks a path that leads nowhere, as on a machine without that disk."""
    return checkpoint if rank() == 0 else Path(checkpoint).with_name(f"unseen by {rank()}")


def sweep(path, sizes, checkpoint, killed_at=None, dtype="float32", **options):
    """Returns the effects, and the examples that this rank ran."""
    model, run, batches = loaded(path, dtype, **sizes), SweepJob.run, []

    def noted(job, seqs, steps):
        if len(batches) == killed_at and rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        batches.append({seq.example for seq in seqs})
        return run(job, seqs, steps)

    with (
        patch.object(SweepJob, "run", noted),
        patch("causal.engine.checkpoints.folder.SECONDS_BETWEEN_WRITES", 0),
        warnings.catch_warnings(action="ignore"),
    ):
        options = {"checkpoint": checkpoint and own(checkpoint), "memory": MEMORY} | options
        effects = causal.patch(model, PAIRS, HEADS, engine="plain", **options)
    return effects.edited.to_numpy(), set().union(*batches), effects.precision


def train(path, sizes, checkpoint, killed_at=None):
    """Returns a mask's scores, and the number of steps that this rank was left to take."""
    model, restore, write = loaded(path, **sizes), TrainingState.restore, Checkpoint.write
    restored, writes = [], []

    def noted(state, record):
        history = restore(state, record)
        restored.append(len(history))
        return history

    def dying(checkpoint, records, piece):
        write(checkpoint, records, piece)
        writes.append(piece)
        if writes.count("training") == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    with (
        patch.object(TrainingState, "restore", noted),
        patch.object(Checkpoint, "write", dying),
        patch("causal.engine.checkpoints.folder.SECONDS_BETWEEN_WRITES", 0),
        warnings.catch_warnings(action="ignore"),
    ):
        checkpoint = checkpoint and own(checkpoint)
        mask = causal.learn_mask(model, PAIRS, "head", size=3, steps=STEPS, checkpoint=checkpoint)
    # The table is ranked by score, and two scores may tie.
    table = mask.to_frame().sort_values(["layer", "head"]).select_dtypes("number")
    steps_restored = restored[0] if restored else 0
    return table.to_numpy(float), STEPS - steps_restored


def examples_in(checkpoint):
    examples = set()
    for path in checkpoint.glob("*.piece.npz"):
        with np.load(path) as piece:
            examples.update(*(piece[key].tolist() for key in piece if key.endswith(".examples")))
    return examples


def left_by_a_kill(folder, work, killed_at):
    checkpoint = folder / f"killed in {work.__name__}"
    with Processes(2) as doomed, pytest.raises((EOFError, AssertionError)):
        doomed.run(work, save("llama", folder), TWO_SHARDS, checkpoint, killed_at)
    return checkpoint


@pytest.fixture(scope="module")
def killed_sweep(folder):
    return left_by_a_kill(folder, sweep, killed_at=2)


@pytest.fixture(scope="module")
def killed_training(folder):
    return left_by_a_kill(folder, train, killed_at=2)


LAYOUTS = {
    "one process": (None, {}),
    "four shards": ("four", {"tp_size": 4}),
    "two replicas of two shards": ("four", TWO_SHARDS),
    "two replicas": ("two", {"tp_size": 1}),
    "FSDP2": ("two", {"fsdp_size": 2}),
}
SWEEP_LAYOUTS = ["one process", "four shards", "two replicas of two shards", "FSDP2"]


@pytest.fixture
def run_in_layout(request, folder):
    """Runs `work(path, sizes, checkpoint)`, and returns each rank's result."""
    fixture, sizes = LAYOUTS[request.param]

    def run(work, checkpoint):
        args = (save("llama", folder), sizes, checkpoint)
        return request.getfixturevalue(fixture).run(work, *args) if fixture else [work(*args)]

    return run


@pytest.mark.parametrize("run_in_layout", SWEEP_LAYOUTS, indirect=True)
def test_a_sweep_resumes_after_a_kill(run_in_layout, killed_sweep, folder, tmp_path):
    expected, everything, _ = sweep(save("llama", folder), {}, None)
    finished = examples_in(killed_sweep)
    assert set() < finished < everything
    checkpoint = shutil.copytree(killed_sweep, tmp_path / "work")

    results = run_in_layout(sweep, checkpoint)
    for effects, _, _ in results:
        close(effects, expected)
    assert set().union(*(examples for _, examples, _ in results)) == everything - finished
    assert os.listdir(tmp_path) == ["work"]
    assert sweep(save("llama", folder), {}, checkpoint)[1] == set()


@pytest.mark.parametrize("run_in_layout", ["one process", "two replicas", "FSDP2"], indirect=True)
def test_training_resumes_after_a_kill(run_in_layout, killed_training, folder, tmp_path):
    expected, _ = train(save("llama", folder), {}, None)
    checkpoint = shutil.copytree(killed_training, tmp_path / "work")
    for scores, steps_left in run_in_layout(train, checkpoint):
        close(scores, expected)
        assert steps_left == STEPS - 2
    assert os.listdir(tmp_path) == ["work"]


@pytest.mark.parametrize(
    ("family", "sizes"), [("llama", {"fsdp_size": 2}), ("mixtral", {"tp_size": 2, "ep_size": 2})]
)
def test_ranks_resume_one_process_even_without_its_manifest(two, folder, tmp_path, family, sizes):
    """The pieces' names hold a digest of every setting, so they must all be the unsharded ones."""
    path, checkpoint = save(family, folder), tmp_path / "work"
    expected, everything, _ = sweep(path, {}, checkpoint)
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    (checkpoint / "checkpoint.json").unlink()
    min(checkpoint.glob("*.npz")).unlink()
    lost = everything - examples_in(checkpoint)

    for effects, examples, _ in two.run(sweep, path, sizes, checkpoint):
        close(effects, expected)
        assert examples == lost != set()
    rewritten = json.loads((checkpoint / "checkpoint.json").read_text())
    for name in ("weights", "settings", "classes"):
        assert rewritten["model"][name] == manifest["model"][name]


def score_with_the_model_in_its_arguments(path, sizes, checkpoint):
    model = loaded(path, **sizes)
    layer, weight = model.hf.model.layers[0].mlp, model.hf.lm_head.weight

    def metric(logits, data):
        return logits[:, 3] * layer.hidden_size * len(weight)

    edit = Patch(HEADS, PAIRS.corrupt, model=model)
    causal.score(model, PAIRS.clean, edit, metric=metric, checkpoint=checkpoint)
    return sorted(os.listdir(checkpoint)) if rank() == 0 else None


@pytest.mark.parametrize("sizes", [TWO_SHARDS, {"fsdp_size": 2}])
def test_a_metric_or_an_edit_may_hold_the_sharded_model(two, folder, tmp_path, sizes):
    path = save("llama", folder)
    files = score_with_the_model_in_its_arguments(path, {}, tmp_path)
    assert two.run(score_with_the_model_in_its_arguments, path, sizes, tmp_path)[0] == files


def refusal(path, checkpoint):
    with pytest.raises(CausalError) as raised:
        sweep(path, TWO_SHARDS, checkpoint)
    return str(raised.value)


def test_every_rank_refuses_what_the_first_finds(two, folder, tmp_path):
    sweep(save("qwen3", folder), {}, tmp_path / "other")
    for message in two.run(refusal, save("llama", folder), tmp_path / "other"):
        assert "they differ in its weights" in message
    (tmp_path / "other" / "checkpoint.json").write_text('{"format_version": 1}')
    for message in two.run(refusal, save("llama", folder), tmp_path / "other"):
        assert "Resume it once without distributed_config" in message


def refusal_on_a_full_disk(path, checkpoint):
    with patch("numpy.savez", side_effect=OSError(28, "No space left on device")):
        return refusal(path, checkpoint)


def test_a_full_disk_stops_every_rank(two, folder, tmp_path):
    for message in two.run(refusal_on_a_full_disk, save("llama", folder), tmp_path / "work"):
        assert "No space left" in message


def test_all_ranks_follow_the_precision_in_the_first_ranks_folder(two, folder, tmp_path):
    path, checkpoint = save("llama", folder), tmp_path / "work"
    expected, _, _ = sweep(path, {}, checkpoint, dtype="bfloat16", precision="full")
    for effects, _, precision in two.run(sweep, path, TWO_SHARDS, checkpoint, None, "bfloat16"):
        assert precision == "full"
        assert np.array_equal(effects, expected)
