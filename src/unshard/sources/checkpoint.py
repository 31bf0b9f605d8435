"""What loading gives: the math, the tensors by role, and where the vocabulary is."""

from dataclasses import dataclass, field
from typing import Any, Literal

from unshard.containers.place import Place, stays_inside
from unshard.containers.tensor import Tensor
from unshard.sources.adapters.adapter import NO_ADAPTER, Adapter
from unshard.sources.model import Model
from unshard.sources.roles import EMBEDDING, Parameter, Role
from unshard.sources.tiktoken_settings import Tiktoken


@dataclass
class Inventory:
    """Every stored tensor is a parameter, a copy of one, dropped with a reason, or unplaced."""

    parameters: dict[Role, Parameter] = field(default_factory=dict)
    unplaced: list[list[Tensor]] = field(default_factory=list)  # the pieces of those with no role
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # must be equal
    dropped: dict[str, str] = field(default_factory=dict)
    # The model's tensors as their container has them, before any role. They are its identity.
    stored: list[Tensor] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    adapter: Adapter = NO_ADAPTER  # whose factors are among the parameters


@dataclass(frozen=True, kw_only=True)
class Spacing:
    """The options of NeMo's and Megatron's wrapper around sentencepiece."""

    keeps_extra_spaces: bool = False
    trimmed_piece: str | None = None  # dropped where it opens a text between two special tokens


@dataclass(frozen=True, kw_only=True)
class TokenizerSource:
    """How the training run turned text into ids."""

    kind: (
        Literal["sentencepiece", "transformers", "gpt2", "wordpiece", "bytes", "tiktoken"] | None
    ) = None
    named: str | None = None  # what the config calls it; suggested to the user, never followed
    packed: tuple[Place, ...] = ()  # a file or folder; for gpt2, the vocabulary and the merges
    obstacle: str | None = None  # why the packed files cannot be used
    lowercase: bool = False
    tiktoken: Tiktoken | None = None
    spacing: Spacing = field(default_factory=Spacing)
    additions: Literal["none", "sentinels", "nemo-t5", "megatron", "seqio"] = "none"
    extra_tokens: tuple[str, ...] = ()  # appended before the additions
    named_tokens: dict[str, str] = field(default_factory=dict)  # bos, eos or pad -> token
    sentinels: int = 0
    sentinels_first: bool = False
    sentinels_reversed: bool = False
    ul2_modes: bool = False
    by_spelling: bool = False  # it cut texts into tokens first, and then looked those up
    adds_bos: bool = False
    adds_eos: bool = False
    decoder_start: Literal["bos", "pad"] | None = None
    default_ids: dict[str, int] = field(default_factory=dict)  # hold without a vocabulary
    generation: dict[str, Any] = field(default_factory=dict)  # as in generation_config.json
    chat_template: str | None = None


@dataclass(frozen=True, kw_only=True)
class Padding:
    """Megatron rounds the vocabulary up to a multiple, unless its size is set outright."""

    multiple: int
    outright: int | None
    setting: str  # the one that sets it outright


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    format: str
    step: int | None
    model: Model
    inventory: Inventory
    tokenizer: TokenizerSource
    padding: Padding | None
    unknown_settings: list[str]
    notes: list[str]
    named_class: str = ""  # what the run calls its model; it decides where several classes fit
    place: Place | None = None  # the save, which a run folder only leads to
    figures: dict[str, float] = field(default_factory=dict)  # see trainer_figures.py

    @property
    def embedding_rows(self) -> int:
        return sum(piece.shape[0] for piece in self.inventory.parameters[EMBEDDING].pieces)


def find_packed(named: str | None, folders: list[Place]) -> Place | None:
    """A file or folder in the checkpoint with the name that the config gives."""
    path = (named or "").removeprefix("nemo:").replace("\\", "/").rstrip("/")
    for name in (path, path.rpartition("/")[2]):
        for folder in folders:
            if name.strip(".") and stays_inside(name):
                place = folder / name
                if place.exists():
                    return place
    return None
