"""Finds each parameter and buffer in the files, by the renamings that from_pretrained applies."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from transformers import core_model_loading as renaming
from transformers.conversion_mapping import get_model_conversion_mapping

from unshard.errors import Refusal
from unshard.parity import streaming

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor

_FLOATS = ("float32", "float16", "bfloat16", "float64")


@dataclass
class Loading:
    """All by the names in the model's state dict."""

    pieces: dict[str, Any] = field(default_factory=dict)  # as `StoredWeight` takes them
    faults: dict[str, str] = field(default_factory=dict)
    homes: dict[str, str] = field(default_factory=dict)  # a stored name -> where it goes
    notes: list[str] = field(default_factory=list)


def find(model: Any, written_config: Mapping[str, Any], stored: Mapping[str, Tensor]) -> Loading:
    loading, wanted = Loading(), model.state_dict()
    _rename(model, wanted, stored, loading)
    _tie(model, written_config, loading)
    for name, parameter in wanted.items():
        pieces, shape = loading.pieces.get(name), tuple(parameter.shape)
        if not pieces:
            loading.faults[name] = f"{name} is missing"
        elif fault := _misfit(name, pieces, shape):
            loading.faults[name] = fault
            del loading.pieces[name]
    return loading


def _rename(
    model: Any, wanted: dict[str, torch.Tensor], stored: Mapping[str, Tensor], loading: Loading
) -> None:
    transforms = get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, renaming.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, renaming.WeightConverter)]
    converter_of = {pattern: c for c in converters for pattern in c.source_patterns}
    lists: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=renaming.dot_natural_key):
        prefix, tensor = model.base_model_prefix, stored[key]
        name, pattern = renaming.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name not in wanted:
            continue
        if tensor.dtype not in _FLOATS:
            raise Refusal(f"{key} is {tensor.dtype}. Quantized models cannot be verified.")
        loading.homes[key] = name
        if pattern:
            lists[name][pattern].append(tensor)
        else:
            loading.pieces[name] = [tensor]

    for name, by_pattern in lists.items():
        converter = converter_of[next(iter(by_pattern))]
        _require_stacking(name, converter)
        columns = [by_pattern[pattern] for pattern in converter.source_patterns]
        if len({len(column) for column in columns}) == 1:
            loading.pieces[name] = [list(pieces) for pieces in zip(*columns, strict=True)]


def _require_stacking(name: str, converter: Any) -> None:
    """Transformers 5 holds all experts in one parameter, where files hold them apart."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    stacking = [(renaming.MergeModulelist, 0), (renaming.Concatenate, 1)]
    if steps != stacking[: len(steps)]:
        raise Refusal(f"Transformers converts {name} on loading in a way that cannot be verified.")


def _tie(model: Any, written_config: Mapping[str, Any], loading: Loading) -> None:
    head = model.get_output_embeddings()
    for name, source in model.all_tied_weights_keys.items():
        is_head = head is model.get_submodule(name.rpartition(".")[0])
        # Version 5 reports every T5 as tied, whatever the file says.
        if is_head and not written_config.get("tie_word_embeddings", True):
            continue
        own, theirs = loading.pieces.get(name), loading.pieces.get(source)
        if is_head and own and "scale_decoder_outputs" in written_config:
            loading.notes.append("Transformers 5 saved this folder. Version 4 would tie its head.")
        elif own and theirs and not _are_equal(own[0], theirs[0]):
            # Versions 4 and 5 would then keep different ones.
            loading.faults[name] = f"config.json ties {name} to {source}, but the two differ"
        elif theirs or own:
            loading.pieces[name] = loading.pieces[source] = theirs or own


def _are_equal(one: Tensor, other: Tensor) -> bool:
    cpu = torch.device("cpu")
    blocks = zip(*(t.blocks(streaming.BLOCK_ELEMENTS) for t in (one, other)), strict=True)
    return one is other or (
        one.shape == other.shape
        and all(
            torch.equal(streaming.load(a, cpu), streaming.load(b, cpu)) for (_, a), (_, b) in blocks
        )
    )


def _misfit(name: str, pieces: Any, shape: tuple[int, ...]) -> str:
    if not isinstance(pieces[0], list):
        found, stored = pieces[0].shape, pieces[0].name
        return (
            ""
            if found == shape
            else f"{stored} is {list(found)}, and config.json implies {list(shape)}"
        )
    if len(pieces) != shape[0]:
        return f"the files have {len(pieces)} parts of {name}, and config.json implies {shape[0]}"
    misfits = (
        _misfit(name, [t], (shape[1] // len(own), *shape[2:])) for own in pieces for t in own
    )
    return next(filter(None, misfits), "")
