"""Mediation and screening beside a TransformerLens loop: python -m benchmarks.mediation"""

import tempfile
from pathlib import Path

import torch

import causal
from benchmarks.common import (
    bridge_for,
    flops,
    ids_of,
    load,
    logit_diff_of,
    main,
    peak_flops,
    seconds,
)
from causal import Site

# The exact sweep over all neurons takes long, so it resumes from here.
CHECKPOINT = Path(tempfile.gettempdir(), "causal-benchmark-neurons")


@torch.no_grad()
def lens_cell(args, model, run, source, hook, at):
    """The time of one cell. Each is a whole forward pass, so the loop is scaled from this."""
    bridge, (ids, _), metric = bridge_for(args), ids_of(model, run), logit_diff_of(model, run)
    cache = bridge.run_with_cache(ids_of(model, source)[0])[1]

    def patch(value, hook):
        value[at] = cache[hook.name][at]
        return value

    return seconds(
        lambda: metric(bridge.run_with_hooks(ids, fwd_hooks=[(hook, patch)])[:, -1]), 15
    )[0]


def mediators(args):
    """The indirect effect of Vig et al.'s 13 x 768 mediators, on one four-token prompt."""
    model = load(args)
    pair = causal.Pairs("The nurse said that", "The man said that", " she", " he")

    def sweep():
        options = {"mode": "noise", "metric": "foil_odds", "progress": False}
        causal.patch(model, pair, Site("embed", position=1), by="unit", **options)
        causal.patch(model, pair, Site("mlp_out", position=1), by=("layer", "unit"), **options)

    time, cells = seconds(sweep, args.repeats)[0], (model.n_layers + 1) * model.d_model
    cell = lens_cell(args, model, pair.clean, pair.corrupt, "blocks.6.hook_mlp_out", (0, 1, 5))
    share = flops(sweep) / peak_flops(args) / time
    yield {
        "cells": cells,
        "causal s": time,
        "TransformerLens s a cell": cell,
        "ratio": cell * cells / time,
        "share of limit": share,
    }


def exact_neurons(args):
    yield from exact(args).top(20).to_dict("records")


def exact(args):
    return causal.patch(load(args), causal.tasks.ioi(8), "neuron", checkpoint=CHECKPOINT)


def screen(args):
    model, pairs = load(args), causal.tasks.ioi(8)
    time, found = seconds(
        lambda: causal.screen(model, pairs, "neuron", progress=False), args.repeats
    )
    cell = lens_cell(args, model, pairs.corrupt, pairs.clean, "blocks.6.mlp.hook_post", (..., 5))
    yield {
        "causal s": time,
        "exact cells": int(found.exact.sum()),
        "ratio": cell * found.exact.size / time,
        "of the top 20": len(set(found.sites(20)) & set(exact(args).sites(20))),
    }


if __name__ == "__main__":
    main(__doc__, mediators, exact_neurons, screen)
