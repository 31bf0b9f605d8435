"""Chooses among the classes that compute a model, or refuses it with the nearest one's reasons."""

import re
from collections import defaultdict
from collections.abc import Callable

from unshard.discovery import values_of
from unshard.engines.notes import engine_notes
from unshard.errors import Refusal, some
from unshard.families.family import Family, Unfit
from unshard.families.fit import Fit, attempt
from unshard.sources.model import Model
from unshard.sources.ops.mlp import Mlp


def families() -> list[Family]:
    return values_of("unshard.families", Family)


def choose(
    model: Model,
    named_class: str = "",
    encoder_only: bool = False,
    splits_like_qwen: Callable[[str], bool] = lambda words: True,
) -> Fit:
    if encoder_only and "encoder" not in model.stacks:
        raise Refusal("--encoder-only needs a T5 model, and this one is a decoder.")
    fits, unfit = [], defaultdict(list)
    for family in families():
        try:
            fits.append(attempt(family, model, encoder_only))
        except Unfit as reason:
            unfit[str(reason)].append(family.architecture)

    def preference(fit: Fit) -> tuple[object, ...]:
        family, needs_version_5 = fit.family, bool(fit.fault_in_version_4)
        name = family.other_names or family.model_type.replace("_", "")
        is_named = bool(re.search(name, re.sub(r"[-_.]", "", named_class.lower())))
        unserved = [] if fit.objections else engine_notes(fit.architecture, fit.config, model)
        order = not is_named, needs_version_5, len(unserved), family.is_last_resort, fit.folds
        return fit.distance, *order, fit.architecture

    fits.sort(key=preference)
    for fit in (fit for fit in fits if not fit.objections):
        if not (words := fit.family.forced_words) or splits_like_qwen(words):
            return fit
        fit.objections.append("Transformers 5 would load another tokenizer. Pass --no-tokenizer")
    if not fits:
        reasons = ", or ".join(f"{reason} ({some(names, 1)})" for reason, names in unfit.items())
        raise Refusal(f"No Transformers class computes this model. Each {reasons}.")
    nearest = fits[0]
    raise Refusal(
        f"No Transformers class computes this model. {_what_it_is(model)}The nearest is "
        f"{nearest.architecture}, but {'; '.join(nearest.objections)}."
    )


def _what_it_is(model: Model) -> str:
    """Encoder-decoders have few classes, and these three choices decide among them."""
    if model.kind == "decoder":
        return ""
    positions = "learned" if model.embedding.learned_positions else "relative"
    mlp = "a gated" if any(op.gated for op in model.ops(Mlp)) else "an ungated"
    norm = model.stacks["encoder"].final_norm.kind
    return f"It is an encoder-decoder with {positions} positions, {norm} and {mlp} MLP. "
