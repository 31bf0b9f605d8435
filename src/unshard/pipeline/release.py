"""The last steps: `prove` the built folder, `evaluate` it if there is a text, then `publish` it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from unshard.containers.place import Place, open_place
from unshard.evaluation.result import Evaluation
from unshard.evaluation.text import Text
from unshard.parity.verdict import Verdict
from unshard.pipeline import loss, pages, proof, recognition, record, written
from unshard.pipeline.build import Built
from unshard.pipeline.planning import Planned
from unshard.pipeline.record import Record
from unshard.privacy import without_credentials


@dataclass(frozen=True)
class Proven(Built):
    verdict: Verdict
    text: Text | None = None  # that it was to be evaluated on
    evaluation: Evaluation | None = None


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    fingerprint: str
    is_new: bool
    aliases: list[str]  # those of unshard's that it holds
    notes: list[str]  # on the aliases and the other versions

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
    evaluation: Evaluation | None = None
    notes: list[str] = field(default_factory=list)  # besides the record's, which stay with OUT


def prove(built: Built, judge: Callable[[Planned, Place], Verdict] = proof.judge) -> Proven:
    if built.reused:
        return Proven(**vars(built), verdict=built.reused[1].verdict)
    planned, name, folder = built.planned, built.out.name, built.out.workspace.model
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
    proof.require_pass(
        planned, name or open_place(destination.address).name, verdict, destination.failed_report
    )
    pages.attach_verdict(folder, pages.Subject.of(planned, name), verdict)
    return Proven(**vars(built), verdict=verdict)


def evaluate(proven: Proven, text: Text, known: Evaluation | None = None) -> Proven:
    if not (known or loss.obstacle(proven.record)):
        folder = proven.reused[1].place if proven.reused else open_place(proven.local_folder())
        known = loss.measure(
            folder, written.base_of(proven.planned), text, proven.planned.options.device
        )
    return replace(proven, text=text, evaluation=known)


def publish(proven: Proven, register: Callable[[Proven], Version] | None = None) -> Result:
    out = proven.out
    out.workspace.require_synced()
    proven.planned.source.inputs.require_unchanged()
    destination, old = proven.reused or out.examine(proven.weights)
    if not proven.reused:
        out.require_replaceable(old, proven.weights)  # something may have appeared meanwhile
        if not proven.planned.options.overwrite and (card := pages.edited_card(old, out.name)):
            (out.workspace.model / record.CARD).write_bytes(card)
    # Registering can fail and a rename hardly can, so OUT appears last.
    version = register(proven) if register else None
    if not proven.reused:
        destination.publish(out.workspace, proven.record.own_files, old)
    address = without_credentials(destination.address)
    notes = list(proven.evaluation.notes) if proven.evaluation else []
    if proven.text and (why := loss.obstacle(proven.record)):
        notes.append(f"It was not evaluated: {why}.")
    notes += version.notes if version else []
    reused = bool(proven.reused)
    return Result(address, proven.record, proven.verdict, reused, version, proven.evaluation, notes)
