"""Runs notebooks. As a script, it saves their outputs: python -m tests.notebooks FILE ..."""

import os
import sys
import tempfile

import nbformat
from nbclient import NotebookClient

QUIET = {"TQDM_DISABLE": "1", "HF_HUB_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def read(path):
    return nbformat.read(path, as_version=4)


def _without_widget(output):
    """A widget needs its kernel. The explorer's HTML stands in for it, and a progress bar goes."""
    data = output.get("data", {})
    return not data.pop("application/vnd.jupyter.widget-view+json", None) or "text/html" in data


def executed(notebook):
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, timeout=900, record_timing=False)
        client.execute(cwd=folder, env=os.environ | QUIET)
    for cell in notebook.cells:
        # Warnings name files of the machine that ran them.
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            cell.outputs = list(filter(_without_widget, cell.outputs))
    notebook.metadata.pop("widgets", None)
    return notebook


if __name__ == "__main__":
    for name in sys.argv[1:]:
        nbformat.write(executed(read(name)), name)
