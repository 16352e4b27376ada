"""The loops that also run as scripts: python -m benchmarks.loops.by_hand VERB MODEL ...

A script imports, loads and runs its loop, and prints the seconds that the skipped passes would add.
"""

import csv
import math
import sys
from itertools import product
from types import SimpleNamespace

import torch
import transformers

from benchmarks.loops.plain import EMBED, Clock, Plain, writing

EAP_IG_STEPS = 5


def cells_of(plain, kind, layers):
    """By its place in our result, each cell's point and its index in the activation."""
    if kind != "head":
        return {(row,): ((kind, layer), ...) for row, layer in enumerate(layers)}
    return {
        (row, head): ((kind, layer), plain.head(head))
        for (row, layer), head in product(enumerate(layers), range(plain.n_heads))
    }


def patch_cells(plain, source, target, cells, count=None):
    cache, _ = plain.record(source, dict.fromkeys(point for point, _ in cells.values()))
    plain.score(target)
    return {
        cell: plain.score(target, {point: writing(cache[point], index)})
        for cell, (point, index) in plain.few(cells.items(), count)
    }


def patch(plain, clean, corrupt, layers):
    return patch_cells(plain, clean, corrupt, cells_of(plain, "head", layers))


def mediate(plain, clean, corrupt, layers):
    """Returns the indirect effects."""
    points = plain.points("head", layers)
    clean_cache, logits = plain.record(clean, points)
    corrupt_cache, _ = plain.record(corrupt, points)
    indirect = {}
    for cell, (point, index) in plain.few(cells_of(plain, "head", layers).items()):
        plain.score(corrupt, {point: writing(clean_cache[point], index)})
        edited = plain.score(clean, {point: writing(corrupt_cache[point], index)})
        indirect[cell] = edited - clean.difference(logits)
    return indirect


def circuit(plain, clean, corrupt, layers=None):
    """The passes of EAP-IG, of a bisection over the number of edges, and of a held-out test."""
    senders = len(plain.layers) * (plain.n_heads + 1)
    bisections = math.ceil(math.log2(1.5 * senders**2))
    held_out = max(1, len(clean) // 4)
    plain.passes(clean[held_out:], forward=2 + bisections, backward=EAP_IG_STEPS)
    plain.passes(corrupt[:held_out], forward=3)


def probability_difference(plain, tokens, mask):
    zeroed = {EMBED: lambda embeddings: embeddings * mask[..., None]}
    seen = mask.clone()
    seen[:, 0] |= plain.hf.config.model_type == "gpt2"  # Its first position is a sink.
    return tokens.difference(plain.logits(tokens, zeroed, attention_mask=seen).float().softmax(-1))


def attribute(plain, clean, corrupt=None, layers=None):
    """Erasure. A batch has the whole prompt, and then copies that each hide one token."""
    drops = {}
    for example in plain.few(range(len(clean))):
        length = int(clean.last[example]) + 1
        masks = 1 - torch.eye(length, dtype=torch.long, device=clean.ids.device)
        for hidden in plain.batches(clean.copies(example, length)):
            batch = torch.cat([torch.ones_like(masks[:1]), masks[hidden]])
            values = probability_difference(plain, clean.copies(example, len(batch)), batch)
            drops[example, tuple(hidden.tolist())] = values[0] - values[1:]
    return drops


@torch.no_grad()
def main(verb, name, dtype, device, path, *layers):
    hf = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    plain = Plain(hf.requires_grad_(False), tokenizer, Clock())
    with open(path, newline="") as file:
        clean, corrupt, answer, foil = zip(*list(csv.reader(file))[1:], strict=True)
    sides = [SimpleNamespace(text=text, answer=answer, foil=foil) for text in (clean, corrupt)]
    tokens = [plain.tokens(side) for side in sides]
    # The first pass is slow for reasons that do not repeat, so nothing is scaled from it.
    # A second one shows what a pass costs, and that much is taken off for each of the two.
    plain.score(tokens[0])
    start = plain.clock.now()
    plain.score(tokens[0])
    plain.clock.skipped -= 2 * (plain.clock.now() - start)
    loops = {loop.__name__: loop for loop in (patch, mediate, circuit, attribute)}
    loops[verb](plain, *tokens, list(map(int, layers)))
    print(plain.clock.skipped)


if __name__ == "__main__":
    main(*sys.argv[1:])
