"""The columns of a sweep by span, against hand-written hooks."""

import pytest

import causal
from causal import Prompts, Site
from tests import reference
from tests.conftest import both, close
from tests.families import tiny, tokens

PROMPTS = Prompts([tokens(6), tokens(8, 1)], 9, spans={"c": [(1, 2), (2, 5)]})


def zeroed(example, positions):
    def zero(kind, layer, tensor, seen):
        if (kind, layer) == ("mlp_out", 1):
            tensor[positions] = 0

    return reference.logprob(tiny("llama").hf, list(PROMPTS.text[example]), 9, zero).item()


@pytest.mark.parametrize("by", ["span", None])
@pytest.mark.parametrize(
    ("position", "labels", "positions"),
    [
        (None, ["c", "readout"], [[2, 3, 4], [7]]),
        (["c", -1], ["c", "-1"], [[2, 3, 4], [7]]),
        ([0, ("c", -1), "readout"], ["0", "('c', -1)", "readout"], [[0], [4], [7]]),
    ],
)
def test_spans_numbers_and_the_readout_are_columns(by, position, labels, positions, tmp_path):
    model, site = tiny("llama"), Site("mlp_out", 1, position=position)
    result = both(causal.ablate, model, PROMPTS, site, by=by)
    assert result.edited["span"].values.tolist() == labels
    close(result.edited.isel(example=1).values.ravel(), [zeroed(1, at) for at in positions])
    result.save(tmp_path / "spans.nc")
    (strongest,) = causal.load_result(tmp_path / "spans.nc").sites(1)
    alone = causal.ablate(model, PROMPTS, strongest, by=())
    close(alone.effect.mean(), result.top(1).effect.item())


def test_a_readout_that_is_a_named_span_is_not_repeated():
    prompts = PROMPTS.replace(spans={"c": (1, 2), "end": [(5, 6), (7, 8)]})
    result = causal.ablate(tiny("llama"), prompts, Site("mlp_out", 1), by="span")
    assert result.edited["span"].values.tolist() == ["c", "end"]


def test_examples_that_line_up_are_swept_by_position():
    prompts = Prompts([tokens(6), tokens(6, 1)], 9, spans={"c": (1, 2)})
    assert causal.ablate(tiny("llama"), prompts, Site("mlp_out", 1)).by == ("layer", "position")
