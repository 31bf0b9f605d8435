"""`conversion/`: the record of how a folder came to be. It holds no path, host or secret."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from unshard.containers.checksum import Ledger
from unshard.containers.documents import read_json
from unshard.containers.place import Place
from unshard.errors import Refusal, parsing
from unshard.parity.verdict import Verdict

FORMAT_VERSION = 1
RECORD = "conversion/record.json"
VERDICT = "conversion/parity.json"
REPORT = "conversion/report.html"
ORIGINS = "conversion/config_origins.json"
SOURCE_MANIFEST = "conversion/source_manifest.json"
TARGET_MANIFEST = "conversion/target_manifest.json"


@dataclass(frozen=True)
class Description:
    """What a checkpoint is, and what it becomes."""

    source_format: str
    step: int | None
    architecture: str
    parameters: int
    dtype: str
    weight_bytes: int
    has_tokenizer: bool
    unknown_settings: list[str]
    notes: list[str]


@dataclass(frozen=True)
class Record(Description):
    fingerprint: str
    files: dict[str, int]  # name -> CRC-32, of the weights, the configs and the tokenizer
    unshard_version: str
    format_version: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, asdict(self))

    @staticmethod
    def read(folder: Place) -> "Record":
        data = read_json(folder / RECORD)
        with parsing(folder / RECORD):
            if data["format_version"] > FORMAT_VERSION:
                raise Refusal(f"{folder} was written by a newer unshard. Upgrade to use it.")
            return Record(**data)


def read_verdict(file: Place) -> Verdict:
    with parsing(file):
        return Verdict.from_json(read_json(file))


def checksums(folder: Place, names: Iterable[str]) -> dict[str, int]:
    return {name: Ledger().total((folder / name).blob()) for name in names}


def write_json(file: Path, data: Any) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(data, indent=2) + "\n")


def write_manifest(file: Path, rows: Iterable[Any]) -> None:
    """A JSON list with one row a line, so that it never has to be in memory whole."""
    with file.open("w") as lines:
        lines.write("[")
        lines.writelines(f"{',' * (n > 0)}\n{json.dumps(row)}" for n, row in enumerate(rows))
        lines.write("\n]\n")


def read_manifest(file: Path) -> Iterator[Any]:
    with file.open() as lines:
        yield from (json.loads(line.rstrip(",\n")) for line in lines if line.startswith("{"))
