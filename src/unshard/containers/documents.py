"""YAML, JSON and text as plain values. No tag is constructed and nothing is interpolated.

What these functions read becomes part of a conversion's identity, by its values where it has any.
"""

import json
import re
from typing import Any

import yaml

from unshard.containers import limits
from unshard.containers.canonical import canonical_text
from unshard.containers.place import Place
from unshard.errors import Refusal, parsing


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen: dict[str, Any] = {}
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                text = value.value if isinstance(value, yaml.ScalarNode) else value
                if seen.setdefault(key.value, text) != text:
                    problem = f"{key.value} is set twice, to different values"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _untagged(loader: _Loader, _: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return node.value


_Loader.add_multi_constructor("", _untagged)
# YAML 1.1 wants a point and a signed exponent; people and OmegaConf read 1e-5 as a number.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(name: object, data: bytes | str) -> Any:
    try:
        _enforce_limits(name, data)
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refusal(f"{name} is not valid YAML{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise Refusal(f"{name} is not valid YAML in UTF-8: {error}") from None


def _enforce_limits(name: object, data: bytes | str) -> None:
    anchored: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
            limits.enforce(name, "nesting", len(open_collections), limits.NESTING)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchored[anchor] = count - start
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in open_collections):
                raise Refusal(f"{name} has an alias that contains itself.")
            count += anchored.get(event.anchor, 0)
        count += 1
        limits.enforce(name, "values, with aliases expanded", count, limits.CONFIG_VALUES)


def _config_bytes(place: Place) -> bytes:
    blob = place.blob()
    limits.enforce(place, "the size of a config in bytes", blob.size, limits.CONFIG_BYTES)
    return blob.read()


def _mapping(place: Place, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Refusal(f"{place} does not hold settings in the form `key: value`.")
    return value


def read_yaml(place: Place) -> dict[str, Any]:
    return note_values(place, _mapping(place, parse_yaml(place, _config_bytes(place))))


def read_json(place: Place) -> dict[str, Any]:
    with parsing(place):
        values = _mapping(place, json.loads(place.blob().read()))
        place.inputs.note_document(json.dumps(values, sort_keys=True))
    return values


def read_bytes(place: Place) -> bytes:
    data = place.blob().read()
    place.inputs.note_document(data)
    return data


def note_values[T](place: Place, values: T) -> T:
    """For settings that lie in one file with other things, such as the optimizer's state."""
    place.inputs.note_document(canonical_text(place, values))
    return values


def read_typed_json(place: Place) -> dict[str, Any]:
    """JSON as people write it, with comments and trailing commas."""
    text = _decoded(place)
    for noise in (r"(?://|#)[^\n]*|/\*[\s\S]*?\*/", r",(?=\s*[}\]])"):
        text = re.sub(rf'("(?:\\.|[^"\\])*+")|{noise}', _keep_strings_and_lines, text)
    try:
        return note_values(place, _mapping(place, json.loads(text)))
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{place} is not valid JSON: {error}.") from None


def _keep_strings_and_lines(match: re.Match[str]) -> str:
    return match[1] or "\n" * match[0].count("\n")


def read_text(place: Place) -> str:
    """With line ends as Python's own text files give them."""
    text = re.sub(r"\r\n?", "\n", _decoded(place))
    place.inputs.note_document(text)
    return text


def _decoded(place: Place) -> str:
    try:
        return _config_bytes(place).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Refusal(
            f"{place} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None
