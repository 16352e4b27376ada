"""The changes that the architecture page shows, applied to a copy of the package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import causal
from causal import Site
from tests.conftest import both, close
from tests.families import build, random_pairs

ROOT = Path(__file__).parents[1]
DIFFS = re.findall(r"(?s)```diff\n(.*?)```", (ROOT / "docs/reference/architecture.md").read_text())


def apply(diff, root):
    """Each run of added lines goes with the one line that it follows, replaces or precedes."""
    for path, body in re.findall(r"(?ms)^--- (\S+)\n(.*?)(?=^--- |\Z)", diff):
        text = (root / path).read_text()
        for hunk in re.findall(r"(?m)(?:^\+.*\n)*^[- ].*\n(?:^\+.*\n)*", body):
            old, new = (re.sub(rf"(?m)^{drop}.*\n|^.", "", hunk) for drop in (r"\+", "-"))
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        (root / path).write_text(text)


def test_each_addition_changes_at_most_two_files(tmp_path):
    shutil.copytree(ROOT / "causal", tmp_path / "causal")
    assert len(DIFFS) == 4
    for diff in DIFFS:
        apply(diff, tmp_path)
        assert diff.count("--- ") <= 2


@pytest.mark.slow
def test_the_additions_work(tmp_path):
    test_each_addition_changes_at_most_two_files(tmp_path)
    paths = {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    subprocess.run(
        [sys.executable, "-m", __name__], cwd=tmp_path, env=os.environ | paths, check=True
    )


class ToyForNextToken(transformers.LlamaPreTrainedModel):
    forward = transformers.LlamaForCausalLM.forward

    def __init__(self, llama):
        super().__init__(llama.config)
        self.model, self.lm_head = llama.model, llama.lm_head


def test_the_family_needs_its_addition():
    with pytest.raises(causal.CausalError, match="no readout"):
        causal.load(ToyForNextToken(build("llama")))


if __name__ == "__main__":
    hf, pairs = build("llama"), random_pairs(answer_lengths=(2, 1))
    model, mlp = causal.load(ToyForNextToken(hf)), hf.model.layers[1].mlp
    # In a Llama, the down projection's output is the MLP's.
    close(
        both(causal.patch, model, pairs, "down_out").edited,
        causal.patch(model, pairs, "mlp_out").edited,
    )
    assert model.describe().layers["down_out"] == [0, 1, 2]

    ids = torch.tensor(pairs.clean.text[:1])
    with mlp.register_forward_hook(lambda module, args, output: 3 * output):
        expected = hf(ids).logits[:, -1]
    close(model.run(ids, causal.Scale(Site("down_out", 1), 3)).logits, expected)

    perplexity = causal.score(model, pairs, metric="perplexity")
    close(
        perplexity, torch.tensor(causal.score(model, pairs, metric="logprob").values).div(-2).exp()
    )
    assert causal.attribute(model, pairs, metric="perplexity").info["metric"] == "perplexity"
