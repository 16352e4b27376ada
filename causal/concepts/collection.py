"""`collect`: streams the activations of a corpus to a zarr store.

It goes over the corpus twice. The first pass only tokenises, to find the size of every array and
a digest by which a later call recognises the store. The second runs the model on the examples that
the store is missing. `store.py` does the writing, and `stored.py` reads activations back.

All ranks of a distributed job run the model, and `SharedStore` lets only the first write.

A *site* names an activation, by its kind and any layers, heads or positions. Its *region* in one
layer is the index that it stands for. The region's `positions.table` is `[sequence, slot]`, with a
*slot* for each position that it selects and -1 in the unused ones. The store has a *row* for each
selected token.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Unpack

import numpy as np
import torch
import xarray as xr

from causal.concepts.shared_store import SharedStore
from causal.concepts.store import StorePlan
from causal.concepts.store_layout import (
    TOKEN_COLUMNS,
    SiteArray,
    prompt_json,
    site_arrays,
    token_column_checksums,
)
from causal.data.prompts import Prompts, PromptsLike, as_prompts
from causal.data.sequences import TokenSequence
from causal.engine.batch import Batch
from causal.engine.call import Call
from causal.engine.call_info import call_info
from causal.engine.checkpoints.folder import Record
from causal.engine.checkpoints.identity import digest, state_of
from causal.engine.options import ExecutorOption, LocalOptions, PassOptions
from causal.engine.passes.whole_passes import Passes
from causal.engine.verbs import verb
from causal.hooks.edits import EditsLike
from causal.hooks.interventions.regions import Region
from causal.hooks.kinds import KINDS
from causal.hooks.lowlevel import deferred
from causal.hooks.lowlevel.tensors import at
from causal.hooks.sites import Site, SiteLike, as_sites
from causal.metrics import Metric
from causal.model import Model, start_call
from causal.support.arrays import Array, Ints
from causal.support.errors import CausalError
from causal.support.extras import imported
from causal.support.progress import progress_bar
from causal.support.storage import PathLike

# However large the corpus, no more tokenised examples or bytes of activations are held at once.
_EXAMPLES_AT_ONCE = 256
_BYTES_AT_ONCE = 1 << 26


class CollectOptions(LocalOptions, PassOptions, ExecutorOption, total=False):
    """The running options of `collect`. It has no `checkpoint`, as the store itself is resumed."""


@verb
def collect(
    model: Model,
    prompts: PromptsLike,
    sites: SiteLike,
    path: PathLike,
    *,
    edits: EditsLike = (),
    **options: Unpack[CollectOptions],
) -> xr.Dataset:
    """Write the activations of a corpus to disk. The same call resumes, or just opens them.

    It also writes again any chunk that was lost. While another call works on the store, it waits.

    Args:
        sites: What to keep. They must all select the same positions.
        path: The folder of the zarr store. Of several ranks, the first writes to its own `path`,
            which all must be able to read.

    Returns:
        A lazy dataset with a float32 array for each site, over `token`, `layer`, any `head` or
        `expert`, and `unit`. It is named by its kind, or `heads` or `experts`. Each token has its
        `example`, `position` and `token_id`. `concepts.probe`, `erase` and `top_examples` take the
        dataset in place of prompts.

    Examples:
        >>> store = causal.collect(model, sentences, last, "number.zarr")
        >>> causal.concepts.probe(model, store, last, number).accuracy.item() > 0.8
        True
    """
    imported("zarr", "collect")  # A missing package is reported before a long corpus is tokenised.
    call = start_call(model, **options).under(edits)
    prompts = as_prompts(prompts)
    distinct_sites = tuple(dict.fromkeys(as_sites(sites)))
    _check_sites(call, distinct_sites)
    plan = _plan_store(call, prompts, distinct_sites)
    # This adds the model's revision and a digest of its weights.
    plan.info |= model._model_identity.full_record()
    with ExitStack() as lock:
        store = SharedStore(path, plan, lock)
        _write_missing_examples(call, store)
        return store.open()


def _check_sites(call: Call, sites: Sequence[Site]) -> None:
    """Refuses sites that do not each have one whole vector at each of the same tokens."""
    for site in sites:
        # A kind with `keys` is attention's scores or pattern, and `without` cuts holes in a site.
        if KINDS[site.kind].keys or site.without or site.directions is not None:
            raise CausalError(
                f"collect keeps a vector for each token, unlike {site}. Give the whole site, "
                "without holes or directions; for attention, record it with model.run."
            )
    # `input_index` tells an encoder's tokens from a decoder's, or from an image's patches.
    selections = {(site.position, call.model.arch.points(site)[0].input_index) for site in sites}
    if len(selections) > 1:
        raise CausalError("The sites select different tokens. Collect each to a path of its own.")


def _plan_store(call: Call, prompts: Prompts, sites: tuple[Site, ...]) -> StorePlan:
    """Tokenises the corpus a part at a time, and works out what the finished store will hold."""
    arrays: list[SiteArray] = []
    row_counts, checksums = [], []
    corpus_hash = hashlib.sha256()
    for part, seqs in _tokenised_stretches(call, prompts, wanted=np.ones(len(prompts), bool)):
        # The model is locked while the sites are resolved on these tokens, but nothing is run.
        with call.borrowed():
            resolver = call.context.prepare(seqs, len(prompts)).resolver
            regions_by_site = [
                [resolver.region(site, point) for point in call.model.arch.points(site)]
                for site in sites
            ]
        if not arrays:
            arrays = site_arrays(regions_by_site)
        region = regions_by_site[0][0]  # All the regions select the same tokens.
        rows_per_example = (region.positions.table >= 0).sum(1)
        row_counts.append(rows_per_example)
        checksums.append(token_column_checksums(_token_columns(region, seqs), rows_per_example))
        for index, seq in enumerate(seqs):
            # An input's `key` is its token ids, with a checksum of any image or sound.
            input_keys = [stack_input.key for stack_input in seq.inputs]
            corpus_hash.update(repr([prompt_json(part, index), input_keys]).encode())

    # These describe the model's weights and settings, and the hooks and edits in force.
    model_record, edits_digest = state_of(call)
    return StorePlan(
        prompts,
        arrays,
        starts=np.concatenate([[0], *row_counts]).cumsum(),
        checksums=np.concatenate(checksums),
        identity={
            "data set": corpus_hash.hexdigest(),
            "site": digest(sites),
            "precision": call.precision.name,
            "set of hooks or edits": edits_digest,
        },
        model=model_record,
        info=call_info(call, prompts, seqs),
    )


def _write_missing_examples(call: Call, store: SharedStore) -> None:
    """Runs the model on the examples that the store is missing, and writes their activations."""
    plan = store.plan
    # The `budget` is the call's memory in bytes.
    max_rows = max(1, min(_BYTES_AT_ONCE, call.budget // 8) // plan.row_bytes)
    n_present = int((~store.missing).sum())
    progress = call.options.progress
    with progress_bar(len(plan.prompts), progress, "collect", "example", n_present) as bar:
        for prompts, seqs in _tokenised_stretches(call, plan.prompts, wanted=store.missing):
            for block in _blocks(seqs, plan.starts, max_rows):
                block_prompts = prompts[[seq.example - seqs[0].example for seq in block]]
                columns = _record_block(call, plan, block)
                store.append(int(plan.starts[block[0].example]), columns, block_prompts, block)
                bar.update(len(block))


def _token_columns(region: Region, seqs: Sequence[TokenSequence]) -> dict[str, Array]:
    """Returns the `TOKEN_COLUMNS`, with a row for each token that the region selects."""
    sequence, slot = np.nonzero(region.positions.table >= 0)
    positions = region.positions.table[sequence, slot]
    # An encoder-decoder has two inputs, of which this takes the one that the site lies in.
    ids = [seq.input(region.point.input_index).ids for seq in seqs]
    token_ids = [ids[index][position] for index, position in zip(sequence, positions, strict=True)]
    return {
        "example": np.array([seq.example for seq in seqs])[sequence],
        "position": positions,
        "token_id": np.array(token_ids),
    }


def _tokenised_stretches(
    call: Call, prompts: Prompts, wanted: Array
) -> Iterator[tuple[Prompts, list[TokenSequence]]]:
    """Yields the prompts and tokens of each stretch of consecutive examples that are `wanted`.

    The sequences keep the numbers that their examples have in the whole corpus.
    """
    for first in range(0, len(prompts), _EXAMPLES_AT_ONCE):
        window = slice(first, first + _EXAMPLES_AT_ONCE)
        indices = np.flatnonzero(wanted[window])
        if not len(indices):
            continue
        part = prompts[window]
        # `read=False` tokenises without answers, as no logits will be read.
        seqs = call.model.encoder.examples(part, read=False, first=first)
        after_gaps = np.flatnonzero(np.diff(indices) > 1) + 1
        for stretch in np.split(indices, after_gaps):
            examples = slice(int(stretch[0]), int(stretch[-1]) + 1)
            yield part[examples], seqs[examples]


def _blocks(
    seqs: list[TokenSequence], starts: Ints, max_rows: int
) -> Iterator[list[TokenSequence]]:
    """Cuts consecutive examples into blocks of at most `max_rows` rows, or else of one example.

    `starts` has the first row of every example of the corpus.
    """
    while seqs:
        first = seqs[0].example
        first_left_out = int(np.searchsorted(starts, starts[first] + max_rows, "right")) - 1
        count = max(1, first_left_out - first)
        yield seqs[:count]
        seqs = seqs[count:]


def _record_block(call: Call, plan: StorePlan, seqs: Sequence[TokenSequence]) -> dict[str, Array]:
    """Runs consecutive examples, and returns their rows of each site's array and token column."""
    first_row = plan.starts[seqs[0].example]
    n_rows = plan.starts[seqs[-1].example + 1] - first_row
    sites = {array.name: array.site for array in plan.arrays}
    columns: dict[str, Array] = {
        array.name: np.empty((n_rows, *array.row_shape), np.float32) for array in plan.arrays
    }
    columns |= {name: np.empty(n_rows, np.int64) for name in TOKEN_COLUMNS}

    def record_batch(batch: Batch) -> Record:
        """Returns the batch's rows, and as `rank` each row's index within its example."""
        # A site has a recorder for each layer. `fill` runs the model, and leaves
        # `[sequence, slot, head, unit]` in each one's `values`.
        recorders = {name: batch.run.resolver.recorders(site) for name, site in sites.items()}
        all_recorders = [recorder for by_layer in recorders.values() for recorder in by_layer]
        batch.fill(all_recorders)
        region = all_recorders[0].region
        sequence, slot = np.nonzero(region.positions.table >= 0)
        activations = {
            name: torch.stack(
                [at(recorder.values, sequence, slot).float().cpu() for recorder in by_layer], 1
            ).numpy()
            for name, by_layer in recorders.items()
        }
        # This raises any error whose check was put off so as not to wait for the device.
        deferred.settle()
        rank = np.arange(len(sequence)) - np.searchsorted(sequence, sequence)
        return activations | _token_columns(region, batch.seqs) | {"rank": rank}

    def put_in_place(record: Record) -> None:
        # `starts` has each example's first row in the store.
        rows = plan.starts[record["example"]] + record["rank"] - first_row
        for name, column in columns.items():
            column[rows] = record[name].reshape(len(rows), *column.shape[1:])

    # The metric is never read. KL is the one that needs no answers.
    quiet_call = call.with_options(progress=False)
    passes = Passes(quiet_call, plan.prompts, Metric("kl"), seqs=seqs, records=list(sites.values()))
    # This runs `record_batch` on each batch, perhaps on a worker, and hands each record to
    # `put_in_place`, in any order.
    passes.stream(record_batch, passes.identity("collect"), put_in_place)
    return columns
