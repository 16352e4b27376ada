"""Cases that score input tokens or training examples."""

from functools import partial

import torch

import causal
from benchmarks.loops import by_hand
from benchmarks.loops.cases import Trial, case
from benchmarks.loops.forward import patterns
from benchmarks.loops.plain import EMBED


def _scores(attribution):
    return attribution.scores


def _by_example(tokens, scores):
    """Without the padding."""
    return {(row, range(last + 1)): scores[row, : last + 1] for row, last in enumerate(tokens.last)}


def _from_embeddings(plain, tokens):
    """The embeddings, and for Captum the logit difference as a function of copies of them."""

    def score(embeddings):
        copies = tokens[list(range(len(tokens))) * (len(embeddings) // len(tokens))]
        return plain.score(copies, {EMBED: lambda _: embeddings})

    return plain.module(*EMBED)(tokens.ids).requires_grad_(), score


def _fragments(setup):
    """The last six words of a few prompts, for methods that try many sets of tokens."""
    prompts = setup.few_prompts
    texts = [" ".join(text.split()[-7:-1]) for text in prompts.text]
    return causal.Prompts(texts, prompts.answer, prompts.foil)


def _masked_runs(plain, prompts, runs_for_length):
    """Runs each prompt as many times as the function gives for its length, in batches."""
    tokens = plain.tokens(prompts)
    for example in plain.few(range(len(tokens))):
        runs = runs_for_length(int(tokens.last[example]) + 1)
        plain.passes(tokens.copies(example, runs), forward=1)


@case("attribute:erasure", target=True)
def erasure(setup):
    prompts = setup.few_prompts

    def captum(plain):
        from captum.attr import FeatureAblation

        tokens = plain.tokens(prompts)
        for example in plain.few(range(len(tokens))):

            def score(masks, example=example):
                copies = tokens.copies(example, len(masks))
                return by_hand.probability_difference(plain, copies, masks)

            present = torch.ones_like(tokens.copies(example, 1).ids)
            FeatureAblation(score).attribute(present, perturbations_per_eval=32)

    def loop(plain):
        return by_hand.attribute(plain, plain.tokens(prompts))

    # Captum's loop cannot be scaled, and on long prompts it would take many minutes.
    peers = {"Captum": captum} if setup.length == "short" else {}
    return Trial(setup.verb(causal.attribute, prompts, "erasure"), loop, _scores, peers)


@case("attribute:gradient_x_input")
def gradient_x_input(setup):
    def loop(plain):
        tokens = plain.tokens(setup.prompts)
        (embeddings,), (gradient,) = plain.gradients(tokens, [EMBED])
        return _by_example(tokens, (embeddings * gradient).sum(-1))

    @torch.enable_grad()
    def captum(plain):
        from captum.attr import InputXGradient

        embeddings, score = _from_embeddings(plain, plain.tokens(setup.prompts))
        InputXGradient(score).attribute(embeddings).sum(-1)

    ours = setup.verb(causal.attribute, setup.prompts, "gradient_x_input")
    return Trial(ours, loop, _scores, {"Captum": captum})


@case("attribute:integrated_gradients")
def integrated_gradients(setup):
    """From the zero embedding. Each side also runs both ends, to check that the scores add up."""
    steps = setup.size.steps

    @torch.enable_grad()
    def loop(plain):
        embeddings, score = _from_embeddings(plain, plain.tokens(setup.prompts))
        total = torch.zeros_like(embeddings)
        for step in plain.few(range(steps)):
            point = (step + 0.5) / steps * embeddings
            total += torch.autograd.grad(score(point).sum(), point)[0]
        with torch.no_grad():
            return (total * embeddings).sum(-1) / steps, score(embeddings) - score(0 * embeddings)

    @torch.enable_grad()
    def captum(plain):
        from captum.attr import IntegratedGradients

        embeddings, score = _from_embeddings(plain, plain.tokens(setup.prompts))
        rows = len(embeddings) * (8 if setup.length == "short" else 1)
        IntegratedGradients(score).attribute(
            embeddings, n_steps=steps, internal_batch_size=rows, return_convergence_delta=True
        )

    options = {"steps": steps, "baseline": "zero"}
    ours = setup.verb(causal.attribute, setup.prompts, "integrated_gradients", **options)
    return Trial(ours, loop, peers={"Captum": captum})


def _by_passes(setup, method, forward, backward):
    ours = setup.verb(causal.attribute, setup.prompts, method)
    return Trial(ours, lambda plain: plain.passes(plain.tokens(setup.prompts), forward, backward))


# LRP is one backward pass under other rules. DeepLift also runs the baseline.
case("attribute:lrp", passes=True)(partial(_by_passes, method="lrp", forward=0, backward=1))
case("attribute:deeplift", passes=True)(
    partial(_by_passes, method="deeplift", forward=1, backward=1)
)


@case("attribute:rollout")
def rollout(setup):
    def loop(plain):
        weights = patterns(setup, plain.tokens(setup.prompts)).mean(2)
        identity = torch.eye(weights.shape[-1], device=weights.device)
        rolled = identity
        for layer in weights:
            rolled = (layer + identity) / 2 @ rolled

    return Trial(setup.verb(causal.attribute, setup.prompts, "rollout", correct=False), loop)


@case("attribute:shapley", passes=True, short=True)
def shapley(setup):
    """Two orders of the tokens, with a run for each prefix of an order."""
    prompts = _fragments(setup)
    ours = setup.verb(causal.attribute, prompts, "shapley", samples=2, exact_up_to=0)
    return Trial(ours, lambda plain: _masked_runs(plain, prompts, lambda length: 2 * length))


@case("interactions", passes=True, short=True)
def interactions(setup):
    """No token, each token and each pair, once kept alone and once removed."""
    prompts = _fragments(setup)

    def loop(plain):
        _masked_runs(plain, prompts, lambda length: 2 + length * (length + 1))

    return Trial(setup.verb(causal.interactions, prompts), loop)


@case("smallest_set", passes=True, short=True)
def smallest_set(setup):
    """A greedy search, with as many rounds as our set has tokens."""
    prompts = causal.Prompts(_fragments(setup).text)

    def loop(plain):
        tokens = plain.tokens(prompts)
        plain.passes(tokens, forward=1)
        for example, size in enumerate(setup.result.scores.sum("position").values):
            for removed in range(int(size)):
                left = int(tokens.last[example]) + 1 - removed
                plain.passes(tokens.copies(example, left), forward=1)

    return Trial(setup.verb(causal.smallest_set, prompts, "flip", beam=1), loop)


@case("counterfactuals", passes=True)
def counterfactuals(setup):
    """One swap by HotFlip: a gradient, its products with the vocabulary, and four candidates."""
    prompts = causal.Prompts(setup.few_prompts.text)

    def loop(plain):
        tokens = plain.tokens(prompts)
        _, (gradient,) = plain.gradients(tokens, [EMBED])
        (gradient @ plain.module(*EMBED).weight.T).flatten(1).topk(4)
        plain.passes(tokens[list(range(len(tokens))) * 4], forward=1)

    ours = setup.verb(causal.counterfactuals, prompts, "hotflip", budget=0.001, candidates=4)
    return Trial(ours, loop)


@case("adversarial_attention", passes=True)
def adversarial_attention(setup):
    """The real attention, the uniform one, and steps whose gradient ends in the last layer."""

    def loop(plain):
        tokens = plain.tokens(setup.prompts)
        plain.passes(tokens, forward=2)
        for _ in plain.few(range(setup.size.steps)):
            plain.gradients(tokens, [("head", plain.layers[-1])])

    ours = setup.verb(causal.adversarial_attention, setup.prompts, steps=setup.size.steps)
    return Trial(ours, loop)


@case("audit", passes=True, short=True)
def audit(setup):
    """A gradient, and each prefix of its ranking and of a random one, both removed and kept."""
    prompts = _fragments(setup)

    def loop(plain):
        plain.passes(plain.tokens(prompts), backward=1)
        _masked_runs(plain, prompts, lambda length: 4 * length)

    options = {"tests": ["perturbation"], "removals": ["mask"]}
    return Trial(setup.verb(causal.audit, prompts, ["gradient_x_input"], **options), loop)


@case("influence")
def influence(setup):
    """TracIn on one output projection, with a backward pass for each example."""
    point = ("head", setup.middle)
    train = causal.Prompts(setup.other_pairs.clean.text, setup.other_pairs.answer)

    @torch.enable_grad()
    def loop(plain):
        weight = plain.module(*point).weight.requires_grad_()

        def gradients(tokens):
            rows = []
            for example in plain.few(range(len(tokens))):
                score = plain.score(tokens.copies(example, 1))
                rows.append(torch.autograd.grad(score, weight)[0].flatten())
            return torch.stack(rows)

        try:
            tested = gradients(plain.tokens(setup.few_prompts))
            return tested @ gradients(plain.tokens(setup.other_pairs.clean)).T
        finally:
            weight.requires_grad_(False)

    parameters = f"*.{setup.subject.plain.path(*point)}"
    ours = setup.verb(causal.influence, train, setup.few_prompts, "tracin", parameters=parameters)
    return Trial(ours, loop)
