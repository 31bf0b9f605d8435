"""OUT for the length of one conversion: where it is, and whether it may be reused or replaced."""

import glob
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from unshard.containers.place import open_place
from unshard.errors import Refusal, some
from unshard.pipeline import pages, proof, recognition, record
from unshard.pipeline.contents import UNFINISHED, Contents, changing_what_loads
from unshard.pipeline.destination import Destination, Folder, open_destination, remove_files
from unshard.pipeline.planning import Planned
from unshard.pipeline.record import Record
from unshard.pipeline.workspace import Workspace, locked


@dataclass(frozen=True)
class OwnFolder:
    """Instead of OUT: a folder under `parent` for each name, step and fingerprint."""

    parent: Path
    name: str

    def stem(self, step: int | None) -> Path:
        name = re.sub(r"[^\w.=+-]+", "-", self.name).lstrip(".")[:100]
        return self.parent / (name if step is None else f"{name}-step{step}")

    def remove(self, registered: Record) -> None:
        """Our files in the folder of this record. Other files stay, and so does an edited card."""
        for path in map(Path, _namesakes(self.stem(registered.step))):
            with suppress(Refusal):
                old = Contents.read(open_place(path))
                is_it = old.record and recognition.behaves_alike(old.record, registered)
                if is_it and not path.is_symlink():
                    ours = old.ours - (
                        {record.CARD} if pages.edited_card(old, self.name) else set()
                    )
                    remove_files(path, ours)


@dataclass(frozen=True)
class Out:
    """`weights` are the checksums of the written shards, and empty before the copy."""

    planned: Planned
    workspace: Workspace
    name: str | None  # in the registry
    given: Destination  # of an own folder, only the stem
    is_own: bool

    def reusable(self) -> tuple[Destination, Contents] | None:
        """Refuses now what can be told before the copy."""
        if self.is_own and not _namesakes(self.given.address):
            return None  # its name would need the fingerprint, which may need the copy
        destination, old = self.examine({})
        if (
            old.record
            and old.ours >= set(old.record.own_files)
            and recognition.is_current(old.record, self.planned)
            and proof.satisfies(old.verdict, self.planned.options)
            and old.is_intact
        ):
            self._require_clear(old)
            return destination, old
        self.require_replaceable(old, {})
        return None

    def examine(self, weights: Mapping[str, int]) -> tuple[Destination, Contents]:
        if not self.is_own:
            return self.given, self.given.contents()
        named = Folder(f"{self.given.address}-{self.planned.fingerprint[:12]}")
        # A folder keeps the name that an earlier release gave it.
        for path in () if Path(named.address).exists() else _namesakes(self.given.address):
            with suppress(Refusal):
                old = (earlier := Folder(path)).contents()
                is_known = weights or (old.record and old.record.weights_recipe)
                if is_known and self.holds_this_model(old, weights) and old.is_intact:
                    return earlier, old
        return named, named.contents()

    def holds_this_model(self, old: Contents, weights: Mapping[str, int]) -> bool:
        if old.record is None:
            return False
        if old.record.weights_recipe is not None:
            return recognition.is_same_model(old.record, self.planned)
        files = old.place.read_present(recognition.TELLING_FILES)
        return recognition.is_same_in_format_1(old.record, files, self.planned, weights)

    def require_replaceable(self, old: Contents, weights: Mapping[str, int]) -> None:
        if old.foreign and not old.ours:
            raise Refusal(
                f"{old.place} already exists, and is not a model that unshard converted. Not "
                "even --overwrite replaces it. Choose another OUT."
            )
        self._require_clear(old)
        if not old.ours or UNFINISHED in old.ours or self.planned.options.overwrite:
            return
        is_proven_enough = self.is_own or record.VERDICT not in old.ours
        if not self.holds_this_model(old, weights):
            reason = "holds another model, or this one from other inputs or options"
        elif not (is_proven_enough or proof.satisfies(old.verdict, self.planned.options)):
            reason = "holds this model, but without the proof now asked for"
        elif not old.is_intact:
            reason = "holds this model, but its files have changed since"
        else:
            return
        raise Refusal(f"{old.place} {reason}. Pass --overwrite to replace it.")

    def _require_clear(self, old: Contents) -> None:
        """A foreign file may neither be in the way of ours, nor change what loads."""
        if not old.foreign:
            return
        planned = self.planned
        small = planned.small_checksums
        names = {*small, *record.REPORTS, *(shard.file for shard in planned.target.plan.shards)}
        clashes = changing_what_loads(old.foreign, planned.target.exports_tokenizer)
        clashes |= old.foreign & {*names, "conversion"}
        for name in clashes & small.keys():  # such as a tokenizer.model that the user copied in
            with suppress(Refusal):
                if record.checksums(old.place, [name])[name] == small[name]:
                    clashes.remove(name)
        if clashes:
            raise Refusal(
                f"{old.place} holds files that unshard did not write, and that would change what "
                f"loads or be written over: {some(sorted(clashes))}. Move them, or choose another "
                "OUT."
            )


def _namesakes(stem: str | Path) -> list[str]:
    return sorted(glob.glob(f"{glob.escape(str(stem))}-{'[0-9a-f]' * 12}"))  # noqa: PTH207


@contextmanager
def claim(out: str | OwnFolder, name: str | None, planned: Planned, folder: Path) -> Iterator[Out]:
    """Other runs that aim at the same OUT wait until this ends."""
    address = out if isinstance(out, str) else str(out.stem(planned.checkpoint.step))
    given = open_destination(address, folder)
    with locked(given.workspace_root) as workspace:
        given.recover(workspace)
        yield Out(planned, workspace, name, given, is_own=not isinstance(out, str))
