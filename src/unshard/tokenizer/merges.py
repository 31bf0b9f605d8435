"""A BPE's merges are most of the time and memory that it takes to load, and AutoTokenizer's classes
only pass them on. So it is asked about a file without them, and they are put back afterwards."""

import json
from typing import Any

from tokenizers import Tokenizer, models


class Merges:
    def __init__(self, file: bytes) -> None:
        """`file` is a tokenizer.json, of any kind of model."""
        document = json.loads(file)
        merges = document["model"].get("merges") or []
        self._pairs: list[Any] = [tuple(m.split(" ") if isinstance(m, str) else m) for m in merges]
        self._built: list[tuple[dict[str, Any], models.BPE]] = []
        del merges[1:]  # the first one stays, to show whether a class has kept them
        self.short_file = json.dumps(document).encode() if merges else file

    def put_back(self, short: Tokenizer) -> Tokenizer:
        if self._pairs:
            model = json.loads(short.to_str())["model"]
            if list(map(tuple, model.get("merges", []))) == self._pairs[:1]:
                short.model = self._whole(model)
        return short

    def _whole(self, model: dict[str, Any]) -> models.BPE:
        for known, whole in self._built:
            if known == model:
                return whole
        options = {k: v for k, v in model.items() if v is not None and k not in ("type", "merges")}
        self._built.append((model, whole := models.BPE(merges=self._pairs, **options)))
        return whole
