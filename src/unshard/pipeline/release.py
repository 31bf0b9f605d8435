"""The last steps: `prove` the built folder, then `publish` it."""

from collections.abc import Callable
from dataclasses import dataclass

from unshard.containers.place import Place, open_place
from unshard.parity.verdict import Verdict
from unshard.pipeline import pages, proof, recognition, record
from unshard.pipeline.build import Built
from unshard.pipeline.contents import Contents
from unshard.pipeline.planning import Planned
from unshard.pipeline.record import Record
from unshard.privacy import without_credentials


@dataclass(frozen=True)
class Proven(Built):
    verdict: Verdict


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    fingerprint: str
    is_new: bool
    alias: str | None  # if this version holds it

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"


@dataclass(frozen=True)
class Result:
    out: str
    record: Record
    verdict: Verdict
    reused: bool  # OUT already held this conversion, and was left as it was
    version: Version | None = None


def prove(built: Built, judge: Callable[[Planned, Place], Verdict] = proof.judge) -> Proven:
    if built.reused:
        return Proven(**vars(built), verdict=built.reused[1].verdict)
    planned, folder = built.planned, built.out.workspace.model
    destination, old = built.out.examine(built.weights)
    built.out.require_replaceable(old, built.weights)  # before the gate's time is spent
    if (
        old.record
        and recognition.behaves_alike(old.record, built.record)
        and proof.satisfies(old.verdict, planned.options)
    ):
        verdict = old.verdict
    else:
        verdict = judge(planned, open_place(folder))
    proof.require_pass(planned, verdict, destination.failed_report)
    pages.attach_verdict(folder, pages.Subject.of(planned), verdict)
    return Proven(**vars(built), verdict=verdict)


def publish(proven: Proven, register: Callable[[Proven], Version] | None = None) -> Result:
    out = proven.out
    proven.planned.source.inputs.require_unchanged()
    destination, old = proven.reused or out.examine(proven.weights)
    if not proven.reused:
        out.require_replaceable(old, proven.weights)  # something may have appeared meanwhile
        if not proven.planned.options.overwrite and (card := _edited_card(old)):
            (out.workspace.model / record.CARD).write_bytes(card)
    # Registering can fail and a rename hardly can, so OUT appears last.
    version = register(proven) if register else None
    if not proven.reused:
        destination.publish(out.workspace, proven.record.own_files, old)
    address = without_credentials(destination.address)
    return Result(address, proven.record, proven.verdict, bool(proven.reused), version)


def _edited_card(old: Contents) -> bytes | None:
    found = (old.place / record.CARD).find()
    if not (old.record and found):
        return None
    card = found.blob.read()
    return None if card == pages.card(old.record, old.verdict) else card
