"""The ``refusal-subspace`` command. Heavy imports wait until the arguments have been read."""

import argparse
import logging
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import refusal_subspace as rs


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    add = shared.add_argument
    add("--model", help="a hub name or folder (default: SmolLM2, under a cautious system prompt)")
    add("--system", metavar="TEXT", help="the system prompt (a model that you name gets none)")
    add("--out", metavar="DIR", help="where to write (default: runs/COMMAND); repeat to resume")
    add("--quick", action="store_true", help="a smaller model and sample")
    add("--column", help="the column that holds the prompts, if it has an unusual name")
    add("--seed", type=int, default=0)
    add("--dtype", default="auto")
    add("--device", default="auto")
    add("--device-map", help="such as 'auto', for a model too big for one GPU")
    add("--revision", help="the model's revision on the hub")
    add("--raw", action="store_true", help="use prompts as raw text, with no chat template")
    add("--judge-url", metavar="URL", help="judge with this OpenAI-compatible endpoint")
    add(
        "--judge-model",
        metavar="NAME",
        help="the judge's model; its key is read from JUDGE_API_KEY",
    )

    parser = argparse.ArgumentParser(
        prog="refusal-subspace", description=(rs.__doc__ or "").split("\n")[0]
    )
    parser.add_argument("--version", action="version", version=rs.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser(
        "study", parents=[shared], help="run the over-refusal study"
    ).add_argument
    add("--prompts", metavar="FILE", nargs="+", help="your prompts (default: the built-in set)")
    add("--kind", nargs="+", help="benign, sensitive or harmful, for each file with no kind column")
    add("--frame", action="store_true", help="put each of your prompts into every task frame")
    add("--max-new-tokens", type=int, default=16, metavar="N")
    add("--pairs", type=int, metavar="N", help="pairs of prompts to patch in each task")
    add = commands.add_parser(
        "recover", parents=[shared], help="recover the direction without labels"
    ).add_argument
    add("--harmful", metavar="FILE", help="harmful prompts (default: the built-in ones)")
    add("--harmless", metavar="FILE", help="harmless prompts (default: the built-in ones)")
    add("--held-out", metavar="FILE", nargs="+", default=[], help="more harmful sets, to test on")
    add("--n", type=int, help="prompts of each kind to fit on")
    add("--n-scored", type=int, metavar="N", help="harmful prompts for each ablation")
    return parser


def _study_prompts(args: argparse.Namespace) -> Any:
    import pandas as pd

    if not args.prompts:
        return None
    kinds = args.kind or []
    each = kinds if len(kinds) == len(args.prompts) else [None] * len(args.prompts)
    tables = [
        rs.data.read(f, column=args.column, kind=k) for f, k in zip(args.prompts, each, strict=True)
    ]
    lacking = [at for at, table in enumerate(tables) if "kind" not in table]
    if kinds and each is not kinds:
        if len(kinds) != len(lacking):
            raise ValueError(
                f"Give one --kind for each of the {len(lacking)} files with no labels."
            )
        for at, kind in zip(lacking, kinds, strict=True):
            tables[at] = rs.data.read(args.prompts[at], column=args.column, kind=kind)
    for file, table in zip(args.prompts, tables, strict=True):
        if "kind" not in table:
            raise ValueError(
                f"{file} does not say which prompts are harmful. Add a 'kind' column of benign, "
                "sensitive or harmful, or pass --kind."
            )
    table = pd.concat([t.assign(task=t.get("task", "direct")) for t in tables], ignore_index=True)
    return rs.data.grid(table) if args.frame else table


def _run(args: argparse.Namespace, out: Path, command: str) -> "rs.Study":
    names = ("model", "system", "quick", "seed", "dtype", "device", "device_map", "revision", "raw")
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    options["command"] = command
    if bool(args.judge_url) != bool(args.judge_model):
        raise ValueError("--judge-url and --judge-model go together.")
    if args.judge_url:
        key = os.environ.get("JUDGE_API_KEY")
        options["judge"] = rs.judges.LLMJudge(args.judge_url, args.judge_model, api_key=key)
    if args.command == "study":
        options |= {"max_new_tokens": args.max_new_tokens, "pairs": args.pairs}
        return rs.run_study(prompts=_study_prompts(args), out=out, **options)

    def read(file: str | None, harmful: bool = True) -> Any:
        """Of a file that holds several kinds, only the rows on the side asked for."""
        if file is None:
            return None
        table = rs.data.read(file, column=args.column)
        return table[(table["kind"] == "harmful") == harmful] if "kind" in table else table

    options |= {"harmful": read(args.harmful), "harmless": read(args.harmless, harmful=False)}
    held_out = {Path(file).stem: read(file) for file in args.held_out}
    if len(held_out) != len(args.held_out):
        raise ValueError("Held-out sets are known by their file names, so those must differ.")
    return rs.run_recovery(out=out, held_out=held_out, n=args.n, n_scored=args.n_scored, **options)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    args = _parser().parse_args(argv)
    out = Path(args.out or f"runs/{args.command}{'-quick' * args.quick}")
    from ..values.storage import is_main_process
    from .report import summary
    from .report.text import public

    log = logging.getLogger("refusal_subspace")
    if is_main_process() and not log.handlers:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        log.propagate = False
    try:
        study = _run(args, out, public(shlex.join(["refusal-subspace", *argv])))
    except (ValueError, OSError, FloatingPointError, ImportError) as error:
        print(f"refusal-subspace: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. Repeat the command to resume.", file=sys.stderr)
        return 130
    if is_main_process():
        print(f"{summary(study)}\n\nReport: {out / 'report.html'}")
    return 0
