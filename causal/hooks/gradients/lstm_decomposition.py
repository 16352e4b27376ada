"""Murdoch et al.'s rules for an LSTM, whose batch holds the relevant parts and then the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence


def decomposed_lstm(lstm: nn.LSTM, given: Any, hx: tuple[Tensor, Tensor] | None = None) -> Any:
    """In place of its `forward`. A first state that is a constant is irrelevant."""
    packed = isinstance(given, PackedSequence)
    x, lengths = pad_packed_sequence(given) if packed else (given, None)
    x = x.transpose(0, 1) if lstm.batch_first and not packed else x
    x = _halves(x, 1)
    real = torch.arange(len(x))[:, None] < (len(x) if lengths is None else lengths.chunk(2)[0])
    finals, sides = [], 1 + lstm.bidirectional
    for layer in range(lstm.num_layers):
        outputs = []
        for side in range(sides):
            sizes = (lstm.proj_size or lstm.hidden_size, lstm.hidden_size)
            state = [x.new_zeros(*x.shape[1:3], size) for size in sizes]
            state = state if hx is None else [_halves(own, 1)[layer * sides + side] for own in hx]
            weights = {
                name: getattr(lstm, f"{name}_l{layer}{'_reverse' * side}", None)
                for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
            }
            steps = {}
            for time in range(len(x))[:: 1 - 2 * side]:
                here, new = real[time, :, None].to(x.device), _step(weights, x[time], *state)
                state = [torch.where(here, *pair) for pair in zip(new, state, strict=True)]
                steps[time] = state[0] * here
            outputs.append(torch.stack([steps[time] for time in range(len(x))]))
            finals.append(state)
        x = torch.cat(outputs, -1)
    output, h, c = (
        own.flatten(1, 2).requires_grad_().clone()
        for own in (x, *map(torch.stack, map(list, zip(*finals, strict=True))))
    )
    if lengths is not None:
        return pack_padded_sequence(output, lengths, enforce_sorted=False), (h, c)
    return output.transpose(0, 1) if lstm.batch_first else output, (h, c)


def _halves(values: Tensor, axis: int) -> Tensor:
    """With the batch's axis as `[part, example]`."""
    both = values.detach().unflatten(axis, (2, -1))
    if values.requires_grad:
        return both
    return torch.stack([torch.zeros_like(both.select(axis, 0)), both.select(axis, 1)], axis)


def _shares(f: Callable[[Tensor], Tensor], parts: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """Of f's value: the relevant part's Shapley value, with the bias first; the bias's; and all."""
    relevant, irrelevant = parts
    whole, alone = f(relevant + irrelevant + bias), f(bias)
    return (f(relevant + bias) - alone + whole - f(irrelevant + bias)) / 2, alone, whole


def _step(weights: dict[str, Any], x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """All three are `[part, example, unit]`."""
    gates = (x @ weights["weight_ih"].T + h @ weights["weight_hh"].T).chunk(4, -1)
    bias = x.new_zeros(4 * c.shape[-1])
    bias = bias if weights["bias_ih"] is None else weights["bias_ih"] + weights["bias_hh"]
    functions = (torch.sigmoid, torch.sigmoid, torch.tanh, torch.sigmoid)
    (i, i_bias, i_all), (f, f_bias, f_all), (g, g_bias, g_all), (*_, output_gate) = map(
        _shares, functions, gates, bias.chunk(4)
    )
    # What the biases write between them belongs to the phrase while it is being read.
    sizes = x.abs().sum(-1, keepdim=True)
    in_phrase = (sizes[0] / sizes.sum(0)).nan_to_num(0)
    relevant = (f + f_bias) * c[0] + i * (g + g_bias) + i_bias * (g + in_phrase * g_bias)
    c = torch.stack([relevant, f_all * c.sum(0) + i_all * g_all - relevant])
    shown, _, whole = _shares(torch.tanh, c, c.new_zeros(()))
    h = output_gate * torch.stack([shown, whole - shown])
    return h if weights["weight_hr"] is None else h @ weights["weight_hr"].T, c
