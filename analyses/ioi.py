"""Indirect object identification in GPT-2: Wang et al. (2022), then automatic circuit search."""

import random

import causal
from analyses.common import head_names, main
from causal import Site, tasks

PUBLISHED = {head for _, heads in tasks.IOI_HEADS.values() for head in heads}


def paths(n=32):
    model, pairs = causal.load("gpt2"), tasks.ioi(n, corruption="abc")
    senders = Site("head", position="END")
    direct = causal.path_patch(model, pairs, senders).top(8)
    movers = [Site("q", layer, head=head) for layer, head in tasks.IOI_HEADS["name mover"][1]]
    inhibitors = causal.path_patch(model, pairs, senders.replace(layer=range(9)), movers).top(4)
    return {
        "to the logits": direct,
        "name movers": head_names(direct[direct.effect < 0][:3]),
        "negative name movers": head_names(direct[direct.effect > 0][:2]),
        "to the name movers' queries": head_names(inhibitors),
    }


def published_circuit(n=200):
    """Every other head and position takes its mean over three-name prompts of the same template."""
    model, pairs = causal.load("gpt2"), tasks.ioi(n, corruption="abc", ragged=True)
    kept = [
        Site("head", layer, head=head, position=position)
        for position, heads in tasks.IOI_HEADS.values()
        for layer, head in heads
    ]
    edits = ((), causal.Mean(causal.complement(kept), pairs.corrupt))
    whole, circuit = (causal.score(model, pairs, edit).mean().item() for edit in edits)
    return {"model": whole, "circuit": circuit, "share": circuit / whole}


def by_name(n, judged=200, seed=1):
    """Pairs to search and pairs to judge on, with no name in both."""
    names = random.Random(seed).sample(tasks.IOI_NAMES, len(tasks.IOI_NAMES))
    return tasks.ioi(n, seed, names=names[::2]), tasks.ioi(judged, seed + 1, names=names[1::2])


def curves(n=96):
    model, (fitted, unseen) = causal.load("gpt2"), by_name(n, 100)
    methods = {
        "EAP-IG": {},
        "learned": {"method": "learned"},
        "learned to maximise": {"method": "learned", "objective": "maximise"},
    }
    return {
        name: repr(causal.score_edges(model, fitted, **options).curve(model, unseen, controls=3))
        for name, options in methods.items()
    }


def search(n, wanted=0.9, **options):
    model, (fitted, unseen) = causal.load("gpt2"), by_name(n)
    circuit = causal.find_circuit(model, fitted, wanted, held_out=unseen, **options)
    return {
        "circuit": "; ".join(repr(circuit).splitlines()[:2]),
        "of the 26 heads": len(PUBLISHED & set(circuit.heads)),
        "faithfulness in KL": circuit.faithfulness(model, unseen, "kl"),
        "without it": (~circuit).faithfulness(model, unseen),
        "incompleteness": circuit.completeness(model, unseen[:48]).incompleteness.mean(),
    }


def gradient_search(n=48):
    rough = {f"{name}, unrefined": value for name, value in search(n, refine=0).items()}
    return rough | search(n)


def mask_search(n=64):
    """A search stops just at its target, so it aims inside the wanted 0.9 to 1.1."""
    return search(n, 0.95, method="mask", refine=200)


def acdc_search(n=8):
    return search(n, method="acdc")


if __name__ == "__main__":
    parts = (curves, gradient_search, mask_search, acdc_search)
    main(__doc__, paths, published_circuit, *parts)
