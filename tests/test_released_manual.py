"""Programs that follow a released manual keep working, unless the changelog gives an upgrade step.

`tests/saved/manual-*.json` has each release's code blocks by page, and the names in its API
reference.
"""

import json
import pkgutil
import warnings

import pytest

import causal
from tests import manual
from tests.test_manual import shared, smaller
from tests.test_releases import SAVED

MANUALS = {path.stem: json.loads(path.read_text("utf-8")) for path in SAVED.glob("manual-*.json")}
# Code that no longer runs, and what CHANGELOG.md says to write in its place.
UPGRADES = {}
PAGES = [
    pytest.param(page, blocks, id=f"{release}-{page}")
    for release, released in sorted(MANUALS.items())
    for page, blocks in released["pages"].items()
]


def is_in_todays_manual(page, blocks):
    """Then test_manual.py runs that very program, if not more."""
    path = manual.ROOT / page
    return path.exists() and manual.blocks(path)[: len(blocks)] == blocks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "blocks"), [case for case in PAGES if not is_in_todays_manual(*case.values)]
)
def test_a_released_page_that_has_changed_since_still_runs(
    page, blocks, tmp_path, monkeypatch, request
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(causal, "load", shared)
    warnings.simplefilter("ignore", causal.CausalWarning)  # Of too few examples or steps.
    for old, new in UPGRADES.items():
        assert new in (manual.ROOT / "CHANGELOG.md").read_text("utf-8")
        blocks = [block.replace(old, new) for block in blocks]
    manual.run(blocks, lambda: request.getfixturevalue("data"), smaller)


@pytest.mark.parametrize("release", MANUALS)
def test_the_names_in_a_released_reference_still_import(release):
    assert all(pkgutil.resolve_name(name) for name in MANUALS[release]["api"])
