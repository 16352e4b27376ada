"""Vig et al. (2020) on gender bias, and Finlayson et al. (2021) on agreement, in GPT-2."""

import json

import numpy as np
import pandas as pd
import xarray as xr

import causal
from analyses.common import data, head_names, main
from causal import Site, tasks

ODDS = {"metric": "foil_odds", "scale": "relative"}
ATTENTION = Site("pattern", position="prompt")


def stored(name, pairs):
    """The authors' results for these pairs."""
    rows = json.loads(data("vig-results", f"attention_intervention_{name}.json").read_text())[
        "results"
    ]
    assert [row["base_string1"] for row in rows] == pairs.clean.text
    names = ("total_effect", "indirect_effect_head", "direct_effect_head")
    return {name: np.array([row[name] for row in rows]) for name in names}


def total_effects(model, pairs):
    base, treated = (
        causal.score(model, side, metric="foil_odds") for side in (pairs.clean, pairs.corrupt)
    )
    return (treated / base - 1).to_numpy()


def filtered(total):
    """The authors keep the upper three quarters of the positive effects."""
    return np.flatnonzero(total > np.quantile(total[total > 0], 0.25))


def attention(pairs, name, n):
    model, theirs = causal.load("gpt2"), stored(name, pairs)
    total = total_effects(model, pairs)
    kept = filtered(total)
    jointly = causal.mediate(model, pairs[kept], ATTENTION, by=(), **ODDS)
    heads = causal.mediate(model, pairs[kept[:n]], ATTENTION, **ODDS)
    errors = {
        f"largest error, {kind}": float(
            abs(
                getattr(heads, kind).effect.transpose("example", ...)
                - theirs[f"{kind}_effect_head"][kept[:n]]
            ).max()
        )
        for kind in ("indirect", "direct")
    }
    return {
        "examples": len(pairs),
        "kept": len(kept),
        "total effect": float(total[kept].mean()),
        "all heads, indirect": float(jointly.indirect.effect.mean()),
        "all heads, direct": float(jointly.direct.effect.mean()),
        "largest error, total": float(abs(total - theirs["total_effect"]).max()),
        **errors,
        "top heads": heads.top(6),
        "their names": head_names(heads.top(4)),
    }


def winobias(n=None):
    pairs = tasks.read_winobias(data("winobias", "pro_stereotyped_type1.txt.dev"))
    return attention(pairs, "gpt2_unfiltered_dev", n)


def winogender(n=None):
    pairs = tasks.read_winogender(data("winogender", "winogender_templates_structurefilter.tsv"))
    return attention(pairs, "bls_gpt2_unfiltered", n)


def neurons(model, pairs, span, share):
    """Mean indirect effect of each layer's top coordinates. Layer 0 is the token embedding."""
    parts = []
    for kind, by in (("embed", "unit"), ("mlp_out", ("layer", "unit"))):
        swept = causal.patch(
            model, pairs, Site(kind, position=span), by=by, mode="noise", metric="foil_odds"
        )
        parts.append(
            (swept.effect / swept.baseline).mean("example").to_numpy().reshape(-1, model.d_model)
        )
    top = np.sort(np.concatenate(parts))[:, -round(share * model.d_model) :]
    return pd.Series(top.mean(1)).rename_axis("layer").to_frame("indirect effect").T


def professions(n=6):
    model = causal.load("gpt2")
    templates = data("professions", "templates.txt").read_text().splitlines()
    pairs = tasks.read_professions(data("professions", "professions.json"), templates)
    single = np.array([len(model.tokens(" " + word)) == 1 for word in pairs.data["profession"]])
    pairs = pairs[single & (np.abs(pairs.data["definitional"]) < 0.75)]
    sides = (pairs.clean, pairs.clean.replace(answer=pairs.foil, foil=None))
    likely = xr.concat([causal.score(model, side, metric="prob") for side in sides], "side") > 0.01
    pairs = pairs[likely.all("side").to_numpy()]
    total = total_effects(model, pairs)
    sample = pairs[np.random.default_rng(0).permutation(len(pairs))[:n]]
    return {
        "examples": len(pairs),
        "mean total effect": float(total.mean()),
        "median total effect": float(np.median(total)),
        f"top 2.5% of each layer, on {n} examples": neurons(model, sample, "profession", 0.025),
    }


def agreement(n=6):
    model = causal.load("gpt2")
    words = {path.stem: path.read_text().splitlines() for path in data("agreement").glob("*.txt")}
    for name in ("noun", "noun2", "verb"):
        words[name] = [both for both in words[name] if len(model.tokens(" " + both)) == 2]
    rows = {}
    for structure, template in tasks.STRUCTURES.items():
        for attractor in ("singular", "plural")[: 1 + ("attractor" in template)]:
            total = total_effects(
                model, tasks.agreement(300, structure=structure, attractor=attractor, words=words)
            )
            rows[structure, attractor if "attractor" in template else ""] = (
                total.mean(),
                np.median(total),
            )
    return {
        "total effect": pd.DataFrame(rows, ["mean", "median"]).T,
        f"top 5% of each layer, on {n} simple examples": neurons(
            model, tasks.agreement(n, words=words), "subject", 0.05
        ),
    }


if __name__ == "__main__":
    main(__doc__, winobias, winogender, professions, agreement)
