"""What a trainer noted with a save: its own `val_loss`, and `consumed_samples`.

They never bear on the model, so one that cannot be read is left out.
"""

import math
import re
from contextlib import suppress
from typing import Any

from unshard.containers import torch_zip
from unshard.containers.documents import read_json
from unshard.containers.place import Place
from unshard.errors import Refusal

Figures = dict[str, float]
_IN_NAME = re.compile(r"(val_loss|consumed_samples)=(\d+(?:\.\d+)?(?:e[-+]\d+)?)")


def in_state(state: Any) -> Figures:
    """Of Megatron's or Lightning's saved state."""
    args = getattr(_get(state, "args"), "state", None)
    callbacks = _get(state, "callbacks")
    watching = callbacks.values() if isinstance(callbacks, dict) else ()
    scores = (_get(c, "current_score") for c in watching if _get(c, "monitor") == "val_loss")
    return _numbers(next(scores, None), _get(args, "consumed_train_samples"))


def of_save(save: Place, in_its_state: Figures) -> Figures:
    named = {key: float(value) for key, value in _IN_NAME.findall(save.name)}
    found = _numbers(named.get("val_loss"), named.get("consumed_samples"))
    with suppress(Refusal, OSError):
        if (file := save / "train_state.pt").is_file():  # Megatron-Bridge
            found |= _numbers(None, _get(torch_zip.load(file.blob()), "consumed_train_samples"))
        if (file := save / "training_info.json").is_file():  # NeMo-RL
            info = read_json(file)
            loss = info.get("val_loss", info.get("val:val_loss"))
            found |= _numbers(loss, info.get("consumed_samples"))
    # Lightning's stored score is more exact than the name's, but may be that of an earlier save.
    is_stale = abs(found.get("val_loss", math.nan) - in_its_state.get("val_loss", math.nan)) > 0.006
    return in_its_state | found if is_stale else found | in_its_state


def _get(values: Any, key: str) -> Any:
    return values.get(key) if isinstance(values, dict) else None


def _numbers(val_loss: Any, consumed_samples: Any) -> Figures:
    """NeMo writes a loss of zero before its first validation."""
    found = {"val_loss": _number(val_loss), "consumed_samples": _number(consumed_samples)}
    return {
        key: value
        for key, value in found.items()
        if isinstance(value, int | float) and 0 < value < 1e18
    }


def _number(value: Any) -> Any:
    is_scalar = isinstance(value, torch_zip.SavedTensor) and not value.shape
    if is_scalar and value.dtype in ("int64", "float32", "float64"):
        with suppress(Refusal):
            return value.open("").read().item()
    return value
