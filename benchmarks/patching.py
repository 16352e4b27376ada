"""Patching sweeps beside their peers: python -m benchmarks.patching"""

from functools import partial

import numpy as np
import torch

import causal
from benchmarks import peers
from benchmarks.common import (
    SMOL,
    bridge_for,
    flops,
    ids_of,
    in_turns,
    load,
    main,
    peak_flops,
    seconds,
)

SWEEPS = {
    "layer x head, subject swapped": ("head", "swap"),
    "layer x position, subject swapped": ("resid_pre", "swap"),
    "layer x head, three fresh names": ("head", "abc"),
}


def sweep(args, model, pairs, kind):
    by = ("layer", "head" if kind == "head" else "position")
    result = causal.patch(model, pairs, kind, by=by, precision=args.precision, progress=False)
    return result.edited.mean("example").to_numpy()


def scaled(cell, expected, repeats):
    """A peer's time for the whole sweep from one cell's, as each is a whole forward pass."""
    at = (expected.shape[0] // 2, expected.shape[1] - 1)
    cell(*at)
    time, value = seconds(lambda: cell(*at), repeats)
    assert abs(value - expected[at]) < 0.05 * max(1, abs(value)), (value, expected[at])
    return time * expected.size


@torch.no_grad()
def headline(args):
    bridge, other, rate = bridge_for(args), load(args), peak_flops(args)
    for name, (kind, corruption) in SWEEPS.items():
        model, pairs = load(args), causal.tasks.ioi(8, corruption=corruption)
        model.run(pairs)
        ours = partial(sweep, args, model, pairs, kind)
        first, _ = seconds(ours, 1)
        peer = partial(peers.transformer_lens_sweep, model, bridge, pairs, kind)
        (time, values), (lens, theirs) = in_turns([ours, peer], args.repeats)
        needed = flops(ours)
        yield {
            "sweep": name,
            "causal s": time,
            "first call s": first,
            "TransformerLens s": lens,
            "ratio": lens / time,
            "largest difference": np.abs(values - theirs.cpu().float().numpy()).max(),
            "hooks ratio": scaled(peers.hooks(model, pairs, kind), values, 9) / time,
            "nnsight ratio": scaled(peers.nnsight(other, pairs, kind), values, 9) / time,
            "share of limit": needed / rate / time,
        }


@torch.no_grad()
def larger(args):
    """TransformerLens is scaled from one cell here, and ours is timed once."""
    short = causal.tasks.ioi(8)
    filler = "The weather had been mild all week, so the streets were very busy. " * 9
    long = causal.Pairs(
        *([filler + t for t in side.text] for side in (short.clean, short.corrupt)),
        short.answer,
        short.foil,
    )
    for name, pairs in (
        (SMOL, short),
        (args.model, causal.tasks.ioi(80, ragged=True)),
        (args.model, long),
    ):
        model, bridge = load(args, name), bridge_for(args, name)
        for kind in ("head", "resid_pre"):
            causal.patch(model, pairs[:2], causal.Site(kind, 0, position=-1), progress=False)
            time, values = seconds(partial(sweep, args, model, pairs, kind), 1)
            shortest = int(ids_of(model, pairs.clean)[1].min()) + 1
            common = values if kind == "head" else values[:, :shortest]
            cell = peers.transformer_lens(model, bridge, pairs, kind)
            lens = scaled(cell, common, args.repeats) * values.size / common.size
            size = f"{len(pairs)} x {ids_of(model, pairs.clean)[0].shape[1]}"
            yield {
                "model": name,
                "pairs x tokens": size,
                "site": kind,
                "causal s": time,
                "TransformerLens s": lens,
                "ratio": lens / time,
            }


@torch.no_grad()
def shared_prefix(args):
    """Heads, on 8 pairs behind the same 500 tokens. TransformerLens is scaled from one cell."""
    model, bridge, short = load(args), bridge_for(args), causal.tasks.ioi(8)
    filler = "The weather had been mild all week, so the streets were very busy. " * 40
    prefix = model.tokenizer.decode(model.tokenizer(filler)["input_ids"][:499]) + "\n"
    sides = ([prefix + text for text in side.text] for side in (short.clean, short.corrupt))
    pairs = causal.Pairs(*sides, short.answer, short.foil)
    ours = partial(sweep, args, model, pairs, "head")
    first, _ = seconds(ours, 1)
    time, values = seconds(ours, args.repeats)
    lens = scaled(peers.transformer_lens(model, bridge, pairs, "head"), values, 1)
    yield {"causal s": time, "first call s": first, "TransformerLens s": lens, "ratio": lens / time}


@torch.no_grad()
def one_pass(args):
    """`model.run` with one edit, against the bare model keeping the same logits."""
    model, pairs = load(args), causal.tasks.ioi(8)
    ids, edit = ids_of(model, pairs.clean)[0], causal.Zero(causal.Site("head", 9, head=9))
    calls = (
        lambda: model.hf(ids, logits_to_keep=1, use_cache=False),
        lambda: model.run(pairs, edit),
    )
    (bare, _), (edited, _) = in_turns(calls, 40)
    yield {"bare s": bare, "model.run s": edited, "ratio": edited / bare}


def encoders(args):
    """The fast engine against the plain one, on four heads of each layer."""
    words = ["good", "great", "superb", "lovely", "clever", "moving", "funny", "warm"]
    reviews = [f"the film that we saw last night was {word} from start to end" for word in words]
    twins = [text.replace(word, "dull") for text, word in zip(reviews, words, strict=True)]
    masked = ([f"{text}, so it was [MASK]." for text in side] for side in (reviews, twins))
    german = (
        [f"translate English to German: {text}" for text in side] for side in (reviews, twins)
    )
    translations = causal.Pairs(*german)
    for name, pairs, stack in (
        ("bert-base-uncased", causal.Pairs(*masked, "good", "bad"), None),
        (
            "distilbert-base-uncased-finetuned-sst-2-english",
            causal.Pairs(reviews, twins, 1, 0),
            None,
        ),
        ("t5-small", translations, "encoder"),
        ("t5-small", translations, "cross"),
    ):
        model, site = load(args, name), causal.Site("head", head=range(4), stack=stack)
        times = {}
        for engine in ("fast", "fast", "plain"):
            options = {"engine": engine, "progress": False}
            times[engine], _ = seconds(
                lambda m=model, p=pairs, s=site, o=options: causal.ablate(m, p, s, **o), 1
            )
        yield {"model": name, "stack": stack, **times, "ratio": times["plain"] / times["fast"]}


if __name__ == "__main__":
    main(__doc__, one_pass, encoders, shared_prefix, larger, headline)
