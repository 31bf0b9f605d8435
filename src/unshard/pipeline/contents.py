"""What a folder holds, and which of that is ours."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from unshard.containers.documents import read_json
from unshard.containers.place import Place
from unshard.errors import Refusal, parsing
from unshard.parity.verdict import Verdict
from unshard.pipeline import record
from unshard.pipeline.record import NewerFormat, Record

# Lies in a folder while its files are replaced one by one, and lists the old and the new ones.
UNFINISHED = "conversion/unfinished.json"
WORKSPACE_INSIDE = ".unshard-partial"
# Transformers would read these, beside our files or in their place.
_CHANGE_THE_MODEL = {
    "model.safetensors",
    "config.json",
    "adapter_config.json",
    "generation_config.json",
}
_CHANGE_THE_TOKENIZER = {
    *("special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("chat_template.jinja", "additional_chat_templates"),
}


@dataclass(frozen=True)
class Contents:
    place: Place
    record: Record | None  # none in a folder that is empty, a stranger's, or cut off
    ours: frozenset[str]
    foreign: frozenset[str]

    @staticmethod
    def read(place: Place) -> Contents:
        if place.is_file():
            raise Refusal(f"{place} is a file. OUT has to be a folder.")
        names = set(place.names()) - {WORKSPACE_INSIDE, "lost+found"}
        if "conversion" in names and not (place / "conversion").is_file():
            names.remove("conversion")
            names |= {f"conversion/{name}" for name in (place / "conversion").names()}
        found, listed = None, set()
        if UNFINISHED in names:
            with parsing(place / UNFINISHED):
                listed = {UNFINISHED, *read_json(place / UNFINISHED)["files"]}
        elif record.RECORD in names:
            found = _read_record(place)
            listed = set(found.own_files)
        ours = {name for name in names & listed if (place / name).is_file()}
        return Contents(place, found, frozenset(ours), frozenset(names - ours))

    @cached_property
    def is_intact(self) -> bool:
        """Whether the weights, the configs and the tokenizer have the recorded bytes."""
        with suppress(Refusal):
            if self.record:
                return record.checksums(self.place, self.record.files) == self.record.files
        return False

    @cached_property
    def verdict(self) -> Verdict:
        with suppress(Refusal):
            return record.read_verdict(self.place / record.VERDICT)
        return Verdict()


def _read_record(folder: Place) -> Record:
    try:
        return Record.read(folder)
    except NewerFormat:
        raise
    except Refusal as refusal:
        raise Refusal(
            f"The record in {folder} cannot be read, so unshard cannot tell which files are its "
            f"own. Delete the folder, or choose another OUT. ({refusal})"
        ) from None


def changing_what_loads(names: frozenset[str], has_tokenizer: bool) -> set[str]:
    return (_CHANGE_THE_MODEL | (_CHANGE_THE_TOKENIZER if has_tokenizer else set())) & names
