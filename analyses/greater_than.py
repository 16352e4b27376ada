"""Greater-than in GPT-2 (Hanna et al. 2023), and its circuit by EAP-IG (Hanna et al. 2024)."""

import causal
from analyses.common import data, main


def task(n=None):
    model = causal.load("gpt2")
    pairs = causal.Pairs.read(data("greater-than", "greater_than_data.csv"), bos=True)
    return model, pairs[:n], causal.tasks.greater_than_metric(model, "label")


def whole_model():
    model, pairs, metric = task()
    return {"probability difference": causal.score(model, pairs, metric=metric).mean().item()}


def circuits(n=None):
    model, pairs, metric = task(n)
    found = {}
    for method in ("eap-ig", "eap"):
        scores = causal.score_edges(model, pairs, method, metric)
        # The authors prune their top 200 edges, and put no others in the room that this leaves.
        edges = scores.to_frame()[["sender", "receiver"]][:200].to_numpy()
        circuit = causal.Circuit.from_edges(model, edges).pruned()
        clean, corrupt = scores.info["clean"], scores.info["corrupt"]
        found[method] = corrupt + circuit.faithfulness(model, pairs, metric) * (clean - corrupt)
        found[f"{method}, edges and nodes"] = (len(circuit), len(circuit.graph))
    return found


if __name__ == "__main__":
    main(__doc__, whole_model, circuits)
