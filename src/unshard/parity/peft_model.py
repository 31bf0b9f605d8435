"""Has the real PEFT wrap the candidate's modules, and find each adapter tensor in the file."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import peft
import torch
from peft.tuners.lora.dora import DoraLinearLayer

from unshard.containers.tensor import Tensor
from unshard.errors import Refusal, some
from unshard.parity import streaming
from unshard.parity.loading import Loading

PREFIX = "base_model.model."
# With these, PEFT would change the base's weights as it loads, or import a module by its name.
_UNVERIFIABLE = (
    "megatron_config",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
)


def wrap(
    model: Any, config: Mapping[str, Any], stored: Mapping[str, Tensor], loading: Loading
) -> None:
    """`loading` then goes by the names that the parameters have in the wrapped model."""
    names = {id(p): name for name, p in model.state_dict(keep_vars=True).items()}
    keys = [key for key in stored if key.startswith(PREFIX)]
    with warnings.catch_warnings(action="ignore"):
        placed = _placed(_wrapped(model, config), {key: stored[key] for key in keys})
    for name, parameter in model.state_dict(keep_vars=True).items():
        if key := placed.get(PREFIX + name):
            loading.pieces[name], loading.homes[key] = [stored[key]], name
        elif before := names.get(id(parameter)):
            loading.pieces[name] = loading.pieces.get(before, [])
        else:
            loading.faults[name] = f"{name} is missing"
    if unused := [key for key in keys if key not in loading.homes]:
        loading.notes.append(f"PEFT does not use these tensors of the adapter: {some(unused)}.")
    for module in model.modules():
        if isinstance(module, DoraLinearLayer):
            _take_norms_in_blocks(module)


def _wrapped(model: Any, config: Mapping[str, Any]) -> Any:
    others = [key for key in _UNVERIFIABLE if config.get(key)]
    if config.get("init_lora_weights", True) not in (True, False, "gaussian"):
        others.append("init_lora_weights")
    if others or config.get("peft_type") != "LORA":
        raise Refusal(f"With this {some(others or ['peft_type'])}, an adapter cannot be verified.")
    try:
        with torch.device("meta"):
            return peft.PeftModel(model, peft.PeftConfig.from_peft_type(**config)).eval()
    except Exception as error:
        raise Refusal(f"PEFT cannot apply adapter_config.json: {error!s:.300}") from error


def _placed(wrapped: Any, stored: Mapping[str, Tensor]) -> dict[str, str]:
    """PEFT loads stand-ins, each filled with a number that tells afterwards which key it was."""
    keys, loaded = list(stored), dict[str, torch.Tensor]()
    stand_ins = {
        key: torch.tensor(float(n)).expand(stored[key].shape) for n, key in enumerate(keys)
    }
    try:
        with wrapped.register_load_state_dict_pre_hook(lambda _, given, *__: loaded.update(given)):
            peft.set_peft_model_state_dict(wrapped, stand_ins)
    except RuntimeError as error:
        raise Refusal(
            f"PEFT cannot load the adapter: {' '.join(str(error).split()):.300}"
        ) from None
    if converted := [name for name, t in loaded.items() if t.numel() != 1 and any(t.stride())]:
        raise Refusal(f"PEFT converts {converted[0]} on loading in a way that cannot be verified.")
    return {name: keys[int(t[(0,) * t.dim()])] for name, t in loaded.items()}


def _take_norms_in_blocks(dora: Any) -> None:
    """PEFT would hold B A, the whole weight and an identity matrix of its inputs, at each call."""
    of_a_block, known = partial(DoraLinearLayer.get_weight_norm, dora), {}

    class Product:
        def __init__(self, lora_A: Any, lora_B: Any, **_: Any) -> None:
            self.a, self.b = lora_A.weight, lora_B.weight
            self.to = self.detach = lambda *_: self

    def norms(weight: Any, lora_weight: Product, scaling: float, **_: Any) -> torch.Tensor:
        if weight.is_idle():
            return torch.ones(weight.shape[dora.fan_in_fan_out], device=weight.device)
        if (dtype := torch.get_default_dtype()) not in known:
            a, b, each = lora_weight.a.load(), lora_weight.b.load(), []
            stored = weight.pieces[0].transpose() if dora.fan_in_fan_out else weight.pieces[0]
            for rows, block in stored.blocks(streaming.BLOCK_ELEMENTS):
                own = streaming.load(block, weight.device)
                each.append(of_a_block(own.T if dora.fan_in_fan_out else own, b[rows] @ a, scaling))
            known[dtype] = torch.cat(each)
        return known[dtype]

    dora.get_lora_weight, dora.get_weight_norm = Product, norms
