"""Cases of the command line, beside a script that imports, loads and runs the loop."""

import csv
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.loops.cases import Trial, case

_CAUSAL = ["-c", "import sys; from causal.cli import main; sys.exit(main())"]
_ROOT = Path(__file__).parents[2]


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def _python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=_ROOT)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    return done.stdout


@contextmanager
def _file_of(pairs):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pairs.csv")
        columns = (pairs.clean.text, pairs.corrupt.text, pairs.answer, pairs.foil)
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["clean", "corrupt", "answer", "foil"])
            writer.writerows(zip(*columns, strict=True))
        yield path


def _command(setup, verb):
    """`patch` sweeps every head, and `attribute` explains one prompt."""
    subject = setup.subject
    device = subject.hf.device
    pairs = setup.pairs[:1] if verb == "attribute" else setup.pairs
    layers = subject.plain.layers if verb == "patch" else setup.layers

    def ours():
        model = ["--model", subject.name, "--dtype", name_of(subject.hf.dtype), "--device", device]
        with _file_of(pairs) as path:
            if verb == "attribute":
                options = ["--text", pairs.clean.text[0]]
                options += ["--answer", pairs.answer[0], "--foil", pairs.foil[0]]
            elif verb == "circuit":
                options = ["--pairs", path, "--faithfulness", 0.5, "--refine", 0]
            else:
                options = ["--pairs", path, "--precision", setup.precision, "--layer", *layers]
            _python(*_CAUSAL, verb, *model, *options)

    def loop(plain):
        with _file_of(pairs) as path:
            given = (verb, subject.name, name_of(plain.hf.dtype), device, path, *layers)
            plain.clock.skipped += float(_python("-m", "benchmarks.loops.by_hand", *given))

    return Trial(ours, loop)


for _verb in ("patch", "mediate", "circuit", "attribute"):
    case(f"cli:{_verb}", process=True, passes=_verb == "circuit")(partial(_command, verb=_verb))
