"""The notebooks, the manual's examples and the installs, as a new user meets them."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nbformat
import pytest

from tests.notebooks import executed

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


def pictures(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return sum("image/png" in str(output.get("data")) for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_run_and_are_saved_with_their_pictures(path):
    assert pictures(executed(path)) == pictures(nbformat.read(path, as_version=4)) > 0


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names)
    assert "causal" in names


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_an_install_runs_the_main_job_outside_the_checkout(way, tmp_path):
    def run(*words, **options):
        return subprocess.run(
            words, cwd=tmp_path, check=True, capture_output=True, text=True, **options
        ).stdout

    source = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", str(tmp_path), str(ROOT))
        source = str(next(tmp_path.glob("*.whl")))
    elif not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("not a git checkout")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", source)
    # Without `site`, the editable install of the checkout is out of sight.
    paths = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    job = "patch --model gpt2 --task ioi --n 2 --layer 9 --plot heads.png".split()
    printed = run(
        sys.executable, "-S", "site/bin/causal", *job, env=os.environ | {"PYTHONPATH": paths}
    )
    assert re.search(r"effect\n +9 +9 ", printed) and (tmp_path / "heads.png").exists()
    assert all(
        (tmp_path / "site/causal" / name).exists() for name in ("py.typed", "plots/explorer.html")
    )
