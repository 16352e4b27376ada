"""Recording, losses per token and heads' shares: python -m benchmarks.everyday"""

import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import torch
import transformers

import causal
from benchmarks.common import bridge_for, in_turns, load, main
from causal import Site

# A hook of TransformerLens for each tensor that `record="all"` keeps of GPT-2.
SAME_TENSORS = (
    "hook_embed hook_resid_pre ln1.hook_out attn.hook_q attn.hook_k attn.hook_v "
    "attn.hook_attn_scores attn.hook_pattern attn.hook_z attn.hook_result hook_attn_out "
    "hook_resid_mid ln2.hook_out mlp.hook_pre mlp.hook_post hook_mlp_out hook_resid_post"
).split()


def texts(model, examples=8, length=64):
    ids = np.random.default_rng(0).integers(1000, 20_000, (examples, length))
    return ids.tolist(), torch.tensor(ids, device=model.hf.device)


@torch.no_grad()
def record_all(args):
    model, bridge = load(args), bridge_for(args)
    bridge.set_use_attn_result(True)
    names = [f"blocks.{i}.{name}" for i in range(model.n_layers) for name in SAME_TENSORS[1:]]
    for shape in ((8, 64), (1, 16)):
        prompts, ids = texts(model, *shape)
        calls = [
            partial(model.run, prompts, record="all", logits="all"),
            partial(model.run, prompts, record="all"),
            partial(bridge.run_with_cache, ids, names_filter=[SAME_TENSORS[0], *names]),
        ]
        (time, run), (brief, _), (lens, (_, cache)) = in_turns(calls, 3 * args.repeats)
        shares = run[Site("head_out", 5)] - cache["blocks.5.attn.hook_result"]
        yield {
            "tokens": "{} x {}".format(*shape),
            "causal s": time,
            "TransformerLens s": lens,
            "ratio": lens / time,
            "ratio, logits at the readout": lens / brief,
            "largest difference": float(shares.abs().max()),
        }


@torch.no_grad()
def loss_sweep(args):
    """A quarter of each layer's heads. The peer makes a whole pass for each, so one is timed."""
    model, bridge = load(args), bridge_for(args)
    prompts, ids = texts(model)
    site, layer = Site("head", head=range(0, model.n_heads, 4)), model.n_layers // 2
    options = {"metric": "loss", "per_token": True, "precision": args.precision, "progress": False}

    def zero(value, hook):
        return value.index_fill(2, ids.new_zeros(1), 0)

    def cells():
        hooks = [(f"blocks.{layer}.attn.hook_z", zero)]
        run = partial(bridge.run_with_hooks, return_type="loss", loss_per_token=True)
        return [run(ids, fwd_hooks=hooks) for _ in range(3)][-1]

    causal.ablate(model, prompts, site.replace(layer=-1), **options)
    ours = partial(causal.ablate, model, prompts, site, **options)
    (time, result), (three, theirs) = in_turns([ours, cells], args.repeats)
    lens = three / 3 * result.edited[..., 0, 0].size
    yield {
        "causal s": time,
        "TransformerLens s": lens,
        "ratio": lens / time,
        "largest difference": abs(result.edited[layer, 0, :, 1:] - theirs.cpu().numpy())
        .max()
        .item(),
    }


@torch.no_grad()
def head_out(args):
    model, pairs = load(args), causal.tasks.ioi(8)
    options = {"precision": args.precision, "progress": False}
    calls = [partial(causal.patch, model, pairs, kind, **options) for kind in ("head", "head_out")]
    in_turns(calls, 1)
    (heads, one), (shares, other) = in_turns(calls, args.repeats)
    difference = abs(one.edited - other.edited).max().item()
    yield {"head s": heads, "head_out s": shares, "ratio": shares / heads, "difference": difference}


def graph_memory(args):
    """Python's and numpy's peak for 500 tokens on three small layers."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=3, n_head=4, n_embd=32)
    model = causal.load(transformers.GPT2LMHeadModel(config))
    ((ids,), _) = texts(model, 1, 500)
    causal.attention_graph(model, ids[:5])
    for threshold in (None, 0.04, 0.001):
        tracemalloc.start()
        graph = causal.attention_graph(model, ids, threshold=threshold)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield {"threshold": threshold, "edges": graph.number_of_edges(), "MB": peak / 1e6}


def start(args):
    """In new processes, with warm file caches."""
    code = "import time; a = time.time(); import torch; b = time.time(); import causal; "
    command = [sys.executable, "-c", code + "print(b - a, time.time() - b)"]
    times = [subprocess.check_output(command).split() for _ in range(3 * args.repeats)]
    alone, beyond = np.median(np.array(times, dtype=float), 0)
    yield {"import torch s": alone, "then import causal s": beyond}


if __name__ == "__main__":
    main(__doc__, record_all, loss_sweep, head_out, graph_memory, start)
