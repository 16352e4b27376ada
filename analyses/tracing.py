"""Causal tracing (Meng et al. 2022) on the known facts that GPT-2 small gets right."""

import numpy as np

import causal
from analyses.common import data, main


def known(model, facts):
    parts = [facts[start : start + 100] for start in range(0, len(facts), 100)]
    top = [token for part in parts for token in model.run(part).logits.argmax(-1).tolist()]
    said = [model.tokenizer.decode([token]) for token in top]
    right = [
        word.strip() == answer.strip() for word, answer in zip(said, facts.answer, strict=True)
    ]
    return facts.replace(answer=top)[np.array(right)]


def traces(n=10, among=None, draws=10):
    model = causal.load("gpt2")
    facts = known(
        model, causal.tasks.read_known_facts(data("known-facts", "known_1000.json"))[:among]
    )
    sample = facts[np.random.default_rng(0).permutation(len(facts))[:n]]
    states = causal.trace(model, sample, "subject", samples=draws)
    last = states.by_role().effect.sel(role="last token", layer=model.n_layers - 1)
    early = states.effect.where(states.effect["position"] < states.dataset["first"], 0)
    found = {
        "facts known": len(facts),
        "clean": (states.baseline + states.total).mean().item(),
        "corrupted": states.baseline.mean().item(),
        "last layer and token, less the total": abs(last - states.total).max().item(),
        "before the subject": abs(early).max().item(),
        "resid_post": states.by_role().effect.mean("example").to_pandas().T,
    }
    for site in ("mlp_out", "attn_out"):
        windowed = causal.trace(model, sample, "subject", site, window=5, samples=draws)
        found[site] = windowed.by_role().effect.mean("example").to_pandas().T
    return found


if __name__ == "__main__":
    main(__doc__, traces)
