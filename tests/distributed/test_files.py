"""What ranks write and show: saved results and their digests, stores, bars and warnings."""

import contextlib
import io
import os
import shutil
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
import zarr
from transformers.distributed import DistributedConfig

import causal
from causal import CausalError, CausalWarning, Site, Zero
from causal.concepts.store import Store
from causal.hooks.lowlevel import weights_identity
from causal.support.errors import warn
from tests.conftest import close
from tests.distributed.models import loaded, save
from tests.families import random_pairs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::causal.CausalWarning")]
PAIRS = random_pairs([5, 9, 7, 7])
HEADS = Site("head", 1)
IDS = np.random.default_rng(0).integers(3, 59, (12, 4))
LAST, LABELS = Site("resid_post", 1, position=-1), np.arange(12) % 2
TWO_SHARDS = {"tp_size": 2}


def rerun_and_save(path, sizes, folder):
    """Repeats one process's sweep, and takes its circuit. Any difference in the numbers raises."""
    model = loaded(path, **sizes)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The rerun")
        effects = causal.load_result(folder / "alone.nc").rerun(model)
    causal.load_result(folder / "circuit.json", model)
    effects.save(folder / "together.nc")
    return causal.load_result(folder / "together.nc").info["weights"]


@pytest.mark.parametrize(
    ("family", "ranks", "sizes", "words"),
    [
        ("llama", "two", {"fsdp_size": 2}, "between 2 processes, by FSDP of degree 2."),
        ("llama", "four", TWO_SHARDS, "of degree 2. The examples were split between 2 replicas"),
        ("mixtral", "two", TWO_SHARDS, "by tensor parallelism of degree 2."),
        ("mixtral", "two", {"tp_size": 2, "ep_size": 2}, "and expert parallelism of degree 2."),
    ],
)
def test_a_result_is_repeated_however_the_model_is_split(
    request, folder, tmp_path, family, ranks, sizes, words
):
    path, ranks = save(family, folder), request.getfixturevalue(ranks)
    alone = causal.patch(loaded(path), PAIRS, HEADS)
    alone.save(tmp_path / "alone.nc")
    causal.score_nodes(loaded(path), PAIRS, "head").top(3).save(tmp_path / "circuit.json")
    assert set(ranks.run(rerun_and_save, path, sizes, tmp_path)) == {alone.info["weights"]}

    together = causal.load_result(tmp_path / "together.nc")
    assert together.info["distributed"].items() >= (sizes | {"ranks": ranks.size}).items()
    assert words in together.methods()
    again = together.rerun(loaded(path))
    close(again.edited, together.edited)
    assert "distributed" not in again.info
    assert again.methods() == alone.methods()


def change_last_entry(hf):
    """Changes one number, which only the last rank holds."""
    weight = hf.model.layers[1].mlp.down_proj.weight
    if not dist.is_initialized() or dist.get_rank() == 1:
        with torch.no_grad():
            (weight.to_local() if hasattr(weight, "to_local") else weight)[-1, -1] += 1


def digests_and_gathers(path, sizes):
    model = causal.load(path, distributed_config=DistributedConfig(**sizes))
    found = []

    def note():
        with patch.object(weights_identity, "whole", wraps=weights_identity.whole) as whole:
            found.append((model.run(IDS[:1]).info["weights"], whole.called))

    # The ranks' clocks disagree on whether there is time to read all the weights.
    with patch("causal.results.provenance.record._SHARE_FOR_WEIGHTS", 1e9 * (1 - dist.get_rank())):
        note()
        change_last_entry(model.hf)
        note()
        with torch.no_grad():
            model.hf(torch.tensor(IDS[:1]))
        note()
    return found


@pytest.mark.parametrize("sizes", [TWO_SHARDS, {"fsdp_size": 2}])
def test_the_weights_are_gathered_again_only_if_a_rank_changes_them(two, folder, sizes):
    path = save("llama", folder)
    model = causal.load(path)
    before = model.run(IDS[:1]).info["weights"]
    change_last_entry(model.hf)
    after = model.run(IDS[:1]).info["weights"]
    for found in two.run(digests_and_gathers, path, sizes):
        assert found == [(before, False), (after, True), (after, False)]


def change_one_replica(path):
    model = causal.load(path, distributed_config=DistributedConfig(tp_size=1))
    change_last_entry(model.hf)
    with pytest.raises(CausalError, match="ranks hold different weights"):
        causal.score(model, PAIRS)


def test_replicas_with_different_weights_are_refused(two, folder):
    two.run(change_one_replica, save("llama", folder))


def revision_of_a_live_model(path, cache):
    config = DistributedConfig(**TWO_SHARDS)
    hf = transformers.AutoModelForCausalLM.from_pretrained(path, distributed_config=config)
    hf.config.name_or_path = "lab/tiny"
    own_cache = cache if dist.get_rank() == 0 else cache / "empty"
    with patch("huggingface_hub.constants.HF_HUB_CACHE", str(own_cache)):
        return causal.load(hf).run(IDS[:1]).info["revision"]


def test_the_revision_is_found_in_the_first_ranks_cache(two, folder, tmp_path):
    path, snapshots = save("llama", folder), tmp_path / "models--lab--tiny" / "snapshots"
    shutil.copytree(save("qwen3", folder), snapshots / ("a" * 40))
    shutil.copytree(path, snapshots / ("b" * 40))
    assert two.run(revision_of_a_live_model, path, tmp_path) == ["b" * 40] * 2


def save_alone(path, folder):
    """Each rank saves other things, so a save that waited for the other rank would hang."""
    model = loaded(path, **TWO_SHARDS)
    effects = causal.patch(model, PAIRS, HEADS)
    run = model.run(PAIRS, record="all")
    circuit = causal.score_edges(model, PAIRS).top(5)
    if dist.get_rank() == 0:
        effects.save(folder / "heads.nc")
        effects.plot(folder / "heads.png")
        circuit.save(folder / "circuit.json")
    else:
        effects.save(folder / "heads.csv")
        run.save(folder / "run.nc")
    dist.barrier()


def test_any_rank_saves_on_its_own(two, folder, tmp_path):
    path = save("llama", folder)
    two.run(save_alone, path, tmp_path)
    assert set(os.listdir(tmp_path)) == {
        *("heads.nc", "heads.png", "circuit.json", "heads.csv", "run.nc")
    }
    expected = causal.patch(loaded(path), PAIRS, HEADS)
    close(causal.load_result(tmp_path / "heads.nc").edited, expected.edited)


def save_nodes_alone(path, folder):
    circuit = causal.score_nodes(loaded(path, **TWO_SHARDS), PAIRS, "head").top(3)
    if dist.get_rank() == 0:
        writers = {"json": circuit.save, "svg": circuit.plot, "graphml": circuit.to_graphml}
        for suffix, write in writers.items():
            with pytest.warns(CausalWarning, match="first read circuit.edges on every rank"):
                write(folder / f"nodes.{suffix}")
    edges = circuit.edges
    if dist.get_rank() == 0:
        circuit.save(folder / "with edges.json")
    return edges


def test_saving_a_circuit_of_nodes_never_runs_the_model(two, folder, tmp_path):
    path = save("llama", folder)
    expected = causal.score_nodes(loaded(path), PAIRS, "head").top(3)
    assert two.run(save_nodes_alone, path, tmp_path) == [expected.edges] * 2
    assert causal.load_result(tmp_path / "nodes.json").nodes == expected.nodes
    assert causal.load_result(tmp_path / "with edges.json").edges == expected.edges


def collect(path, sizes, store):
    """Returns the activations, and how many blocks this rank wrote. Each has a path of its own."""
    own_store = store if dist.get_rank() == 0 else f"{store}-{dist.get_rank()}"
    with patch.object(Store, "append", autospec=True, side_effect=Store.append) as append:
        dataset = causal.collect(loaded(path, **sizes), IDS, HEADS, own_store)
    return dataset["heads"].to_numpy(), append.call_count


@pytest.mark.parametrize("sizes", [TWO_SHARDS, {"tp_size": 1}])
def test_the_first_rank_writes_the_store_that_all_read(two, folder, tmp_path, sizes):
    path = save("llama", folder)
    expected = causal.collect(loaded(path), IDS, HEADS, tmp_path / "alone")["heads"].to_numpy()
    # One process's store is mended by the ranks, and the ranks' own is taken up by one process.
    shutil.rmtree(tmp_path / "alone" / "heads" / "c")
    for store in (tmp_path / "alone", tmp_path / "together"):
        activations, blocks = zip(*two.run(collect, path, sizes, store), strict=True)
        close(np.stack(activations), np.stack([expected] * 2))
        assert blocks == (1, 0)
    with patch.object(Store, "append", side_effect=AssertionError):
        close(causal.collect(loaded(path), IDS, HEADS, tmp_path / "together")["heads"], expected)
    assert not list(tmp_path.glob("*-?"))


def direction_from_a_store(path, store):
    """Comparing the ranks' arguments must not read the activations, which may not fit in memory."""
    model, read = loaded(path, **TWO_SHARDS), zarr.Array.__getitem__
    dataset = causal.collect(model, IDS, LAST, store)

    def labels_only(array, selection):
        assert array.basename != "resid_post", "The activations were read."
        return read(array, selection)

    with patch.object(zarr.Array, "__getitem__", labels_only):
        with pytest.raises(AssertionError, match="activations were read"):
            dataset["resid_post"].to_numpy()
        with pytest.raises(CausalError, match="differ in"):
            own_part = dataset.isel(token=slice(dist.get_rank(), None))
            causal.concepts.direction(model, own_part, LAST, LABELS)
    return causal.concepts.direction(model, dataset, LAST, LABELS).directions.numpy()


def test_ranks_fit_on_a_store_if_all_give_the_same_part(two, folder, tmp_path):
    path = save("llama", folder)
    expected = causal.concepts.direction(loaded(path), IDS, LAST, LABELS).directions
    for got in two.run(direction_from_a_store, path, tmp_path / "store"):
        close(got, expected)


def collect_on_another_disk(path, store, other_disk, late_looks):
    """Rank 1 sees `other_disk` in place of the store, at first or for good."""
    model, open_group, looks = loaded(path, **TWO_SHARDS), zarr.open_group, []

    def elsewhere(folder, **options):
        looks.append(folder)
        is_late = dist.get_rank() == 1 and len(looks) <= late_looks
        return open_group(other_disk if is_late else folder, **options)

    with (
        patch("zarr.open_group", elsewhere),
        patch("causal.concepts.shared_store.SECONDS_TO_APPEAR", 0.3 if late_looks > 1 else 30),
    ):
        try:
            return causal.collect(model, IDS, HEADS, store)["heads"].to_numpy()
        except CausalError as error:
            return str(error)


def test_a_store_that_a_rank_cannot_see_is_waited_for_and_then_refused(two, folder, tmp_path):
    path = save("llama", folder)
    expected = causal.collect(loaded(path), IDS, HEADS, tmp_path / "unfinished")["heads"].to_numpy()
    for got in two.run(collect_on_another_disk, path, tmp_path / "late", tmp_path / "nothing", 1):
        close(got, expected)

    causal.collect(loaded(path), IDS + 1, HEADS, tmp_path / "another call")
    zarr.open_group(tmp_path / "unfinished").update_attributes({"done": 1})
    for other_disk in ("nothing", "another call", "unfinished"):
        store = tmp_path / f"hidden by {other_disk}"
        for message in two.run(collect_on_another_disk, path, store, tmp_path / other_disk, 1000):
            assert "Rank 1 does not see" in message
        # Only a store of the same call gets past the check before the model runs.
        assert Path(store, "heads", "c").exists() == (other_disk == "unfinished")


def shown(path, sizes):
    """Returns this rank's warnings, and whether it drew a bar."""
    from tqdm.auto import tqdm

    def advising(logits, data):
        warn("This is about all examples.")
        if 3 in list(data["number"]):
            warn("This is about the last example.")
        return logits[:, 3]

    def unless_disabled(**options):
        """TQDM_DISABLE may be set."""
        return tqdm(**{"disable": False} | options)

    model, prompts = loaded(path, **sizes), PAIRS.clean.replace(data={"number": range(4)})
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        contextlib.redirect_stderr(io.StringIO()) as screen,
        patch("tqdm.auto.tqdm", unless_disabled),
    ):
        causal.score(model, prompts, Zero(HEADS), metric=advising, progress=True)
    with warnings.catch_warnings(), pytest.raises(CausalWarning, match="last example"):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*last example")
        causal.score(model, prompts, Zero(HEADS), metric=advising)
    return {str(warning.message) for warning in caught}, "100%" in screen.getvalue()


def test_only_the_first_rank_shows_bars_and_warnings(four, folder):
    path = save("llama", folder)
    everything = ({"This is about all examples.", "This is about the last example."}, True)
    assert four.run(shown, path, TWO_SHARDS) == [everything, *[(set(), False)] * 3]
    # A model that was loaded without `distributed_config` is each process's own affair.
    assert four.run(shown, path, {}) == [everything] * 4
