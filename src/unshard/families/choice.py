"""Chooses the class by a round trip: from the model to a config, and from that to its math."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from unshard.discovery import import_all
from unshard.errors import Refusal, some
from unshard.families import differences, norms
from unshard.families.family import Config, Edit, Family, Unfit
from unshard.sources.model import Cited, Model
from unshard.sources.roles import Owner


@dataclass(frozen=True)
class Fit:
    """A family's try at a model. It fits if there are no `objections`."""

    family: Family
    architecture: str
    config: Config
    source: Model
    computed: Model  # what the class computes from `config`
    edits: dict[Owner, list[Edit]]  # by block, or by stack for a final norm
    folds: int  # how many kinds were needed
    objections: list[str]
    distance: int  # how far it is from fitting
    fault_in_version_4: str | None


def families() -> list[Family]:
    values = (v for module in import_all("unshard.families") for v in vars(module).values())
    return list({v.architecture: v for v in values if isinstance(v, Family)}.values())


def choose(
    model: Model,
    named_class: str = "",
    encoder_only: bool = False,
    has_other_tokenizer: Callable[[], bool] = lambda: False,
) -> Fit:
    if encoder_only and "encoder" not in model.stacks:
        raise Refusal("--encoder-only needs a T5 model, and this one is a decoder.")
    fits, unfit = [], []
    for family in families():
        try:
            fits.append(_try(family, model, encoder_only))
        except Unfit as reason:
            unfit.append(f"{family.architecture} {reason}")

    def preference(fit: Fit) -> tuple[object, ...]:
        is_named = fit.family.model_type.replace("_", "") in named_class.lower()
        in_version_4 = bool(fit.fault_in_version_4)
        return fit.distance, in_version_4, not is_named, fit.folds, fit.architecture

    fits.sort(key=preference)
    exact = [fit for fit in fits if not fit.objections]
    for fit in exact:
        if not (fit.family.loads_qwens_tokenizer and has_other_tokenizer()):
            return fit
    if exact:
        raise Refusal(
            f"Only {exact[0].architecture} computes this model, and Transformers 5 would load its "
            "tokenizer as Qwen's, which gives other ids. Pass --no-tokenizer."
        )
    if not fits:
        raise Refusal(f"No Transformers class computes this model: {some(unfit, len(unfit))}.")
    nearest = fits[0]
    raise Refusal(
        f"No Transformers class computes this model. The nearest is {nearest.architecture}, but "
        + "; ".join(nearest.objections)
        + "."
    )


def _try(family: Family, model: Model, encoder_only: bool) -> Fit:
    config = family.config(model)
    plain = {key: v.value if isinstance(v, Cited) else v for key, v in config.items()}
    computed, architecture = family.computes(plain), family.architecture
    if encoder_only:
        if not family.encoder_architecture:
            raise Unfit("has no encoder")
        model, computed = model.encoder_only(), computed.encoder_only()
        architecture = family.encoder_architecture
        config = config | {"is_encoder_decoder": False, "use_cache": False}
        config.pop("decoder_layers", None)
    edits: dict[Owner, list[Edit]] = defaultdict(list)
    folded, folds = _fold(family, model, computed, edits)
    found = differences.between(folded, computed)
    objections = [_describe(difference, blocks) for difference, blocks in found.items()]
    distance = sum(10 if difference.field == "op" else 1 for difference in found)
    fault = family.fault_in_version_4(plain)
    return Fit(
        family, architecture, config, model, computed, edits, folds, objections, distance, fault
    )


def _fold(
    family: Family, model: Model, computed: Model, edits: dict[Owner, list[Edit]]
) -> tuple[Model, int]:
    """The model after the family's exact rewrites, and how many kinds of them applied."""
    wanted, used = dict(computed.blocks()), set()
    blocks = defaultdict(list)
    for owner, block in model.blocks():
        for fold in (norms.as_the_class_stores, *family.folds) if owner in wanted else ():
            if folded := fold(block, wanted[owner]):
                used |= {fold} if folded.block != block else set()
                block = folded.block
                edits[owner].append(folded.edit)
        blocks[owner.stack].append(block)
    stacks = {name: replace(s, blocks=tuple(blocks[name])) for name, s in model.stacks.items()}
    return norms.fold_final(replace(model, stacks=stacks), computed, edits), len(used)


def _describe(difference: differences.Difference, blocks: list[str]) -> str:
    field, mine, theirs, origin = difference
    where = f"in {some(blocks, 1)}, " if blocks else ""
    cited = f" ({origin})" if origin and not origin.startswith("fixed in") else ""
    return f"{where}`{field}` is {mine}{cited}, where the class has {theirs}"
