"""A BPE's merges are most of the time and memory that it takes to load, and AutoTokenizer's classes
only pass them on. So it is asked about a file without them, and they are put back afterwards."""

import json
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer, models


class Merges:
    def __init__(self, file: bytes) -> None:
        """`file` is a tokenizer.json, of any kind of model."""
        document = json.loads(file)
        merges = document["model"].get("merges") or []
        # With the vocabulary's own strings, all that the merges were parsed into can be freed.
        own = {token: token for token in document["model"]["vocab"]} if merges else {}
        self._pairs = [
            (own.get(left, left), own.get(right, right)) for left, right in _as_pairs(merges)
        ]
        self._built: list[tuple[dict[str, Any], models.BPE]] = []
        del merges[1:]  # the first one stays, to show whether a class has kept them
        self.short_file = json.dumps(document).encode() if merges else file

    def put_back(self, short_file: bytes) -> Tokenizer:
        tokenizer: Tokenizer = Tokenizer.from_buffer(short_file)
        model = json.loads(short_file)["model"] if self._pairs else {}
        if self._pairs and [*_as_pairs(model.pop("merges", []))] == self._pairs[:1]:
            tokenizer.model = self._whole(model)
        return tokenizer

    def _whole(self, model: dict[str, Any]) -> models.BPE:
        # Files differ in whether they spell out the defaults.
        options = {k: v for k, v in model.items() if v not in (None, False) and k != "type"}
        for known, whole in self._built:
            if known == options:
                return whole
        self._built.append((options, whole := models.BPE(merges=self._pairs, **options)))
        return whole


def _as_pairs(merges: list[Any]) -> Iterator[Any]:
    return (tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in merges)
