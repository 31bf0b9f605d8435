"""The tiny Transformers model that Bridge imports."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from oracle.recording import TEXTS, Failed

# A pattern of tensor names -> a factor, or [factor, n] for the first n rows only.
Factors = dict[str, Any]


def tiny_tokenizer() -> Any:
    """A byte-level BPE of 303 tokens."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    backend.train_from_iterator(TEXTS, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|eos|>", pad_token="<|pad|>"
    )


def write(folder: Path, settings: dict[str, Any], tokenizer: Any, gains: Factors) -> None:
    """A bfloat16 model in which every tensor matters, with a logit spread near 2."""
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    ids = {name: getattr(tokenizer, name) for name in names}
    config = transformers.AutoConfig.for_model(**settings | ids)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(_random_like(name, tensor, model.config.hidden_size))
    _rescale(model, gains)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if settings.get("num_nextn_predict_layers"):
        _add_prediction_layer(folder / "model.safetensors", model.config)


def logit_error(
    folder: Path, expected: dict[str, torch.Tensor], changes: dict[str, Any], factors: Factors
) -> tuple[float, dict[str, Any]]:
    """How far stock Transformers is from Megatron's logits, and the config that it ran with."""
    file = folder / "config.json"
    settings = json.loads(file.read_text()) | changes
    file.write_text(json.dumps(settings))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    _rescale(model, factors)
    with torch.no_grad():
        logits = model.eval()(expected["input_ids"], use_cache=False).logits
    return float((logits - expected["logits"][..., : logits.shape[-1]]).abs().max()), settings


def _random_like(name: str, tensor: torch.Tensor, hidden: int) -> torch.Tensor:
    noise = torch.randn_like(tensor)
    if "embed" in name or "lm_head" in name:
        return noise * 2 / hidden**0.5
    if name.endswith(("A_log", "dt_bias")):
        return noise * 0.5 - 1
    if name.endswith("sinks"):
        return noise + 1
    if tensor.ndim == 1 or name.endswith("bias"):
        return tensor + noise * 0.2
    return noise / tensor.shape[-1] ** 0.5


def _rescale(model: torch.nn.Module, factors: Factors) -> None:
    for pattern, value in factors.items():
        factor, rows = value if isinstance(value, list) else (value, None)
        found = [tensor for name, tensor in model.state_dict().items() if re.search(pattern, name)]
        if not found:
            raise Failed(f"No tensor matches {pattern}.")
        for tensor in found:
            tensor[:rows].mul_(factor)


def _add_prediction_layer(file: Path, config: Any) -> None:
    """DeepSeek and GLM publish a layer for multi-token prediction, which Transformers skips."""
    depth, hidden = config.num_hidden_layers, config.hidden_size
    tensors, last = load_file(file), f"model.layers.{depth - 1}."
    shapes = {
        name.removeprefix(last): tensor.shape
        for name, tensor in tensors.items()
        if name.startswith(last)
    }
    shapes |= {f"{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
    for name, shape in (shapes | {"eh_proj.weight": (hidden, 2 * hidden)}).items():
        tensors[f"model.layers.{depth}.{name}"] = torch.randn(shape).mul(0.2).bfloat16()
    save_file(tensors, file, {"format": "pt"})
