"""A head sweep on two tensor-parallel ranks of one core each: python -m benchmarks.sharded.sweeps

The model has random weights, and SmolLM2-1.7B's proportions in six layers. The peer is a loop of
hooks on the same sharded model, which batches the prompts and unembeds only their last tokens. It
is timed on every fourth head, as each takes it equally long.
"""

import os
import statistics
import tempfile
from functools import partial

import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import causal
from benchmarks.common import SMOL, logit_diff_of, main, seconds
from benchmarks.sharded.counting import collectives

N_RANKS = 2
N_PAIRS = 8
HEADS_PER_TIMED = 4
CONFIG = transformers.LlamaConfig(
    vocab_size=49152,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=6,
    num_attention_heads=32,
    tie_word_embeddings=True,
)


@torch.no_grad()
def hook_loop(model, pairs):
    """Returns the mean logit difference `[layer, timed head]` with each head patched."""
    metric = logit_diff_of(model, pairs)
    tokenize = partial(model.tokenizer, padding=True, padding_side="left", return_tensors="pt")
    clean, corrupt = (tokenize(list(side.text)) for side in (pairs.clean, pairs.corrupt))
    projections = [layer.self_attn.o_proj for layer in model.hf.model.layers]
    cache = {}

    def last_logits(inputs):
        stream = model.hf.model(**inputs, use_cache=False).last_hidden_state
        return model.hf.lm_head(stream[:, -1].contiguous()).float()

    def keep(module, args):
        cache[module] = args[0]

    def patch(head, module, args):
        rank, local_head = divmod(head, CONFIG.num_attention_heads // N_RANKS)
        if rank == dist.get_rank():
            units = slice(local_head * CONFIG.head_dim, (local_head + 1) * CONFIG.head_dim)
            args[0][..., units] = cache[module][..., units]

    handles = [module.register_forward_pre_hook(keep) for module in projections]
    last_logits(clean)
    for handle in handles:
        handle.remove()
    values = []
    for module in projections:
        for head in range(0, CONFIG.num_attention_heads, HEADS_PER_TIMED):
            with module.register_forward_pre_hook(partial(patch, head)):
                values.append(metric(last_logits(corrupt)))
    return torch.stack(values).view(len(projections), -1).numpy()


def _bytes_held(hf):
    return sum(getattr(weight, "_local_tensor", weight).nbytes for weight in hf.parameters())


def _compare(args, folder):
    config = DistributedConfig(tp_size=N_RANKS)
    options = {"distributed_config": config, "dtype": args.dtype}
    held_by_transformers = _bytes_held(
        transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    )
    model = causal.load(folder, tokenizer=SMOL, **options)
    model.tokenizer.pad_token = model.tokenizer.eos_token
    sweep = partial(causal.patch, model, site="head", precision=args.precision, progress=False)
    ours, loops = [], []
    for seed in range(args.repeats + 1):
        pairs = causal.tasks.ioi(N_PAIRS, seed, corruption="swap")
        time, effects = seconds(partial(sweep, pairs), 1)
        ours.append(time)
        if seed:  # The first call pays for the self-checks.
            time, expected = seconds(partial(hook_loop, model, pairs), 1)
            loops.append(time * HEADS_PER_TIMED)
    edited = effects.edited.mean("example").values[:, ::HEADS_PER_TIMED]
    n_collectives, n_in_passes = collectives(model, partial(sweep, pairs))
    whole = sum(weight.nbytes for weight in model.hf.parameters())
    return {
        "weights held": _bytes_held(model.hf) / whole,
        "by transformers": held_by_transformers / whole,
        "collectives": n_collectives,
        "of plain passes": n_in_passes,
        "sweep s": statistics.median(ours[1:]),
        "loop s": statistics.median(loops),
        "speed-up": statistics.median(loops) / statistics.median(ours[1:]),
        "first call's": statistics.median(loops) / ours[0],
        "largest difference": float(abs(edited - expected).max()),
    }


def _rank(rank, args, folder, rows):
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=N_RANKS)
    row = _compare(args, folder)
    if rank == 0:
        rows.put(row)
    dist.barrier()


def head_sweep(args):
    rows = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=args.dtype).save_pretrained(
            folder
        )
        torch.multiprocessing.spawn(_rank, (args, folder, rows), N_RANKS)
    yield rows.get()


if __name__ == "__main__":
    main(__doc__, head_sweep)
