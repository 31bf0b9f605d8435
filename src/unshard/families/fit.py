"""A family's try at a model: to a config, from that to its math, and what then differs."""

from collections import defaultdict
from dataclasses import dataclass, replace

from unshard.errors import some
from unshard.families import differences, head, norms
from unshard.families.family import Config, Edits, Family, Unfit
from unshard.sources.model import Cited, Model


@dataclass(frozen=True)
class Fit:
    """It fits if there are no `objections`."""

    family: Family
    architecture: str
    config: Config
    source: Model
    folded: Model  # the same after the family's exact rewrites
    computed: Model  # what the class computes from `config`
    edits: Edits
    folds: int  # how many kinds were needed
    objections: list[str]
    distance: int  # how far it is from fitting
    fault_in_version_4: str | None


def attempt(family: Family, model: Model, encoder_only: bool) -> Fit:
    config = family.config(model)
    plain = {key: v.value if isinstance(v, Cited) else v for key, v in config.items()}
    computed, architecture = family.computes(plain), family.architecture
    if encoder_only:
        if not family.encoder_architecture:
            raise Unfit("has no class for its encoder alone")
        model, computed = model.encoder_only(), computed.encoder_only()
        architecture = family.encoder_architecture
        config = config | {"is_encoder_decoder": False, "use_cache": False}
        config.pop("decoder_layers", None)
    edits: Edits = defaultdict(list)
    folded, folds = _fold(family, model, computed, edits)
    found = differences.between(folded, computed)
    objections = [_describe(difference, blocks) for difference, blocks in found.items()]
    objections += filter(None, [family.fault(plain)])
    distance = sum(10 if difference.field in ("op", "the layers") else 1 for difference in found)
    fault = family.fault_in_version_4(plain)
    return Fit(
        family,
        architecture,
        config,
        model,
        folded,
        computed,
        edits,
        folds,
        objections,
        distance,
        fault,
    )


def _fold(family: Family, model: Model, computed: Model, edits: Edits) -> tuple[Model, int]:
    """The model after the family's exact rewrites, and how many kinds of them applied."""
    wanted, used = dict(computed.blocks()), set()
    blocks = defaultdict(list)
    if family.fold_of_the_stream:
        model = family.fold_of_the_stream(model, computed, edits)
    for owner, block in model.blocks():
        for fold in (norms.as_the_class_stores, *family.folds) if owner in wanted else ():
            if folded := fold(block, wanted[owner]):
                used |= {fold} if folded.block != block else set()
                block = folded.block
                edits[owner].append(folded.edit)
        blocks[owner.stack].append(block)
    stacks = {name: replace(s, blocks=tuple(blocks[name])) for name, s in model.stacks.items()}
    model = norms.fold_final(replace(model, stacks=stacks), computed, edits)
    return head.fold(model, computed, edits), len(used)


def _describe(difference: differences.Difference, blocks: list[str]) -> str:
    field, mine, theirs, origin = difference
    where = f"in {some(blocks, 1)}, " if blocks else ""
    cited = f" ({origin})" if origin and not origin.startswith("fixed in") else ""
    return f"{where}`{field}` is {mine}{cited}, where the class has {theirs}"
