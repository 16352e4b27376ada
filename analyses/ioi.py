"""Indirect object identification in GPT-2: Wang et al. (2022), then automatic circuit search."""

import pandas as pd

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


def curves(n=32):
    model, pairs = causal.load("gpt2"), tasks.ioi(48 + n)
    return {"EAP-IG": repr(causal.score_edges(model, pairs[:48]).curve(model, pairs[48:]))}


def search(methods):
    model, unseen = causal.load("gpt2"), tasks.ioi(100, seed=1)
    rows = {}
    for method, n in methods.items():
        circuit = causal.find_circuit(model, tasks.ioi(n), 0.9, method=method, held_out=unseen)
        rows[method] = {
            "pairs": n,
            "edges": len(circuit),
            "held-out faithfulness": circuit.info["faithfulness"],
            "heads": len(circuit.heads),
            "of the 26": len(PUBLISHED & set(circuit.heads)),
        }
    return {"circuits": pd.DataFrame(rows).T}


def gradient_search(n=48):
    return search(dict.fromkeys(("eap", "eap-ig"), n))


def mask_search(n=48):
    return search({"mask": n})


def acdc_search(n=8):
    return search({"acdc": n})


def exact_search(n=2):
    return search({"exact": n})


if __name__ == "__main__":
    main(
        __doc__,
        paths,
        published_circuit,
        curves,
        gradient_search,
        mask_search,
        acdc_search,
        exact_search,
    )
