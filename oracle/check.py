"""Convert recorded cases, and require each to be right or, where its case allows it, refused."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import unshard
from oracle.judge import Wrong, explain, judge, quieten, read_case

ROOT = Path(__file__).parents[1]
OLD_RELEASE = "4.57"
OVERLAY = ROOT / f".venv-{OLD_RELEASE}"
NEW_ONLY = "needs Transformers 5"

Judge = Callable[[Path, Path], float]


def check(case: Path, old_judge: Judge | None = None) -> tuple[str, str]:
    """`right`, `refused` or `wrong`, and what there is to say about it."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return _check(case, Path(scratch, "out"), old_judge)
    except Exception as error:  # a parity failure or a crash is this case's verdict
        return "wrong", explain(error)


def _check(case: Path, out: Path, old_judge: Judge | None) -> tuple[str, str]:
    facts = read_case(case)
    source = case / facts["checkpoint"]
    try:
        record = unshard.convert(source, out, **_options(case, facts)).record
    except unshard.Refusal as refusal:
        reason = " ".join(str(refusal).replace(str(source), "SOURCE").split())
        if facts["outcome"] == "convert":
            return "wrong", f"refused, but must convert: {reason}"
        if out.exists():
            return "wrong", f"refused, but left a folder: {reason}"
        return "refused", reason
    if facts["outcome"] == "refuse":
        return "wrong", f"{record.architecture}, but must be refused"
    said = record.architecture
    try:
        said += f" within {judge(out, case):.1e}"
        if any(NEW_ONLY in note for note in record.notes):
            said += f", {NEW_ONLY}"
        elif old_judge:
            said += f", in {OLD_RELEASE}"
            said += f" within {old_judge(out, case):.1e}"
    except Exception as error:
        return "wrong", f"{said}: {explain(error)}"
    return "right", said


def _options(case: Path, facts: dict[str, Any]) -> dict[str, Any]:
    """What a user has to supply, since the checkpoint does not hold it."""
    needs = dict(facts["needs"] or {})
    if tokenizer := needs.pop("tokenizer", None):
        return {"tokenizer": case / tokenizer, "set": needs}
    return {"no_tokenizer": not facts["tokenizer_samples"], "set": needs}


@contextlib.contextmanager
def old_transformers() -> Iterator[Judge]:
    """A judge that lives in one child process, where the overlay hides Transformers 5."""
    command = [sys.executable, "-m", "oracle.judge", OLD_RELEASE]
    environment = os.environ | {"PYTHONPATH": str(OVERLAY)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes) as child:

        def ask(out: Path, case: Path) -> float:
            try:
                print(json.dumps([str(out), str(case)]), file=child.stdin, flush=True)
                answer = json.loads(child.stdout.readline())
            except BrokenPipeError, json.JSONDecodeError:
                raise SystemExit(f"The process with Transformers {OLD_RELEASE} ended.") from None
            if isinstance(answer, str):
                raise Wrong(answer)
            return answer

        yield ask


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m oracle.check", description=__doc__, fromfile_prefix_chars="@"
    )
    parser.add_argument("cases", nargs="+", type=Path, help="case folders, or @FILE with a list")
    parser.add_argument("--only-5", action="store_true", help=f"skip Transformers {OLD_RELEASE}")
    options = parser.parse_args(words)
    if not (options.only_5 or OVERLAY.is_dir()):
        parser.error(f"{OVERLAY} is missing. `make oracle` installs it; --only-5 does without.")
    quieten()
    totals: Counter[str] = Counter()
    with contextlib.nullcontext() if options.only_5 else old_transformers() as old_judge:
        for case in options.cases:
            verdict, said = check(case.absolute(), old_judge)
            totals[verdict] += 1
            print(f"{verdict:8}{case.name}: {said}", flush=True)
    print(", ".join(f"{totals[verdict]} {verdict}" for verdict in ("right", "refused", "wrong")))
    return 1 if totals["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
