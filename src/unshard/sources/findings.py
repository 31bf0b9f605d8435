"""Builds a node of the model, and notes which settings each of its fields came from."""

from typing import Any

from unshard.sources.model import Node
from unshard.sources.settings import Settings


class Findings(dict[str, Any]):
    """The fields of a node, as they are found. Storing one notes the settings just read."""

    def __init__(self, settings: Settings, keep_origin: bool = False) -> None:
        """With `keep_origin`, the settings that were just read count for the first field."""
        super().__init__()
        self.origins: dict[str, str] = {}
        self._settings = settings
        if not keep_origin:
            settings.take_origin()

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self.origins[name] = self._settings.take_origin()

    def put(self, origin: str, **values: Any) -> None:
        self._settings.take_origin()
        self.update(values)
        self.origins.update(dict.fromkeys(values, origin))

    def take(self, node: Node, *names: str, **renamed: str) -> None:
        """Copies fields of another node, with their origins."""
        for name, theirs in ({name: name for name in names} | renamed).items():
            cited = node.cite(theirs)
            self.put(cited.origin, **{name: cited.value})

    def build[N: Node](self, kind: type[N]) -> N:
        return kind(**self, origins=self.origins)
