"""What NeMo and Megatron add to a tiktoken file, which itself holds only ranked byte strings."""

from dataclasses import dataclass

from unshard.sources.settings import Settings

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
PATTERNS = {
    "v1": _LEAD + r"+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
EARLY_SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
SPECIAL_TOKENS = (*EARLY_SPECIAL_TOKENS, "<mask>", "<pad>", "<cls>", "<sep>")


@dataclass(frozen=True, kw_only=True)
class Tiktoken:
    size: int = 1 << 17
    special_ids: int = 1000  # they come first; those without a name are `<SPECIAL_id>`
    special_tokens: tuple[str, ...] = SPECIAL_TOKENS
    pattern: str = PATTERNS["v2"]
    finds_typed_specials: bool = False


def read_sizes(settings: Settings, size_key: str, special_ids_key: str) -> tuple[int, int]:
    stored = settings.as_stored()  # `--set vocab_size` speaks of the embedding
    return (
        stored.count(size_key) or Tiktoken.size,
        stored.count(special_ids_key) or Tiktoken.special_ids,
    )


def special_tokens(listed: object, default: tuple[str, ...] = SPECIAL_TOKENS) -> tuple[str, ...]:
    return tuple(map(str, listed)) if listed and isinstance(listed, list) else default
