"""Causal interventions on language models.

import causal

model = causal.load("gpt2")
causal.patch(model, causal.tasks.ioi(8), "head")
"""

from causal import hooks, metrics, tasks
from causal.circuits import Circuit, find_circuit, score_edges
from causal.data.prompts import Pairs, Prompts
from causal.errors import CausalError, CausalWarning
from causal.hooks.edits import Add, Apply, Block, Mean, Noise, Patch, Set, Zero
from causal.hooks.sites import Site, complement
from causal.mediation import mediate, path_patch, screen, select_mediators, self_repair, trace
from causal.model import Model, Run, load
from causal.patching import ablate, patch, score, sweep
from causal.readout import logit_attribution, logit_lens
from causal.results.base import load_result
from causal.results.effects import Effects

__all__ = [
    "Add", "Apply", "Block", "CausalError", "CausalWarning", "Effects", "Mean", "Model", "Noise",
    "Pairs", "Patch", "Prompts", "Run", "Set", "Site", "Zero", "ablate", "complement", "hooks",
    "load", "load_result", "metrics", "patch", "score", "sweep", "tasks",
    "logit_attribution", "logit_lens", "mediate", "path_patch", "screen", "select_mediators",
    "self_repair", "Circuit", "find_circuit", "score_edges", "trace",
]  # fmt: skip
