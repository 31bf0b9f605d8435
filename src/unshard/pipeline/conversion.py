"""One conversion from SOURCE to OUT. Each method is a step; `steps` runs them in order."""

import errno
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from unshard.containers.place import is_remote, local_path, open_place
from unshard.errors import Refusal, UnshardError
from unshard.parity.verdict import Verdict
from unshard.pipeline import build, pages, proof, record
from unshard.pipeline.destination import Destination, open_destination, require_apart
from unshard.pipeline.job import Job
from unshard.pipeline.options import Options
from unshard.pipeline.record import Record
from unshard.pipeline.workspace import Workspace
from unshard.weights.schema_check import SchemaCheck


@dataclass(frozen=True)
class Result:
    out: str
    record: Record
    verdict: Verdict
    reused: bool  # OUT already held this conversion


@dataclass(frozen=True)
class OwnFolder:
    """Instead of OUT: a folder under `parent` for each name, step and fingerprint."""

    parent: Path
    name: str

    def stem(self, step: int | None) -> Path:
        name = re.sub(r"[^\w.=+-]+", "-", self.name).lstrip(".")[:100]
        return self.parent / (name if step is None else f"{name}-step{step}")


class Conversion:
    record: Record
    verdict: Verdict

    def __init__(self, source: str, out: str | OwnFolder, options: Options, folder: Path) -> None:
        self._out = out
        self._folder = folder
        address = str(out.stem(None)) if isinstance(out, OwnFolder) else out
        self.job = Job(source, options, near=folder if is_remote(address) else local_path(address))
        require_apart(self.job.source, address)
        self.reused = False
        self._may_replace = options.overwrite
        self._shard_checksums: dict[str, int] = {}
        self._schemas: SchemaCheck | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        if self._schemas:
            self._schemas.close()
        if "workspace" in vars(self):
            is_final = isinstance(error, UnshardError) or getattr(error, "errno", 0) == errno.ENOSPC
            self.workspace.release(keep_finished_shards=error is not None and not is_final)

    def steps(self) -> Result:
        self.load()
        self.configure()
        self.remap()
        self.export_tokenizer()
        self.check_parity()
        return self.publish()

    def load(self) -> None:
        self.job.checkpoint  # noqa: B018

    def configure(self) -> None:
        self.job.target  # noqa: B018
        proof.require_usable(self.job.options)
        stem = self._provisional
        stem.recover(self.workspace)
        if isinstance(self._out, str) or any(self._out.parent.glob(f"{Path(stem.address).name}-*")):
            self.reused = self._holds_this_conversion()
        if not self.reused:
            self._schemas = SchemaCheck(self.job.source_manifest(), self.job.target_manifest())

    def remap(self, elsewhere: build.Elsewhere | None = None) -> None:
        if self.reused:
            return
        with proof.importing_meanwhile(self.job.options):
            self._shard_checksums = build.remap(self.job, self.workspace, elsewhere)

    def export_tokenizer(self) -> None:
        if not self.reused:
            build.export_tokenizer(self.job, self.workspace)
            self.record = build.write_record(self.job, self.workspace, self._shard_checksums)

    def check_parity(self) -> None:
        if self.reused:
            return
        self.verdict = proof.prove(self.job, open_place(self.workspace.model))
        proof.require_pass(self.job, self.verdict, self.destination.failed_report)
        pages.attach_verdict(self.workspace.model, self.record, self.verdict)
        assert self._schemas is not None
        self._schemas.require()

    def finished_folder(self) -> Path:
        """The whole, proven model on the local disk, whether or not it is published yet."""
        return self.destination.local_copy(self.workspace) if self.reused else self.workspace.model

    def publish(self) -> Result:
        destination = self.destination
        if not self.reused:
            if not destination.is_vacant():  # something may have appeared meanwhile
                self._require_replaceable("was filled while this run was going")
            destination.publish(self.workspace)
        return Result(destination.address, self.record, self.verdict, self.reused)

    @cached_property
    def workspace(self) -> Workspace:
        workspace = Workspace(self._provisional.workspace_root)
        workspace.acquire()
        return workspace

    @cached_property
    def destination(self) -> Destination:
        if isinstance(self._out, str):
            return self._provisional
        return open_destination(
            f"{self._provisional.address}-{self.job.fingerprint[:12]}", self._folder
        )

    @cached_property
    def _provisional(self) -> Destination:
        """OUT, as far as it is known before the copy."""
        out = self._out
        address = out if isinstance(out, str) else f"{out.stem(self.job.checkpoint.step)}"
        return open_destination(address, self._folder)

    def _holds_this_conversion(self) -> bool:
        destination = self.destination
        if destination.is_vacant():
            return False
        destination.require_converted()
        try:
            old = Record.read(destination.place())
            verdict = record.read_verdict(destination.place() / record.VERDICT)
        except Refusal as refusal:
            self._require_replaceable(f"has a record that cannot be read ({refusal})")
            return False
        if old.fingerprint != self.job.fingerprint:
            self._require_replaceable("holds another model, or this one with other settings")
        elif not proof.satisfies(verdict, self.job.options):
            # A folder of our own gets the same bytes again, with the better proof.
            self._may_replace |= isinstance(self._out, OwnFolder) and destination.is_intact(
                old.files
            )
            self._require_replaceable("holds this model, but without the proof now asked for")
        elif not destination.is_intact(old.files):
            self._require_replaceable("holds this model, but its files have changed since")
        else:
            self.record, self.verdict = old, verdict
            return True
        return False

    def _require_replaceable(self, reason: str) -> None:
        self.destination.require_converted()
        if not self._may_replace:
            raise Refusal(f"{self.destination.address} {reason}. Pass --overwrite to replace it.")
