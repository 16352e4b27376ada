"""The gradients that influence needs of each example: of its metric, and those for its curvature.

The curvature of an example's loss is taken to be the Gauss-Newton matrix `Jᵀ H J`. There `J` is the
Jacobian of the logits in the weights, and `H` is the Hessian of cross-entropy in the logits. With
`H = R Rᵀ`, a backward pass from `R v` gives the gradient `Jᵀ R v`. The outer products of those
gradients add up to the matrix if `v` runs over the unit vectors, and equal it on average if `v`
has random signs.

A gradient is kept as its *factors*: for each layer, the gradients at its output and its inputs,
token by token. `recorder.factors(values, weights)` gives those for `(values * weights).sum()`, from
one backward pass. A *read* is one position whose logits are scored, so a sequence has a read for
each token of its answer. `batch.values` turns the logits into the metric, as `[1, example]`.
`batch.logits` runs the model inside the context `within`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from causal.data.prompts import Prompts
from causal.engine.batch import Batch
from causal.engine.call import Call
from causal.engine.checkpoints.folder import Record
from causal.engine.passes.whole_passes import Passes
from causal.hooks.lowlevel.tensors import at_least_float32, to_device
from causal.metrics import Metric
from causal.support.errors import CausalError, warn
from causal.training_data.factors import Factors, LayerRecorder
from causal.training_data.linear_layers import LinearLayer

# The most floats in a tile of gradients. On a CPU, a tile then stays in the cache.
_CPU_TILE_FLOATS = 1 << 20
_GPU_TILE_FLOATS = 1 << 30


class ExampleGradients:
    """Takes the gradients of some prompts at the chosen layers, a batch at a time.

    Attributes:
        passes: The prompts, in batches that leave room for every layer's factors.
        tile_floats: The most floats of multiplied-out gradients to make at a time.
    """

    def __init__(
        self, call: Call, prompts: Prompts, metric: Metric, layers: Sequence[LinearLayer]
    ) -> None:
        self.call = call
        self.layers = layers
        device_limit = _CPU_TILE_FLOATS if call.model.device.type == "cpu" else _GPU_TILE_FLOATS
        # The `budget` is the call's memory in bytes, so a float32 tile takes a sixteenth at most.
        self.tile_floats = min(call.budget // 64, device_limit)
        # A token holds each layer's input and output, and a factor as large as each of those.
        floats_per_token = 2 * sum(sum(layer.shape) for layer in layers)
        d_model = call.model.arch.locations[call.model.arch.embedding].width
        seqs = metric.sequences(call.model.encoder, prompts)
        # `extra` counts those floats in vectors of the residual stream.
        self.passes = Passes(call, prompts, metric, seqs=seqs, extra=floats_per_token // d_model)

    def _recorder(self, batch: Batch) -> LayerRecorder:
        return LayerRecorder(self.call.model.hf, self.call.model.arch, self.layers, batch.seqs)

    def drop_unconfirmed_layers(self) -> None:
        """Keeps only the layers whose factors match autograd on the two shortest examples.

        Each example must have a single sequence, as training examples do.
        """
        seqs = sorted(self.passes.seqs, key=lambda seq: seq.lengths)[:2]
        # On a model that cannot be padded, sequences of different lengths cannot share a batch.
        if not self.call.may_pad and seqs[0].lengths != seqs[-1].lengths:
            seqs = seqs[:1]
        with self.call.differentiating():
            batch = self.passes.batch(seqs)
            recorder = self._recorder(batch)
            confirmed = recorder.confirmed_layers(
                lambda: batch.values(batch.logits(within=recorder.recording()))[0]
            )
        dropped = [layer.path for layer in self.layers if layer not in confirmed]
        if dropped:
            cause = (
                f"Each example's gradient cannot be confirmed in {len(dropped)} layers, first "
                f"{dropped[0]!r}: they take only some tokens, or their weights are used elsewhere "
                "too."
            )
            if not confirmed:
                raise CausalError(f"{cause} Name others in parameters=.")
            warn(f"{cause} They are left out.")
        self.layers = confirmed

    def metric_factors(self, batch: Batch) -> list[Factors]:
        """Returns for each layer the factors of each sequence's gradient of the metric."""
        recorder = self._recorder(batch)
        values = batch.values(batch.logits(within=recorder.recording()))
        return recorder.factors(values, torch.ones_like(values))

    def all_metric_gradients(self) -> list[Tensor]:
        """Returns for each layer every example's gradient of the metric, `[example, out, in]`."""
        n_examples = len(self.passes.prompts)
        by_layer: dict[int, Tensor] = {}

        def multiply_out(batch: Batch) -> Record:
            for index, (output_gradients, inputs) in enumerate(self.metric_factors(batch)):
                if index not in by_layer:
                    shape = self.layers[index].shape
                    by_layer[index] = output_gradients.new_empty(n_examples, *shape)
                for place, example in enumerate(batch.examples):
                    # An example may have several sequences, such as its answer's and its foil's.
                    # `batch.example` has, for each sequence, the place of its example in the batch.
                    first, stop = np.searchsorted(batch.example, [place, place + 1])
                    torch.mm(
                        output_gradients[first:stop].flatten(0, 1).T,
                        inputs[first:stop].flatten(0, 1),
                        out=by_layer[index][example],
                    )
            return {}

        # The gradients are kept as a side effect, which a worker or a resumed call would lose.
        # So `map` is given no key for a checkpoint.
        assert self.call.options.executor is None and self.call.options.checkpoint is None
        with self.call.ranks.within_replica():  # Each replica needs them all, so it runs them all.
            self.passes.map(multiply_out, None, gradients=True)
        return list(by_layer.values())

    def sampled_curvature_factors(self, batch: Batch, seed: int) -> list[Factors]:
        """Returns factors of random gradients, whose covariance is the Gauss-Newton matrix.

        Each example's gradient is `Jᵀ R v`, where `v` has random signs. Grosse et al. (2023) sample
        a label from the model instead. Random signs on all outputs vary far less than a sampled
        label does, which in a confident model is nearly always the prediction.
        """
        recorder = self._recorder(batch)
        logits = batch.logits(within=recorder.recording())  # [read, output]
        reads_per_sequence = np.bincount(batch.scorer.reads.seq)
        bits = []
        for seq, n_reads in zip(batch.seqs, reads_per_sequence, strict=True):
            # An example draws the same signs whichever batch it is in.
            generator = np.random.default_rng([seed, seq.example])
            bits.append(generator.integers(2, size=(n_reads, logits.shape[1]), dtype=np.int8))
        signs = to_device(2 * np.concatenate(bits) - 1, logits.device)
        return recorder.factors(logits, _times_root_of_hessian(logits, signs))

    def exact_curvature_factors(self, batch: Batch) -> Iterator[list[Factors]]:
        """Yields gradients whose outer products add up to each example's Gauss-Newton matrix.

        Each takes one backward pass, from one logit at one predicted token of every example.
        """
        recorder = self._recorder(batch)
        logits = batch.logits(within=recorder.recording())  # [read, output]
        outputs = np.arange(logits.shape[1])
        # A read's target is the place of its token within the answer.
        targets = batch.scorer.reads.target
        for target in np.unique(targets):
            for output in outputs:
                unit_vectors = np.outer(targets == target, outputs == output)
                weights = _times_root_of_hessian(logits, to_device(unit_vectors, logits.device))
                yield recorder.factors(logits, weights, retain_graph=True)


def _times_root_of_hessian(logits: Tensor, vectors: Tensor) -> Tensor:
    """Returns `R v` for each row, where `R Rᵀ = diag(p) - p pᵀ` is the Hessian of cross-entropy.

    Here `p` is the softmax of the logits, and `R = diag(√p) - p √pᵀ`.
    """
    probabilities = at_least_float32(logits.detach()).softmax(-1)
    scaled = probabilities.sqrt() * vectors
    return (scaled - probabilities * scaled.sum(-1, keepdim=True)).to(logits)
