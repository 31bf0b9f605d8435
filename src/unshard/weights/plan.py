"""The plan: every output tensor with its source, dtype, file and offset. It reads no weights."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from unshard.containers import dtypes
from unshard.containers.storage import Storage
from unshard.containers.tensor import Tensor
from unshard.errors import Causes, Refusal, some
from unshard.sources.checkpoint import Inventory
from unshard.weights.layouts import Misshapen, Replicated
from unshard.weights.rules import Rule

PAGE = 4096


@dataclass(frozen=True, slots=True)
class Output:
    rule: Rule
    tensor: Tensor  # arranged as the target, in the stored dtype
    cast_to: str | None = None

    @property
    def dtype(self) -> str:
        return self.cast_to or self.exact_dtype

    @property
    def exact_dtype(self) -> str:
        """A power of two only moves the exponent, but in float16 it may underflow."""
        rule, stored = self.rule, self.tensor.dtype
        only_exponent = math.frexp(rule.scale)[0] == 0.5 and stored != "float16"
        return stored if not rule.shift and (rule.scale == 1 or only_exponent) else "float32"

    @property
    def nbytes(self) -> int:
        return math.prod(self.rule.shape) * dtypes.itemsize(self.dtype)


@dataclass(frozen=True)
class Shard:
    file: str
    header: bytes
    outputs: list[tuple[int, Output]]  # each with its offset in the file
    size: int


@dataclass(frozen=True)
class Plan:
    shards: list[Shard]
    copies: list[tuple[Tensor, Tensor]]  # source tensors that must be equal
    unused: dict[str, str]  # role -> why

    @property
    def outputs(self) -> list[Output]:
        return [output for shard in self.shards for _, output in shard.outputs]

    @property
    def nbytes(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def parameters(self) -> int:
        return sum(math.prod(output.rule.shape) for output in self.outputs)

    @property
    def dtype(self) -> str:
        return _commonest(self.outputs)


def storages_of(shards: list[Shard]) -> list[Storage]:
    tensors = (output.tensor for shard in shards for _, output in shard.outputs)
    return list(dict.fromkeys(chunk.storage for tensor in tensors for chunk in tensor.chunks))


def make_plan(
    rules: list[Rule],
    inventory: Inventory,
    unused: Mapping[str, str],
    dtype: str | None,
    max_shard_bytes: int,
) -> Plan:
    parameters = inventory.parameters
    wanted = dict.fromkeys(rule.source for rule in rules if rule.source)
    causes = Causes()
    if missing := [role for role in wanted if role not in parameters]:
        causes.append(f"Tensors that the settings call for are missing: {some(missing)}.")
    if extra := [
        p[0].name for role, p in parameters.items() if role not in wanted and role not in unused
    ]:
        causes.append(
            "The settings give no place to these tensors, and leaving them out could change the "
            f"model: {some(list(dict.fromkeys(extra)))}."
        )

    outputs: dict[str, Output] = {}
    misfits = Causes()
    copies = list(inventory.copies)
    for rule in rules:
        if rule.source in parameters:
            ranks = parameters[rule.source]
            with misfits.gather():
                tensor = _arrange(rule, ranks)
                outputs[rule.target] = Output(rule, tensor, dtype)
            if isinstance(rule.layout, Replicated):
                copies += [(ranks[0], other) for other in ranks[1:]]
    causes += list(dict.fromkeys(misfits))[:6]
    causes.refuse_if_any()

    usual = _commonest(outputs.values())
    ordered = [
        outputs[rule.target]
        if rule.source
        else Output(rule, Tensor.zeros(usual, rule.shape), usual)
        for rule in rules
    ]
    return Plan(_shards(ordered, max_shard_bytes), copies, dict(unused))


def _arrange(rule: Rule, ranks: list[Tensor]) -> Tensor:
    first = ranks[0]
    if first.dtype not in dtypes.FLOATS:
        raise Refusal(f"{first.name} is {first.dtype}. Only {', '.join(dtypes.FLOATS)} convert.")
    for other in ranks[1:]:
        if (other.shape, other.dtype) != (first.shape, first.dtype):
            raise Refusal(f"{first.name} and {other.name} differ in shape or dtype.")
    try:
        if (tensor := rule.layout.join(ranks)).shape == rule.shape:
            return tensor
    except Misshapen:
        pass
    each = f" on each of {len(ranks)} ranks" if len(ranks) > 1 else ""
    raise Refusal(
        f"{first.name} has the shape {list(first.shape)}{each}, which does not give the "
        f"{list(rule.shape)} that the settings imply. Is the config from another model?"
    )


def _commonest(outputs: Iterable[Output]) -> str:
    counts: Counter[str] = Counter()
    for output in outputs:
        counts[output.dtype] += math.prod(output.rule.shape)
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
    return list(map(_shard, names, groups))


def _shard(file: str, outputs: list[Output]) -> Shard:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    placed, end = [], 0
    # Wider types first, so that every tensor starts at a multiple of its element size.
    for output in sorted(outputs, key=lambda output: -dtypes.itemsize(output.dtype)):
        entries[output.rule.target] = {
            "dtype": dtypes.SAFETENSORS_NAMES[output.dtype],
            "shape": output.rule.shape,
            "data_offsets": [end, end + output.nbytes],
        }
        placed.append((end, output))
        end += output.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % PAGE)  # so that large writes cover whole pages
    header = len(text).to_bytes(8, "little") + text
    return Shard(file, header, [(len(header) + at, o) for at, o in placed], len(header) + end)
