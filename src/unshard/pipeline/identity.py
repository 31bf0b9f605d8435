"""Whether two conversions are the same."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from unshard.containers.canonical import canonical_text
from unshard.containers.inputs import Inputs
from unshard.containers.tensor import Chunk
from unshard.pipeline.options import Options, parse_size
from unshard.pipeline.target import Target
from unshard.sources.checkpoint import Checkpoint
from unshard.weights.plan import Shard, storages_of


def fingerprint(checkpoint: Checkpoint, inputs: Inputs, options: Options, target: Target) -> str:
    """What went in: the stored tensors, the documents and the options that made a difference.

    Stored models are known by it, so it holds no name or order of our own.
    """
    inventory, plan = checkpoint.inventory, target.plan
    left_out = (piece for role in plan.unused for piece in inventory.parameters[role].pieces)
    unread = {chunk.storage for piece in left_out for chunk in piece.chunks}
    unread -= set(storages_of(plan.shards))
    tensors = (
        _digest([tensor.name, tensor.dtype, tensor.shape, sorted(map(_describe, chunks))])
        for tensor in inventory.stored
        if (chunks := [chunk for chunk in tensor.chunks if chunk.storage not in unread])
    )
    is_cast = any(
        output.dtype != output.exact_dtype
        for output in plan.outputs
        if output.rule.expression.roles
    )
    chosen = {
        "dtype": is_cast and options.dtype,
        "encoder_only": options.encoder_only,
        "max_shard_size": len(plan.shards) > 1 and parse_size(options.max_shard_size),
        "no_tokenizer": not target.exports_tokenizer,
        "set": options.set,
    }
    in_effect = canonical_text("The options", {key: v for key, v in chosen.items() if v})
    return _digest([sorted(tensors), sorted(inputs.documents), in_effect])


def recipe(shards: Iterable[Shard]) -> str:
    """How each byte of these files comes about. Equal recipes give equal files."""
    digest = hashlib.sha256()
    for shard in shards:
        digest.update(shard.header)
        for _, output in shard.outputs:
            folds = [
                (len(rows), float(b.scale), float(b.shift)) for rows, b in output.placed_bands()
            ]
            chunks = list(map(_describe, output.tensor.chunks))
            digest.update(json.dumps([output.tensor.dtype, folds, chunks]).encode())
    return digest.hexdigest()


def _describe(chunk: Chunk) -> tuple[Any, ...]:
    return chunk.origin, chunk.shape, chunk.offset, chunk.strides, chunk.storage.checksum()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
