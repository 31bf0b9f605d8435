"""Fails closed on the settings that nobody has read.

`stock/` holds each framework's own field list, and those of its switches that bring other math.
"""

import re
import tomllib
from collections.abc import Collection
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from unshard.sources.model import Model
from unshard.sources.ops.experts import Experts
from unshard.sources.settings import Settings, show

Document = Literal["megatron_lm", "model_config", "nemo1", "transformers"]
_STOCK = files("unshard.sources.megatron") / "stock"
_LISTS: dict[Document, tuple[str, ...]] = {
    "megatron_lm": ("megatron_core", "megatron_lm", "trainers"),
    "model_config": ("megatron_core", "model_config"),
    "nemo1": ("megatron_core", "nemo1"),
    "transformers": ("transformers",),
}
# slime and miles copy in every option of their inference servers.
_SERVER_OPTIONS = ("sglang_", "router_")
_LABEL = re.compile(r"(\b|_)(path|dir|file|url|key|id|notes?|comment|description)$")
_SPEAKS_OF_THE_MODEL = re.compile(
    r"posit|rope|rotary|yarn|alibi|theta|ntk|norm|attn|attention|window|qk|softmax|expert|moe|rout"
    r"|activ|glu|elu|swish|scal|mult|mup|logit|emb|resid|bias|gat(e|ing)|mlp|ffn|sink|clamp"
    r"|softcap|(\b|_)(pos|pe|nope|ln|act|cap|eps|epsilon|kv|swa|mla|heads?|layers?|tied?)(\b|_)",
    re.IGNORECASE,
)


def refuse_other_math(
    settings: Settings, document: Document, model: Model, stale: Collection[str] = ()
) -> None:
    """`stale` are the keys for which another document has the value that ran."""
    tables = _other_math()
    switches = tables["always"] | tables[f"only_{document}"]
    if model.ops(Experts):
        switches |= tables["with_experts"]
    for key in switches.keys() - set(stale):
        settings.require_off(key, *switches[key])


def refuse_unknown(
    settings: Settings, document: Document, sections: Collection[str] = ()
) -> list[str]:
    """Returns the unknown settings that may be ignored.

    `args` hold a whole run's settings, so there only a name that speaks of the model counts.
    """
    is_flat, harmless = document == "megatron_lm", []
    for key, value in sorted(settings.unread(sections).items()):
        name = key.rpartition(".")[2] if key.partition(".")[0] in sections else key
        if name in _names(document) or (is_flat and _is_of_a_server(name, settings)):
            continue
        # Text may be a secret.
        stated = f"{key} is {show(value) if isinstance(value, int | float) else 'set'}"
        is_other_business = is_flat or _is_a_path_or_label(name, value)
        if not _is_on(value) or (is_other_business and not _SPEAKS_OF_THE_MODEL.search(name)):
            harmless.append(key)
        elif {key, name} & set(settings.supplied.ignored):
            harmless.append(key)
            settings.note(f"{stated}. It was ignored, as --ignore-setting asked.")
        else:
            settings.refuse(
                f"{stated} in {settings.file}. It is not a stock setting, so it may "
                f"change the math. If you know that it does not, pass --ignore-setting {key}."
            )
    return harmless


def _is_on(value: Any) -> bool:
    if isinstance(value, str):
        return value.lower() not in ("", "none", "false") and value != "???"
    if isinstance(value, dict):
        return any(map(_is_on, value.values()))
    return not (value is None or (isinstance(value, int | float | list) and not value))


def _is_a_path_or_label(name: str, value: Any) -> bool:
    return isinstance(value, str) and ("/" in value or bool(_LABEL.search(name)))


def _is_of_a_server(name: str, settings: Settings) -> bool:
    return name.startswith(_SERVER_OPTIONS) and "rollout_batch_size" in settings.values


@cache
def _names(document: Document) -> frozenset[str]:
    texts = (_STOCK.joinpath(f"{n}.txt").read_text() for n in _LISTS[document])
    return frozenset(name for text in texts for name in re.sub("#.*", "", text).split())


@cache
def _other_math() -> dict[str, dict[str, list[object]]]:
    return tomllib.loads(_STOCK.joinpath("other_math.toml").read_text())
