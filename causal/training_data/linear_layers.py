"""Chooses the linear layers whose weights influence is taken over."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from torch import Tensor, nn

from causal.hooks.architecture.adapters import adapter_parameters
from causal.hooks.lowlevel.quantised import is_quantised_experts, is_quantised_linear
from causal.hooks.lowlevel.sharding import is_sharded
from causal.hooks.lowlevel.sharding.layers import ShardedLinear
from causal.hooks.lowlevel.tensors import plain_weight
from causal.support.errors import CausalError, unknown, warn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SUPPORTED_LAYERS = (
    "Influence is taken over linear layers that are neither tied, quantised, offloaded nor the "
    "unembedding"
)


@dataclass(frozen=True)
class LinearLayer:
    """The chosen parameters of one module, seen as one matrix with the bias as its last column.

    Attributes:
        path: The module's name in the model.
        names: `"weight"`, `"bias"`, or both in that order.
        shape: That of the matrix, `(out, in)`.
    """

    path: str
    names: tuple[str, ...]
    shape: tuple[int, int]

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.shape[0] * self.shape[1]


def linear_layers(hf: PreTrainedModel, patterns: str | Sequence[str] | None) -> list[LinearLayer]:
    """Returns the layers that the patterns name; by default the adapter's, or else all.

    Parameters of other kinds are left out, with a warning if the user would miss them.
    """
    parameters = dict(hf.named_parameters(remove_duplicate=False))
    modules = dict(hf.named_modules())
    quantised = _quantised_weight_names(modules)
    all_names = list(dict.fromkeys([*parameters, *quantised]))
    requested = adapter_parameters(hf) if patterns is None else _matching(all_names, patterns)

    uses = Counter(id(parameter) for parameter in parameters.values())
    names_by_path: dict[str, list[str]] = defaultdict(list)
    left_out = []
    for full_name in requested or all_names:
        path, _, name = full_name.rpartition(".")
        module = modules.get(path)
        # Only an ordinary linear layer, neither quantised nor offloaded, has a plain weight.
        is_linear = _stored_matrix(module) is not None and name in ("weight", "bias")
        is_tied = uses[id(parameters.get(full_name))] > 1
        if is_linear and not is_tied and module is not hf.get_output_embeddings():
            names_by_path[path].append(name)
        else:
            left_out.append(full_name)

    if not names_by_path:
        raise _nothing_usable(left_out, quantised)
    if not requested:
        left_out = [name for name in left_out if name in quantised or _would_be_missed(hf, name)]
    if left_out:
        warn(
            f"{_SUPPORTED_LAYERS}, so {len(left_out)} parameters are left out, first "
            f"{left_out[0]!r}."
        )
    return [_as_layer(path, modules[path], names) for path, names in names_by_path.items()]


def weight_matrix(module: nn.Module) -> Tensor:
    """Returns the weight of a chosen layer's module as `[out, in]`, however it is stored.

    On a sharded model it is a `DTensor`.
    """
    weight = _stored_matrix(module)
    assert weight is not None
    return weight


def _stored_matrix(module: nn.Module | None) -> Tensor | None:
    """Returns the `plain_weight`, or a sharded linear layer's weight as `[out, in]`."""
    weight = getattr(module, "weight", None)
    if module is not None and is_sharded(weight) and ShardedLinear.serves(module):
        return weight if isinstance(module, nn.Linear) else weight.T
    return plain_weight(module)


def _as_layer(path: str, module: nn.Module, names: list[str]) -> LinearLayer:
    """Returns the layer whose matrix has the columns of these parameters, the weight's first."""
    n_outputs, n_inputs = weight_matrix(module).shape
    columns = {"weight": n_inputs, "bias": 1}
    in_order = tuple(name for name in columns if name in names)
    return LinearLayer(path, in_order, (n_outputs, sum(columns[name] for name in in_order)))


def _nothing_usable(left_out: list[str], quantised: list[str]) -> CausalError:
    """Returns the error for a choice of parameters that were all left out."""
    for name in left_out:
        if name in quantised:
            return CausalError(
                f"Influence needs gradients at weights, and quantised ones such as {name!r} have "
                "none. Take it over the parameters of an adapter, such as a LoRA, or load the "
                "model without quantisation."
            )
    return CausalError(f"{_SUPPORTED_LAYERS}, unlike {left_out[0]!r}. Name others in parameters=.")


def _quantised_weight_names(modules: dict[str, nn.Module]) -> list[str]:
    """Returns the name of each quantised module's weight, which is its largest tensor.

    In some formats that tensor is a buffer, and so is not among the model's parameters.
    """
    names = []
    for path, module in modules.items():
        if is_quantised_linear(module) or is_quantised_experts(module):
            tensors = [
                *module.named_parameters(path, recurse=False),
                *module.named_buffers(path, recurse=False),
            ]
            sizes = {name: tensor.numel() for name, tensor in tensors}
            names.append(max(sizes, key=sizes.__getitem__))
    return names


def _would_be_missed(hf: PreTrainedModel, name: str) -> bool:
    """Returns whether a user would expect this parameter among "all linear layers".

    That goes for a table of experts, but not for norms, embeddings or convolutions.
    """
    path, _, _ = name.rpartition(".")
    module = hf.get_submodule(path)
    if isinstance(module, nn.Embedding | nn.Conv1d) or module is hf.get_output_embeddings():
        return False
    return bool(hf.get_parameter(name).squeeze().ndim > 1)


def _matching(names: list[str], patterns: str | Sequence[str]) -> list[str]:
    """Returns the names that match a pattern, or that lie inside a module that matches one."""
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise CausalError("parameters= takes names of modules or parameters, such as '*.mlp'.")
    matched: set[str] = set()
    for pattern in patterns:
        matches = {
            name
            for name in names
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        }
        if not matches:
            raise unknown("parameter or module", pattern, names)
        matched |= matches
    return [name for name in names if name in matched]
