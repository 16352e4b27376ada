"""Cases that edit one cell after another: patching, ablation and mediation."""

from functools import partial
from itertools import product

import torch

import causal
from benchmarks.loops import by_hand
from benchmarks.loops.by_hand import cells_of, patch_cells
from benchmarks.loops.cases import NotApplicable, Trial, case, in_hook_libraries
from benchmarks.loops.inputs import one_token_names
from benchmarks.loops.plain import EMBED, writing
from causal import Site, Zero

# The loop of a target runs this many cells, on which our numbers are checked.
_CHECKED_CELLS = 5


def _edited(effects):
    return effects.edited


def _patch_everywhere(setup, kind, by):
    def loop(plain):
        cells = cells_of(plain, kind, plain.layers)
        return patch_cells(plain, *plain.twins(setup.pairs), cells, _CHECKED_CELLS)

    ours = setup.verb(causal.patch, setup.pairs, kind, by=by)
    return Trial(ours, loop, _edited, in_hook_libraries(loop))


@case("patch:heads", target=True)
def patch_heads(setup):
    return _patch_everywhere(setup, "head", ("layer", "head"))


@case("patch:mlps", target=True)
def patch_mlps(setup):
    return _patch_everywhere(setup, "mlp_out", "layer")


def _against_transformer_lens(setup, kind, precision):
    """The README's sweeps, on 8 pairs of the built-in task."""
    if setup.model.hf.config.model_type != "gpt2" or setup.size_name != "small":
        raise NotApplicable("this comparison is of GPT-2, on small inputs")
    pairs = causal.tasks.ioi(8, setup.seed, names=one_token_names(setup.subject.tokenizer))

    def loop(plain):
        clean, corrupt = plain.twins(pairs)
        cells = cells_of(plain, kind, plain.layers)
        if kind != "head":
            cells = {
                (layer, position): ((kind, layer), (slice(None), position))
                for layer, position in product(plain.layers, range(clean.ids.shape[1]))
            }
        return patch_cells(plain, clean, corrupt, cells, _CHECKED_CELLS)

    by = ("layer", "head" if kind == "head" else "position")
    ours = setup.verb(causal.patch, pairs, kind, by=by, precision=precision)
    return Trial(ours, loop, _edited, {"TransformerLens": loop})


for _name, _kind in (("heads", "head"), ("stream", "resid_pre")):
    for _label, _precision in (("float32", "full"), ("mixed", "mixed")):
        _build = partial(_against_transformer_lens, kind=_kind, precision=_precision)
        case(f"patch:gpt2-{_name}-{_label}", target=True, short=True)(_build)


@case("sweep:two", target=True)
def sweep(setup):
    """Two variants of one prompt. The loop runs the baseline too, since our result has it."""
    prompt = setup.prompts[:1]
    layers = (setup.middle - 1, setup.middle)

    def loop(plain):
        tokens = plain.tokens(prompt)
        plain.score(tokens)
        hooks = [{("head", layer): writing(0, plain.head(0))} for layer in layers]
        return torch.stack([plain.score(tokens, variant) for variant in hooks])

    variants = {layer: Zero(Site("head", layer, head=0)) for layer in layers}
    return Trial(setup.verb(causal.sweep, prompt, variants), loop, _edited, in_hook_libraries(loop))


@case("ablate")
def ablate(setup):
    def loop(plain):
        tokens = plain.tokens(setup.prompts)
        plain.score(tokens)
        return {
            cell: plain.score(tokens, {point: writing(0, index)})
            for cell, (point, index) in plain.few(cells_of(plain, "head", setup.layers).items())
        }

    ours = setup.verb(causal.ablate, setup.prompts, Site("head", setup.layers))
    return Trial(ours, loop, _edited, in_hook_libraries(loop))


@case("mediate")
def mediate(setup):
    def loop(plain):
        return by_hand.mediate(plain, *plain.twins(setup.pairs), setup.layers)

    ours = setup.verb(causal.mediate, setup.pairs, Site("head", setup.layers))
    return Trial(ours, loop, lambda found: found.indirect.effect, in_hook_libraries(loop))


@case("select_mediators", passes=True)
def select_mediators(setup):
    """Both twins, each head alone, and the two best sets."""
    heads = len(setup.layers) * setup.model.n_heads
    ours = setup.verb(causal.select_mediators, setup.pairs, Site("head", setup.layers), 2)
    return Trial(ours, lambda plain: plain.passes(plain.tokens(setup.prompts), 2 + heads + 2))


def _direct_effects(plain, setup, frozen_kinds, with_total=False):
    """Patches each head into the clean run while all else of the frozen kinds stays clean."""
    clean, corrupt = plain.twins(setup.pairs)
    frozen, _ = plain.record(clean, [p for kind in frozen_kinds for p in plain.points(kind)])
    source, _ = plain.record(corrupt, plain.points("head", setup.layers))
    freezing = {point: writing(value) for point, value in frozen.items()}
    found = {}
    for cell, (point, index) in plain.few(cells_of(plain, "head", setup.layers).items()):
        patch = {point: writing(source[point], index)}
        found[cell] = plain.score(clean, freezing | patch)
        if with_total:
            plain.score(clean, patch)
    return found


@case("path_patch")
def path_patch(setup):
    ours = setup.verb(causal.path_patch, setup.pairs, Site("head", setup.layers))
    return Trial(ours, lambda plain: _direct_effects(plain, setup, ["head"]), _edited)


@case("self_repair")
def self_repair(setup):
    ours = setup.verb(causal.self_repair, setup.pairs, Site("head", setup.layers))
    return Trial(ours, lambda plain: _direct_effects(plain, setup, ["head", "mlp_out"], True))


@case("trace")
def trace(setup):
    """Restores the last token of each layer, under two draws of noise."""
    prompts = setup.few_prompts

    def loop(plain):
        tokens = plain.tokens(prompts)
        cache, _ = plain.record(tokens, plain.points("resid_post"))
        rows = list(range(len(tokens))) * 2
        copies = tokens[rows]
        noise = 0.3 * torch.randn(len(rows), 1, setup.model.d_model, device=plain.hf.device)
        noise = noise * (copies.ids == copies.answers[:, :1])[..., None]
        noising = {EMBED: lambda value: value + noise.to(value)}
        plain.logits(copies, noising).softmax(-1)
        for point in plain.few(cache):
            restoring = {point: writing(cache[point][rows], copies.at_last)}
            plain.logits(copies, noising | restoring).softmax(-1)

    site = Site("resid_post", position=-1)
    return Trial(setup.verb(causal.trace, prompts, "IO", site, samples=2), loop)


@case("screen", passes=True)
def screen(setup):
    """AtP*, and a pass for each cell that we patched.

    GradDrop takes a backward pass with nothing cut, and one for each layer from the site's on.
    """

    def loop(plain):
        tokens = plain.tokens(setup.prompts)
        plain.passes(tokens, forward=1 + int(setup.result.exact.sum()))
        watched = []

        def watch(value):
            watched.append(value.requires_grad_())
            return value

        with torch.enable_grad():
            total = plain.score(
                tokens, dict.fromkeys(plain.points("head", setup.layers), watch)
            ).sum()
        for _ in plain.few(range(1 + len(plain.layers) - setup.layers[0])):
            torch.autograd.grad(total, watched, retain_graph=True)

    site = Site("head", setup.layers)
    return Trial(setup.verb(causal.screen, setup.pairs, site, top=setup.size.steps), loop)
