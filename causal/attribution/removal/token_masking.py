"""Masks tokens so that they have no influence, in any family.

Hiding a token from attention is not enough: it would leak through convolutions, recurrent states,
sparse attention's indexer and tables that read token ids. So its id and embedding go too. Where
only attention joins tokens, that matters only for a token that is read, such as a decoder's last:
its position is still read, from a stream that holds nothing of the token.

A token is *read* if its logits are scored. A *stack* is a series of blocks, of which an
encoder-decoder has two. An *action* is our hook function, and a `Program` is a list of them. The
*blank* is an ordinary token for places whose token must not matter.

`hooked` is the model with its hook points. Its `arch.locations` has the points that exist, and
`verified` keeps the outcomes of trials on it. A `StackInput` holds one stack's token ids and how
many of them are the prompt. A `TokenSequence` holds an example's number and such inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from causal.data.sequences import StackInput, TokenSequence
from causal.hooks.architecture.forward_trace import relative_error
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.interventions.actions import Action, Activation, Program, visible
from causal.hooks.interventions.batch_actions import Capture, Transform
from causal.hooks.interventions.positions import NEVER
from causal.hooks.lowlevel.tensors import to_device
from causal.hooks.runtime.hooked_model import HookedModel
from causal.support.arrays import Array, Ints
from causal.support.errors import CausalError
from causal.support.ranks import agreed

# Logits that differ by no more than this relative error count as the same.
_SAME_LOGITS = 1e-5
# If one token's stream differs by more than this between two positions, positions are embedded.
_DIFFERENT_STREAMS = 1e-3


def require_masking(hooked: HookedModel) -> None:
    """Refuses a model with an attention layer whose weights cannot be reached."""
    arch = hooked.arch
    for stack in arch.stacks:
        # An encoder-decoder's decoder sees the prompt through cross-attention.
        stack_name = "cross" if stack.name == "decoder" else stack.name
        for index, layer in enumerate(stack.layers):
            point = HookPoint(stack_name, "pattern", index)
            if layer.attends and point not in arch.locations:
                raise CausalError(
                    f"Tokens cannot be masked in layer {index} of {arch.name}: "
                    f"{arch.missing[point]}. Use removal='delete' or 'token'."
                )


def only_attention_mixes(hooked: HookedModel, length: int) -> bool:
    """Whether attention is the only way from one token to another, in prompts this long.

    The answer comes from a trial, and is kept unless the user's hooks could change it.
    """
    patterns = [HookPoint(None, "pattern", layer) for layer in range(len(hooked.arch.layers))]
    if not all(point in hooked.arch.locations for point in patterns):
        return False
    # A model may work otherwise once the prompt outgrows a size in its config, such as a sliding
    # window, so the trial is repeated past each.
    outgrown_windows = sum(window < length for window in hooked.capabilities.windows)
    key = ("only attention mixes", outgrown_windows)
    if key not in hooked.verified or hooked.user_hooks:
        hooked.verified[key] = agreed(_ignores_hidden_tokens(hooked, patterns, length))
    return bool(hooked.verified[key])


@torch.no_grad()
def _ignores_hidden_tokens(hooked: HookedModel, patterns: list[HookPoint], length: int) -> bool:
    """Whether the last logits stay the same when tokens that attention cannot see are swapped."""
    # Any tokens will do for the trial, so they are made up.
    (tokens,) = hooked.probe_sequence(length).inputs
    n_tokens = len(tokens.ids)
    # Every other token is hidden, and never the last.
    is_hidden = torch.arange(n_tokens) % 2 == n_tokens % 2
    swapped = with_blanks(tokens, is_hidden.nonzero()[:, 0].tolist(), hooked.encoder.blank)
    program = Program(HideKeys(point, is_hidden[None]) for point in patterns)
    # The batch has one row, for sequence 0, whose logits are read at its last position.
    rows = np.zeros(1, np.int64)
    last_position = (rows, rows + n_tokens - 1)
    before = hooked.forward([TokenSequence(0, (tokens,))], rows, program, last_position)
    after = hooked.forward([TokenSequence(0, (swapped,))], rows, program, last_position)
    return relative_error(before, after) <= _SAME_LOGITS


def first_position_is_a_sink(hooked: HookedModel) -> bool:
    """Whether this is a decoder with embeddings of positions, as GPT-2 is.

    Its idle attention rests on position 0, and it breaks down if that is hidden. With relative
    positions, the first token that is left takes over.
    """
    stream = Capture(HookPoint(None, "resid_pre", 0))
    if not hooked.arch.causal or stream.point not in hooked.arch.locations:
        return False
    if "embeds positions" not in hooked.verified:
        same_token_twice = StackInput((hooked.encoder.blank,) * 2, 2)
        # The trial is of the model itself, so the user's hooks are set aside.
        with hooked.unhooked():
            hooked.run([TokenSequence(0, (same_token_twice,))], [stream])
        # The capture is `[seq, position, head, unit]`, with one sequence of two positions.
        first, second = stream.value[0]
        hooked.verified["embeds positions"] = relative_error(first, second) > _DIFFERENT_STREAMS
    return bool(hooked.verified["embeds positions"])


def with_blanks(tokens: StackInput, positions: Sequence[int], blank: int) -> StackInput:
    """Returns the tokens with the id `blank` at these positions."""
    blanked = set(positions)
    ids = tuple(blank if at in blanked else token for at, token in enumerate(tokens.ids))
    return replace(tokens, ids=ids)


def masking_actions(hooked: HookedModel, is_masked: Array, keeps_sink: bool) -> list[Action]:
    """Returns actions that zero the embeddings of `is_masked[seq, position]`, and hide their keys.

    The ids must have gone through `with_blanks` already. With `keeps_sink`, position 0 can be
    attended to even where nothing is left of its token.
    """
    if not is_masked.any():
        return []
    is_hidden_key = is_masked.copy()
    if keeps_sink:
        is_hidden_key[:, 0] = False

    def zero_masked(embeddings: Tensor) -> Tensor:
        # The embeddings are `[seq, position, head, unit]`, with one head.
        return embeddings.masked_fill(to_device(is_masked, embeddings.device)[..., None, None], 0)

    arch = hooked.arch
    # `reach` tells the engine the first position that changes in each sequence.
    actions: list[Action] = [Transform(arch.embedding, zero_masked, reach=_first_true(is_masked))]
    # The main points are all but those of an image or sound encoder.
    for point in arch.main_points:
        # The keys of an encoder-decoder's decoder are not the prompt's tokens.
        if point.kind == "pattern" and point.stack != "decoder":
            actions.append(HideKeys(point, torch.from_numpy(is_hidden_key)))
    return actions


def _first_true(mask: Array) -> Ints:
    """Returns the first marked position in each row of `mask[seq, position]`.

    A row with none gets `NEVER`, which lies beyond every position.
    """
    return np.where(mask.any(1), mask.argmax(1), NEVER)


class HideKeys(Action):
    """No query attends to the keys `is_hidden[seq, key]`, as under an attention mask.

    A mask proper would also renumber positions in some families. A query that is left with
    nothing attends to itself.
    """

    def __init__(self, point: HookPoint, is_hidden: Tensor) -> None:
        self.point = point
        self.is_hidden = is_hidden

    @property
    def reach(self) -> Ints:
        """The first position that this action can change in each sequence."""
        return _first_true(self.is_hidden.numpy())

    def apply(self, activation: Activation, rows: Ints, /) -> None:
        """Computes the attention weights again from their scores, without the hidden keys."""
        # `activation.values` is the weights, with a row for each query of each sequence, and
        # `activation.rows.scores` is the same before the softmax.
        assert activation.rows.scores is not None
        # The two differ once an earlier action has edited these weights.
        if activation.values is not activation.original:
            raise CausalError(
                "Masking tokens would undo the edit of a pattern. Use removal='token'."
            )
        n_seqs, n_marked = self.is_hidden.shape
        # The scores become `[seq, query, head, key]`.
        scores = activation.rows.scores.unflatten(0, (n_seqs, -1))
        _, n_queries, _, n_keys = scores.shape
        is_hidden = torch.nn.functional.pad(self.is_hidden, (0, n_keys - n_marked))
        # A key is blocked if it is hidden here, or if the model's own mask had ruled it out.
        blocked = to_device(is_hidden, scores.device)[:, None, None] | ~visible(scores)
        is_itself = torch.eye(n_queries, n_keys, dtype=torch.bool, device=scores.device)[:, None]
        sees_nothing = blocked.all(-1, keepdim=True)
        blocked = blocked & ~(sees_nothing & is_itself)
        weights = scores.masked_fill(blocked, torch.finfo(scores.dtype).min).softmax(-1)
        activation.values = weights.flatten(0, 1).to(activation.values.dtype)
