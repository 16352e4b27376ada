"""Models with random or no training, as controls for attribution methods."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from causal.hooks.lowlevel.changes import Changes


def randomised(hf: Any, seed: int) -> Any:
    """A copy whose matrices, embeddings aside, are drawn anew at their own scale."""
    with Changes() as changes:
        changes.without_user_hooks(hf.modules())
        twin = copy.deepcopy(hf)
    tables = {id(module.weight) for module in twin.modules() if isinstance(module, nn.Embedding)}
    generator = torch.Generator().manual_seed(seed)
    for parameter in twin.parameters():
        if parameter.ndim > 1 and id(parameter) not in tables:
            drawn = torch.randn(parameter.shape, generator=generator)
            parameter.data.copy_(drawn * float(parameter.detach().float().std()))
    return twin


def small_classifier(words: Sequence[str], length: int) -> tuple[Any, Any]:
    """An untrained two-layer encoder for two classes, and a tokenizer for these words."""
    import transformers

    vocabulary = {
        word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    }
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), hidden_size=32, num_hidden_layers=2, num_attention_heads=4,
        intermediate_size=64, max_position_embeddings=length + 2, hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0, initializer_range=0.1,
    )  # fmt: skip
    return transformers.BertForSequenceClassification(config), transformers.BertTokenizer(
        vocabulary
    )
