"""What is read from a run. Pass a name, or a function `(logits[n, vocab], data) -> [n]`.

| name | value |
|---|---|
| `logit_diff` | log p(answer) - log p(foil); the default with a foil |
| `logprob` | log p(answer); the default with an answer alone |
| `kl` | KL(clean run, this run) at the readout; the default with neither |
| `logit` | the answer's raw logit |
| `prob`, `prob_diff` | p(answer), and p(answer) - p(foil) |
| `prob_share` | p(answer) / (p(answer) + p(foil)) |
| `foil_odds` | p(foil) / p(answer), each a geometric mean over its tokens |
| `activation(site)` | a site's mean, or its projection on a direction |

Where the answer or the foil is `AnyOf` several, p is the sum of their probabilities.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from causal.data.encoding import Encoder
from causal.data.prompts import Prompts, require_one_answer
from causal.data.sequences import Ints, Reads, TokenSequence
from causal.errors import CausalError, unknown
from causal.hooks.edits import Edit, Zero
from causal.hooks.interventions.site_readout import Outputs, SiteReadout
from causal.hooks.lowlevel.tensors import at, at_least_float32, to_device, widest_float
from causal.hooks.sites import Site, as_sites
from causal.verbs import documented

# From logits `[n, vocab]` and the examples' columns of `data` to `[n]`.
MetricFunction: TypeAlias = Callable[[Tensor, Mapping[str, Any]], Tensor | ArrayLike]
MetricLike: TypeAlias = str | MetricFunction | SiteReadout | None
# From the summed log-probabilities of answer and foil, and their numbers of tokens.
FORMULAS: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]] = {
    "logit_diff": lambda answer, foil, n, m: answer - foil,
    "logprob": lambda answer, foil, n, m: answer,
    "logit": lambda answer, foil, n, m: answer,
    "prob": lambda answer, foil, n, m: answer.exp(),
    "prob_diff": lambda answer, foil, n, m: answer.exp() - foil.exp(),
    "prob_share": lambda answer, foil, n, m: (answer - foil).sigmoid(),
    "foil_odds": lambda answer, foil, n, m: (foil / m - answer / n).exp(),
}
NEED_FOIL = ("logit_diff", "prob_diff", "prob_share", "foil_odds")
NAMES = (*FORMULAS, "kl")


@dataclass(frozen=True)
class Metric:
    """A metric that has been checked against the prompts whose `data` it carries."""

    name: str
    function: MetricFunction | None = None
    data: Mapping[str, Sequence[object]] = field(default_factory=dict)
    readout: SiteReadout | None = None

    @property
    def key(self) -> object:
        """What a checkpoint knows it by."""
        return self.readout or self.function or self.name

    @property
    def checks(self) -> list[Edit]:
        """Edits that compile only if its site, if any, is there in every example."""
        return [] if self.readout is None else [Zero(self.readout.site)]

    @property
    def scores_tokens(self) -> bool:
        return self.function is None and self.name != "kl"

    @property
    def needs_reference(self) -> bool:
        return self.function is None and self.name == "kl"


@documented
def activation(site: Site | str, direction: Tensor | ArrayLike | None = None) -> SiteReadout:
    """A metric that reads inside the model, so that a probe or a feature can be the outcome.

    Args:
        site: In one layer. The metric is the mean of all that it selects, for each example.
        direction: Take each vector's projection on this one's unit vector first. A site that has
            one direction of its own needs none.

    Returns:
        What `metric=` takes.

    Examples:
        >>> neuron = causal.metrics.activation(Site("neuron", 10, unit=5, position=-1))
        >>> causal.patch(model, pair, Site("head", 9), metric=neuron).effect.shape
        (1, 12, 1)
    """
    site, *others = as_sites(site)
    if others or site.without:
        raise CausalError("activation reads one whole site. Give one, with no holes.")
    if direction is not None and site.directions is not None:
        raise CausalError(f"{site} has a direction already. Drop direction=.")
    site = site if direction is None else site.replace(directions=direction)
    if site.directions is not None and len(torch.atleast_2d(site.directions)) > 1:
        raise CausalError(f"{site} has several directions, and a metric is one number. Give one.")
    return SiteReadout(site)


def divergence(reference: Tensor, logits: Tensor) -> Tensor:
    """KL(reference || logits) for each row, in float32 at least."""
    logits = at_least_float32(logits)
    clean = reference.to(logits).log_softmax(-1)
    return (clean.exp() * (clean - logits.log_softmax(-1)).masked_fill(clean.isneginf(), 0)).sum(-1)


def require_distribution(encoder: Encoder, method: str) -> None:
    if encoder.independent:
        raise CausalError(
            f"{method} needs one distribution over classes, which a regression or multi-label "
            "model lacks. Use patch or attribute, with an output as the answer."
        )


def _only_output(logits: Tensor, data: Mapping[str, Any]) -> Tensor:
    return logits[:, 0]


def choose_metric(metric: MetricLike, prompts: Prompts, encoder: Encoder) -> Metric:
    if isinstance(metric, SiteReadout):
        return Metric("activation", _only_output, {}, metric)
    if callable(metric):
        return Metric(getattr(metric, "__name__", type(metric).__name__), metric, prompts.data)
    if encoder.independent:
        require_one_answer(prompts, "A model whose outputs stand alone")
        if metric in (None, "logit") and prompts.answer is None and len(encoder.labels) == 1:
            return Metric("logit", _only_output, {})
        metric = metric or ("logit_diff" if prompts.foil else "logit")
        if metric in NAMES and (metric not in ("logit", "logit_diff") or prompts.answer is None):
            raise CausalError(
                "This model's outputs are not one distribution over classes. Name one as answer= "
                "and read it with 'logit', or use a function: lambda logits, data: logits[:, 0]."
            )
    if metric is None:
        metric = "logit_diff" if prompts.foil else "logprob" if prompts.answer else "kl"
    if metric not in NAMES:
        raise unknown("metric", metric, NAMES)
    if metric != "kl" and prompts.answer is None or metric in NEED_FOIL and prompts.foil is None:
        lacking = "answer= and foil=" if metric in NEED_FOIL else "answer="
        raise CausalError(
            f"The metric {metric!r} needs {lacking}. Add to the prompts, or use 'kl'."
        )
    return Metric(metric)


class Scorer:
    """Computes a metric on some sequences in two steps, so that reads can come from different runs.

    `terms` reduces each read's logits to a number for each answer and foil; `combine` makes
    examples' values of them.

    Attributes:
        outputs: The only tokens whose logits are needed, if so few will do; or a site to read.
        reference: For KL, the clean run's logits at each read.
    """

    def __init__(self, metric: Metric, seqs: Sequence[TokenSequence], narrow: bool = False) -> None:
        self.metric = metric
        self.reads = reads = Reads(seqs, only_first=not metric.scores_tokens)
        self.examples = np.array([seq.example for seq in seqs])[reads.seq]
        self.tokens = reads.tokens
        self.outputs: Outputs = metric.readout
        self.reference: Tensor | None = None
        # Where answer and foil are read from the same logits, their normaliser cancels.
        several, once = self.tokens.shape[1] > 2, len(reads) == reads.n_examples
        cancels = metric.name in ("logit_diff", "foil_odds") and self.tokens[:, :2].min() >= 0
        cancels &= once or not several
        if several and not once and metric.name in ("logit", "foil_odds"):
            raise CausalError(
                f"{metric.name} has no meaning for AnyOf answers of several tokens. Use 'logprob' "
                "or 'logit_diff'."
            )
        self.raw = metric.scores_tokens and (cancels or metric.name == "logit")
        if narrow and self.raw:
            self.outputs, columns = np.unique(self.tokens.clip(0), return_inverse=True)
            self.tokens = np.where(self.tokens >= 0, columns.reshape(self.tokens.shape), -1)

    def terms(self, logits: Tensor, reads: Ints | None = None) -> Tensor:
        reads = np.arange(len(self.reads)) if reads is None else reads
        logits, device = at_least_float32(logits), logits.device
        if self.metric.scores_tokens:
            tokens = to_device(self.tokens[reads], device)
            picked = logits.gather(1, tokens.clamp_min(0))
            picked = picked if self.raw else picked - logits.logsumexp(-1, keepdim=True)
            return picked.masked_fill(tokens < 0, 0)
        if self.metric.function is not None:
            values = self._custom(logits, self.examples[reads])
        else:
            assert self.reference is not None
            values = divergence(at(self.reference, reads), logits)
        values = values.masked_fill(to_device(~self.reads.first[reads], device), 0)
        return torch.stack([values, torch.zeros_like(values)], dim=1)

    def combine(self, terms: Tensor) -> Tensor:
        """`[..., read, column]` to `[..., example]`."""
        terms = terms.to(widest_float(terms.device))
        index, n = to_device(self.reads.example, terms.device), self.reads.n_examples
        sums = terms.new_zeros(*terms.shape[:-2], n, terms.shape[-1]).index_add(-2, index, terms)
        if not self.metric.scores_tokens:
            return sums[..., 0]
        counts = terms.new_zeros(n, terms.shape[-1]).index_add(
            0, index, to_device(self.tokens >= 0, terms.device).to(terms)
        )
        if sums.shape[-1] > 2:
            lacking = (counts == 0) & (torch.arange(sums.shape[-1], device=sums.device) > 1)
            sums = sums.masked_fill(lacking, -torch.inf).unflatten(-1, (-1, 2)).logsumexp(-2)
        return FORMULAS[self.metric.name](*sums.unbind(-1), *counts[:, :2].unbind(-1))

    def __call__(self, logits: Tensor) -> Tensor:
        return self.combine(self.terms(logits))

    def _custom(self, logits: Tensor, examples: Ints) -> Tensor:
        assert self.metric.function is not None
        data = _Columns(self.metric.data, examples.tolist(), logits.device)
        if (returned := self.metric.function(logits, data)) is None:
            raise CausalError(f"The metric {self.metric.name} returned None. Return its numbers.")
        values = torch.as_tensor(returned)
        if values.shape != logits.shape[:1]:
            raise CausalError(
                f"The metric {self.metric.name} returned shape {list(values.shape)} for "
                f"{len(logits)} rows of logits. Return one number per row; do not average."
            )
        if logits.requires_grad and not values.requires_grad:
            raise CausalError(
                f"The metric {self.metric.name} has no gradient, which this method needs. Use a "
                "smooth one, or a method that patches or removes exactly."
            )
        return values.to(logits)


class _Columns(dict[str, Any]):
    """Some rows of `data`: a tensor for a column of numbers, otherwise a list."""

    def __init__(self, data: Mapping[str, Sequence[object]], rows: list[int], device: torch.device):
        for name, column in data.items():
            values = [column[row] for row in rows]
            numeric = all(isinstance(value, Real) for value in values)
            self[name] = to_device(torch.tensor(values), device) if numeric else values

    def __missing__(self, name: str) -> Any:
        raise unknown("data column", name, self)
