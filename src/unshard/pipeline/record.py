"""`conversion/`: the record of how a folder came to be. It holds no path, host or secret."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from unshard.containers import checksum
from unshard.containers.documents import read_json
from unshard.containers.place import Place
from unshard.errors import Refusal, damage, parsing
from unshard.parity.verdict import Verdict
from unshard.sources.model import Kind

FORMAT_VERSION = 2
CARD = "README.md"
RECORD = "conversion/record.json"
VERDICT = "conversion/parity.json"
REPORT = "conversion/report.html"
ORIGINS = "conversion/config_origins.json"
SOURCE_MANIFEST = "conversion/source_manifest.json"
TARGET_MANIFEST = "conversion/target_manifest.json"
REPORTS = (CARD, ORIGINS, VERDICT, RECORD, REPORT, SOURCE_MANIFEST, TARGET_MANIFEST)


class NewerFormat(Refusal):
    """The record is whole, but of a later release."""


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a checkpoint is, and what it becomes."""

    source_format: str
    step: int | None
    architecture: str
    kind: Kind
    parameters: int
    dtype: str
    weight_bytes: int
    has_tokenizer: bool
    unknown_settings: list[str]
    notes: list[str]
    base: str | None = None  # the format and step of what an adapter was trained on
    is_adapter: bool = False  # a PEFT folder. The numbers and the dtype are then the adapter's.


@dataclass(frozen=True, kw_only=True)
class Record(Description):
    fingerprint: str
    files: dict[str, int]  # name -> CRC-32, of the weights, the configs and the tokenizer
    unshard_version: str
    # Format 1 has none of the next three.
    base_fingerprint: str | None = None  # of the base's weights
    weights_recipe: str | None = None
    reports: list[str] = field(default_factory=lambda: list(REPORTS))
    format_version: int = FORMAT_VERSION

    @property
    def own_files(self) -> list[str]:
        return [*self.files, *self.reports]

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, asdict(self))

    @staticmethod
    def read(folder: Place) -> Record:
        data = read_json(folder / RECORD)
        with parsing(folder / RECORD):
            if data["format_version"] > FORMAT_VERSION:
                raise NewerFormat(f"{folder} was written by a newer unshard. Upgrade to use it.")
            if "kind" not in data:
                data["kind"] = _kind_in_format_1(data["architecture"])
            found = Record(**data)
            if not all(re.fullmatch(r"(conversion/)?\w[\w.-]*", name) for name in found.own_files):
                raise damage(folder / RECORD, "it lists a file that unshard would not write")
            return found


def _kind_in_format_1(architecture: str) -> Kind:
    """Its only models with an encoder were T5's and UMT5's."""
    if architecture.endswith("EncoderModel"):
        return "encoder"
    return "encoder-decoder" if "T5" in architecture else "decoder"


def read_verdict(file: Place) -> Verdict:
    with parsing(file):
        return Verdict.from_json(read_json(file))


def checksums(folder: Place, names: Iterable[str]) -> dict[str, int]:
    return checksum.of_each({name: (folder / name).blob() for name in names})


def json_bytes(data: Any) -> bytes:
    return json.dumps(data, indent=2).encode() + b"\n"


def write_json(file: Path, data: Any) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(json_bytes(data))


def write_manifest(file: Path, rows: Iterable[Any]) -> None:
    """A JSON list with one row a line, so that it never has to be in memory whole."""
    with file.open("w") as lines:
        lines.write("[")
        lines.writelines(f"{',' * (n > 0)}\n{json.dumps(row)}" for n, row in enumerate(rows))
        lines.write("\n]\n")
