"""A result means what it seems to, or says that it does not."""

import csv
import os
from contextlib import contextmanager

import numpy as np
import openpyxl
import pytest
import torch

import causal
from causal import (
    Add,
    Block,
    CausalError,
    CausalWarning,
    Pairs,
    Patch,
    Prompts,
    Set,
    Site,
    Zero,
    concepts,
)
from tests.conftest import close, unadvised
from tests.families import WIDTH, random_pairs, tiny, tokens

IDS, PAIRS = tokens(6), random_pairs()
DIRECTION = 3 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("edit", [Add, Set])
def test_a_number_on_a_direction_is_a_distance_along_it(edit):
    model, site, unit = tiny("gpt2"), Site("resid_pre", 1), DIRECTION / DIRECTION.norm()
    before = model.run(IDS, record=site)[site]
    after = model.run(IDS, edit(site.replace(directions=DIRECTION), 5.0), site)[site]
    moved = 5 - (before @ unit)[..., None] * (edit is Set)
    close(after, before + moved * unit)


@pytest.mark.parametrize(
    "edit, reason",
    [
        (Zero(Site("mlp_out", -1, position=0)), "last layer"),
        (Zero(Site("head", -1, position=[1, 2])), "last layer"),
        (Zero(Site("pattern", 0, position=1, key=3)), "keys come after"),
        (Block(Site("pattern", -1, position=2, key=1)), "last layer"),
        (Patch(Site("resid_pre", 1, position=1), [*IDS[:3], 9, 9, 9]), "same tokens"),
    ],
)
def test_an_edit_that_can_do_nothing_warns_once(edit, reason):
    model, prompts = tiny("llama"), Prompts(IDS, 3, 4)
    with pytest.warns(CausalWarning, match=f"no effect.*{reason}") as caught:
        edited = causal.score(model, prompts, edit)
    assert len(caught) == 1
    close(edited, causal.score(model, prompts))
    with pytest.warns(CausalWarning, match=reason) as caught:
        causal.sweep(model, prompts, {0: edit, 1: edit})
    assert len(caught) == 1


def test_a_sweep_warns_only_if_no_cell_can_matter():
    with pytest.warns(CausalWarning, match="No cell.*last layer"):
        causal.ablate(tiny("llama"), PAIRS, Site("head", -1, position=0))
    assert abs(causal.ablate(tiny("llama"), PAIRS, Site("head", position=0)).effect).max() > 0
    with pytest.warns(CausalWarning, match="had any effect"):
        causal.sweep(tiny("llama"), PAIRS, {"nothing": Add("mlp_out", 0.0)})


@pytest.mark.parametrize("n", [2, 4])
def test_an_interval_from_a_few_examples_warns(n):
    results = [causal.patch(tiny("gpt2"), random_pairs([5] * k), "head") for k in (n, 5)]
    with pytest.warns(CausalWarning, match="fewer than 5"):
        results[0].interval()
    assert results[1].interval()["low"].notnull().all()


@pytest.fixture(scope="module")
def ragged():
    from tests.conftest import real

    clean, corrupt = (
        [f"The {one} said that", f"The old {other} said that"]
        for one, other in (("nurse", "doctor"), ("man", "woman"))
    )
    with pytest.warns(CausalWarning, match="do not line up.*by='span'"):
        return causal.mediate(
            real("gpt2"), Pairs(clean, corrupt, " she", " he"), Site("resid_pre", 3), by="position"
        )


def test_each_row_has_its_own_tokens(ragged):
    frame = ragged.to_frame().dropna()
    assert frame.groupby("example").token.sum().tolist() == [
        "The nurse said that",
        "The old doctor said that",
    ]
    assert ragged.indirect.edited["token"].values.tolist() == ["The", *["(varies)"] * 3, " that"]
    assert ragged.indirect.to_frame().dropna().token.tolist() == frame.token.tolist()


def test_a_rows_means_are_over_the_same_examples(ragged):
    top = ragged.top().set_index("position")
    close(top.indirect + top.direct + top.interaction, top.total)
    assert top.n.sort_index().tolist() == [2, 2, 2, 2, 1]
    close(top.total[4], ragged.total.effect[1])


@pytest.mark.parametrize(
    "call",
    [
        lambda m, p: causal.score(m, p, metric="kl"),
        lambda m, p: causal.patch(m, p, "head", metric=lambda logits, data: logits[:, 3]),
        lambda m, p: causal.patch(m, p, "resid_pre"),
    ],
)
def test_reading_less_than_the_answer_warns_once(call):
    with pytest.warns(CausalWarning, match="11 tokens.*per_token=") as caught:
        call(tiny("gpt2"), random_pairs([5, 5], answer_lengths=(11, 1)))
    assert len(caught) == 1


@pytest.mark.parametrize("method", ["mean", "probe"])
@pytest.mark.filterwarnings("ignore:There are")
def test_a_direction_names_its_classes_and_can_be_turned(method, tmp_path):
    ids, site = np.random.default_rng(0).integers(3, 9, (80, 3)), Site("embed", position=-1)
    rows, first = tiny("gpt2").run(ids, record=site)[site], ids[:, -1] < 6
    for names in (("happy", "sad"), ("pos", "neg")):
        labels = np.where(first, *names).tolist()
        assert concepts.direction(tiny("gpt2"), ids, site, labels, method).classes == tuple(
            sorted(names)
        )
        found = concepts.direction(tiny("gpt2"), ids, site, labels, method, toward=names[0])
        along = rows @ found.directions[0]
        assert along[first].mean() > along[~first].mean() and found.classes == names[::-1]
    concepts.save(found, tmp_path / "site.safetensors")
    assert concepts.load(tmp_path / "site.safetensors").classes == ("neg", "pos")
    with pytest.raises(CausalError, match="class 'happy'"):
        concepts.direction(tiny("gpt2"), ids, site, labels, method, toward="happy")


def test_the_remainder_completes_the_logit_difference():
    model, prompts = tiny("gpt2"), Prompts(IDS, 3, 4)
    result = causal.logit_attribution(model, prompts, ["embed", "attn_out", "mlp_out"], by="site")
    close(result.effect.sum("site") + result.remainder, causal.score(model, prompts))
    with torch.no_grad():
        stream = model.run(IDS, record=Site("resid_post", -1))[Site("resid_post", -1)][0, -1]
        norm, place = model.hf.transformer.ln_f, model.hf.transformer.wpe.weight[len(IDS) - 1]
        scale = norm.weight / (stream.var(correction=0) + norm.eps).sqrt()
        rest = model.hf.lm_head((place - place.mean()) * scale + norm.bias)
    close(result.remainder[0], rest[3] - rest[4])
    assert "remainder" in repr(result) and "remainder" in result.to_frame()


def test_a_metrics_name_is_shown_as_typed():
    def metric(logits, data):
        return logits[:, 3]

    metric.__name__ = name = "p(a) - {b}"
    scores = causal.score_edges(tiny("gpt2"), PAIRS, metric=metric)
    for figure in (scores.plot(), scores.top(5).plot()):
        assert any(
            name in own.get_text() for own in figure.findobj(lambda x: hasattr(x, "get_text"))
        )
    assert name in scores.top(5).explore()._repr_html_()


@pytest.mark.parametrize("name, delimiter", [("out.csv", ","), ("OUT.TSV", "\t")])
@unadvised
def test_a_table_is_saved_under_a_tables_name(name, delimiter, tmp_path):
    result = causal.sweep(tiny("gpt2"), PAIRS[0], {"=1+1": Zero("head"), "猫, a": Zero("mlp_out")})
    result.save(tmp_path / name)
    with (tmp_path / name).open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file, delimiter=delimiter))
    assert [row["variant"] for row in rows] == ["'=1+1", "猫, a"]
    close([float(row["effect"]) for row in rows], result.effect[:, 0])
    with pytest.warns(CausalWarning, match="format of a .nc"):
        result.save(tmp_path / "out.xlsx")


@pytest.mark.parametrize("path", ["", ".", None, "a\0b"])
def test_a_path_that_names_no_file_is_refused(path):
    result = causal.patch(tiny("gpt2"), PAIRS, "head")
    for saved in (result, causal.Circuit.from_heads(tiny("gpt2"), Site("head", 0))):
        with pytest.raises(CausalError, match="not the name of a file"):
            saved.save(path)


@contextmanager
def not_as_root():
    """Root may read anything."""
    ids = os.getresuid()
    os.setresuid(*([65534, 65534, 0] if 0 in ids else ids))
    try:
        yield
    finally:
        os.setresuid(*ids)


@pytest.mark.skipif(not hasattr(os, "setresuid"), reason="needs Linux's user ids")
def test_a_closed_folder_is_named(tmp_path):
    model, closed = tiny("gpt2"), tmp_path / "closed"
    result = causal.patch(model, PAIRS, "head", checkpoint=tmp_path)
    result.plot(tmp_path / "a.png")
    # What the calls import may be closed to that user too.
    openpyxl.Workbook().save(tmp_path / "a.xlsx")
    tmp_path.chmod(0o755)
    closed.mkdir(mode=0)
    for call in (
        lambda: causal.load(closed),
        lambda: causal.load_result(closed / "a.nc"),
        lambda: Pairs.read(closed / "a.csv"),
        lambda: Pairs.read(closed / "a.xlsx"),
        lambda: causal.patch(model, PAIRS, "head", checkpoint=closed),
        lambda: result.save(closed / "a.nc"),
        lambda: result.plot(closed / "a.png"),
    ):
        with pytest.raises(CausalError, match="[Pp]ermission"), not_as_root():
            call()
    closed.chmod(0o700)
