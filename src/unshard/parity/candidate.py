"""The real Transformers class, built from the written config and fed from the written files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
import transformers

from unshard.errors import Refusal
from unshard.parity import anatomy, lazy_modules, streaming
from unshard.parity.reference.model import Inputs
from unshard.parity.reference.weights import Kind, Rounding
from unshard.parity.verdict import Check

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor

_KINDS: dict[Kind, str] = {
    "matrix": r"\.(k|k_proj|c_attn)\.weight",
    "query": r"\.(q|q_proj|c_attn)\.weight",
    "mlp out": r"(\.wo|\.down_proj|\.w2|mlp\.c_proj)\.weight",
    "norm": r"(\.layer_norm|\.input_layernorm|\.ln_1)\.weight",
    "last norm": r"(decoder\.final_layer_norm|model\.norm|ln_f)\.weight",
    "position bias": r"relative_attention_bias\.weight",
}
_EXPERT_NAMES = {
    "mixtral": ("block_sparse_moe", {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}),
    "other": ("mlp", {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}),
}


class Candidate:
    def __init__(
        self, config: dict[str, Any], stored: Mapping[str, Tensor], device: torch.device
    ) -> None:
        self.stored = stored
        self.device = device
        self.faults: list[Check] = []  # while there are any, the model cannot run
        self.notes: list[str] = []
        self._written_config = config
        self.is_t5 = config.get("model_type") in anatomy.T5_TYPES
        self.encoder_only = str(config.get("architectures")).endswith("EncoderModel']")
        self.model = _weightless(config, self.encoder_only, device)
        self.config = self.model.config
        self.anatomy = anatomy.Anatomy(self.model)
        for path, module in self.model.named_modules():
            self._attach(path, module)

    def __call__(self, inputs: Inputs) -> torch.Tensor:
        """Logits, or an encoder's output."""
        if self.encoder_only:
            inputs = {key: value for key, value in inputs.items() if not key.startswith("decoder_")}
        result: torch.Tensor = self.model(**inputs, use_cache=False)[0]
        return result

    def rounding(self) -> Rounding:
        examples = {
            kind: next((t for name, t in self.stored.items() if re.search(pattern, name)), None)
            for kind, pattern in _KINDS.items()
        }
        return Rounding(
            {kind: tensor.dtype for kind, tensor in examples.items() if tensor},
            norm_adds_one=self.config.model_type in anatomy.NORM_ADDS_ONE,
            divides_output=getattr(self.config, "scale_decoder_outputs", False),
        )

    def _attach(self, path: str, module: Any) -> None:
        shapes = {name: tuple(p.shape) for name, p in module.named_parameters(recurse=False)}
        if path.endswith(".experts"):
            for name, shape in shapes.items():
                delattr(module, name)
                stack = lazy_modules.ExpertStack(self._experts(path, name, shape), self.device)
                setattr(module, name, stack)
        elif shapes and path != "shared":  # T5 only lends that one to its stacks
            found = {
                name: self._find(self._spellings(f"{path}.{name}"), shape)
                for name, shape in shapes.items()
            }
            if all(found.values()):
                lazy_modules.attach(module, {k: t for k, t in found.items() if t}, self.device)

    def _experts(self, path: str, name: str, shape: tuple[int, ...]) -> list[list[Tensor]]:
        """Transformers 5 holds the experts in one parameter. Files usually hold them apart."""
        if f"{path}.{name}" in self.stored:
            stack = self._find([f"{path}.{name}"], shape)
            return [[expert] for expert in stack.unstack(0)] if stack else []
        module, pieces = _EXPERT_NAMES.get(self.config.model_type, _EXPERT_NAMES["other"])
        path, size = path.replace(".mlp.", f".{module}."), (shape[1] // len(pieces[name]), shape[2])
        return [
            [t for piece in pieces[name] if (t := self._find([f"{path}.{e}.{piece}.weight"], size))]
            for e in range(shape[0])
        ]

    def _spellings(self, name: str) -> list[str]:
        """The names under which from_pretrained would look for a parameter."""
        embedding = [
            "shared.weight",
            "model.embed_tokens.weight",
            "transformer.wte.weight",
            "wte.weight",
        ]
        embedding = [n for n in [*embedding, "encoder.embed_tokens.weight"] if n in self.stored][:1]
        if name == "lm_head.weight" and self._is_tied():
            if "scale_decoder_outputs" in self._written_config and name in self.stored:
                self.notes.append("Transformers 5 saved this folder. Version 4 would tie its head.")
                return [name]
            self._require_same(name, embedding)
            return embedding or [name]
        if self.is_t5 and name.endswith("embed_tokens.weight"):
            self._require_same(name, embedding)
            return embedding or ["shared.weight"]
        on_disk = (
            name.replace(".mlp.", ".block_sparse_moe.")
            if self.config.model_type == "mixtral"
            else name
        )
        return [on_disk, name, name.removeprefix("transformer.")]

    def _is_tied(self) -> bool:
        # Version 5 reports every T5 as tied, whatever the file says.
        return bool(
            self._written_config.get("tie_word_embeddings", self.config.tie_word_embeddings)
        )

    def _require_same(self, name: str, tied_to: list[str]) -> None:
        """Of two tied tensors that differ, versions 4 and 5 of Transformers keep different ones."""
        if name not in self.stored or tied_to in ([], [name]):
            return
        pair = self.stored[name], self.stored[tied_to[0]]
        blocks = zip(*(tensor.blocks(streaming.BLOCK_ELEMENTS) for tensor in pair), strict=True)
        if pair[0].shape != pair[1].shape or not all(
            torch.equal(streaming.load(one, self.device), streaming.load(other, self.device))
            for (_, one), (_, other) in blocks
        ):
            self._fault(name, f"config.json ties {name} to {tied_to[0]}, but the two differ")

    def _find(self, names: list[str], shape: tuple[int, ...]) -> Tensor | None:
        tensor = next((self.stored[name] for name in names if name in self.stored), None)
        if tensor is None:
            self._fault(names[0], f"{names[0]} is missing")
        elif tensor.dtype not in ("float32", "float16", "bfloat16", "float64"):
            raise Refusal(f"{tensor.name} is {tensor.dtype}. Quantized models cannot be verified.")
        elif tensor.shape != shape:
            self._fault(
                tensor.name,
                f"{tensor.name} is {list(tensor.shape)}, and config.json implies {list(shape)}",
            )
            return None
        return tensor

    def _fault(self, tensor: str, fault: str) -> None:
        self.faults.append(Check(anatomy.block_of(tensor), "the tensors in the files", fault=fault))


def _weightless(written: dict[str, Any], encoder_only: bool, device: torch.device) -> Any:
    model_type = written.get("model_type")
    if model_type not in (known := anatomy.DECODER_TYPES + anatomy.T5_TYPES):
        raise Refusal(
            f"The folder's model_type is {model_type!r}. These can be verified: {', '.join(known)}."
        )
    auto: Any = transformers.AutoModelForCausalLM
    if model_type in anatomy.T5_TYPES:
        auto = (
            transformers.AutoModelForTextEncoding
            if encoder_only
            else transformers.AutoModelForSeq2SeqLM
        )
    options = {
        "attn_implementation": "eager",
        "experts_implementation": "eager",
        "dtype": torch.float32,
    }
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(deepcopy(written))
        with torch.device("meta"):
            model = auto.from_config(config, trust_remote_code=False, **options)
    except Exception as error:
        raise Refusal(f"Transformers cannot build a model from config.json: {error}") from error
    for module in model.modules():
        # Rope's frequencies and the like are in no file. from_pretrained fills them this way too.
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.empty_like(buffer, device="cpu"))
            model._init_weights(module)
            for name in buffers:
                setattr(module, name, getattr(module, name).to(device))
    return model.eval()
