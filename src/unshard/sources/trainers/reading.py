"""From a trainer's settings to a checkpoint: the steps that the trainers share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from unshard.containers.place import Place
from unshard.errors import Refusal
from unshard.sources.adapters.scheme import Scheme
from unshard.sources.checkpoint import Checkpoint, Padding, TokenizerSource
from unshard.sources.megatron import megatron_lm, provider
from unshard.sources.megatron.megatron_lm import Weights
from unshard.sources.model import Model
from unshard.sources.settings import Settings
from unshard.sources.trainers import transformers_config
from unshard.sources.trainers.model_types import ModelType

_TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json", "tokenizer.model"}


@dataclass(frozen=True)
class Math:
    """What a run's settings say of its model."""

    model: Model
    padding: Padding
    unknown: list[str] = field(default_factory=list)
    named_class: str = ""


def read_math(settings: Settings, kind: ModelType, unknown: list[str]) -> Math:
    """`settings` have the names of Megatron-Bridge's providers."""
    model = provider.read_model(settings, [kind.provider])
    return Math(model, provider.read_padding(settings), unknown, kind.architecture)


def restated_in(config: Settings, values: Mapping[str, Any]) -> Settings:
    return config.beside(values, f"{config.file}, in Megatron's words")


def finish(
    trainer: str,
    weights: Weights,
    state: Mapping[str, Any],
    settings: Settings,
    math: Math,
    lora: Scheme | None = None,
) -> Checkpoint:
    checkpoint = megatron_lm.finish(
        trainer, weights, state, settings, math.model, math.padding, math.unknown, lora
    )
    return replace(checkpoint, named_class=math.named_class)


def require_vocabulary(checkpoint: Checkpoint, config: Settings) -> None:
    """Another model's config would have trained rows cut off as padding."""
    if checkpoint.inventory.adapter.low_ranks:
        return
    padding, rows = checkpoint.padding, checkpoint.embedding_rows
    if padding and padding.outright and rows >= padding.outright + padding.multiple:
        raise Refusal(
            f"vocab_size is {padding.outright:,} in {config.file}, but {rows:,} rows are stored, "
            "which is more than padding. It seems to belong to another model."
        )


def tokenizer_in(folder: Place | None) -> Place | None:
    return folder if folder and _TOKENIZER_FILES & set(folder.names()) else None


def tokenizer_folder(settings: Settings, saved: Place) -> Place | None:
    """These trainers use the tokenizer of the model that they start from."""
    return tokenizer_in(saved) or tokenizer_in(transformers_config.base_folder(settings))


def with_tokenizer(checkpoint: Checkpoint, folder: Place | None, named: str | None) -> Checkpoint:
    source = TokenizerSource(
        kind="transformers",
        named=named,
        packed=(folder,) if folder else (),
        generation=checkpoint.tokenizer.generation,
    )
    return replace(checkpoint, tokenizer=source)
