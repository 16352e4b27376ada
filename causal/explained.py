"""What methods that score input tokens share: the prompts explained, and the result's labels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from causal.data.encoding import Encoder
from causal.data.pieces import pieces
from causal.data.prompts import Prompts, PromptsLike, as_prompts, require_text
from causal.data.sequences import Array, TokenSequence
from causal.engine.batch import Batch, to_numpy
from causal.engine.call import Call
from causal.engine.checkpoints.folder import Record
from causal.engine.options import Portable
from causal.engine.passes import Passes
from causal.engine.perturbed import PerturbedRuns
from causal.errors import CausalError
from causal.metrics import Metric, MetricLike, choose_metric
from causal.results.attribution import Attribution
from causal.results.columns import with_columns
from causal.storage import objects

_LATER_NAMES = (
    "scores score source explainer word layer by_layer completeness_error alone in_context other "
    "strength irrelevant total"
)
# With fewer rows, reading the unembedding matrix takes longer than multiplying by it.
_LOGIT_ROWS = 128


def likeliest(call: Call, prompts: Prompts, k: int) -> tuple[Array, Array]:
    """The probabilities and ids, `[example, k]`, of the top tokens or classes at the readout."""

    def top(batch: Batch) -> Record:
        logits = batch.logits()
        ids = logits.topk(min(k, logits.shape[1])).indices
        chances = probabilities(call.encoder, logits).gather(1, ids)
        return {"chances": to_numpy(chances), "ids": ids.cpu().numpy()}

    passes = Passes(call, prompts.replace(answer=None, foil=None), Metric("kl"))
    found = passes.map(top, "likeliest", stage=f"top-{k}")
    return found["chances"], found["ids"]


def with_answers(call: Call, prompts: Prompts) -> Prompts:
    """Without answers, the model's own predictions."""
    if not prompts.answer and call.encoder.task == "extractor":
        raise CausalError("Say which part of the prompt is to be explained. Pass answer=.")
    return (
        prompts if prompts.answer else prompts.replace(answer=likeliest(call, prompts, 1)[1][:, 0])
    )


def probabilities(encoder: Encoder, logits: Tensor) -> Tensor:
    """NaN for outputs that stand alone, as in regression."""
    return torch.full_like(logits, torch.nan) if encoder.independent else logits.float().softmax(-1)


def logit_rows(call: Call) -> int:
    """How many rows of the stream to unembed at once, leaving room for copies of their logits."""
    return max(1, min(_LOGIT_ROWS, call.budget // (32 * 4 * call.encoder.vocabulary)))


def target_names(encoder: Encoder, ids: Sequence[int]) -> str:
    if encoder.task == "extractor":
        return "tokens " + " to ".join(map(str, ids))
    if encoder.labels:
        return "".join(encoder.labels.get(label, str(label)) for label in ids)
    return ("" if encoder.tokenizer is not None else " ").join(encoder.show(ids, target=True))


class TokenLabels(Portable):
    """The tokens of some prompts, and results laid out over them."""

    def __init__(self, call: Call, prompts: Prompts) -> None:
        self.call, self.prompts = call, prompts
        require_text(prompts, "Attribution")
        self.examples = call.encoder.examples(
            prompts, read=prompts.answer is not None, advise=False
        )
        self.lengths = [seq.inputs[0].prompt for seq in self.examples]
        self.special = [call.encoder.special(seq.inputs[0]) for seq in self.examples]

    def padded(self, rows: Iterable[Sequence[object] | Array], fill: float | str = np.nan) -> Array:
        """`[example, position]`, from rows that are at least as long as their prompts."""
        shape = (len(self.lengths), max(self.lengths))
        table = np.full(shape, fill, object if isinstance(fill, str) else None)
        for target, row, length in zip(table, rows, self.lengths, strict=True):
            target[:length] = row[:length]
        return table

    def dataset(self) -> xr.Dataset:
        encoder, seqs = self.call.encoder, self.examples
        typed = [pieces(encoder, self.prompts, index) for index in range(len(self.prompts))]
        if encoder.tokenizer is None:
            typed = [[" " + piece for piece in row] for row in typed]
        named = (filter(None, (self._target(seq, side) for side in (0, 1))) for seq in seqs)
        tokens = self.padded((encoder.show(seq.inputs[0].ids) for seq in seqs), "")
        text, special = self.padded(typed, ""), self.padded(self.special, False)
        targets = list(map(" rather than ".join, named))
        dataset = token_dataset(tokens, text, special, self.lengths, targets)
        return with_columns(dataset, self.prompts, _LATER_NAMES)

    def _target(self, seq: TokenSequence, side: int) -> str:
        members = (ids for column, ids in seq.scored.items() if ids and column % 2 == side)
        return " or ".join(repr(target_names(self.call.encoder, ids)) for ids in members)

    def attribution(self, rows: Iterable[Array], method: str, **info: object) -> Attribution:
        dataset = self.dataset().assign(scores=(("example", "position"), self.padded(rows)))
        info = {"title": f"Attribution by {method}", "method": method} | info
        return Attribution(dataset, self.call.info(self.prompts, self.examples) | info)


def token_dataset(
    tokens: Array, text: Array, special: Array, lengths: Sequence[int], targets: Sequence[str]
) -> xr.Dataset:
    dims = ("example", "position")
    variables = {"tokens": (dims, tokens), "text": (dims, text), "special": (dims, special)}
    about = {"length": ("example", lengths), "target": ("example", objects(targets))}
    return xr.Dataset(variables | about, dict(zip(dims, map(np.arange, tokens.shape), strict=True)))


class ExplainedPrompts(TokenLabels):
    """What every token attribution is given.

    Attributes:
        notes: What the method that last ran adds to its result's `info`.
        extras: Likewise for further values, `[example]` or `[example, position]`.
        cost: Its forward and backward passes.
    """

    def __init__(self, call: Call, prompts: PromptsLike, metric: MetricLike = None) -> None:
        if metric == "kl":
            raise CausalError(
                "KL has no target to explain. Give an answer, or let the prediction be one."
            )
        super().__init__(call, with_answers(call, as_prompts(prompts)))
        self.passes, self.given_metric = Passes(call, self.prompts, metric), metric
        self.begin(None)

    def begin(self, key: object, stage: str = "") -> None:
        """Start a method. `key` is its name and options, by which a checkpoint knows its work."""
        self._key = [key, self.given_metric, self.special, self.call.encoder.stand_in()]
        self.notes: dict[str, object] = {}
        self.extras: dict[str, Array] = {}
        self._stage, self.cost = stage, 0.0

    @cached_property
    def perturbed(self) -> PerturbedRuns:
        return PerturbedRuns(self.passes, self.examples)

    def metric(self, alone: str = "log_odds", contrastive: str = "logit_diff") -> Metric:
        """The user's metric, else the method's usual one.

        No usual one is a raw logit of a softmax, as that holds an offset that all tokens share.
        """
        if self.call.encoder.independent:
            alone, contrastive = "logit", "logit_diff"
        usual = contrastive if self.prompts.foil else alone
        metric = choose_metric(self.given_metric or usual, self.prompts, self.call.encoder)
        self.notes["metric"] = metric.name
        return metric

    def map(self, function: Callable[[Batch], Record], **options: Any) -> dict[str, Array]:
        """As `Passes.map`, once for each `begin`. `function` may add its passes to `cost`."""

        def counted(batch: Batch) -> Record:
            self.cost, self.perturbed.asked = 0, set()
            found, costs = function(batch), np.zeros(len(batch.examples))
            costs[0] = self.cost + len(self.perturbed.asked)
            return {"cost": costs, **found}

        # Without this mark, a checkpoint with no metric of the user's holds raw logits.
        key = [self._key, "log_odds"] if self.notes.get("metric") == "log_odds" else self._key
        found = self.passes.map(counted, key, stage=self._stage, **options)
        self.cost = found.pop("cost").sum()
        return found

    def each(self, function: Callable[[int], Mapping[str, ArrayLike]]) -> dict[str, Array]:
        """`map`, for a function of one example's number."""

        def one(batch: Batch) -> Record:
            return {k: np.asarray(v, float)[None] for k, v in function(batch.examples[0]).items()}

        return self.map(one, alone=True)
