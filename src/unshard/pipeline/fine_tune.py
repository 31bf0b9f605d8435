"""Puts an adapter over its base, as one checkpoint that holds the tensors of both."""

from dataclasses import replace

from unshard.containers.place import Place
from unshard.containers.tensor import Tensor, concatenate
from unshard.errors import Refusal
from unshard.families import differences
from unshard.sources import locate
from unshard.sources.checkpoint import Checkpoint, Inventory, TokenizerSource
from unshard.sources.roles import EMBEDDING, HEAD, Parameter
from unshard.sources.settings import Supplied
lazy from unshard.pipeline import base_folder


def load_base(adapter: Checkpoint, supplied: Supplied) -> Checkpoint:
    """With the tokenizer that the fine-tune used."""
    about, place = adapter.inventory.adapter, supplied.base
    if not place:
        named = f"; the run calls it {about.trained_on!r}" if about.trained_on else ""
        raise Refusal(
            f"This is an adapter ({about.name}). Pass --base with the checkpoint or Transformers "
            f"folder that it was trained on{named}."
        )
    try:
        base = _load(place, adapter, supplied)
    except Refusal as refusal:
        raise Refusal(*(f"--base: {cause}" for cause in refusal.args)) from None
    return replace(base, tokenizer=_tokenizer(adapter.tokenizer, base.tokenizer))


def _load(place: Place, adapter: Checkpoint, supplied: Supplied) -> Checkpoint:
    if base_folder.is_one(place):
        return base_folder.load(place, adapter.model)
    base = locate.load(place, supplied)
    if base.inventory.adapter.low_ranks:
        raise Refusal(f"{place} is an adapter itself, and no whole model.")
    if found := differences.of_an_adapter(adapter.model, base.model):
        raise Refusal(found)
    return base


def _tokenizer(own: TokenizerSource, of_base: TokenizerSource) -> TokenizerSource:
    if own.packed or own.obstacle or not (of_base.packed or of_base.default_ids):
        return replace(own, generation=of_base.generation | own.generation)
    template = own.chat_template or of_base.chat_template
    return replace(of_base, generation=of_base.generation | own.generation, chat_template=template)


def over(base: Checkpoint, adapter: Checkpoint, is_merged: bool) -> Checkpoint:
    theirs, own, model = base.inventory, adapter.inventory, base.model
    parameters = theirs.parameters | own.parameters
    if HEAD in own.adapter.low_ranks and model.head and EMBEDDING in parameters:
        model = replace(model, head=model.head.but(tied=False))
        parameters.setdefault(HEAD, parameters[EMBEDDING])
        for role in parameters.keys() & {HEAD.of("B"), HEAD.of("magnitude")}:
            parameters[role] = _padded_alike(parameters[role], base.embedding_rows)
    if is_merged and (adapter.model.context or 0) > (model.context or 0):
        model = model.but(context=adapter.model.cite("context"))
    return replace(
        base,
        format=f"{adapter.format}, {own.adapter.name}",
        step=adapter.step,
        model=model,
        inventory=Inventory(
            parameters=parameters,
            unplaced=theirs.unplaced,
            copies=theirs.copies + own.copies,
            dropped=theirs.dropped | own.dropped,
            stored=theirs.stored + own.stored,
            notes=theirs.notes,
            adapter=own.adapter,
        ),
        unknown_settings=sorted({*base.unknown_settings, *adapter.unknown_settings}),
        notes=adapter.notes + [f"The base: {n}" for n in base.notes if n not in adapter.notes],
        place=adapter.place,
        figures=adapter.figures,
    )


def _padded_alike(factor: Parameter, rows: int) -> Parameter:
    """Another tensor-parallel size pads the vocabulary to another number of rows."""
    whole = concatenate(factor.pieces, 0)
    if whole.shape[0] < rows:
        more = Tensor.zeros(whole.dtype, (rows - whole.shape[0], *whole.shape[1:]))
        whole = concatenate([whole, more], 0)
    return Parameter([whole.slice(0, 0, rows)], factor.arrangement)
