"""miles' LoRA steps: `iter_N/adapter/`, which its tracker never names. For the rest, see slime."""

from unshard.containers.place import Place
from unshard.errors import Refusal
from unshard.sources.checkpoint import Checkpoint
from unshard.sources.megatron.stores import is_distributed
from unshard.sources.save_names import MEGATRON, numbered
from unshard.sources.settings import Supplied
from unshard.sources.trainers.trainer import Trainer, exported


def adapter_steps(run: Place) -> list[tuple[int, str]]:
    return [(number, name) for number, name in numbered(MEGATRON, run) if _is_step(run / name)]


def _is_step(folder: Place) -> bool:
    files = (folder / "adapter").names() if "adapter" in folder.names() else []
    start = "adapter_" if MEGATRON.fullmatch(folder.name) else "adapter_megatron_"
    return any(name.startswith(start) for name in files)


def _load(step: Place, named: Place, supplied: Supplied) -> Checkpoint:
    adapter = step / "adapter"
    advice = f"{adapter} also holds it as a PEFT folder: load that over the base."
    if not exported(adapter):
        advice = f"miles ends the save with a PEFT folder in {adapter}, which is not there yet."
    if is_distributed(step):
        advice += " To convert the weights that lie beside it, move that folder away."
    raise Refusal(
        f"{step} is a LoRA step of miles. Its adapter_megatron_*.pt files do not convert. {advice}"
    )


MILES = Trainer(MEGATRON, _is_step, is_unfinished=lambda step: False, load=_load)
