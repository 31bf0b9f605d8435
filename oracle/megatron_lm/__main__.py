"""Record tiny checkpoints and their logits with the real Megatron-LM, on a CPU."""

import argparse
import shlex
import sys
from pathlib import Path

from oracle.megatron_lm import mixes
from oracle.megatron_lm.case import SWEEP, Case, read_sweep
from oracle.megatron_lm.record import record_first
from oracle.recording import Failed

DRAWS_FOR_A_MIX = 20


def main(words: list[str]) -> int:
    cut = words.index("--") if "--" in words else len(words)
    parser = _parser()
    options = parser.parse_args(words[:cut])
    if options.mode != "case" and words[cut:]:
        parser.error("only `case` takes Megatron's flags")
    wanted = _wanted(options, shlex.join(words[cut + 1 :]))
    recorded, rejected = [], 0
    for folder, cases in wanted.items():
        try:
            rejected += record_first(cases, folder)
            recorded.append(folder)
            print(f"ok      {folder}", flush=True)
        except Failed as failure:
            print(f"FAIL    {folder}: {failure}", flush=True)
    if options.list:
        options.list.write_text("".join(f"{folder}\n" for folder in recorded), encoding="utf-8")
    failed = len(wanted) - len(recorded)
    print(f"{len(recorded)} recorded, {failed} failed, {rejected} rejected by Megatron and redrawn")
    return 1 if failed else 0


def _wanted(options: argparse.Namespace, flags: str) -> dict[Path, list[Case]]:
    """For each folder, the cases to try in turn."""
    if options.mode == "case":
        names = ("tp", "pp", "ep", "seed", "no_tokenizer", "te_names", "no_query_norm", "outcome")
        chosen = {name: getattr(options, name) for name in names}
        return {options.out: [Case(options.out.name, flags, **chosen)]}
    if options.mode == "sweep":
        return {options.out / case.name: [case] for case in read_sweep(options.file)}
    drawn = (
        [mixes.draw(options.seed, number, attempt) for attempt in range(DRAWS_FOR_A_MIX)]
        for number in range(options.count)
    )
    return {options.out / cases[0].name: cases for cases in drawn}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m oracle.megatron_lm", description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)

    case = modes.add_parser("case", help="one case; Megatron's own flags follow --")
    case.add_argument("out", type=Path, help="the case folder")
    for name, kind in (("tp", "tensor"), ("pp", "pipeline"), ("ep", "expert")):
        case.add_argument(f"--{name}", type=int, default=1, help=f"{kind} parallel size")
    case.add_argument("--seed", type=int, default=0, help="for the weights and the inputs")
    case.add_argument("--no-tokenizer", action="store_true", help="use the null tokenizer")
    case.add_argument("--te-names", action="store_true", help="save norms under TE's keys")
    case.add_argument("--no-query-norm", action="store_true", help="as in DeepSeek-V2-Lite")
    case.add_argument("--outcome", choices=("convert", "refuse", "either"), default="convert")
    case.set_defaults(list=None)

    sweep = modes.add_parser("sweep", help="the cases of a file")
    sweep.add_argument("--file", type=Path, default=SWEEP, help="in the form of sweep.json")

    random = modes.add_parser("mixes", help="random flags and parallel splits")
    random.add_argument("--seed", type=int, default=0)
    random.add_argument("--count", type=int, default=200)

    for mode in (sweep, random):
        mode.add_argument("out", type=Path, help="the folder for the case folders")
        mode.add_argument("--list", type=Path, help="write the cases' paths to this file")
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
