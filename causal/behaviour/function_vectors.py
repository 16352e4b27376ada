"""`FunctionVector`: a task's heads, the vector that they write, and the test of that vector.

`task_heads.py` makes this result. It stores what every head writes, and not only the best heads'
sum, so that `evaluate` can compare the vector with sums of random heads. A *cell* here is the index
of a head in the flattened `(layer, head)` grid.

A head's *write* is the vector that it adds to the residual stream. A *shot* is an example that a
prompt shows, and a *query* is the one that it asks for. A `Sweep` runs prompts under each
*variant*, a list of edits, and `measure` scores those runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal.behaviour.few_shot import Examples, FewShot, as_examples
from causal.engine.lockstep import in_lockstep
from causal.engine.options import Resources, takes_running_options
from causal.engine.sweeps.measure import baseline_of, measure
from causal.engine.sweeps.variants import Listed, Sweep
from causal.hooks.edits import Add
from causal.hooks.lowlevel.torch_modes import restores_torch_modes
from causal.hooks.sites import Site
from causal.model import Model, start_call
from causal.results.effects import Effects, long_form
from causal.support import statistics
from causal.support.arrays import Array, Ints
from causal.support.docstrings import documented
from causal.support.errors import CausalError, check_count


class FunctionVector(Effects, kind="function_vector"):
    """`effect` is each head's gain in the right answer's probability, where the shots mislead.

    The dataset's `writes` is what each head adds to the stream on the task, on average.
    """

    # Selecting a single layer or head keeps its axis.
    _drops_axes = False

    @property
    def heads(self) -> list[Site]:
        """The heads with the largest mean effect, the largest first."""
        # The labels are each cell's layer and head.
        labels = self._labels_of(self._top_cells())
        layers = labels["layer"].tolist()
        heads = labels["head"].tolist()
        return [Site("head", layer, head=head) for layer, head in zip(layers, heads, strict=True)]

    @property
    def vector(self) -> Tensor:
        """The sum of what the `heads` write, `[d_model]`."""
        return self._sum_of_writes(self._top_cells())

    def at(self, layer: int | None = None) -> Add:
        """Returns the edit that adds the vector after a block, at the last token.

        By default the block is a third of the way through the model.
        """
        if layer is None:
            layer = self.info["depth"] // 3
        return Add(Site("resid_post", layer, position=-1), self.vector)

    @restores_torch_modes
    @in_lockstep
    @documented
    @takes_running_options
    def evaluate(
        self,
        model: Model,
        layer: int | Iterable[int] | None = None,
        examples: Examples | None = None,
        *,
        controls: int = 5,
        seed: int = 0,
        **options: Unpack[Resources],
    ) -> pd.DataFrame:
        """How often the output's first token is the likeliest, with a 95% interval.

        There is a row for `"zero-shot"` and `"few-shot"` prompts. Each layer then has one for
        zero-shot prompts with the `"vector"`, and one with that of as many `"random heads"`.

        Args:
            layer: As for `at`, or several. Choose among them on other examples than you report.
            examples: By default those that were held out.
            controls: The draws of random heads, whose accuracies are averaged.

        Returns:
            The table of accuracies.
        """
        check_count("controls", controls)
        call = start_call(model, **options)
        queries = as_examples(self.info["held_out"] if examples is None else examples)
        if not queries:
            raise CausalError("No examples were held out. Pass examples=.")
        # The shots are drawn from the examples that the vector was found on.
        shot_examples = as_examples(self.info["fitted"])
        # The default number of shots is never used, as each set of prompts is given its own.
        task = FewShot(call.model.encoder, shot_examples, self.info["template"], 0, seed)
        zero_shot_prompts = task.prompts_for(queries, shots=0)
        few_shot_prompts = task.prompts_for(queries, shots=self.info["shots"])

        layers = layer if isinstance(layer, Iterable) else [layer]
        sites = [self.at(number).site for number in layers]
        vectors = [self.vector, *self._random_vectors(controls, seed)]
        variants = Listed([[Add(site, vector)] for site in sites for vector in vectors])
        # These edits are not the user's, so `advise=False` turns off the warnings about them.
        sweep = Sweep(zero_shot_prompts, variants, _is_right, advise=False)
        (zero_shot,) = measure(call.stage("zero-shot"), sweep)
        # These prompts are scored with no edits. Each stage is a subfolder of the checkpoint.
        few_shot = baseline_of(call.stage("few-shot"), few_shot_prompts, _is_right)

        # `baseline` is the accuracy with no edit, and `edited` is `[site * vector, example]`.
        rows: list[tuple[str, object, Array]] = [
            ("zero-shot", None, zero_shot.baseline),
            ("few-shot", None, few_shot.baseline),
        ]
        by_site = zero_shot.edited.reshape(len(sites), len(vectors), -1)
        for site, by_vector in zip(sites, by_site, strict=True):
            assert isinstance(site, Site)
            rows.append(("vector", site.layer, by_vector[0]))
            rows.append(("random heads", site.layer, by_vector[1:].mean(0)))
        return _accuracy_table(rows)

    def to_frame(self) -> pd.DataFrame:
        """Returns one row for each head and example."""
        dataset = self.dataset.drop_vars("writes").assign(effect=self.effect)
        return long_form(dataset, self.edited.dims)

    def _top_cells(self) -> Ints:
        """Returns the cells of the `heads`. A cell that has no effect measured is never chosen."""
        # The effects are `[cell, example]`, and the mean is over the examples.
        effects = np.nan_to_num(statistics.mean(self._effects_by_cell()), nan=-np.inf)
        # `info["heads"]` is how many the user asked for.
        count = min(self.info["heads"], np.isfinite(effects).sum())
        return np.argsort(-effects, kind="stable")[:count]

    def _sum_of_writes(self, cells: Ints) -> Tensor:
        """Returns `[d_model]`: the sum of what the heads in these cells write."""
        writes = self.dataset["writes"].to_numpy()
        writes_by_cell = writes.reshape(-1, writes.shape[-1])
        return torch.from_numpy(writes_by_cell[cells].sum(0))

    def _random_vectors(self, count: int, seed: int) -> list[Tensor]:
        """Returns `count` controls, each the sum over as many random heads as `vector` has."""
        generator = np.random.default_rng(seed)
        # These are the cells of all the heads that exist, as layers may differ in their number.
        cells = np.sort(self._cell_order())
        n_heads = len(self._top_cells())
        draws = [generator.choice(cells, n_heads, replace=False) for _ in range(count)]
        return [self._sum_of_writes(draw) for draw in draws]


def _is_right(logits: Tensor, data: Mapping[str, Tensor]) -> Tensor:
    """Returns whether the output's first token is the likeliest. Checkpoints store this name."""
    # `FewShot` gives each prompt the data column "first_token".
    return logits.argmax(1) == data["first_token"]


def _accuracy_table(rows: list[tuple[str, object, Array]]) -> pd.DataFrame:
    """Returns a mean and its interval for each row `(name, layer, each example's accuracy)`."""
    names, layers, accuracies = zip(*rows, strict=True)
    low, high = statistics.bootstrap(np.stack(accuracies), bounds=statistics.PROPORTION)
    columns = {
        "prompts": names,
        "layer": pd.array(layers, "Int64"),
        "accuracy": np.mean(accuracies, 1),
        "low": low,
        "high": high,
    }
    return pd.DataFrame(columns)
