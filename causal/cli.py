"""The command line: each *verb*, or subcommand, calls the library once and prints the result.

A verb's parser stores two functions among its arguments: `read` makes the prompts, and `run` calls
the library. `main` loads the model between the two, so that a bad file is refused before a slow
load. `check` has no prompts and no result to save, so it takes a path of its own.

A *pair* is a clean and a corrupted prompt, and a *foil* is the answer's rival. A *site* names
activations of the model. Under `torchrun`, every process, or *rank*, runs the command, and the
first one prints and writes.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, TypeAlias

import causal
from causal import tasks
from causal.checking import check_model, refuse_ranks
from causal.results.base import Result
from causal.support.errors import CausalError

# argparse has no public name for what `add_subparsers` returns.
_Verbs: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
_Output: TypeAlias = Result | causal.Circuit
_TASKS: dict[str, Callable[[int, int], causal.Pairs]] = {
    task.__name__: task
    for task in (tasks.ioi, tasks.gender_bias, tasks.agreement, tasks.greater_than)
}
_SWEEP_OPTIONS = ("by", "metric", "engine", "precision", "checkpoint", "memory")
_SIZES = {"tp_size": "tensor parallelism", "ep_size": "expert parallelism", "fsdp_size": "FSDP2"}
_EXIT_OK = 0
_EXIT_CHECK_FAILED = 1
_EXIT_REFUSED = 2
# A rank that fails leaves the first rank so long to report the same error and end the job.
_SECONDS_FOR_FIRST_RANK = 20


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    args = _parse(argv)
    try:
        if args.run is _check:
            return _check(args)
        prompts = args.read(args)
        model = _load_model(args)
        if getattr(args, "task", None) == "greater_than" and args.metric is None:
            # This task is scored over all two-digit years, whose tokens depend on the model.
            args.metric = tasks.greater_than_metric(model)
        result = args.run(model, prompts, args)
        if _is_first_rank():
            _print_result(result, args.top)
            _write_files(result, args)
    except CausalError as error:
        _report(f"causal: {error}")
        return _EXIT_REFUSED
    return _EXIT_OK


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Reads the arguments. Only the first rank prints the help, or what is wrong with them."""
    if _is_first_rank():
        return _parser().parse_args(argv)
    printed = io.StringIO()
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            return _parser().parse_args(argv)
    except SystemExit as ending:
        if ending.code:
            _report(printed.getvalue())
        raise


def _has_other_ranks() -> bool:
    """Returns whether `torchrun` started this process along with others."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def _is_first_rank() -> bool:
    return not _has_other_ranks() or int(os.environ["RANK"]) == 0


def _report(message: str) -> None:
    """Prints an error, once for all the ranks of a machine that have it."""
    if _has_other_ranks() and int(os.environ["LOCAL_RANK"]) > 0:
        # torchrun stops this rank as soon as the first one exits. So it gets past this line only
        # with an error of its own.
        time.sleep(_SECONDS_FOR_FIRST_RANK)
    print(message, file=sys.stderr)


def _load_model(args: argparse.Namespace) -> causal.Model:
    """Loads the model, split as the sizes say. Spare ranks become replicas."""
    sizes = _options_if_set(args, *_SIZES)
    if sizes.keys() == {"ep_size"}:
        # transformers splits experts only between ranks that split the other layers too.
        sizes["tp_size"] = sizes["ep_size"]
    config = sizes if sizes or _has_other_ranks() else None
    if not _is_first_rank():
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
    return causal.load(args.model, device=args.device, dtype=args.dtype, distributed_config=config)


def _print_result(result: _Output, n_rows: int) -> None:
    """Prints the result's title and its top rows, or its first rows if it has no ranking."""
    print(result._title())
    # A circuit's `top` is a smaller circuit, and not a table.
    if hasattr(result, "top") and not isinstance(result, causal.Circuit):
        table = result.top(n_rows)
    else:
        table = result.to_frame()[:n_rows]
    print(table.to_string(index=False, float_format="{:.4f}".format))


def _write_files(result: _Output, args: argparse.Namespace) -> None:
    """Saves and plots the result, where `--save` and `--plot` ask for it."""
    if args.save:
        result.save(args.save)
        print(f"Wrote {args.save}")
    if args.plot:
        result.plot(args.plot)
        print(f"Wrote {args.plot}")


def _options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Returns the named arguments, as keyword arguments for the library."""
    return {name: getattr(args, name) for name in names}


def _options_if_set(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Returns those of the named arguments that the user set, so the rest keep their defaults."""
    return {name: value for name, value in _options(args, *names).items() if value is not None}


def _read_pairs(args: argparse.Namespace) -> causal.Pairs:
    """Returns the pairs of `--task`, or those in the file `--pairs`."""
    if not args.task:
        return causal.Pairs.read(args.pairs, **_file_options(args))
    pairs = _TASKS[args.task](args.n, args.seed)
    # A task takes no `chat=`, so its pairs are built again with that option.
    return causal.Pairs(pairs.clean, pairs.corrupt, chat=args.chat) if args.chat else pairs


def _read_prompts(args: argparse.Namespace) -> causal.Prompts:
    """Returns the one prompt of `--text`, or those in the file `--prompts`."""
    if args.text is not None:
        return causal.Prompts(args.text, args.answer, args.foil, **_options_if_set(args, "chat"))
    answers = _options_if_set(args, "answer", "foil")
    return causal.Prompts.read(args.prompts, **_file_options(args), **answers)


def _file_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the options for `Pairs.read` and `Prompts.read`.

    `--columns` has items `ROLE=NAME`, each of which names the file's column for a field of the
    prompts, such as `text`. A role with no name is left unread.
    """
    columns = {}
    for assignment in args.columns or ():
        role, _, name = assignment.partition("=")
        columns[role] = name or None
    return {"columns": columns} | _options_if_set(args, "encoding", "sheet", "numbers", "chat")


def _site(args: argparse.Namespace) -> causal.Site:
    return causal.Site(args.site, args.layer, stack=args.stack)


def _patch(model: causal.Model, pairs: causal.Pairs, args: argparse.Namespace) -> _Output:
    return causal.patch(model, pairs, _site(args), **_options(args, "mode", *_SWEEP_OPTIONS))


def _mediate(model: causal.Model, pairs: causal.Pairs, args: argparse.Namespace) -> _Output:
    return causal.mediate(model, pairs, _site(args), **_options(args, "scale", *_SWEEP_OPTIONS))


def _circuit(model: causal.Model, pairs: causal.Pairs, args: argparse.Namespace) -> _Output:
    """Finds a circuit, and writes its explorer if `--html` asks for it."""
    options = _options(args, "seed", "method", "refine", "metric", "checkpoint", "memory")
    circuit = causal.find_circuit(model, pairs, args.faithfulness, **options)
    if args.html:
        explorer = circuit.explore(model, pairs)  # This runs the model, so every rank takes part.
        if _is_first_rank():
            explorer.save(args.html)
            print(f"Wrote {args.html}")
    return circuit


def _attribute(model: causal.Model, prompts: causal.Prompts, args: argparse.Namespace) -> _Output:
    options = _options(args, "contrast", "words", "metric", "memory")
    return causal.attribute(model, prompts, args.method, **options)


def _check(args: argparse.Namespace) -> int:
    """Prints the model's check, and returns the exit status."""
    if _has_other_ranks():
        refuse_ranks()
    report = check_model(causal.load(args.model, device=args.device, dtype=args.dtype))
    print(report)
    return _EXIT_OK if report.passed else _EXIT_CHECK_FAILED


def _parser() -> argparse.ArgumentParser:
    """Returns the parser of the whole command line."""
    parser = argparse.ArgumentParser(
        "causal", description="Causal interventions on language models."
    )
    verbs = parser.add_subparsers(required=True, metavar="VERB")

    patch = _add_verb(verbs, "patch", _patch, "activation patching")
    _add_sweep_flags(patch)
    patch.add_argument("--mode", default="denoise", choices=["denoise", "noise"])

    mediate = _add_verb(verbs, "mediate", _mediate, "total, direct and indirect effects")
    _add_sweep_flags(mediate)
    mediate.add_argument("--scale", default="difference", choices=["difference", "relative"])

    _add_circuit_flags(_add_verb(verbs, "circuit", _circuit, "find a circuit of edges"))
    _add_attribution_flags(_add_verb(verbs, "attribute", _attribute, "score each input token"))

    summary = "test and time the library on a model, beside plain hooks"
    check = verbs.add_parser("check", help=summary, description=summary)
    check.set_defaults(run=_check)
    check.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    _add_loading_flags(check)
    return parser


def _add_verb(
    verbs: _Verbs, name: str, run: Callable[..., _Output], summary: str
) -> argparse.ArgumentParser:
    """Adds a verb that has a result, with the flags that all of those share. Returns its parser."""
    parser = verbs.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    parser.add_argument("--model", required=True, help="a hub name or a folder")
    _add_loading_flags(parser)
    for size, way in _SIZES.items():
        flag = "--" + size.replace("_", "-")
        parser.add_argument(flag, type=int, metavar="N", help=f"under torchrun: ranks for {way}")
    parser.add_argument("--metric", help="default: logit_diff where there is a foil")
    parser.add_argument("--memory", help="a budget such as 2GB")
    parser.add_argument("--top", type=int, default=10, help="rows to print (default: 10)")
    parser.add_argument("--plot", metavar="FILE", help="write the picture (.png, .svg, .pdf)")
    parser.add_argument("--save", metavar="FILE", help="write the result, or a .csv of it")
    return parser


def _add_loading_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="cpu, cuda, mps or a GPU's number; default: the best one present"
    )
    parser.add_argument("--dtype", help="default: float32 on a CPU")


def _add_file_flags(
    parser: argparse.ArgumentParser, file_flag: str
) -> argparse._MutuallyExclusiveGroup:
    """Adds the flag that names a file of prompts, and the flags that say how to read it.

    Returns the group of sources, of which the user gives exactly one. The caller adds the other.
    """
    parser.add_argument("--encoding", help="of the file (default: UTF-8)")
    parser.add_argument("--sheet", help="of the workbook")
    parser.add_argument(
        "--columns",
        nargs="+",
        metavar="ROLE=NAME",
        help="your column for a role, such as text=sentence; system= leaves that one unread",
    )
    parser.add_argument(
        "--numbers", choices=["ids", "text"], help="read whole numbers as token ids or as text"
    )
    parser.add_argument(
        "--chat",
        nargs="?",
        const=True,
        type=json.loads,
        metavar="JSON",
        help='use the chat template, with any options such as {"date": "2025-03-01"}',
    )
    sources = parser.add_mutually_exclusive_group(required=True)
    sources.add_argument(file_flag, metavar="FILE", help="CSV, TSV, JSON or xlsx")
    return sources


def _add_pairs_flags(parser: argparse.ArgumentParser, default_n: int) -> None:
    """Adds the flags of a verb that takes pairs, from a file or from a built-in task."""
    sources = _add_file_flags(parser, "--pairs")
    sources.add_argument("--task", choices=_TASKS, help="a built-in task")
    parser.add_argument(
        "--n", type=int, default=default_n, help=f"pairs of the task (default: {default_n})"
    )
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--checkpoint", metavar="FOLDER", help="keep work there, and resume")
    parser.set_defaults(read=_read_pairs)


def _add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `patch` and `mediate` share."""
    parser.add_argument("--site", default="head", help="a kind of site (default: head)")
    parser.add_argument("--layer", type=int, nargs="+", help="default: all")
    parser.add_argument("--stack", help="encoder, decoder or cross")
    parser.add_argument("--by", nargs="*", metavar="AXIS", help="the axes to sweep")
    parser.add_argument("--engine", default="auto", choices=["auto", "fast", "plain"])
    parser.add_argument("--precision", default="auto", choices=["auto", "full", "mixed"])
    _add_pairs_flags(parser, default_n=8)


def _add_circuit_flags(parser: argparse.ArgumentParser) -> None:
    _add_pairs_flags(parser, default_n=64)
    parser.add_argument(
        "--method", default="eap-ig", help="eap-ig, eap, exact, learned, acdc or mask"
    )
    parser.add_argument("--faithfulness", type=float, default=0.9, help="default: 0.9")
    parser.add_argument(
        "--refine", type=int, default=100, help="runs of exact search; default: 100"
    )
    parser.add_argument("--html", metavar="FILE", help="write the interactive explorer")


def _add_attribution_flags(parser: argparse.ArgumentParser) -> None:
    sources = _add_file_flags(parser, "--prompts")
    sources.add_argument("--text", help="one prompt")
    parser.add_argument("--answer", help="with its leading space (default: the prediction)")
    parser.add_argument("--foil", help="the answer's rival")
    parser.add_argument("--contrast", action="store_true", help="take the likeliest foil")
    parser.add_argument("--method", default="erasure", help="default: erasure")
    parser.add_argument("--words", action="store_true", help="merge sub-tokens into words")
    parser.set_defaults(read=_read_prompts)


if __name__ == "__main__":
    sys.exit(main())
