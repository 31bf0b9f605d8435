"""What a family is: one Transformers class, told as a config and as the math of that config."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from unshard.families.scope import Scope, Weight
from unshard.sources.model import Activation, Block, Model, Op
from unshard.sources.roles import Owner, Part, Role
from unshard.weights.rules import Expression

Config = dict[str, Any]  # as a family states it, a value from the checkpoint is `Cited`
Edit = Callable[[Role, Expression], Expression]
Edits = dict[Owner, list[Edit]]  # by block, or by the stack or model for what is in no block

ACTIVATIONS: dict[Activation, str] = {
    "gelu": "gelu",
    "gelu_tanh": "gelu_new",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "relu": "relu",
    "relu2": "relu2",
}


class Unfit(Exception):
    """The class cannot even be configured for this model. It completes "The class ..."."""


class Folded(NamedTuple):
    """A block that computes the same as another, once `edit` has changed that one's weights."""

    block: Block
    edit: Edit = lambda role, weight: weight


# Takes the source's block and the class's. It brings the first closer to the second, if it can.
Fold = Callable[[Block, Block], Folded | None]


@dataclass(frozen=True)
class BlockNames:
    module: str
    norm_before: str
    norm_after: str = ""
    parts: Mapping[Part, str] = field(default_factory=dict)  # those that the op names otherwise
    weights: Callable[[Any, Scope], Iterator[Weight]] | None = None  # in place of the op's own


@dataclass(frozen=True)
class InPeft:
    """PEFT goes by the modules of the loaded model, where the experts are one stack."""

    renamed: Mapping[str, str] = field(default_factory=dict)  # what from_pretrained replaces
    alternates_gate_and_up: bool = False  # in that stack
    refused: tuple[str, ...] = ()  # modules on which PEFT takes no adapter

    def once_loaded(self, name: str) -> str:
        for in_files, loaded in self.renamed.items():
            name = name.replace(in_files, loaded)
        return name


@dataclass(frozen=True)
class Names:
    """Where a class keeps its tensors. `{stack}`, `{layer}` and `{position}` are filled in."""

    blocks: Mapping[str, BlockNames]  # by the op's kind
    layer: str = "model.layers.{layer}"
    embedding: str = "model.embed_tokens"
    untied_embedding: str = ""  # where each stack wants a copy, if the head is not tied
    positions: str = ""
    final_norm: str = "model.norm"
    head: str = "lm_head"
    head_bias: str = ""  # a matrix of one row
    transposed: bool = False  # the blocks' matrices are [in, out]
    in_peft: InPeft = field(default_factory=InPeft)
    # The order of the tensors is part of the bytes by which stored folders are recognised.
    first_in_layer: tuple[Part, ...] = ()
    zeros_last: bool = False

    def with_peft(self, **differences: Any) -> Names:
        return replace(self, in_peft=InPeft(**differences))

    def but(self, kind: str, **changes: Any) -> Names:
        """These names, with other ones in one kind of block."""
        return replace(self, blocks={**self.blocks, kind: replace(self.blocks[kind], **changes)})


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    model_type: str
    config: Callable[[Model], Config]  # its best try, whether or not the model fits
    computes: Callable[[Config], Model]
    names: Names
    folds: tuple[Fold, ...]
    fold_of_the_stream: Callable[[Model, Model, Edits], Model] | None = None  # before those
    fault: Callable[[Config], str | None] = lambda config: None  # though its logits are right
    fault_in_version_4: Callable[[Config], str | None] = lambda config: None
    other_names: str = ""  # a pattern for what runs call it, if that is not its model_type
    is_last_resort: bool = False  # for math that a better-known class computes too
    encoder_architecture: str | None = None
    # Transformers 5 loads Qwen's tokenizer with this pattern for words, whatever the files say.
    forced_words: str = ""


def first[AnOp: Op](model: Model, kind: type[AnOp]) -> AnOp:
    if not (ops := model.ops(kind)):
        raise Unfit(f"needs {kind.__name__}")
    return ops[0]


def absent_from_version_4(config: Config) -> str:
    return "this class does not exist"


def activation_named(name: str) -> Activation:
    aliases = {"gelu_python": "gelu", "gelu_pytorch_tanh": "gelu_new"}
    return {theirs: ours for ours, theirs in ACTIVATIONS.items()}[aliases.get(name, name)]


def require_even_heads(config: Config) -> None:
    if config["hidden_size"] % config["num_attention_heads"]:
        raise Unfit("needs a hidden size that the heads divide")
