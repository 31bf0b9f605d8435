"""The plan: every output tensor with its source, dtype, file and offset. It reads no weights."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from unshard.containers import dtypes
from unshard.containers.computed import flattened
from unshard.containers.model_folder import ADAPTER_WEIGHTS
from unshard.containers.storage import Storage
from unshard.containers.tensor import Chunk, Shape, Tensor, concatenate
from unshard.errors import Causes, some
from unshard.sources.checkpoint import Inventory
from unshard.sources.roles import Arrangement, Role
from unshard.weights.bands import Band, joined, without_arithmetic
from unshard.weights.rules import Rule

PAGE = 4096


@dataclass(frozen=True, slots=True)
class Output:
    rule: Rule
    tensor: Tensor  # arranged as the target, in the stored dtype
    dtype: str
    # Its rows by the arithmetic that they need. Most need none, and there may be 100,000 outputs.
    folded_bands: tuple[Band, ...] = ()

    @staticmethod
    def of(rule: Rule, bands: list[Band], cast_to: str | None) -> Output:
        tensor = concatenate([band.tensor for band in bands], 0)
        is_plain = bands == [Band(tensor, rule.expression.roles)]
        kept = () if is_plain else tuple(bands)
        return Output(rule, tensor, cast_to or _default_dtype(tensor.dtype, kept), kept)

    @property
    def default_dtype(self) -> str:
        return _default_dtype(self.tensor.dtype, self.folded_bands)

    def unrounded(self) -> Tensor:
        """Its values before any cast, read from the source."""
        whole = joined(without_arithmetic([band for _, band in self.placed_bands()]))
        return flattened(whole.tensor, self.shape)

    @property
    def shape(self) -> Shape:
        return self.rule.shape or self.tensor.shape

    @property
    def size(self) -> int:
        return math.prod(self.tensor.shape)

    @property
    def nbytes(self) -> int:
        return self.size * dtypes.itemsize(self.dtype)

    def describe(self) -> list[object]:
        folds = [(b.tensor.shape[0], float(b.scale), float(b.shift)) for b in self.folded_bands]
        return [self.tensor.dtype, folds, list(map(Chunk.describe, self.tensor.chunks))]

    def placed_bands(self) -> Iterator[tuple[range, Band]]:
        start = 0
        for band in self.folded_bands or [Band(self.tensor, self.rule.expression.roles)]:
            yield range(start, start := start + band.tensor.shape[0]), band


def _default_dtype(stored: str, bands: tuple[Band, ...]) -> str:
    exact = stored if all(_is_exact(band, stored) for band in bands) else "float32"
    return next(filter(None, (band.rounds_to for band in bands)), exact)


def _is_exact(band: Band, stored: str) -> bool:
    """A power of two only moves the exponent, but in float16 it may underflow."""
    only_exponent = math.frexp(band.scale)[0] == 0.5 and stored != "float16"
    return not band.shift and (band.scale == 1 or only_exponent)


@dataclass(frozen=True)
class Shard:
    file: str
    header: bytes
    outputs: list[tuple[int, Output]]  # each with its offset in the file
    size: int

    @cached_property
    def recipe(self) -> str:
        """How each of its bytes comes about. Equal recipes give equal files."""
        digest = hashlib.sha256(self.header)
        for start in range(0, len(self.outputs), 1000):
            some_outputs = self.outputs[start : start + 1000]
            digest.update(json.dumps([output.describe() for _, output in some_outputs]).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class Plan:
    shards: list[Shard]
    copies: list[tuple[Tensor, Tensor]]  # source tensors that must be equal
    unused: dict[Role, str]  # each with the reason

    @property
    def outputs(self) -> list[Output]:
        return [output for shard in self.shards for _, output in shard.outputs]

    @property
    def nbytes(self) -> int:
        return sum(shard.size for shard in self.shards)

    @cached_property
    def parameters(self) -> int:
        return sum(output.size for output in self.outputs)

    @cached_property
    def dtype(self) -> str:
        return _commonest(self.outputs)


def storages_of(shards: list[Shard]) -> list[Storage]:
    tensors = (output.tensor for shard in shards for _, output in shard.outputs)
    return list(dict.fromkeys(storage for tensor in tensors for storage in tensor.storages()))


def make_plan(
    rules: list[Rule],
    inventory: Inventory,
    unused: Mapping[Role, str],
    dtype: str | None,
    max_shard_bytes: int | None,
) -> Plan:
    """Without a size for its shards, it is the plan of a PEFT folder."""
    parameters = inventory.parameters
    wanted = dict.fromkeys(role for rule in rules for role in rule.expression.roles)
    causes = Causes()
    if missing := [str(role) for role in wanted if role not in parameters]:
        causes.append(f"Tensors that the settings call for are missing: {some(missing)}.")
    extra = [
        p.pieces for role, p in parameters.items() if role not in wanted and role not in unused
    ]
    if names := list(dict.fromkeys(pieces[0].name for pieces in extra + inventory.unplaced)):
        causes.append(
            "The settings give no place to these tensors, and leaving them out could change the "
            f"model: {some(names)}."
        )

    outputs, misfits = [], Causes()
    for rule in rules:
        if all(role in parameters for role in rule.expression.roles):
            with misfits.gather():
                cast_to = dtype if rule.may_be_cast or dtype == "float32" else None
                outputs.append(Output.of(rule, rule.expression.bands(parameters), cast_to))
    causes += list(dict.fromkeys(misfits))[:6]
    causes.refuse_if_any()

    usual = _commonest(output for output in outputs if output.rule.expression.roles)
    outputs = [o if o.rule.expression.roles else replace(o, dtype=usual) for o in outputs]
    copied = (parameters[r] for r in wanted if parameters[r].arrangement is Arrangement.COPIES)
    copies = dict.fromkeys((p.pieces[0], other) for p in copied for other in p.pieces[1:])
    shards = (
        _shards(outputs, max_shard_bytes) if max_shard_bytes else [_shard(ADAPTER_WEIGHTS, outputs)]
    )
    return Plan(shards, [*inventory.copies, *copies], dict(unused))


def _commonest(outputs: Iterable[Output]) -> str:
    counts: Counter[str] = Counter()
    for output in outputs:
        counts[output.dtype] += output.size
    return counts.most_common(1)[0][0]


def _shards(outputs: list[Output], max_bytes: int) -> list[Shard]:
    groups: list[list[Output]] = [[]]
    size = 0
    for output in outputs:
        if groups[-1] and size + output.nbytes > max_bytes:
            groups.append([])
            size = 0
        groups[-1].append(output)
        size += output.nbytes
    if len(groups) == 1:
        return [_shard("model.safetensors", groups[0])]
    names = (f"model-{n:05d}-of-{len(groups):05d}.safetensors" for n in range(1, len(groups) + 1))
    return list(map(_shard, names, groups, strict=True))


def _shard(file: str, outputs: list[Output]) -> Shard:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    placed, end = [], 0
    # Wider types first, so that every tensor starts at a multiple of its element size.
    for output in sorted(outputs, key=lambda output: -dtypes.itemsize(output.dtype)):
        entries[output.rule.target] = {
            "dtype": dtypes.SAFETENSORS_NAMES[output.dtype],
            "shape": output.shape,
            "data_offsets": [end, end + output.nbytes],
        }
        placed.append((end, output))
        end += output.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % PAGE)  # so that large writes cover whole pages
    header = len(text).to_bytes(8, "little") + text
    return Shard(file, header, [(len(header) + at, o) for at, o in placed], len(header) + end)
