"""Cases of circuits.

A hand-written run of a circuit of edges needs an input for each head, which costs far more than a
plain pass. The loops here count it as one plain pass, so they are lower bounds.
"""

import causal
from benchmarks.loops import by_hand
from benchmarks.loops.cases import Trial, case
from benchmarks.loops.plain import EMBED


def _passes(setup, forward, backward=0):
    return lambda plain: plain.passes(plain.tokens(setup.prompts), forward, backward)


def _node_kind(setup):
    return "head" if setup.subject.has_experts else "neuron"


def _edge_scores(setup):
    model = setup.subject.model
    return setup.once(lambda: causal.score_edges(model, setup.other_pairs, "eap", progress=False))


def _node_scores(setup):
    given = (setup.subject.model, setup.other_pairs, _node_kind(setup))
    return setup.once(lambda: causal.score_nodes(*given, positions=None, progress=False))


@case("score_edges:eap", target=True, passes=True)
def eap(setup):
    """Two forward passes and a backward one."""

    def loop(plain):
        clean, corrupt = plain.twins(setup.pairs)
        plain.score(corrupt)
        plain.gradients(clean, [EMBED])

    return Trial(setup.verb(causal.score_edges, setup.pairs, "eap"), loop)


@case("score_edges:eap-ig", passes=True)
def eap_ig(setup):
    steps = setup.size.steps
    ours = setup.verb(causal.score_edges, setup.pairs, "eap-ig", steps=steps)
    return Trial(ours, _passes(setup, forward=2, backward=steps))


@case("score_edges:learned", passes=True)
def learned_edges(setup):
    steps = setup.size.steps
    ours = setup.verb(causal.score_edges, setup.pairs, "learned", steps=1, training_steps=steps)
    return Trial(ours, _passes(setup, forward=2, backward=1 + steps))


def _attribution_patching(plain, setup, layers=None):
    clean, corrupt = plain.twins(setup.pairs)
    points = plain.points(_node_kind(setup), layers)
    source, _ = plain.record(corrupt, points)
    values, gradients = plain.gradients(clean, points)
    return [
        ((source[point] - value) * gradient).sum(1).mean(0)
        for point, value, gradient in zip(points, values, gradients, strict=True)
    ]


@case("score_nodes")
def score_nodes(setup):
    """The loop takes plain gradients, which cost what RelP's do."""
    ours = setup.verb(causal.score_nodes, setup.pairs, _node_kind(setup), positions=None)
    return Trial(ours, lambda plain: _attribution_patching(plain, setup))


@case("score_nodes:learned", passes=True)
def learned_nodes(setup):
    """Each step's backward pass ends at the site's first layer."""

    def loop(plain):
        _attribution_patching(plain, setup, setup.layers)
        tokens = plain.tokens(setup.prompts)
        for _ in plain.few(range(setup.size.steps)):
            plain.gradients(tokens, plain.points(_node_kind(setup), setup.layers))

    site = causal.Site(_node_kind(setup), setup.layers)
    options = {"positions": None, "training_steps": setup.size.steps}
    return Trial(setup.verb(causal.score_nodes, setup.pairs, site, "learned", **options), loop)


@case("find_circuit", passes=True)
def find_circuit(setup):
    ours = setup.verb(causal.find_circuit, setup.pairs, 0.5, refine=0)
    return Trial(ours, lambda plain: by_hand.circuit(plain, *plain.twins(setup.pairs)))


@case("Circuit.faithfulness", passes=True)
def faithfulness(setup):
    """The clean run, the corrupt run and the circuit's."""
    circuit = _edge_scores(setup).top(500)
    return Trial(setup.verb(circuit.faithfulness, setup.pairs), _passes(setup, 3))


@case("Circuit.completeness", passes=True)
def completeness(setup):
    """Both twins, and the circuit and the model without one subset."""
    circuit = _edge_scores(setup).top(500)
    ours = setup.verb(circuit.completeness, setup.pairs, subsets=1)
    return Trial(ours, lambda plain: _passes(setup, 2 + 2 * len(setup.result))(plain))


@case("Circuit.minimality", passes=True)
def minimality(setup):
    """Both twins, the circuit, and the circuit without each node."""
    circuit = _node_scores(setup).top(setup.size.steps)
    ours = setup.verb(circuit.minimality, setup.pairs)
    return Trial(ours, lambda plain: _passes(setup, 3 + len(setup.result))(plain))


@case("Circuit.explore", passes=True)
def explore(setup):
    """One pass for the attention patterns. The rest of our time goes to drawing the page."""
    circuit = _edge_scores(setup).top(50)
    return Trial(setup.verb(circuit.explore, setup.prompts), _passes(setup, 1))


def _curve(setup, scores):
    """Both twins, and each ranking's circuit of one size."""

    def loop(plain):
        _passes(setup, 2 + setup.result.dataset.sizes["ranking"])(plain)

    return Trial(setup.verb(scores.curve, setup.pairs, sizes=[100], controls=1), loop)


@case("EdgeScores.curve", passes=True)
def edge_curve(setup):
    return _curve(setup, _edge_scores(setup))


@case("NodeScores.curve", passes=True)
def node_curve(setup):
    return _curve(setup, _node_scores(setup))


@case("NodeScores.top", passes=True)
def node_edges(setup):
    """The edges among the top nodes take both twins, and a backward pass from each node."""
    scores = _node_scores(setup)
    count = setup.size.steps

    def ours():
        return scores.top(count, setup.model, setup.pairs).edges

    return Trial(ours, _passes(setup, forward=1, backward=count))


@case("NodeCircuit.faithfulness", passes=True)
def node_faithfulness(setup):
    """Both twins, the circuit, and the run with all of the sites ablated."""
    circuit = _node_scores(setup).top(100)
    return Trial(setup.verb(circuit.faithfulness, setup.pairs), _passes(setup, 4))


@case("NodeCircuit.describe", passes=True)
def describe(setup):
    """A pass over the corpus, and the tokens that a vector for each node promotes."""
    circuit = _node_scores(setup).top(4)

    def loop(plain):
        plain.passes(plain.tokens(setup.prompts), forward=1)
        plain.unembed(plain.norm(setup.vector.expand(4, -1).to(plain.hf.dtype))).topk(2)

    return Trial(setup.verb(circuit.describe, setup.prompts.text, 2), loop)
