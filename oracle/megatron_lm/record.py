"""Makes case folders. Megatron is imported only once a case is missing."""

import functools
import json
import multiprocessing
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from oracle.megatron_lm.case import TOKENIZER, Case
from oracle.recording import Failed, Rejected, run_ranks


def record_first(cases: Iterable[Case], folder: Path) -> int:
    """Records the first of `cases` that Megatron accepts, and tells how many it rejected before.

    A folder that already holds one of them is kept.
    """
    cases = list(cases)
    if folder.exists():
        recipes, saved = [case.recipe for case in cases], _saved_recipe(folder)
        if saved in recipes:
            return recipes.index(saved)
    for rejected, case in enumerate(cases[:-1]):
        try:
            _record(case, folder)
            return rejected
        except Rejected as error:
            print(f"redraw  {folder.name}: {str(error).splitlines()[-1][:200]}", flush=True)
    _record(cases[-1], folder)
    return len(cases) - 1


def _saved_recipe(folder: Path) -> object:
    try:
        return json.loads((folder / "case.json").read_text(encoding="utf-8"))["recipe"]
    except OSError, ValueError, KeyError:
        raise Failed("The folder exists, and is no recording. Choose another.") from None


def _record(case: Case, folder: Path) -> None:
    """The folder appears only whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        draft = Path(scratch, "case").absolute()
        draft.mkdir()
        if not case.no_tokenizer:
            shutil.copyfile(Path(__file__).with_name(TOKENIZER), draft / TOKENIZER)
        _worker(case.with_te).submit(_run, case, draft).result()
        if folder.exists():
            folder.rename(Path(scratch, "outdated"))
        draft.rename(folder)


@functools.cache
def _worker(with_te: bool) -> ProcessPoolExecutor:
    """Megatron looks for TE once, as it is imported. So each answer has a process of its own."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _run(case: Case, folder: Path) -> None:
    run_ranks(functools.partial(_import_megatron(case.with_te), case), case.ranks, folder)


@functools.cache
def _import_megatron(with_te: bool) -> Callable[[Case, int], None]:
    from oracle.megatron_lm import shims

    warnings.simplefilter("ignore")  # Megatron warns about each GPU library that is missing
    shims.install(with_te)
    from oracle.megatron_lm import rank

    return rank.run
