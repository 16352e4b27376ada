"""Threads, processes and Dask."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import psutil
import pytest

import causal
from causal import Apply, Site, Zero
from tests.conftest import close, numbers
from tests.families import build, random_pairs, tiny

PAIRS = random_pairs([5, 9, 7, 7, 6, 8])


def sweep(model=None, pairs=PAIRS, site="head", **options):
    return causal.patch(model or tiny("gpt2"), pairs, site, **options)


def other_verbs(model, **options):
    edit, heads = Zero(Site("head", 1, head=1)), causal.Circuit.from_heads(model, [(1, 1), (2, 0)])
    return [
        causal.attribute(model, PAIRS, "erasure", edits=edit, **options),
        causal.attribute(model, PAIRS, "lrp", edits=edit, **options),
        causal.concepts.direction(model, PAIRS, Site("mlp_out", 1), **options).directions,
        heads.faithfulness(model, PAIRS, **options),
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:recovery is divided")
def test_threads_and_processes_give_the_same_numbers(tmp_path):
    model = tiny("llama")
    options = {
        "edits": Apply("mlp_out", lambda rows, where: rows * (1 + where.example[:, None] / 9))
    }
    spawn = multiprocessing.get_context("spawn")
    with model.edit(Zero(Site("head", 0, head=0))):
        expected, others_expected = sweep(model, **options), numbers(other_verbs(model))
        for number, pool in enumerate((ThreadPoolExecutor(2), ProcessPoolExecutor(1, spawn))):
            with pool:
                got = sweep(model, executor=pool, checkpoint=tmp_path / str(number), **options)
                others = other_verbs(model, executor=pool)
            close(got.edited, expected.edited)
            close(numbers(others), others_expected, 1e-3)
            close(got.dataset["source"], expected.dataset["source"])
            close(got.recovery, expected.recovery, 1e-3)
        # A pool that is shut down takes no task, so nothing was left to do.
        close(
            sweep(model, executor=pool, checkpoint=tmp_path / "1", **options).edited,
            expected.edited,
        )


@pytest.mark.slow
def test_a_dask_cluster_survives_losing_a_worker(tmp_path):
    from dask.distributed import Client, LocalCluster

    build("gpt2").save_pretrained(tmp_path / "model")
    model, log = causal.load(tmp_path / "model"), tmp_path / "calls"
    pairs = random_pairs([6] * 12)

    def metric(logits, data):
        with log.open("a") as file:
            print(os.getpid(), file=file)
        if len(log.read_text().split()) > 14:
            try:
                (tmp_path / "killed").touch(exist_ok=False)
            except FileExistsError:
                return logits[:, 3]
            psutil.Process().kill()
        return logits[:, 3]

    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **local) as cluster, Client(cluster) as client:
        got = sweep(model, pairs, metric=metric, executor=client)
        close(numbers(other_verbs(model, executor=client)), numbers(other_verbs(model)), 1e-3)
    assert (tmp_path / "killed").exists() and str(os.getpid()) not in log.read_text().split()
    close(got.edited, sweep(model, pairs, metric=lambda logits, data: logits[:, 3]).edited)


@pytest.mark.parametrize("to", ["zero", "mean", "resample"])
def test_a_worker_ablates_as_the_caller_does(to):
    with ThreadPoolExecutor(1) as executor:
        got = causal.ablate(tiny("gpt2"), PAIRS, "head", to=to, executor=executor)
    close(got.edited, causal.ablate(tiny("gpt2"), PAIRS, "head", to=to).edited)
