"""Counterfactual text, rationales and adversarial attention, on sentence polarity."""

import time

import numpy as np
import pandas as pd

import causal
from analyses.common import main
from analyses.diffmask import SST, sentences
from analyses.influence import BASE, labelled


def perplexity(gpt2, texts):
    """The median, as a few sentences would make most of a mean."""
    return float(
        np.exp(causal.score(gpt2, causal.Prompts(texts, bos=True), metric="loss").median())
    )


def flips(n=100):
    model, gpt2, texts, rows = causal.load(SST), causal.load("gpt2"), sentences("dev")[:n], {}
    for method, same_length in (("infill", False), ("infill", True), ("hotflip", False)):
        start = time.perf_counter()
        pairs = causal.counterfactuals(model, texts, method, same_length=same_length)
        seconds, found = time.perf_counter() - start, pairs[pairs.data["found"]]
        rows[method + ", same length" * same_length] = {
            "flipped": (causal.score(model, pairs.corrupt) < 0).mean().item(),
            "words changed": np.mean(found.data["changed"]),
            "perplexity before": perplexity(gpt2, found.clean.text),
            "perplexity after": perplexity(gpt2, found.corrupt.text),
            "seconds each": seconds / n,
            "first swaps": found.data["swaps"][:8],
        }
    return {"flips": pd.DataFrame(rows).T}


def rationales(n=2400, seed=1):
    """On an encoder that has never seen a review's label."""
    encoder, train, test = (
        causal.load(BASE),
        labelled("train", n, seed),
        labelled("dev", n // 3, seed),
    )
    tables = {}
    for method, epochs in (("hardkuma", 2), ("fresh", 1), ("bernoulli", 1)):
        fitted = causal.Rationalizer(encoder, method, keep=0.3)
        fitted.fit(train, steps=epochs * n // 16, seed=seed)
        tables[method] = fitted.evaluate(test).set_index("from")["accuracy"]
    return {"accuracy": pd.DataFrame(tables)}


def attention(n=50):
    model, texts = causal.load(SST), sentences("dev")[:n]
    found = causal.adversarial_attention(model, texts)
    found[[len(text.split()) < 16 for text in texts]][:3].plot("adversarial-attention.png")
    distances = found.dataset[["attention_distance", "output_distance"]]
    return {"medians": distances.median("example").to_pandas()}


if __name__ == "__main__":
    main(__doc__, flips, rationales, attention)
