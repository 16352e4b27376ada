"""What the studies share. Run one as `python -m analyses.NAME [PART ...] [--n N]`."""

import argparse
import inspect
import os
import sys
from pathlib import Path


def data(*parts):
    if "CAUSAL_DATA" not in os.environ:
        sys.exit("Set CAUSAL_DATA to the data sets of docs/reference/reproductions.md.")
    return Path(os.environ["CAUSAL_DATA"], *parts)


def main(about, *parts):
    """Each part returns `{label: figure or table}`."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(by_name)}")
    parser.add_argument("--n", type=int, help="how many examples, where a part samples")
    args = parser.parse_args()
    for name in args.parts or by_name:
        sized = args.n and "n" in inspect.signature(by_name[name]).parameters
        print(f"\n# {name}", flush=True)
        for label, value in by_name[name](**{"n": args.n} if sized else {}).items():
            if hasattr(value, "to_string"):
                value = "\n" + value.to_string(float_format="{:.4g}".format)
            print(
                f"{label}: {value:.4g}" if isinstance(value, float) else f"{label}: {value}",
                flush=True,
            )


def head_names(table):
    return [f"{layer}.{head}" for layer, head in zip(table["layer"], table["head"], strict=True)]
