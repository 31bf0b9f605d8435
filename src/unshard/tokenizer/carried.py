"""What a Transformers folder says besides its vocabulary. It is passed on whole."""

import re
from dataclasses import dataclass, field
from typing import Any

from unshard.containers.documents import note_values, read_text, read_typed_json
from unshard.containers.place import Place

CONFIG = "tokenizer_config.json"
GENERATION = "generation_config.json"
TEMPLATE = "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"
# These would send Transformers to other files or to code, or tell of the machine that saved them.
_NAMES_OTHER_FILES = re.compile(
    r"\w*_(files?|path|dir)|auto_map|processor_class|(use_auth_)?token|is_local|local_files_only"
)
# These are restated from the finished tokenizer.
_RESTATED = re.compile(
    r"\w+_token|(additional|extra|model_specific)_special_tokens|added_tokens_decoder|backend"
    r"|tokenizer_class|chat_template|add_prefix_space|model_input_names|init_inputs|vocab|merges"
)


@dataclass(frozen=True)
class Carried:
    options: dict[str, Any] = field(default_factory=dict)  # for tokenizer_config.json
    chat_templates: dict[str, Any] = field(default_factory=dict)  # by name
    generation: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read(folder: Place) -> Carried:
    config = optional_json(folder / CONFIG)
    options = {key: value for key, value in inert(config).items() if not _RESTATED.fullmatch(key)}
    notes = []
    if "auto_map" in config:
        notes.append("The tokenizer names code of its own (auto_map), which was not run or copied.")
    return Carried(options, _templates(folder, config), optional_json(folder / GENERATION), notes)


def optional_json(file: Place) -> dict[str, Any]:
    return read_typed_json(file) if file.is_file() else {}


def inert(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not _NAMES_OTHER_FILES.fullmatch(key)}


def _templates(folder: Place, config: dict[str, Any]) -> dict[str, Any]:
    """As in Transformers, files win over the config."""
    more = folder / MORE_TEMPLATES
    files = {"default": folder / TEMPLATE}
    files |= {n.removesuffix(".jinja"): more / n for n in more.names() if n.endswith(".jinja")}
    if templates := {name: read_text(file) for name, file in files.items() if file.is_file()}:
        return note_values(folder, templates)
    match config.get("chat_template"):
        case dict(templates):
            return templates
        case list(entries):
            return {str(e.get("name")): e.get("template") for e in entries if isinstance(e, dict)}
        case template:
            return {"default": template} if template else {}
