"""As a program: the gate's margin, between right conversions and planted faults."""

import shutil
import tempfile
from pathlib import Path

import unshard
from tests.support import op_faults, real_models  # noqa: F401
from tests.support.cases import CONVERTIBLE, ONE_PER_FAMILY, case
from tests.support.faults import FAULTS, Export
from tests.support.sources import planned
from unshard.containers.place import open_place
from unshard.pipeline import proof


def measure(source: Path, options: dict, plant: bool, scratch: Path) -> tuple[float, list]:
    """The right conversion's largest error, and each fault's largest in the block that it names."""
    result = unshard.convert(source, scratch / "out", **options)
    wanted, faults = planned(source, **options), []
    for title, fault in FAULTS.items() if plant else ():
        export = Export(result.out, scratch / "faulty")
        if place := fault(export):
            checks = [c for c in proof.judge(wanted, open_place(export.save())).checks if c.fault]
            if not checks or checks[0].block != place:
                raise SystemExit(f"{title} was not caught in {place} of {source}")
            own = [check.error for check in checks if check.block == place]
            faults.append((None if None in own else max(own), title))  # None: an exact check
        shutil.rmtree(export.folder)
    shutil.rmtree(result.out)
    return result.verdict.largest_error, faults


def print_row(name: str, results: list[tuple[float, list]]) -> None:
    right = max(error for error, _ in results)
    faults = [fault for _, own in results for fault in own]
    faintest, title = min(fault for fault in faults if fault[0] is not None)
    cells = [name, f"{right:.1e}", len(faults), f"{faintest:.1e}, {title.replace('_', ' ')}"]
    print(f"| {' | '.join(map(str, cells))} | {faintest / right:,.0f}x |", flush=True)


def main() -> None:
    print(
        "| model | right, at worst | faults caught | the faintest | margin |\n" + "| --- " * 5 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        results = [
            measure(case(n).source, case(n).options, n in ONE_PER_FAMILY, Path(folder))
            for n in CONVERTIBLE
        ]
        print_row(f"{len(results)} fixtures", results)
    for name, (_, pack) in real_models.PACKINGS.items():
        with tempfile.TemporaryDirectory() as folder:
            print_row(name, [measure(*pack(Path(folder, "source")), True, Path(folder))])


if __name__ == "__main__":
    main()
