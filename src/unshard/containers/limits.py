"""Bounds on what a stranger's file can make us read or build. All lie far above real use."""

from unshard.errors import Refusal

HEADER_BYTES = 512 << 20  # a pickle, an index or a vocabulary that is read whole
CONFIG_BYTES = 16 << 20  # YAML and gin
LINE = 16 << 20  # characters, in a text to evaluate on
NESTING = 100
CONFIG_VALUES = 1_000_000  # with YAML aliases expanded
ENTRIES = 2_000_000  # tensors, chunks, or members of an archive
SPECIAL_TOKENS = 100_000  # sentinels, or tiktoken's special ids
UNPACKED_CHUNK_BYTES = 64 << 30
ARCHIVE_RATIO = 200  # weights hardly compress; this applies beyond the allowance below
ARCHIVE_ALLOWANCE = 256 << 20


def enforce(name: object, what: str, value: int, limit: int) -> None:
    if value > limit:
        raise Refusal(f"{name} is past the limit on {what}: {value:,}, where {limit:,} is allowed.")
