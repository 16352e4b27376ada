"""Cases of one pass or little more: running, scoring, gradients and readouts."""

import torch

import causal
from benchmarks.loops.cases import NotApplicable, Trial, case, in_hook_libraries
from benchmarks.loops.plain import writing
from causal import Site, Zero


def _zeroed_head(setup):
    """The edit, and the same as hooks. Repeated prompts get another head."""
    layer = setup.middle
    head = (setup.seed + setup.repeated) % setup.model.n_heads
    hooks = {("head", layer): writing(0, setup.subject.plain.head(head))}
    return Zero(Site("head", layer, head=head)), hooks


@case("Model.run")
def run(setup):
    edit, hooks = _zeroed_head(setup)

    def loop(plain):
        return plain.logits(plain.tokens(setup.prompts), hooks)

    ours = setup.call(setup.model.run, setup.prompts, edit)
    return Trial(ours, loop, lambda run: run.logits, in_hook_libraries(loop))


@case("Model.run:record")
def record(setup):
    def loop(plain):
        plain.record(plain.tokens(setup.prompts), plain.points("resid_post"))

    ours = setup.call(setup.model.run, setup.prompts, record="resid_post")
    return Trial(ours, loop, peers=in_hook_libraries(loop) | {"interp-engine": loop})


@case("Model.edit")
def edit(setup):
    """Both sides call the Hugging Face model themselves."""
    edit, hooks = _zeroed_head(setup)
    ids = setup.subject.plain.tokens(setup.prompts).ids

    @torch.no_grad()
    def ours():
        with setup.model.edit(edit):
            return setup.model.hf(ids, logits_to_keep=1, use_cache=False).logits

    def loop(plain):
        with plain.hooked(hooks):
            return plain.hf(ids, logits_to_keep=1, use_cache=False).logits

    return Trial(ours, loop, lambda logits: logits)


@case("Model.gradient")
def gradient(setup):
    def loop(plain):
        tokens = plain.tokens(setup.prompts)
        _, (gradient,) = plain.gradients(tokens, [("resid_post", setup.middle - 1)])
        return gradient[tokens.at_last]

    site = Site("resid_post", setup.middle - 1, position=-1)
    return Trial(setup.call(setup.model.gradient, setup.prompts, site), loop, torch.squeeze)


@case("Model.decode", short=True)
def decode(setup):
    def loop(plain):
        vectors = torch.stack([setup.vector, 0 * setup.vector]).to(plain.hf.dtype)
        logits = plain.unembed(plain.norm(vectors))
        top = (logits[0] - logits[1]).topk(10)
        plain.tokenizer.batch_decode(top.indices[:, None])
        return top.values

    ours = setup.call(setup.model.decode, setup.vector)
    return Trial(ours, loop, lambda table: table["logit"])


@case("score", target=True)
def score(setup):
    edit, hooks = _zeroed_head(setup)

    def loop(plain):
        return plain.score(plain.tokens(setup.prompts), hooks)

    ours = setup.verb(causal.score, setup.prompts, edit)
    return Trial(ours, loop, lambda scores: scores, in_hook_libraries(loop))


@case("logit_lens")
def logit_lens(setup):
    """The metric at the last token, and the likeliest token with its probability at every one."""

    def loop(plain):
        tokens = plain.tokens(setup.prompts)
        streams = plain.activations(tokens, plain.points("resid_post")).to(plain.hf.dtype)
        scores = []
        for stream in streams:
            logits = plain.unembed(plain.norm(stream))
            logits.float().softmax(-1).max(-1)
            scores.append(tokens.difference(logits[tokens.at_last]))
        return torch.stack(scores)

    return Trial(setup.verb(causal.logit_lens, setup.prompts), loop, lambda lens: lens.scores)


@case("logit_attribution")
def logit_attribution(setup):
    """The loop leaves out the final norm's gain and centring, which cost next to nothing."""

    def loop(plain):
        tokens = plain.tokens(setup.prompts)
        final = ("resid_post", plain.layers[-1])
        cache, _ = plain.record(tokens, [*plain.points("head"), final])
        direction = -plain.hf.get_output_embeddings().weight[tokens.answers].diff(dim=1)[:, 0]
        direction = direction / cache[final][tokens.at_last].std(-1, keepdim=True)
        for point in plain.points("head"):
            products = cache[point][tokens.at_last] * (direction @ plain.module(*point).weight)
            products.unflatten(1, (plain.n_heads, -1)).sum(-1)

    return Trial(setup.verb(causal.logit_attribution, setup.prompts), loop)


@case("likely_foils")
def likely_foils(setup):
    def loop(plain):
        tokens = plain.tokens(setup.prompts)
        probabilities = plain.logits(tokens).float().softmax(-1)
        return probabilities.scatter(1, tokens.answers[:, :1], 0).topk(5).values.flatten()

    ours = setup.verb(causal.likely_foils, setup.prompts.replace(foil=None))
    return Trial(ours, loop, lambda table: table["probability"])


@case("contrastive_projection")
def contrastive_projection(setup):
    if setup.subject.classifier is None:
        raise NotApplicable("transformers has no classifier of this family")
    tokenizer = setup.subject.tokenizer
    classifier = setup.once(lambda: causal.load(setup.subject.classifier, tokenizer=tokenizer))

    def loop(plain):
        tokens = plain.tokens(setup.prompts)
        hidden = plain.stream(tokens)[tokens.at_last]
        weight = classifier.hf.score.weight.to(hidden)
        contrast = weight[0] - weight[1]
        projected = torch.outer(hidden @ contrast / contrast.square().sum(), contrast)
        return hidden @ weight.T, projected @ weight.T

    return Trial(setup.call(causal.contrastive_projection, classifier, setup.prompts.text), loop)


@case("routing", passes=True)
def routing(setup):
    if not setup.subject.has_experts:
        raise NotApplicable("the model has no experts")

    def loop(plain):
        plain.record(plain.tokens(setup.prompts), plain.points("router"))

    return Trial(setup.verb(causal.routing, setup.prompts), loop)


def patterns(setup, tokens):
    """The attention weights, as `[layer, example, head, query, key]`."""
    body = setup.subject.eager.hf.base_model
    return torch.stack(body(tokens.ids, use_cache=False, output_attentions=True).attentions).float()


@case("attention_graph")
def attention_graph(setup):
    import networkx as nx

    def loop(plain):
        weights = patterns(setup, plain.tokens(setup.prompts[:1]))[:, 0].mean(1).cpu()
        weights = (weights + torch.eye(weights.shape[-1])) / 2
        edges = zip(weights.nonzero().tolist(), weights[weights != 0].tolist(), strict=True)
        nx.DiGraph().add_weighted_edges_from(
            ((layer, key), (layer + 1, query), weight) for (layer, query, key), weight in edges
        )

    return Trial(setup.verb(causal.attention_graph, setup.prompts.text[0]), loop)


@case("head_roles")
def head_roles(setup):
    count = setup.size.pairs
    length = {"short": 8, "long": 150}[setup.length]

    def loop(plain):
        tokens = plain.tokens(setup.prompts)
        ids = torch.randint(len(plain.tokenizer), (count, length), device=plain.hf.device)
        tokens.ids = ids.repeat(1, 2)
        weights = patterns(setup, tokens)
        return [weights.diagonal(-back, -2, -1).mean((1, -1)) for back in (1, length, length - 1)]

    return Trial(setup.verb(causal.head_roles, n=count, length=length, seed=setup.seed), loop)
