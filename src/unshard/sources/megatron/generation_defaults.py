"""The sampling defaults of the Transformers model that a NeMo 2 or Bridge run started from."""

import re
from typing import Any

from unshard.sources.settings import Settings

_GENERATION_DEFAULTS = {
    **{"max_length": 20, "top_k": 50, "use_cache": True},
    **dict.fromkeys(("min_length", "epsilon_cutoff", "eta_cutoff", "diversity_penalty"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "length_penalty"), 1),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty"), 1),
    "encoder_repetition_penalty": 1,
}


def read(settings: Settings) -> dict[str, Any]:
    """The dump lists every field, also those that Transformers filled in."""
    saved = settings.peek(settings.first_held("generation_config.config_dict", "generation_config"))
    return {
        str(key): value
        for key, value in (saved.items() if isinstance(saved, dict) else ())
        if _is_json(value)
        and value is not False
        and value != _GENERATION_DEFAULTS.get(key)
        and not re.search("assistant|lookbehind|pretrained|_name$", str(key))
    }


def _is_json(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_json, value))
    return isinstance(value, str | int | float)
