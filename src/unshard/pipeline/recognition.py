"""How an earlier conversion's record relates to the one that is planned."""

import json
from collections.abc import Mapping

from isal.isal_zlib import crc32
from tokenizers import Tokenizer

from unshard.pipeline.planning import Planned
from unshard.pipeline.record import Record
from unshard.pipeline.target import Target
from unshard.tokenizer.carried import TEMPLATE
from unshard.tokenizer.export import SENTENCEPIECE_FILES

TELLING_FILES = ("config.json", "tokenizer.json", TEMPLATE)


def has_planned_bytes(earlier: Record, planned: Planned) -> bool:
    shards = {shard.file for shard in planned.target.plan.shards}
    small = {name: checksum for name, checksum in earlier.files.items() if name not in shards}
    return (
        earlier.weights_recipe == planned.weights_recipe
        and small == planned.small_checksums
        and (not earlier.is_adapter or earlier.base_fingerprint == planned.base_fingerprint)
    )


def is_current(earlier: Record, planned: Planned) -> bool:
    """Whether converting again would change nothing."""
    return (
        earlier.weights_recipe is not None
        and earlier.fingerprint == planned.fingerprint
        and vars(planned.description).items() <= vars(earlier).items()
        and has_planned_bytes(earlier, planned)
    )


def is_same_model(earlier: Record, planned: Planned) -> bool:
    """Whether it came from the same input, or from one that gives the same bytes."""
    return earlier.fingerprint == planned.fingerprint or has_planned_bytes(earlier, planned)


def is_same_in_format_1(
    earlier: Record, files: Mapping[str, bytes], planned: Planned, weights: Mapping[str, int]
) -> bool:
    """Its fingerprint followed another formula, so its `TELLING_FILES` and the checksums of the
    `weights` decide. While none are known, the answer is whether it could be the same."""
    about = planned.description
    # A file that has changed since tells nothing of what it was made from.
    whole = {name: data for name, data in files.items() if crc32(data) == earlier.files.get(name)}
    return (
        (earlier.weight_bytes, earlier.has_tokenizer) == (about.weight_bytes, about.has_tokenizer)
        and weights.items() <= earlier.files.items()
        and not _contradict(whole, planned.target)
    )


def _contradict(files: Mapping[str, bytes], target: Target) -> bool:
    """Later releases carry more over, so only what both have is compared."""
    config = json.loads(files.get("config.json", "{}"))
    # Where two classes compute the same, format 1 did not go by the one that the run names.
    math = {k: value for k, value in config.items() if k not in ("architectures", "model_type")}
    if any(value not in (None, target.config.get(key, value)) for key, value in math.items()):
        return True
    if not (target.tokenizer and "tokenizer.json" in files):
        return False
    ids = Tokenizer.from_buffer(files["tokenizer.json"]).get_vocab()
    template = str(target.tokenizer.chat_templates.get("default")).splitlines()
    return not ids.items() <= target.tokenizer.vocabulary.build().get_vocab().items() or (
        TEMPLATE in files and files[TEMPLATE].decode().splitlines() != template
    )


def behaves_alike(one: Record, other: Record) -> bool:
    """Whether Transformers reads the same bytes from both, so that one's proof holds for both."""

    def read_by_transformers(record: Record) -> dict[str, int]:
        return {name: crc for name, crc in record.files.items() if name not in SENTENCEPIECE_FILES}

    has_same_base = not one.is_adapter or one.base_fingerprint == other.base_fingerprint
    return has_same_base and read_by_transformers(one) == read_by_transformers(other)
