"""What people read in an output folder: the parity report and the model card."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

lazy import jinja2

from unshard.parity.verdict import PROOFS, Verdict
from unshard.pipeline import record
from unshard.pipeline.contents import Contents
from unshard.pipeline.planning import Planned
from unshard.pipeline.record import Description

LOWEST_EXPONENT = -9  # exact agreement is drawn on this line
PLOT_WIDTH, PLOT_HEIGHT = 800, 240


@dataclass(frozen=True)
class Subject:
    """The conversion that a report is about."""

    name: str | None
    description: Description
    origins: dict[str, dict[str, Any]]
    mapping: Iterable[dict[str, Any]]

    @staticmethod
    def of(planned: Planned, name: str | None) -> Subject:
        return Subject(name, planned.description, planned.origins, planned.key_mapping)


def write_report(file: Path, subject: Subject, verdict: Verdict) -> None:
    parts = _render(
        "report.html.jinja", subject.description, verdict, subject=subject, plot=_plot(verdict)
    )
    with file.open("wb") as page:
        page.writelines(parts)


def is_report(file: Path) -> bool:
    with file.open("rb") as page:
        return b"<title>Parity " in page.read(1000)


def card(name: str | None, about: Description, verdict: Verdict) -> bytes:
    return b"".join(_render("README.md.jinja", about, verdict, name=name))


def edited_card(folder: Contents, name: str | None) -> bytes | None:
    found = (folder.place / record.CARD).find()
    if not (folder.record and found):
        return None
    text = found.blob.read()
    ours = (card(title, folder.record, folder.verdict) for title in (name, None))
    return None if text in ours else text


def attach_verdict(folder: Path, subject: Subject, verdict: Verdict) -> None:
    record.write_json(folder / record.VERDICT, verdict.to_json())
    write_report(folder / record.REPORT, subject, verdict)
    (folder / record.CARD).write_bytes(card(subject.name, subject.description, verdict))


def _render(template: str, about: Description, verdict: Verdict, **more: Any) -> Iterator[bytes]:
    values = {"about": about, "verdict": verdict, "proof": PROOFS[verdict.proof]}
    parts = _environment().get_template(template).generate(values | more)
    return (part.encode(errors="replace") for part in parts)


@cache
def _environment() -> jinja2.Environment:
    # Escaping is on for the model card too: Markdown pages show HTML.
    return jinja2.Environment(
        loader=jinja2.PackageLoader("unshard.pipeline"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )


def _plot(verdict: Verdict) -> dict[str, Any]:
    checks = verdict.by_block(with_unmeasured=True)
    values = [max(check.error or 0, check.tolerance or 0) for check in checks]
    top = math.floor(math.log10(max([*values, verdict.tolerance or 0, 1e-3]))) + 1

    def height(value: float | None) -> float:
        exponent = math.log10(max(value or 0, 10.0**LOWEST_EXPONENT))
        return round(PLOT_HEIGHT * (top - exponent) / (top - LOWEST_EXPONENT), 1)

    width = PLOT_WIDTH / max(1, len(checks))
    return {
        "width": PLOT_WIDTH,
        "height": PLOT_HEIGHT,
        "grid": [
            (e, height(10.0**e)) for e in range(LOWEST_EXPONENT, top + 1, 1 + (top > 3) * top // 6)
        ],
        "points": [
            {
                "check": check,
                "left": round(index * width, 1),
                "right": round((index + 1) * width, 1),
                "y": 0 if check.error is None else height(check.error),
                "limit": height(check.tolerance or verdict.tolerance),
            }
            for index, check in enumerate(checks)
        ],
    }
