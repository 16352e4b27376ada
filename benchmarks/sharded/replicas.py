"""Two replicas on one core each, beside one process: python -m benchmarks.sharded.replicas

The first rank also is the one process, and the second rests meanwhile. Each call has new prompts.
"""

import os
import statistics
import tempfile
from functools import partial

import torch
import torch.distributed as dist
import transformers

import causal
from benchmarks.common import load, main, seconds

N_REPLICAS = 2
# Replicas share out the examples of the first, and the heads of the second.
PAIRS = (32, 3)


def _compare(alone, replica, n_pairs, args):
    """Returns a row of the table, which is whole only on the first rank."""
    sweep = partial(causal.patch, site="head", precision=args.precision, progress=False)
    times_alone, times_together, difference = [], [], 0.0
    for seed in range(args.repeats + 1):
        pairs = causal.tasks.ioi(n_pairs, seed, corruption="swap")
        dist.barrier()
        time, together = seconds(partial(sweep, replica, pairs), 1)
        times_together.append(time)
        if dist.get_rank() == 0:
            time, expected = seconds(partial(sweep, alone, pairs), 1)
            times_alone.append(time)
            difference = max(difference, float(abs(together.effect - expected.effect).max()))
    if dist.get_rank() > 0:
        return None
    # The first call pays for the self-checks.
    one, two = (statistics.median(times[1:]) for times in (times_alone, times_together))
    return {
        "pairs": n_pairs,
        "one process s": one,
        "two replicas s": two,
        "speed-up": one / two,
        "first call's speed-up": times_alone[0] / times_together[0],
        "largest difference": difference,
    }


def _rank(rank, args, folder, rows):
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=N_REPLICAS)
    alone = load(args)
    replica = causal.load(load(args), distributed_config={})
    for n_pairs in PAIRS:
        if row := _compare(alone, replica, n_pairs, args):
            rows.put(row)
    dist.barrier()


def head_sweep(args):
    rows = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (args, folder, rows), N_REPLICAS)
    while not rows.empty():
        yield rows.get()


if __name__ == "__main__":
    main(__doc__, head_sweep)
