"""What an engine is: the classes that it knows, and the settings that it does not follow."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Config = dict[str, Any]
Test = Callable[[Any, Config], object]  # of a setting's value, in its config
Kind = Literal["rejects", "ignores"]


class Limit(NamedTuple):
    kind: Kind
    key: str  # with a dot for a key inside another
    when: Test
    only: str  # the classes, by their short names. Empty for all that the engine serves.
    but: str

    def holds_for(self, name: str) -> bool:
        return name in (self.only or name).split() and name not in self.but.split()

    def broken_by(self, config: Config) -> str | None:
        """The setting, in words."""
        outer, _, key = self.key.rpartition(".")
        values = (config.get(outer) or {}) if outer else config
        if key not in values or not self.when(values[key], config):
            return None
        text = json.dumps(values[key])
        return f"{self.key}={text}" if len(text) < 30 else f"this model's {self.key}"


def rejects(key: str, when: Test, only: str = "", but: str = "") -> Limit:
    """The engine stops with an error."""
    return Limit("rejects", key, when, only, but)


def ignores(key: str, when: Test, only: str = "", but: str = "") -> Limit:
    """The engine runs, and computes another function."""
    return Limit("ignores", key, when, only, but)


class Faults(NamedTuple):
    rejected: list[str]
    ignored: list[str]


@dataclass(frozen=True, kw_only=True)
class Engine:
    """Nothing is known of a class that it neither `serves` nor `lacks`."""

    name: str
    serves: str
    lacks: str
    limits: tuple[Limit, ...]

    def faults(self, architecture: str, config: Config) -> Faults:
        name = re.sub(r"For[A-Z]\w+|LMHeadModel", "", architecture)
        found = Faults([architecture] if name in self.lacks.split() else [], [])
        for limit in self.limits if name in self.serves.split() else ():
            if limit.holds_for(name) and (setting := limit.broken_by(config)):
                (found.ignored if limit.kind == "ignores" else found.rejected).append(setting)
        return found
