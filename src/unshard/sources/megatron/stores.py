"""Megatron's two ways to store weights: a file for each rank, or one distributed folder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from unshard.containers import torch_zip, zarr
from unshard.containers.documents import read_json
from unshard.containers.place import Place
from unshard.containers.quantized import refuse_if_quantized
from unshard.containers.tensor import Shape, Tensor
from unshard.containers.torch_dist import TorchDist
from unshard.errors import Refusal, some
from unshard.sources.save_names import RANK_FOLDER
from unshard.sources.settings import Settings, section
from unshard.workers import each

_TRAINING_STATE = re.compile(
    r"(chained_\d+\.)*optimizer\.|opt_param_scheduler\.|rng_state|rerun_state_machine"
)
_PREDICTION_LAYER = re.compile(r"((model|module)\.)*mtp\.")
_NEVER_OPENED = f"{_TRAINING_STATE.pattern}|.*_extra_state"
_FSDP_STATE = ("args", "iteration", "checkpoint_version")  # each is an item of its own
_COMMON_ITEM = "common_state/shard_0_1"
FSDP_FORMATS = ("fsdp_dtensor", "torch_dcp")
MULTI_TOKEN_PREDICTION = "multi-token prediction, which the logits do not depend on"


@dataclass
class RankTensors:
    """The tensors that one rank holds of one pipeline stage."""

    tensor_rank: int = 0
    stage: int = 0
    expert_rank: int = 0
    tensors: dict[str, Tensor] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    # By key: of how many ranks a tensor holds the pieces, end to end.
    joined_ranks: dict[str, int] = field(default_factory=dict)

    def wants(self, key: str) -> bool:
        """Notes the keys that are not part of the model, which are then never opened."""
        if "_extra_state" in key:
            self.skipped[key] = "FP8 bookkeeping"
        elif _TRAINING_STATE.match(key):
            self.skipped[key] = "training state"
        elif _PREDICTION_LAYER.match(key):
            self.skipped[key] = MULTI_TOKEN_PREDICTION
        return key not in self.skipped


@dataclass(frozen=True)
class Parallelism:
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    expert_tensor: int | None = None

    def expert_piece(self, rank: RankTensors) -> int:
        """Experts count the same processes anew: by their own pieces first, then by expert rank."""
        pieces = self.expert_tensor or self.tensor
        return (rank.tensor_rank - rank.expert_rank * pieces) % self.tensor % pieces

    @staticmethod
    def read(settings: Settings, has_experts: bool = False) -> Parallelism:
        kinds = ("tensor", "pipeline", "expert")
        tensor, pipeline, expert = (settings.integer(f"{k}_model_parallel_size", 1) for k in kinds)
        own = settings.count("expert_tensor_parallel_size") if has_experts else None
        return Parallelism(tensor, pipeline, expert, own or None)


def is_distributed(folder: Place) -> bool:
    return any(n in ("metadata.json", ".metadata") or n.endswith(".distcp") for n in folder.names())


class Distributed:
    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self.has_common_item = False
        self._index: TorchDist | None
        self.common: dict[str, Any]
        has_items = any(name.endswith(".distcp") for name in folder.names())
        if has_items and not any((folder / n).exists() for n in ("metadata.json", "common.pt")):
            self._open_fsdp()
        else:
            self._open_sharded()

    def _open_fsdp(self) -> None:
        """torch's own format, with no file of Megatron's to describe it."""
        self._index = index = TorchDist(self.folder, _NEVER_OPENED)
        if index.has_object(_COMMON_ITEM):  # torch_dist after all, less a file
            return self._open_sharded()
        self.common = {key: index.saved_object(key) for key in _FSDP_STATE if index.has_object(key)}
        if not self.common:
            raise Refusal(
                f"{self.folder} is a distributed checkpoint of torch with nothing of Megatron's: "
                "either another trainer saved it, or metadata.json and common.pt are missing."
            )
        args = getattr(self.common.get("args"), "state", None)
        stated = args.get("ckpt_format") if isinstance(args, dict) else None
        self.backend = stated if stated in FSDP_FORMATS else FSDP_FORMATS[0]
        return None

    def _open_sharded(self) -> None:
        folder = self.folder
        self.backend = read_json(folder / "metadata.json").get("sharded_backend")
        if self.backend not in ("torch_dist", "zarr"):
            raise Refusal(
                f"{folder} is in the format {self.backend}. Only torch_dist and zarr convert."
            )
        self._index = TorchDist(folder, _NEVER_OPENED) if self.backend == "torch_dist" else None
        # From megatron-core 0.19 the common state is an item, no longer a file.
        item = self._index and self._index.saved_object(_COMMON_ITEM)
        self.has_common_item = bool(item)
        common = item[0] if item and isinstance(item, list) else item or {}
        if not item and (folder / "common.pt").exists():
            common = torch_zip.load((folder / "common.pt").blob())
        self.common = section(common, f"The common state in {folder}")

    @property
    def is_fsdp(self) -> bool:
        return self.backend in FSDP_FORMATS

    def names(self) -> list[str]:
        return list(self._index.tensor_keys() if self._index else self.folder.names())

    def shape(self, key: str) -> Shape:
        if self._index:
            return self._index.shape(key)
        return zarr.open_array(self.folder / key, key).shape

    def ranks(self) -> list[RankTensors]:
        held = RankTensors()
        keys = list(filter(held.wants, self.names()))
        if self._index:
            held.tensors = {key: self._index.tensor(key) for key in keys}
        else:
            folders = (self.folder / key for key in keys if not key.startswith("."))
            held.tensors = zarr.open_arrays({f.name: f for f in folders if not f.is_file()})
        return [held]


class RankFiles:
    """The files of one name in a folder's rank folders, or the one file in the folder itself."""

    def __init__(self, folder: Place, name: str) -> None:
        self.folder = folder
        self.name = name
        ranks = [] if (folder / name).exists() else filter(RANK_FOLDER.fullmatch, folder.names())
        self._files = {rank: folder / rank / name for rank in ranks} or {"": folder / name}
        loaded = each(lambda f: torch_zip.load(f.blob()), self._files.values(), folder.is_distant)
        self._saved = dict(zip(self._files, loaded, strict=True))
        for rank, saved in self._saved.items():
            if not isinstance(saved, dict):
                raise Refusal(f"{self._files[rank]} holds no dictionary, so it is no checkpoint.")
        self.first: dict[str, Any] = next(iter(self._saved.values()))
        for key in ("iteration", "global_step"):
            if len(steps := {str(saved.get(key)) for saved in self._saved.values()}) > 1:
                raise Refusal(
                    f"The ranks in {folder} are from different steps: {some(sorted(steps))}."
                )

    def names(self) -> list[str]:
        states = (state for saved in self._saved.values() for state in _state_dicts(saved))
        return [str(key) for state in states if isinstance(state, dict) for key in state]

    def shape(self, key: str) -> Shape:
        """Of the first rank's piece."""
        states = (state for saved in self._saved.values() for state in _state_dicts(saved))
        held = (state.get(key) for state in states if isinstance(state, dict))
        return next((t.shape for t in held if isinstance(t, torch_zip.SavedTensor)), ())

    def ranks(self, sizes: Parallelism) -> list[RankTensors]:
        ranks = {name: _coordinates(name, sizes) for name in self._saved}
        self._require_all(set(ranks.values()), sizes)
        found = []
        for name, (tensor_rank, stage, expert_rank) in ranks.items():
            for virtual, state in enumerate(_state_dicts(self._saved[name])):
                # Virtual stages go round the pipeline ranks.
                held = RankTensors(tensor_rank, virtual * sizes.pipeline + stage, expert_rank)
                for key, value in section(state, f"The model in {self._files[name]}").items():
                    full_name = f"{name}/{key}" if name else key
                    if isinstance(value, torch_zip.SavedTensor) and held.wants(key):
                        held.tensors[key] = value.open(full_name)
                    elif "_extra_state" not in key:
                        refuse_if_quantized(value, full_name)
                found.append(held)
        return found

    def _require_all(self, found: set[tuple[int, int, int]], sizes: Parallelism) -> None:
        if (sizes.expert_tensor or 0) > sizes.tensor:
            raise Refusal(
                f"expert_tensor_parallel_size is {sizes.expert_tensor}, above the tensor parallel "
                f"size of {sizes.tensor}. Megatron then gives several ranks' files one name, so "
                "part of each expert was never saved. Only --ckpt-format torch_dist keeps it all."
            )
        counts = (sizes.tensor, sizes.pipeline, sizes.expert)
        said = "tensor parallel {}, pipeline parallel {} and expert parallel {}".format(*counts)
        if sizes.expert_tensor not in (None, sizes.tensor):
            # Experts are then spread in another way, and not every combination is saved.
            complete = all(len({rank[i] for rank in found}) == n for i, n in enumerate(counts))
        else:
            total = sizes.tensor * sizes.pipeline * sizes.expert
            complete = len(found) == total and found == set(product(*map(range, counts)))
        if not complete:
            names = some([name or self.name for name in self._saved], 16)
            raise Refusal(
                f"A rank's {self.name} is missing from {self.folder}, or one is too many: the "
                f"settings say {said}, and there is {names}."
            )


def _coordinates(folder: str, sizes: Parallelism) -> tuple[int, int, int]:
    numbers = [int(number) for number in re.findall(r"\d+", folder)]
    if len(numbers) == 2 and sizes.pipeline == 1 and sizes.expert > 1:
        numbers.insert(1, 0)
    tensor, pipeline, expert = (*numbers, 0, 0, 0)[:3]
    return tensor, pipeline, expert


def _state_dicts(saved: Mapping[str, Any]) -> list[object]:
    if "model0" in saved:
        count = sum(bool(re.fullmatch(r"model\d+", str(key))) for key in saved)
        return [saved.get(f"model{index}") for index in range(count)]
    state = saved.get("state_dict") or saved.get("model") or saved
    if isinstance(state, dict) and "model_0" in state:  # the virtual stages of NeMo's adapters
        return [state.get(f"model_{index}") for index in range(len(state))]
    return [state]
