"""The three DVC stages of a model in params.yaml. They hand each other files."""

import csv
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from unshard.containers.documents import read_json
from unshard.containers.place import open_place
from unshard.errors import ParityFailure, Refusal, UsageError
from unshard.parity.verdict import Verdict
from unshard.pipeline import pages, proof, record
from unshard.pipeline.conversion import Conversion, Result
from unshard.pipeline.destination import Folder
from unshard.pipeline.job import Job
from unshard.pipeline.params import FILE, Params
from unshard.pipeline.record import Record, write_json
from unshard.pipeline.workspace import Workspace, copy_sharing_weights, remove
from unshard.sources.checkpoint import TokenizerSource
from unshard.tokenizer import files


class Stages:
    def __init__(self, params: Params, name: str) -> None:
        if name not in params.models:
            raise UsageError(f"{FILE} has no model called {name!r}.")
        if "/" in name or name.startswith("."):
            raise UsageError(f"The model name {name!r} cannot be the name of a folder.")
        self.model = params.models[name]
        self._options = params.options(self.model.options)
        self._folder = params.folder
        self._work = params.folder / ".unshard" / "work" / name
        self._reports = params.folder / "reports" / name
        self._out = params.folder / "models" / name

    def build(self) -> Result:
        options = replace(self._options, no_parity=True, expect=None, overwrite=True)
        with Conversion(self.model.source, str(self._work), options, self._folder) as conversion:
            return conversion.steps()

    def check_parity(self) -> Verdict:
        job = Job(self.model.source, self._options, near=self._work.parent)
        built = Record.read(open_place(self._work))
        verdict = proof.prove(job, open_place(self._work))
        remove(self._reports)
        write_json(self._reports / "parity.json", verdict.to_json() | self._subject(built))
        write_json(self._reports / "metrics.json", verdict.metrics())
        with (self._reports / "blocks.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["index", "block", "error", "tolerance"])
            table.writerows(
                (i, c.block, c.error, c.tolerance) for i, c in enumerate(verdict.by_block())
            )
        proof.require_pass(job, verdict, self._reports / "report.html")
        return verdict

    @contextmanager
    def publishing(self) -> Iterator[tuple[Result, Path]]:
        """Gives the built folder with its verdict. It becomes OUT afterwards."""
        built = Record.read(open_place(self._work))
        verdict = self._verdict(built)
        destination = Folder(str(self._out))
        workspace = Workspace(destination.workspace_root)
        workspace.acquire()
        try:
            destination.recover(workspace)
            if not destination.is_vacant():
                destination.require_converted()
            remove(workspace.model)
            copy_sharing_weights(self._work, workspace.model)
            pages.attach_verdict(workspace.model, built, verdict)
            yield Result(destination.address, built, verdict, reused=False), workspace.model
            destination.publish(workspace)
        finally:
            workspace.release(keep_finished_shards=False)

    def _verdict(self, built: Record) -> Verdict:
        file = open_place(self._reports) / "parity.json"
        verdict, stored = record.read_verdict(file), read_json(file)
        if not verdict.passed:
            raise ParityFailure(verdict.first_difference(), str(self._reports / "report.html"))
        is_current = all(stored.get(key) == value for key, value in self._subject(built).items())
        if not is_current or not proof.satisfies(verdict, self._options):
            raise Refusal(
                f"The proof of {self.model.name} is out of date: its tokenizer, its expect file or "
                f"its build has changed. Run `dvc repro --force register@{self.model.name}`."
            )
        return verdict

    def _subject(self, built: Record) -> dict[str, str | None]:
        """What a verdict is about. DVC cannot watch a tokenizer that only some models name."""
        given = self._options.tokenizer
        tokenizer = None
        if given and Path(given).exists():
            vocabulary = files.open_vocabulary(TokenizerSource(), given)
            tokenizer = hashlib.sha256(b"".join(vocabulary.files if vocabulary else ())).hexdigest()
        return {"fingerprint": built.fingerprint, "tokenizer_digest": tokenizer}
