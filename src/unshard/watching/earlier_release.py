"""Steps that the watcher of 0.1.0 registered. Its stamps and fingerprints had other formulas."""

import re
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from unshard.errors import Refusal
from unshard.pipeline import recognition
from unshard.pipeline.params import Model
from unshard.pipeline.planning import Planned
from unshard.watching.memory import Memory
from unshard.weights import writer

if TYPE_CHECKING:
    from unshard.registry.store import Store


def registered_as(
    step: Model, planned: Planned, memory: Memory, store: Store, scratch: Path
) -> str | None:
    """The fingerprint of the step's version, if that holds what the step gives now."""
    twin = replace(step, source=re.sub(r"(\.ckpt|\.nemo)?$", r"-last\1", step.source, count=1))
    for past in (memory[step], memory[twin]):  # it preferred the twin
        if past.inputs is None and past.fingerprint:
            version = store.find(step.name, past.fingerprint)
            with suppress(Refusal):  # the conversion will report it
                if version and recognition.is_same_in_format_1(
                    *version, planned, _checksums(planned, scratch)
                ):
                    return past.fingerprint
    return None


def _checksums(planned: Planned, scratch: Path) -> dict[str, int]:
    """Of the shards, each of which is written and deleted again."""
    checksums: dict[str, int] = {}
    for shard in planned.target.plan.shards:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            writer.write_shards([shard], Path(folder), checksums.__setitem__, lambda _: None, False)
    return checksums
