"""Where and how results are written."""

import csv
import os
from contextlib import contextmanager

import openpyxl
import pytest

import causal
from causal import CausalError, CausalWarning, Pairs, Site, Zero
from tests.conftest import close, unadvised
from tests.families import random_pairs, tiny, tokens

IDS, PAIRS = tokens(6), random_pairs()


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
