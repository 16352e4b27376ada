"""A compiled step of decoding under edits, beside transformers' compiled step with none.

python -m benchmarks.compiled --model HuggingFaceTB/SmolLM2-135M-Instruct --repeats 5
"""

import statistics
import time
from functools import partial

import torch
from transformers import CompileConfig

from benchmarks.common import load, main, seconds
from causal import Add, Site, Zero

PROMPT_LENGTH = 64
# Both sides then have a static cache of 128 columns.
NEW = {"max_new_tokens": 65, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
# The prompt and our first step run eagerly, and then the compiled step is confirmed.
UNTIMED_TOKENS = 2


class Stopwatch:
    """A streamer for `generate`, which notes when each token reaches the host."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass

    def seconds_per_step(self):
        times = self.times[UNTIMED_TOKENS:]  # The first entry is the prompt's.
        return (times[-1] - times[0]) / (len(times) - 1)


def timed(generate):
    """The seconds for each step and for the whole call, and the tokens."""
    stopwatch = Stopwatch()
    whole, tokens = seconds(partial(generate, streamer=stopwatch), 1)
    return stopwatch.seconds_per_step(), whole, tokens


def step(args):
    """A step includes the choice of its token and, for us, filling the edits' buffers."""
    model = load(args)
    hf = model.hf
    torch.manual_seed(0)
    vector = torch.randn(hf.config.hidden_size)
    middle = model.n_layers // 2
    edits = {
        "add a vector": Add(Site("resid_post", middle), vector),
        "erase a direction in all layers": Zero(Site("resid_post", directions=vector)),
    }
    config = CompileConfig()
    config._compile_all_devices = True  # Otherwise transformers does not compile on a CPU.
    ids = torch.randint(100, 10_000, (1, PROMPT_LENGTH), device=hf.device)
    unedited = partial(hf.generate, ids, attention_mask=torch.ones_like(ids), **NEW)
    calls = {
        ("none", "transformers, compiled"): partial(
            unedited, cache_implementation="static", compile_config=config
        ),
        ("none", "transformers, eager"): unedited,
    }
    for name, edit in edits.items():
        edited = partial(model.generate, ids.tolist(), edit, **NEW)
        calls[name, "causal, compiled"] = partial(edited, compile=True)
        calls[name, "causal, eager"] = edited

    first = {key: timed(call) for key, call in calls.items()}
    # Taking turns shares out a machine's slow spells.
    rounds = [{key: timed(call) for key, call in calls.items()} for _ in range(args.repeats)]
    medians = {
        key: [statistics.median(times[key][column] for times in rounds) for column in (0, 1)]
        for key in calls
    }
    peer_step, _ = medians["none", "transformers, compiled"]
    for (edit, by), (per_step, whole) in medians.items():
        eager = first[edit, by.replace("compiled", "eager")][2]
        yield {
            "edit": edit,
            "by": by,
            "step (ms)": 1000 * per_step,
            "over the peer's": per_step / peer_step,
            "call (s)": whole,
            "first call (s)": first[edit, by][1],
            "tokens as eager": str(first[edit, by][2]) == str(eager),
        }


if __name__ == "__main__":
    main(__doc__, step)
