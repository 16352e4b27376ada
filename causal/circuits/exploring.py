"""Gathers what the explorer shows of a circuit. The page itself computes nothing about it.

The page has a slider over sizes. Each of its stops is a *view*: the circuit's `top(k)`, laid out in
advance, and measured if there are pairs. All views refer to one list of nodes and one of links.
The data is JSON, whose keys are read by the scripts in `causal/plots/explorer`.

A `Selection` is a set of edges or nodes with their scores, and a *size* here is the selection of
one view. Its `unit` is "edges" or "nodes", and `kept` is its mask over `all_parts`, those that it
chooses among.

A *link* is an edge as it is drawn. Its `targets` are the nodes that its receiver feeds, which are
several if heads share a key. A *live* page is one in a notebook, which can call back into Python. A
circuit's *setting* is the ablation, metric and `model.edit` blocks that it was found with, and a
`CircuitTest` measures its faithfulness on some pairs.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from torch import Tensor

from causal.circuits.circuit_info import PROVENANCE_KEYS, Info, inherited_info
from causal.circuits.evaluation import Faithfulness
from causal.circuits.figures.diagram import Diagram, NodeAttributes
from causal.circuits.figures.layout import lay_out
from causal.circuits.files import content_of
from causal.circuits.nodes.meanings import node_activations, node_meanings
from causal.circuits.selections.base import Selection
from causal.circuits.selections.nodes import MOST_NODES, NodeSelection
from causal.circuits.setting import Setting, require_known
from causal.circuits.showing import links_to_draw, recorded_faithfulness, sign_legend
from causal.circuits.validation import CircuitTest
from causal.data.prompts import Pairs, Prompts, PromptsLike, as_prompts
from causal.engine.call import Call
from causal.engine.lockstep import in_lockstep
from causal.hooks.architecture.hook_points import HookPoint
from causal.hooks.lowlevel.torch_modes import restores_torch_modes
from causal.hooks.sites import Site
from causal.metrics import MetricLike
from causal.model import Model, start_call
from causal.patching.ablations import To
from causal.support.errors import CausalError
from causal.support.ranks import current_ranks

if TYPE_CHECKING:
    from causal.plots.explorer import Page

Json: TypeAlias = dict[str, Any]

# The slider's stops, the one that it starts at, and the largest.
_SIZES = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70, 100, 150, 200, 300, 500, 700, 1000, 1500, 2000)
_FIRST_SIZE = {"edges": 100, "nodes": 30}
_LARGEST_SIZE = {"edges": 2000, "nodes": 500}
# How many links a view draws at most, and how many the page lists unless a view needs more.
_MOST_DRAWN_LINKS = 2000
_MOST_LISTED_LINKS = 30_000
_SHOWN_PROMPTS = 8
# A prompt of more tokens shows the attention of its last token only.
_LONGEST_PATTERN = 40


@dataclass
class ExplorerInputs:
    """What the explorer runs a circuit on. The fields are the arguments of `Circuit.explore`.

    Attributes:
        corpus: Where neurons and features find their top examples, if not in `prompts`.
        to: What the parts outside the circuit carry: "resample", "mean" or "zero".
        over: The prompts of that mean.
    """

    model: Model
    prompts: PromptsLike
    corpus: PromptsLike | None
    metric: MetricLike
    to: To | None
    over: PromptsLike | None
    progress: bool | None


@restores_torch_modes
@in_lockstep
def explorer_page(
    selection: Selection, info: Info, setting: Setting, inputs: ExplorerInputs | None
) -> Page:
    """Returns a circuit's page, which without `inputs` shows only its graph and its scores."""
    from causal.plots.explorer import Page

    data, sizes = _graph_data(selection, info)
    if inputs is None:
        return Page(data)
    # A live page runs again later, when the `model.edit` blocks that are open now may have closed.
    # So the setting takes them over from `call.edit_stack`, which lists them.
    call = start_call(inputs.model)
    setting = setting.within(call)
    with ExitStack() as blocks:
        # With no block open, the activations are taken in the blocks that the circuit was found in.
        if not call.edit_stack:
            # `require_known` raises if the setting cannot tell which edits those were.
            for edits in require_known("edits", setting.edits):
                blocks.enter_context(inputs.model.edit(edits))
        _add_activations(data, sizes[-1], inputs)
    if not isinstance(inputs.prompts, Pairs):
        return Page(data)

    test = CircuitTest(
        selection,
        setting,
        inputs.model,
        inputs.prompts,
        inputs.metric,
        {"to": inputs.to, "over": inputs.over, "progress": inputs.progress},
    )
    try:
        _add_measurements(data, sizes, test)
    except CausalError as error:
        # A user who gave none of these may want only the picture, so the page just says why.
        if any(argument is not None for argument in (inputs.metric, inputs.to, inputs.over)):
            raise
        return Page(data | {"unmeasured": str(error)})
    if not current_ranks().is_alone:  # A click reaches one rank, which cannot run the model alone.
        return Page(data)
    # The second argument is what a live page calls when a node is switched off.
    return Page(data, partial(_measure_without, test, sizes))


def _graph_data(selection: Selection, info: Info) -> tuple[Json, list[Selection]]:
    """Returns the data that needs no prompts, and the selection of each view, smallest first."""
    is_cut_short = selection.unit == "nodes" and len(selection) > _LARGEST_SIZE["nodes"]
    listed = selection.top(_LARGEST_SIZE["nodes"]) if is_cut_short else selection
    # This computes the edges among nodes, which the smaller sizes below then inherit.
    diagram = listed.diagram()
    by_k = _slider_stops(listed)
    if is_cut_short:
        # The last stop is not the entire circuit, so it gets a `k` like the others.
        by_k[len(listed)] = by_k.pop(None)
    sizes = list(by_k.values())

    link_numbers = {(link.sender, link.receiver): n for n, link in enumerate(diagram.links)}
    views: list[Json] = [_view(size, link_numbers) | {"k": k} for k, size in by_k.items()]
    last_link_used = max((number for view in views for number in view["links"]), default=0)
    n_listed_links = max(_MOST_LISTED_LINKS, last_link_used + 1)
    small_sizes = [size for size in sizes if len(size) <= _FIRST_SIZE[selection.unit]]
    data = {
        "model": info["model"],
        "unit": selection.unit,
        "size": len(selection),
        "file": _file_template(sizes[-1], info),
        "legend": sign_legend(selection, info),
        "found": recorded_faithfulness(info),
        "views": views,
        "first": max(0, len(small_sizes) - 1),
        "nodes": _node_data(diagram),
        "allLinks": 0 < len(diagram.links) <= n_listed_links,
        "prompts": [],
        "links": [_nan_to_none(link._asdict()) for link in diagram.links[:n_listed_links]],
        "unmeasured": "give explore a model and pairs.",
    }
    return data, sizes


def _slider_stops(selection: Selection) -> dict[int | None, Selection]:
    """Returns the distinct sizes of a circuit, by the `k` of their `top`. `None` is all of it."""
    if not selection.is_scored:
        return {None: selection}
    largest = _LARGEST_SIZE[selection.unit]
    stops: dict[int | None, Selection] = {}
    for k in _SIZES:
        if k < len(selection) and k <= largest:
            top = selection.top(k)
            if len(top) and top not in stops.values():
                stops[k] = top
    if len(selection) <= largest:
        stops[None] = selection
    return stops or {largest: selection.top(largest)}


def _view(selection: Selection, link_numbers: Mapping[tuple[str, str], int]) -> Json:
    """Lays out one size. It refers to links by their numbers in the page's list."""
    diagram = selection.diagram()
    drawn = links_to_draw(selection, diagram, _MOST_DRAWN_LINKS)
    drawing = lay_out(diagram.with_links(drawn))
    routes = [
        (link_numbers[link.sender, link.receiver], target, points)
        for link, link_routes in zip(drawn, drawing.routes, strict=True)
        for target, points in zip(link.targets, link_routes, strict=True)
    ]
    # The page exports a circuit of edges from its view's links, so those must be complete.
    links = drawn if selection.unit == "nodes" else diagram.links
    note = ""
    if len(drawn) < len(diagram.links):
        which = "each node's strongest" if selection.unit == "nodes" else "an even sample"
        note = f"{len(drawn):,} of {len(diagram.links):,} edges are drawn: {which}."
    return {
        "size": len(selection),
        "boxes": drawing.boxes,
        "routes": routes,
        "links": [link_numbers[link.sender, link.receiver] for link in links],
        "note": note,
    }


def _file_template(selection: Selection, info: Info) -> Json:
    """Returns a circuit's file without its edges, which the page fills in when it exports one.

    The user may have changed the circuit by then, so the record for `rerun` is left out.
    """
    inherited = inherited_info(info)
    file_info = {key: value for key, value in inherited.items() if key not in PROVENANCE_KEYS}
    return content_of(selection, file_info) | {"edges": None}


def _node_data(diagram: Diagram) -> dict[str, Json]:
    """Returns each node's attributes, its numbers of links, and whether it can be switched off."""
    outputs = Counter(link.sender for link in diagram.links)
    inputs = Counter(target for link in diagram.links for target in link.targets)
    return {
        name: {
            **_nan_to_none(attributes),
            "inputs": inputs[name],
            "outputs": outputs[name],
            "switchable": outputs[name] > 0 or "score" in attributes,
        }
        for name, attributes in diagram.nodes.items()
    }


def _nan_to_none(fields: Mapping[str, object]) -> Json:
    """JSON has no NaN."""
    return {
        key: None if isinstance(value, float) and math.isnan(value) else value
        for key, value in fields.items()
    }


def _add_activations(data: Json, largest: Selection, inputs: ExplorerInputs) -> None:
    """Adds the first prompts to `data`, and what the nodes of the `largest` view do on them."""
    # No metric is read here, so the right and the wrong answer (the foil) are dropped.
    prompts = as_prompts(inputs.prompts)[:_SHOWN_PROMPTS].replace(answer=None, foil=None)
    call = start_call(inputs.model)
    # The last view is the largest, and its boxes are keyed by the names of its nodes.
    drawn_nodes = [data["nodes"][name] for name in data["views"][-1]["boxes"]]
    pattern_sites = _assign_patterns(call, drawn_nodes)
    data["prompts"] = _prompt_tokens(call, prompts)
    data["patterns"] = _attention_patterns(inputs.model, prompts, pattern_sites)
    if isinstance(largest, NodeSelection):
        corpus = inputs.prompts if inputs.corpus is None else inputs.corpus
        call = start_call(inputs.model, progress=inputs.progress)
        for name, details in _node_details(call, largest, prompts, corpus).items():
            data["nodes"][name] |= details
    elif inputs.corpus is not None:
        raise CausalError("corpus= is for a circuit of neurons or features. Drop it.")


def _prompt_tokens(call: Call, prompts: Prompts) -> list[Json]:
    """Returns each prompt's `tokens`, and as `decoded` those of an encoder-decoder's decoder."""
    # This `encoder` is the model's tokeniser. A sequence's `inputs` are the encoder's tokens and
    # then the decoder's, or in any other model just the prompt's. `target` picks the output's
    # vocabulary. No logits will be `read`, and no warnings about answers are wanted (`advise`).
    encoder = call.model.encoder
    return [
        {
            "tokens": encoder.show(seq.inputs[0].ids, target=False),
            "decoded": encoder.show(seq.inputs[-1].ids, target=True),
        }
        for seq in encoder.examples(prompts, read=False, advise=False)
    ]


def _assign_patterns(call: Call, nodes: list[NodeAttributes]) -> dict[str, Site]:
    """Gives each head, key and value among the nodes the key of its head's attention pattern.

    Returns:
        The site of each of those patterns, by its key.
    """
    sites = {}
    for node in nodes:
        # `stack` is the encoder, the decoder or cross-attention, in a model that has them.
        point = HookPoint(node.get("stack"), "pattern", node.get("layer"))
        if node["kind"] in ("head", "key", "value") and call.model.arch.has(point):
            key = f"{point.stack}.{point.layer}.{node['head']}"
            node["pattern"] = key
            sites[key] = point.site.replace(head=node["head"])
    return sites


def _attention_patterns(
    model: Model, prompts: Prompts, sites: Mapping[str, Site]
) -> dict[str, list[Tensor]]:
    """Returns, for each site and prompt, the attention weights `[query, key]` in whole percent."""
    if not sites:
        return {}
    patterns: dict[str, list[Tensor]] = {key: [] for key in sites}
    for number in range(len(prompts)):
        run = model.run(prompts[number], record=list(sites.values()))
        for key, site in sites.items():
            # The recorded pattern starts with an axis of examples, of which there is one.
            percent = (100 * run[site][0].float()).round().int().cpu()
            patterns[key].append(percent[-1:] if max(percent.shape) > _LONGEST_PATTERN else percent)
    return patterns


def _node_details(
    call: Call, selection: NodeSelection, prompts: Prompts, corpus: PromptsLike
) -> dict[str, Json]:
    """Returns each node's top examples in the corpus, its promoted tokens and its activations."""
    nodes = selection.ranked()[:MOST_NODES]
    names = selection.node_names()[:MOST_NODES]
    meanings = node_meanings(call, selection.all_parts, nodes, corpus)
    activations = node_activations(call, selection.all_parts, nodes, prompts)
    return {
        name: {
            "examples": [[example.tokens, example.values.round(3)] for example in meaning.examples],
            "promotes": meaning.promotes,
            "activations": [values.round(3) for values in by_prompt],
        }
        for name, meaning, by_prompt in zip(names, meanings, activations, strict=True)
    }


def _add_measurements(data: Json, sizes: list[Selection], test: CircuitTest) -> None:
    """Adds each view's faithfulness to `data`, and a phrase for how that was measured."""
    measurements = test.measure([size.kept for size in sizes])
    for number, view in enumerate(data["views"]):
        view["measured"] = _faithfulness_data(measurements[number])
    pairs = f"{len(test.pairs)} pairs" if len(test.pairs) > 1 else "pair"
    to = test.options["to"] or test.setting.to
    ablation = "" if to == "resample" else f", under {to} ablation"
    data["measuredOn"] = f"in {measurements.metric} on the {pairs} given{ablation}"


def _measure_without(
    test: CircuitTest, sizes: list[Selection], view: int, switched_off: list[str]
) -> Json:
    """Measures one view with some nodes knocked out. A live page calls it on each click."""
    selection = sizes[view]
    kept = selection.kept & selection.all_parts_without(test.model, switched_off)
    quiet_test = replace(test, options=test.options | {"progress": False})
    return _faithfulness_data(quiet_test.measure([kept])[0])


def _faithfulness_data(faithfulness: Faithfulness) -> Json:
    """Returns the value, its interval, and the ratio on `each` of the prompts that are shown."""
    ratios = faithfulness.per_example.to_numpy()[:_SHOWN_PROMPTS].tolist()
    interval = faithfulness.interval()
    return {
        "value": float(faithfulness),
        "interval": interval if np.isfinite(interval).all() else None,
        "each": [None if math.isnan(ratio) else ratio for ratio in ratios],
    }
