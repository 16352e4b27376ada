"""Times one case: a first call, and then new prompts, the same prompts, the loop and the peers.

The calls of one repeat take turns, which shares out a machine's slow spells. Times are medians.
"""

import gc
import statistics
import zlib
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from benchmarks.common import seconds
from benchmarks.loops.cases import Setup
from benchmarks.loops.plain import EMBED


def plain_pass(subject, size, length):
    """The seconds of one batched pass over the prompts. It also warms the loop's model up."""
    plain = subject.plain
    tokens = plain.tokens(Setup(subject, subject.model, size, length).prompts)
    plain.gradients(tokens[:1], [EMBED])
    with torch.no_grad():
        subject.eager.score(tokens[:1])
        return seconds(lambda: plain.score(tokens), 3)[0]


@torch.no_grad()
def time_loop(loop, model, clock):
    """The seconds with those of the skipped steps, whether any were skipped, and the result."""
    clock.skipped = 0.0
    time, result = seconds(lambda: loop(model), 1)
    return time + clock.skipped, clock.skipped != 0, result


def _array(values):
    if torch.is_tensor(values):
        values = values.detach().float().cpu()
    return np.asarray(values, dtype=float)


def largest_difference(ours, theirs):
    """On the cells that the loop ran."""
    ours = _array(ours)
    cells = theirs if isinstance(theirs, dict) else {...: theirs}
    return np.max([abs(ours[index] - _array(values)).max() for index, values in cells.items()])


def describe(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _time_peers(trial, subject, notes):
    times = {}
    for name, loop in trial.peers.items():
        try:
            peer = subject.peer(name)
            if peer is None:
                continue
            if name not in subject.warmed_peers:
                subject.warmed_peers.add(name)
                time_loop(loop, peer, subject.clock)
            times[name] = time_loop(loop, peer, subject.clock)[0]
        except Exception as error:
            notes[f"{name} raised {describe(error)}"] = None
    return times


def measure(case, subject, size, length, pass_seconds, args):
    """One row of the table."""
    model = subject.wrapped() if args.first else subject.model
    base = Setup(subject, model, size, length, precision=args.precision)
    times = defaultdict(list)
    peer_times = defaultdict(list)
    differences = []
    notes = {}

    def setup_for(call):
        return replace(base, seed=zlib.crc32(f"{args.seed} {case.name} {size} {call}".encode()))

    gc.collect()
    if not case.process:
        first, _ = seconds(case.build(setup_for("first")).ours, 1)
    for repeat in range(args.repeats):
        setup = setup_for(repeat)
        trial = case.build(setup)
        time, setup.result = seconds(trial.ours, 1)
        times["new"].append(time)
        if not case.process:
            times["repeated"].append(seconds(case.build(replace(setup, repeated=True)).ours, 1)[0])
        time, scaled, expected = time_loop(trial.loop, subject.plain, subject.clock)
        times["loop"].append(time)
        if trial.values:
            if subject.float32 is not subject.plain:
                expected = time_loop(trial.loop, subject.float32, subject.clock)[2]
            differences.append(largest_difference(trial.values(setup.result), expected))
        if args.peers:
            for name, time in _time_peers(trial, subject, notes).items():
                peer_times[name].append(time)

    new = statistics.median(times["new"])
    loop = statistics.median(times["loop"])
    row = {"new/loop": new / loop, "new s": new, "loop s": loop}
    if not case.process:
        row["repeated s"] = statistics.median(times["repeated"])
        row["repeated/loop"] = row["repeated s"] / loop
        if args.first:
            row |= {"first s": first, "first excess": (first - new) / pass_seconds}
    if peer_times:
        time, name = min((statistics.median(found), name) for name, found in peer_times.items())
        row |= {"peer": name, "peer s": time, "new/peer": new / time}
    if differences:
        row["difference"] = np.max(differences)
    marks = [mark for mark, holds in (("scaled", scaled), ("passes", case.passes)) if holds]
    return row | {"notes": "; ".join([*marks, *notes])}
