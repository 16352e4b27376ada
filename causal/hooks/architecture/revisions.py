"""Which commit on the hub a model came from. transformers does not say, but its cache shows it.

`attempt` returns an error instead of raising it, so a cache that cannot be read gives no commit.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors
import torch
from torch import Tensor

from causal.hooks.lowlevel.sharding.unsharded import whole_rows
from causal.support.errors import attempt
from causal.support.ranks import Ranks

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def loaded_revisions(
    name: str, hf: PreTrainedModel, options: dict[str, object]
) -> dict[str, object]:
    """Returns the commits that loading `name` has just used, to be saved with results.

    A folder has no commit, so its entry is `None`.
    """
    if hf.config.name_or_path == name:
        return {"revision": _cached_revision(name, "config.json", options)}
    # The name is an adapter's, and so are the revision and the subfolder.
    cache = {"cache_dir": options.get("cache_dir")}
    return {
        "revision": _cached_revision(hf.config.name_or_path, "config.json", cache),
        "adapter_source": name,
        "adapter_revision": _cached_revision(name, "adapter_config.json", options),
    }


def _cached_revision(name: str, file: str, options: dict[str, object]) -> str | None:
    """Returns the commit from which the hub's cache would serve a file, without the network."""
    from transformers.utils.hub import cached_file, extract_commit_hash

    source = {key: options[key] for key in ("revision", "cache_dir", "subfolder") if key in options}
    path = attempt(lambda: cached_file(name, file, local_files_only=True, **source))
    return extract_commit_hash(path, None) if isinstance(path, str) else None


def matching_revision(hf: PreTrainedModel, ranks: Ranks) -> str | None:
    """Returns the commit in the hub's cache that has the weights of a model the user loaded.

    The cache is the first rank's, as each machine may have its own.
    """
    snapshots = ranks.on_first(partial(_cached_snapshots, str(hf.config.name_or_path)))
    if not snapshots:
        return None
    prefix = f"{hf.base_model_prefix}."
    samples = attempt(partial(_sample_rows, hf, prefix))
    if isinstance(samples, Exception):  # Some quantised weights cannot be indexed.
        return None

    def search() -> str | None:
        for snapshot in snapshots:
            if attempt(partial(_has_rows, snapshot, samples, prefix)) is True:
                return snapshot.name
        return None

    return ranks.on_first(search)


def _cached_snapshots(name: str) -> list[Path]:
    """Returns the folder of each commit of a model in the hub's cache, the latest first."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    latest = _cached_revision(name, "config.json", {}) if repository.is_dir() else None
    return sorted(repository.glob("snapshots/*"), key=lambda path: path.name != latest)


def _sample_rows(hf: PreTrainedModel, prefix: str) -> dict[str, tuple[list[int], Tensor]]:
    """Returns the numbers and the values of the first and the middle row of each matrix."""
    samples = {}
    for name, weight in hf.named_parameters():
        if weight.ndim == 2 and weight.is_floating_point() and not weight.is_meta:
            rows = [0, len(weight) // 2]
            # A checkpoint may lack the base model's prefix, and has none of PEFT's ".base_layer".
            saved_name = name.removeprefix(prefix).replace(".base_layer", "")
            samples[saved_name] = (rows, whole_rows(weight, rows))
    return samples


def _has_rows(snapshot: Path, samples: dict[str, tuple[list[int], Tensor]], prefix: str) -> bool:
    """Returns whether the snapshot has the rows that `_sample_rows` took.

    Matrices that the snapshot has under other names are passed over, but one at least must match.
    """
    rows_match = []
    for path in snapshot.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            keys = [key for key in file.keys() if key.removeprefix(prefix) in samples]
            for key in keys:
                rows, values = samples[key.removeprefix(prefix)]
                saved = torch.stack([file.get_slice(key)[row] for row in rows])
                rows_match.append(torch.equal(values.cpu(), saved.to(values.dtype)))
    return bool(rows_match) and all(rows_match)
