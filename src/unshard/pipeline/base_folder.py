"""A Transformers folder as an adapter's base: its weights by role, under the adapter's settings.

Training imported them by rearranging, and ran them with its own math. So the folder's config only
has to agree, and the math is the adapter's.
"""

from dataclasses import replace
from typing import Any

from unshard.containers import model_folder
from unshard.containers.documents import read_typed_json
from unshard.containers.place import Place
from unshard.containers.tensor import Tensor
from unshard.errors import Refusal, some
from unshard.families import differences
from unshard.families.choice import families
from unshard.families.family import Unfit
from unshard.families.fit import Fit, attempt
from unshard.families.foreign_config import computed_by
from unshard.families.tensors import Tensors
from unshard.sources.checkpoint import Checkpoint, Inventory, TokenizerSource
from unshard.sources.model import Model
from unshard.sources.roles import Parameter, Role
from unshard.tokenizer.transformers_folder import VOCABULARY_FILES
from unshard.weights import inverse
from unshard.weights.rules import Change, Expression, RaisedToZero, Shifted

FORMAT = "Transformers"
_REMEDY = "If it is the right base, pass the Megatron or NeMo checkpoint that training loaded."


def is_one(place: Place) -> bool:
    return (place / "config.json").is_file()


def load(folder: Place, trained: Model) -> Checkpoint:
    config = read_typed_json(folder / "config.json")
    if config.get("quantization_config"):
        raise Refusal(f"The base {folder} is quantized. Pass one with unquantized weights.")
    fit = _fit(config, trained)
    context = config.get("max_position_embeddings")
    return Checkpoint(
        format=FORMAT,
        step=None,
        model=fit.folded.but(context=context if type(context) is int else trained.context),
        inventory=_inventory(folder, config, fit),
        tokenizer=_tokenizer(folder, config),
        padding=None,
        unknown_settings=[],
        notes=[],
        named_class=fit.architecture,
        place=folder,
    )


def _fit(config: dict[str, Any], trained: Model) -> Fit:
    kind = config.get("model_type")
    if not (family := next((f for f in families() if f.model_type == kind), None)):
        raise Refusal(f"The base's model_type is {kind!r}, which unshard does not know. {_REMEDY}")
    try:
        fit = attempt(family, trained, encoder_only=False)
    except Unfit as reason:
        raise Refusal(f"The adapter was not trained on this base, whose class {reason}.") from None
    if fit.objections:
        raise Refusal(
            f"The adapter's settings disagree with the base's class, {fit.architecture}: "
            f"{'; '.join(fit.objections)}. {_REMEDY}"
        )
    if found := differences.of_an_adapter(fit.folded, computed_by(config, fit)):
        raise Refusal(f"{found} {_REMEDY}")
    return fit


def _inventory(folder: Place, config: dict[str, Any], fit: Fit) -> Inventory:
    stored, inventory = model_folder.open_weights(folder, config), Inventory()
    table = stored.get(f"{fit.family.names.embedding}.weight")
    rows = table.shape[0] if table and table.shape else 0
    as_trained = Tensors(fit, rows, rows)
    rules = Tensors(replace(fit, source=fit.computed, edits={}), rows, rows).rules()
    if missing := [rule.target for rule in rules if rule.target not in stored]:
        raise Refusal(f"The base lacks tensors that the adapter's settings imply: {some(missing)}.")
    for rule in rules:
        inventory.stored.append(tensor := stored.pop(rule.target))
        for role, weight in inverse.weights_in(tensor, rule):
            inventory.parameters[role] = Parameter([weight])
            _require_as_trained(role, weight, as_trained)
    inventory.dropped = dict.fromkeys(stored, "the base's class does not use it")
    return inventory


def _require_as_trained(role: Role, weight: Tensor, trained: Tensors) -> None:
    if not trained.is_in_source(role):
        is_norm = len(weight.shape) == 1 and not role.is_bias and "norm" in role.part
        if not is_norm and any(block.floats().any() for _, block in weight.blocks(1 << 20)):
            raise Refusal(f"The adapter was trained without {weight.name}, which is not zeros.")
    elif _changes_more_than_a_norm(trained.edited(role, trained.take(role))):
        raise Refusal(
            f"With {weight.name} as it is, the adapter's settings compute another function than "
            f"the base does. {_REMEDY}"
        )


def _changes_more_than_a_norm(weight: Expression) -> bool:
    """Importing restates a norm's weight, as a conversion does."""
    if isinstance(weight, Shifted | RaisedToZero):
        return _changes_more_than_a_norm(weight.inner)
    return isinstance(weight, Change)


def _tokenizer(folder: Place, config: dict[str, Any]) -> TokenizerSource:
    if set(VOCABULARY_FILES) & set(folder.names()):
        return TokenizerSource(kind="transformers", packed=(folder,))
    ids = {role: config.get(f"{role}_token_id") for role in ("bos", "eos", "pad")}
    file = folder / "generation_config.json"
    return TokenizerSource(
        default_ids={role: value for role, value in ids.items() if type(value) is int},
        generation=read_typed_json(file) if file.is_file() else {},
    )
