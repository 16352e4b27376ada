"""DiffMask (De Cao et al. 2020) on digits, sentiment and questions, and masks over components."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from captum.attr import FeatureAblation, IntegratedGradients
from scipy.stats import entropy
from torch import nn

import causal
from analyses.common import data, main
from analyses.ioi import PUBLISHED
from causal import Site, tasks

SST = "distilbert-base-uncased-finetuned-sst-2-english"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
MASK_FILE = "diffmask-sst.safetensors"


class Counter(nn.Module):
    """Says whether the query's first digit occurs more often than its second."""

    def __init__(self):
        super().__init__()
        self.query, self.digit = nn.Embedding(10, 64), nn.Embedding(10, 64)
        self.encode = nn.Sequential(nn.Linear(192, 64), nn.Tanh(), nn.Linear(64, 2))
        self.gru, self.out = nn.GRU(2, 64, batch_first=True), nn.Linear(64, 1)

    def states(self, query, digits):
        asked = self.query(query).flatten(1)[:, None].expand(-1, digits.shape[1], -1)
        return self.encode(torch.cat([asked, self.digit(digits)], -1))

    def read(self, states, lengths):
        return self.out(self.gru(states)[0][torch.arange(len(states)), lengths - 1])[:, 0]

    def forward(self, query, digits, lengths):
        return self.read(self.states(query, digits), lengths)


def digit_examples(n, seed):
    """The inputs, where there is a digit, where it is one of the query's, and the labels."""
    generator = np.random.default_rng(seed)
    orders, lengths = generator.random((n, 10)).argsort(1), generator.integers(1, 11, n)
    ranks = generator.choice(10, (n, 10), p=[0.25, 0.25] + [0.0625] * 8)
    real = np.arange(10) < lengths[:, None]
    labels = ((ranks == 0) & real).sum(1) > ((ranks == 1) & real).sum(1)
    inputs = tuple(
        map(torch.tensor, (orders[:, :2], np.take_along_axis(orders, ranks, 1), lengths))
    )
    return inputs, real, (ranks < 2) & real, torch.tensor(labels).float()


def trained_counter(inputs, labels, seed, epochs=50):
    torch.manual_seed(seed)
    net = Counter()
    optimiser = torch.optim.Adam(net.parameters(), 1e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(128):
            logits = net(*(tensor[batch] for tensor in inputs))
            spread = torch.distributions.Categorical(logits=logits).entropy()
            optimiser.zero_grad()
            (
                nn.functional.binary_cross_entropy_with_logits(logits, labels[batch])
                - 0.35 * spread
            ).backward()
            optimiser.step()
    return net.eval()


def js_from_truth(scores, real, truth):
    scores, usable = (np.abs(np.nan_to_num(np.asarray(scores))) + 1e-12) * real, truth.any(1)
    ours, theirs = (rows[usable] / rows[usable].sum(1, keepdims=True) for rows in (scores, truth))
    middle = (ours + theirs) / 2
    return float(np.mean(entropy(ours, middle, axis=1) + entropy(theirs, middle, axis=1)) / 2)


def one_counter(seed):
    inputs, real, _, labels = digit_examples(9000, seed)
    unseen, unseen_real, truth, unseen_labels = digit_examples(1000, seed + 100)
    net = trained_counter(inputs, labels, seed)
    mask = causal.DiffMask(net, "hidden", margin=0.05, sites=Site("module", path="encode"))
    found = {
        "DiffMask": mask.fit(inputs, mask=real, seed=seed, batch_size=128)
        .explain(unseen, mask=unseen_real)
        .scores
    }
    states, lengths = net.states(*unseen[:2]).detach(), (unseen[2],)
    places = torch.arange(10)[None, :, None]
    found["erasure"] = FeatureAblation(net.read).attribute(
        states, additional_forward_args=lengths, feature_mask=places
    )[..., 0]
    integrated = IntegratedGradients(net.read).attribute(
        states, additional_forward_args=lengths, internal_batch_size=5000
    )
    found["integrated gradients"] = integrated.sum(-1).detach()
    accuracy = ((net(*unseen) > 0) == unseen_labels).float().mean().item()
    return {"accuracy": accuracy} | {
        name: js_from_truth(scores, unseen_real, truth) for name, scores in found.items()
    }


def digits(n=3):
    return {
        "Jensen-Shannon divergence, by seed": pd.DataFrame([one_counter(seed) for seed in range(n)])
    }


def sentences(split):
    lines = data("sentence-polarity", f"{split}.tsv").read_text(encoding="utf-8").splitlines()
    return [line.partition("\t")[0] for line in lines[1:]]


def sentiment(n=1000, seed=11):
    model, start = causal.load(SST), time.perf_counter()
    mask = causal.DiffMask(model).fit(sentences("train"), seed=seed)
    minutes = (time.perf_counter() - start) / 60
    mask.save(MASK_FILE)
    shown = [text for text in sentences("dev") if 10 <= len(text.split()) <= 18][:4]
    mask.explain(shown).plot("diffmask-sentiment.png")
    return {
        "minutes": minutes,
        "held out": mask.info["held_out"],
        "on the dev sentences": mask.evaluate(sentences("dev")[:n]),
    }


def sufficiency(n=100):
    """Every method at its defaults."""
    model = causal.load(SST)
    if not Path(MASK_FILE).exists():
        sentiment()
    methods = [causal.DiffMask.load(MASK_FILE, model), "integrated_gradients", "lrp", "erasure"]
    report = causal.audit(model, sentences("dev")[:n], methods, tests=["perturbation"])
    gaps = report.compare("DiffMask").loc["sufficiency"]
    return {"report": report.to_frame(), "sufficiency less DiffMask's": gaps}


def sparsest(n=20):
    """How little a search for each sentence keeps, with hindsight."""
    model, texts = causal.load(SST), sentences("dev")[:n]
    found = {
        "greedy erasure": causal.smallest_set(model, texts, "reduce", beam=1),
        "per-example gates": causal.attribute(model, texts, "diffmask"),
    }
    dataset = found["greedy erasure"].dataset
    free = ~dataset["special"] & dataset["scores"].notnull()
    return {
        name: (result.scores > 0.5).where(free).mean("position").mean().item()
        for name, result in found.items()
    }


def reading_questions(n, seed):
    """Made-up passages of two sentences, each with a question on one of them."""
    generator, questions, passages = np.random.default_rng(seed), [], []
    lists = (
        "Anna Peter Maria David Laura Simon Emma Oscar Julia Martin".split(),
        "piano boat house horse camera farm painting bicycle".split(),
        "Paris Lima Oslo Cairo Dublin Tokyo Madrid Vienna".split(),
        range(1950, 2020),
    )
    forms = (
        "Who bought a {1}?",
        "What did {0} buy?",
        "Where did {0} buy a {1}?",
        "When did {0} buy a {1}?",
    )
    for _ in range(n):
        facts = list(
            zip(*(generator.choice(words, 2, replace=False) for words in lists), strict=True)
        )
        passages.append(" ".join("{} bought a {} in {} in {}.".format(*fact) for fact in facts))
        questions.append(generator.choice(forms).format(*facts[generator.integers(2)]))
    return causal.Prompts(questions, text_pair=passages)


def answers_kept(model, mask, prompts):
    """For each kind of question: is the model's answer kept, and how much of the passage?"""
    kept = mask.explain(prompts).scores.to_numpy() > 0.5
    inputs = model.tokenizer(
        list(prompts.text), list(prompts.text_pair), padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        output = model.hf(**inputs.to(model.hf.device))
    starts, ends = output.start_logits.argmax(1), output.end_logits.argmax(1)
    rows = [
        {
            "question": text.split()[0],
            "answer kept": kept[row, starts[row] : ends[row] + 1].all(),
            "passage kept": kept[row, np.equal(inputs.sequence_ids(row), 1)].mean(),
        }
        for row, text in enumerate(prompts.text)
    ]
    table = pd.DataFrame(rows).set_index("question")
    return pd.concat([table.groupby("question").mean(), table.mean().to_frame("all").T])


def questions(n=1500, seed=7):
    model, unseen = causal.load(SQUAD), reading_questions(400, seed + 1000)
    mask = causal.DiffMask(model).fit(reading_questions(n, seed), seed=seed)
    _, one_of_each_kind = np.unique([text.split()[0] for text in unseen.text], return_index=True)
    mask.explain(unseen[one_of_each_kind]).plot("diffmask-questions.png")
    return {
        "held out": mask.info["held_out"],
        "on new questions": mask.evaluate(unseen),
        "what is kept": answers_kept(model, mask, unseen),
    }


def agreement_neurons(n=4):
    return flip_rates("simple", "subject", n)


def agreement_neurons_later(n=4):
    return flip_rates("one_distractor", -1, n)


def flip_rates(structure, position, n, sizes=(1, 2, 3, 5)):
    """Neurons take their plural values at the position. Top-k is ranked on `n` pairs."""
    model, site = causal.load("gpt2"), Site("neuron", position=position)
    pairs = tasks.agreement(126, structure=structure)
    known = np.isin(pairs.clean.text, sorted(set(pairs.clean.text))[::3], invert=True)
    fitted, unseen = pairs[known], pairs[~known]
    distinct = fitted[np.unique(fitted.clean.text, return_index=True)[1][:n]]
    ranked = causal.select_mediators(model, distinct, site, sizes)
    options = {"goal": "flip", "held_out": unseen, "batch_size": 16, "steps": 100}
    right, rates, sets = causal.score(model, unseen) > 0, {}, {}
    for size in sizes:
        found = {
            "top-k": ranked.sites(size),
            "learned": causal.learn_mask(model, fitted, site, size=size, **options).sites(),
        }
        for name, sites in found.items():
            edited = causal.score(model, unseen, causal.Patch(sites, unseen.corrupt))
            rates[name, size], sets[f"{name}, {size}"] = (edited[right] < 0).mean().item(), sites
    return {"held-out flip rate": pd.Series(rates).unstack(), **sets}


def ioi_heads(n=64):
    model = causal.load("gpt2")
    mask = causal.learn_mask(model, tasks.ioi(n, corruption="abc"), "head", size=26)
    found = {(site.layer, site.head) for site in mask.sites()}
    return {
        "recovery": mask.recovery,
        "of the 26": len(found & PUBLISHED),
        "others": sorted(found - PUBLISHED),
    }


if __name__ == "__main__":
    main(
        __doc__,
        digits,
        sentiment,
        sufficiency,
        sparsest,
        questions,
        agreement_neurons,
        agreement_neurons_later,
        ioi_heads,
    )
