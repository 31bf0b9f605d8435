"""Whether two conversions are the same."""

import hashlib
import json
from collections.abc import Container, Iterable

from unshard.containers.canonical import canonical_text
from unshard.containers.inputs import Inputs
from unshard.containers.storage import Storage
from unshard.containers.tensor import Chunk, Tensor
from unshard.pipeline.options import Options, parse_size
from unshard.pipeline.target import Target
from unshard.sources.checkpoint import Checkpoint
from unshard.weights.plan import Shard, storages_of


def fingerprint(checkpoint: Checkpoint, inputs: Inputs, options: Options, target: Target) -> str:
    """What went in: the stored tensors, the documents and the options that made a difference.

    Stored models are known by it, so it holds no name or order of our own.
    """
    inventory, plan = checkpoint.inventory, target.plan
    left_out = (
        piece for role in target.unread_roles for piece in inventory.parameters[role].pieces
    )
    unread = {storage for piece in left_out for storage in piece.storages()}
    unread -= set(storages_of(plan.shards))
    is_cast = any(
        output.dtype != output.default_dtype
        for output in plan.outputs
        if output.rule.expression.roles
    )
    chosen = {
        "adapter": options.adapter,
        "dtype": is_cast and options.dtype,
        "encoder_only": options.encoder_only,
        "max_shard_size": len(plan.shards) > 1 and parse_size(options.max_shard_size),
        "no_tokenizer": not target.exports_tokenizer,
        "set": options.set,
    }
    in_effect = canonical_text("The options", {key: v for key, v in chosen.items() if v})
    return _digest([_each(inventory.stored, unread), sorted(inputs.documents), in_effect])


def of_weights(checkpoint: Checkpoint) -> str:
    return _digest(_each(checkpoint.inventory.stored))


def _each(tensors: list[Tensor], unread: Container[Storage] = ()) -> list[str]:
    return sorted(
        _digest([tensor.name, tensor.dtype, tensor.shape, sorted(map(Chunk.describe, chunks))])
        for tensor in tensors
        if (chunks := [chunk for chunk in tensor.chunks if chunk.storage not in unread])
    )


def recipe(shards: Iterable[Shard]) -> str:
    return _digest([shard.recipe for shard in shards])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
