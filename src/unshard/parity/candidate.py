"""The real Transformers class, built from the written config and fed from the written files."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn

from unshard.errors import Refusal
from unshard.parity import loading
from unshard.parity.reference import Inputs
from unshard.parity.stored_weight import StoredWeight
lazy from unshard.parity import peft_model

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor


class Candidate:
    """The model under test. The `Reference` is what it has to match."""

    def __init__(
        self,
        config: dict[str, Any],
        stored: Mapping[str, Tensor],
        device: torch.device,
        adapter_config: dict[str, Any] | None = None,
    ) -> None:
        self.written_config = config
        self.stored = stored
        self.device = device
        self.encoder_only = str(config.get("architectures")).endswith("EncoderModel']")
        self.model = _weightless(config, self.encoder_only)
        self.config = self.model.config
        self.loading = loading.find(self.model, config, stored)
        if adapter_config is not None:
            peft_model.wrap(self.model, adapter_config, stored, self.loading)
        self._working: set[nn.Module] | None = None
        self._attach_weights()

    def __call__(self, inputs: Inputs) -> torch.Tensor:
        """Logits, or an encoder's output."""
        result: torch.Tensor = self.model(**inputs, use_cache=False)[0]
        return result

    def generate(self, inputs: Inputs, **settings: Any) -> torch.Tensor:
        """Greedily and with a cache, whatever the folder's defaults are."""
        config = transformers.GenerationConfig(do_sample=False, use_cache=True, **settings)
        self.model.generation_config = config
        ids: torch.Tensor = self.model.generate(**inputs, generation_config=config)
        return ids

    @contextmanager
    def muted_but_for(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """All other matrices act as zeros, so that a pass reads only what a probe is about."""
        self._working = {inner for module in modules for inner in module.modules()}
        try:
            yield
        finally:
            self._working = None

    def _is_muted(self, module: nn.Module) -> bool:
        return self._working is not None and module not in self._working

    def _attach_weights(self) -> None:
        in_files = self.model.state_dict().keys()
        for path, module in self.model.named_modules():
            _compute_buffers(self.model, module, self.device)
            for table in (module._parameters, module._buffers):
                for name, value in table.items():
                    if (key := f"{path}.{name}".lstrip(".")) in in_files:
                        table[name] = weight = StoredWeight(tuple(value.shape), self.device)
                        weight._is_param = table is module._parameters
                        weight.pieces = self.loading.pieces.get(key, [])
                        weight.is_muted = partial(self._is_muted, module)


def _weightless(written: dict[str, Any], encoder_only: bool) -> Any:
    if (model_type := written.get("model_type")) not in list(transformers.CONFIG_MAPPING.keys()):
        raise Refusal(f"The folder's model_type is {model_type!r}, which Transformers lacks.")
    if written.get("quantization_config"):
        raise Refusal("config.json has a quantization_config. Quantized models cannot be verified.")
    options = {
        "attn_implementation": "eager",
        "experts_implementation": "eager",
        "dtype": torch.float32,
    }
    try:
        kind: Any = transformers.CONFIG_MAPPING[str(model_type)]
        config = kind.from_dict(kind._decode_special_floats(deepcopy(written)))  # as it reads files
        auto: Any = transformers.AutoModelForCausalLM
        if encoder_only:
            auto = transformers.AutoModelForTextEncoding
        elif config.is_encoder_decoder:
            auto = transformers.AutoModelForSeq2SeqLM
        with torch.device("meta"):
            return auto.from_config(config, trust_remote_code=False, **options).eval()
    except Exception as error:
        raise Refusal(f"Transformers cannot build a model from config.json: {error}") from error


def _compute_buffers(model: Any, module: nn.Module, device: torch.device) -> None:
    """Rope's frequencies and the like are in no file. from_pretrained fills them this way too."""
    if not (names := module._non_persistent_buffers_set):
        return
    for name in names:
        setattr(module, name, torch.empty_like(getattr(module, name), device="cpu"))
    model._init_weights(module)
    for name in names:
        setattr(module, name, getattr(module, name).to(device))
