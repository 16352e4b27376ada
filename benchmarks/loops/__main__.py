"""Times every function that runs the model, beside a hand-written loop and the fastest peer."""

import argparse
import gc
import traceback
import warnings
from itertools import product

import torch
import transformers

from benchmarks.loops.cases import NotApplicable
from benchmarks.loops.command_line import name_of
from benchmarks.loops.inputs import SIZES
from benchmarks.loops.measuring import describe, measure, plain_pass
from benchmarks.loops.selection import selected
from benchmarks.loops.subject import Subject
from benchmarks.loops.table import LEGEND, Table

MODELS = {
    "gpt2": "gpt2:float32",
    "smol": "HuggingFaceTB/SmolLM2-360M-Instruct:bfloat16",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct:bfloat16",
    "pythia": "EleutherAI/pythia-410m:bfloat16",
}


def arguments(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.loops", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help="names, verbs, patterns with *, or 'targets'; default: all")
    add("--list", action="store_true", help="print the names of the cases, and stop")
    add(
        "--models",
        nargs="+",
        default=["gpt2", "smol", "granite"],
        help=f"of {', '.join(MODELS)}, or NAME:DTYPE; default: all but pythia",
    )
    add("--sizes", nargs="+", default=["small"], choices=SIZES, help="4 or 16 pairs")
    add("--lengths", nargs="+", default=["short"], choices=["short", "long"], help="16, 300 tokens")
    add("--seed", type=int, default=0)
    add("--repeats", type=int, default=1)
    add("--precision", default="auto", choices=["auto", "full", "mixed"])
    add("--device", default="cpu")
    add("--no-peers", dest="peers", action="store_false")
    add("--no-first", dest="first", action="store_false", help="warm up one shared wrapper instead")
    add("--no-cli", dest="cli", action="store_false")
    add("--csv", metavar="FILE", help="also write the rows there, as they are measured")
    add("--traceback", action="store_true", help="print it for a case that raises")
    args = parser.parse_args(argv)
    if args.repeats < 1:
        parser.error("--repeats is at least 1.")
    try:
        args.cases = [case for case in selected(args.cases) if args.cli or not case.process]
    except ValueError as error:
        parser.error(str(error))
    return args


def run_model(model, args, table):
    name, _, dtype = MODELS.get(model, model).partition(":")
    subject = Subject.load(name, dtype or "float32", args.device)
    print(f"\n{name} in {name_of(subject.hf.dtype)}, on {args.device}")
    if subject.plain.hf.dtype != subject.hf.dtype:
        print("This CPU has no instructions for that dtype: loops and peers run on a float32 copy.")
    for size, length in product(args.sizes, args.lengths):
        pass_seconds = plain_pass(subject, size, length)
        print(f"A plain pass over {size}, {length} inputs takes {pass_seconds:.3g} s.")
        table.header()
        for case in args.cases:
            if case.short and length != "short":
                continue
            try:
                row = measure(case, subject, size, length, pass_seconds, args)
            except NotApplicable as reason:
                print(f"({case.name} is left out: {reason}.)", flush=True)
                continue
            except Exception as error:
                if args.traceback:
                    traceback.print_exc()
                row = {"notes": f"FAILED with {describe(error)}"}
            labels = {"model": name.rpartition("/")[2], "size": size, "length": length}
            table.add(labels | {"case": case.name} | row)


def main(argv=None):
    args = arguments(argv)
    if args.list:
        for case in args.cases:
            print(case.name + (" (target)" if case.target else ""))
        return
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    table = Table(args.csv)
    print(LEGEND)
    for model in args.models:
        with warnings.catch_warnings(action="ignore"):
            gc.freeze()  # Or each full collection would walk all of torch and transformers.
            run_model(model, args, table)
        gc.unfreeze()
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
    print("\nThe worst ratios first")
    table.worst_first()


if __name__ == "__main__":
    main()
