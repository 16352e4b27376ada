"""The command line: each verb reads its inputs, calls the library once and prints the result."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import causal
from causal.errors import CausalError


def _patch(model: Any, pairs: Any, args: argparse.Namespace) -> Any:
    return causal.patch(model, pairs, _site(args), mode=args.mode, **_sweep_options(args))


def _site(args: argparse.Namespace) -> Any:
    return causal.Site(args.site, args.layer, stack=args.stack)


def _sweep_options(args: argparse.Namespace) -> dict[str, Any]:
    names = ("by", "metric", "engine", "checkpoint", "memory")
    return {name: getattr(args, name) for name in names}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "causal", description="Causal interventions on language models."
    )
    verbs = parser.add_subparsers(required=True, metavar="VERB")

    def verb(name: str, run: Any, about: str) -> argparse.ArgumentParser:
        own = verbs.add_parser(name, help=about, description=about)
        own.set_defaults(run=run)
        own.add_argument("--model", required=True, help="a hub name or a folder")
        own.add_argument("--device", help="default: the best one present")
        own.add_argument("--dtype", help="default: float32 on a CPU")
        own.add_argument("--metric", help="default: logit_diff where there is a foil")
        own.add_argument("--memory", help="a budget such as 2GB")
        own.add_argument("--top", type=int, default=10, help="rows to print (default: 10)")
        own.add_argument("--plot", metavar="FILE", help="write the picture (.png, .svg, .pdf)")
        own.add_argument("--save", metavar="FILE", help="write the result")
        return own

    def with_pairs(own: argparse.ArgumentParser) -> argparse.ArgumentParser:
        data = own.add_mutually_exclusive_group(required=True)
        data.add_argument("--task", choices=["ioi"], help="a built-in task")
        data.add_argument("--pairs", metavar="FILE", help="CSV, TSV, JSON Lines or xlsx")
        own.add_argument("--n", type=int, default=8, help="pairs of the task (default: 8)")
        own.add_argument("--seed", type=int, default=0, help="of the task (default: 0)")
        own.add_argument("--encoding", help="of the file (default: UTF-8)")
        own.add_argument("--sheet", help="of the workbook")
        own.add_argument(
            "--checkpoint", metavar="FOLDER", help="keep work there, and resume from it"
        )
        return own

    def with_sweep(own: argparse.ArgumentParser) -> argparse.ArgumentParser:
        own.add_argument("--site", default="head", help="a kind of site (default: head)")
        own.add_argument("--layer", type=int, nargs="+", help="default: all")
        own.add_argument("--stack", help="encoder, decoder or cross")
        own.add_argument("--by", nargs="*", metavar="AXIS", help="the axes to sweep")
        own.add_argument("--engine", default="auto", choices=["auto", "fast", "plain"])
        return with_pairs(own)

    patch = with_sweep(verb("patch", _patch, "activation patching"))
    patch.add_argument("--mode", default="denoise", choices=["denoise", "noise"])
    return parser


def _inputs(args: argparse.Namespace) -> Any:
    if args.task:
        return causal.tasks.ioi(args.n, args.seed)
    given = {name: getattr(args, name) for name in ("encoding", "sheet") if getattr(args, name)}
    return causal.Pairs.read(args.pairs, **given)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        inputs = _inputs(args)
        model = causal.load(args.model, device=args.device, dtype=args.dtype)
        result = args.run(model, inputs, args)
        print(result._title())
        print(result.top(args.top).to_string(index=False, float_format="{:.4f}".format))
        for path, write in ((args.save, result.save), (args.plot, result.plot)):
            if path:
                write(path)
                print(f"Wrote {path}")
    except CausalError as error:
        print(f"causal: {error}", file=sys.stderr)
        return 2
    return 0
