"""How an earlier conversion's record relates to the one that is planned."""

from collections.abc import Mapping
from typing import Any

from unshard.pipeline.planning import Planned
from unshard.pipeline.record import Record
from unshard.tokenizer.export import SENTENCEPIECE_FILES


def has_planned_bytes(earlier: Record, planned: Planned) -> bool:
    shards = {shard.file for shard in planned.target.plan.shards}
    small = {name: checksum for name, checksum in earlier.files.items() if name not in shards}
    return earlier.weights_recipe == planned.weights_recipe and small == planned.small_checksums


def is_current(earlier: Record, planned: Planned) -> bool:
    """Whether converting again would change nothing."""
    return (
        earlier.weights_recipe is not None
        and earlier.fingerprint == planned.fingerprint
        and vars(planned.description).items() <= vars(earlier).items()
        and has_planned_bytes(earlier, planned)
    )


def is_same_model(
    earlier: Record, config: Mapping[str, Any], planned: Planned, weights: Mapping[str, int]
) -> bool:
    """Whether it came from the same input, or from one that gives the same bytes.

    Format 1's fingerprint followed another formula, so there the checksums of the `weights`
    decide. While none are known, the answer is whether it could be.
    """
    if earlier.weights_recipe is not None:
        return earlier.fingerprint == planned.fingerprint or has_planned_bytes(earlier, planned)
    new, about = planned.target.config, planned.description
    return (
        (earlier.weight_bytes, earlier.has_tokenizer) == (about.weight_bytes, about.has_tokenizer)
        and all(new.get(k, v) == v or k.endswith("_token_id") for k, v in config.items())
        and weights.items() <= earlier.files.items()
    )


def behaves_alike(one: Record, other: Record) -> bool:
    """Whether Transformers reads the same bytes from both, so that one's proof holds for both."""

    def read_by_transformers(record: Record) -> dict[str, int]:
        return {name: crc for name, crc in record.files.items() if name not in SENTENCEPIECE_FILES}

    return read_by_transformers(one) == read_by_transformers(other)
