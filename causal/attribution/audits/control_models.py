"""Models with random or no training, as controls for attribution methods."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from causal.hooks.architecture.adapters import is_embedding_table
from causal.hooks.lowlevel.changes import Changes
from causal.hooks.lowlevel.dequantised import LinearStandIn
from causal.hooks.lowlevel.quantised import is_quantised_experts, is_quantised_linear, stand_in_of
from causal.hooks.lowlevel.sharding.parts import block_of, local, whole
from causal.support.errors import CausalError
from causal.support.interrupts import guarded

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


def randomised(hf: PreTrainedModel, seed: int) -> PreTrainedModel:
    """Returns a copy in which each matrix but the embeddings is drawn anew, at its old scale."""
    # Given to `deepcopy` as its memo, this puts an ordinary layer in place of each quantised one.
    replacements = {
        id(module): _dequantised(module)
        for module in hf.modules()
        if is_quantised_linear(module) or is_quantised_experts(module)
    }
    # The user's hooks are taken off until the block ends, so that the copy has none.
    with Changes() as changes:
        changes.without_user_hooks(hf.modules())
        copied = copy.deepcopy(hf, replacements)
    for parameter, drawn in _drawn_anew(copied, seed):
        parameter.data.copy_(drawn)
    return copied


@guarded
def randomised_in_place(hf: PreTrainedModel, seed: int) -> Iterator[None]:
    """Gives a sharded model, which cannot be copied, the weights of `randomised` for a while.

    This process's blocks of the real weights wait on the host.
    """
    with Changes() as changes:
        changes.without_user_hooks(hf.modules())
        for parameter, drawn in _drawn_anew(hf, seed):
            block = local(parameter)
            changes.on_close(partial(block.copy_, block.to("cpu", copy=True)))
            block.copy_(block_of(drawn.to(block.device), parameter))
        yield


def _drawn_anew(hf: PreTrainedModel, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each matrix but the embeddings, with random values of its scale."""
    tables = [module for module in hf.modules() if is_embedding_table(module)]
    embeddings = {id(parameter) for table in tables for parameter in table.parameters()}
    generator = torch.Generator().manual_seed(seed)
    for parameter in hf.parameters():
        if parameter.ndim > 1 and id(parameter) not in embeddings:
            scale = float(whole(parameter).detach().float().std())
            yield parameter, torch.randn(parameter.shape, generator=generator) * scale


def _dequantised(module: nn.Module) -> nn.Linear:
    """Returns an ordinary layer with the same weights, as packed ones cannot be drawn anew."""
    # A stand-in is our own version of a quantised layer, which can unpack its weights.
    stand_in = stand_in_of(module)
    if not isinstance(stand_in, LinearStandIn):
        raise CausalError(
            f"The quantised weights of {type(module).__name__} cannot be drawn anew. Leave "
            "'randomization' out of tests=, or load the model dequantised."
        )
    weight = stand_in.weight().dequantised()
    bias = stand_in.bias()
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.contiguous())
    if bias is not None:
        layer.bias = nn.Parameter(bias.to(weight.dtype, copy=True))
    return layer


def small_classifier(
    words: Sequence[str], length: int
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Returns an untrained two-layer encoder for two classes, and a tokenizer for these words."""
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=64,
        max_position_embeddings=length + 2,  # [CLS] and [SEP] surround the `length` words.
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        initializer_range=0.1,
    )
    hf = transformers.BertForSequenceClassification(config)
    return hf, transformers.BertTokenizer(vocabulary)
