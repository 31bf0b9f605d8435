"""Where the blocks lie in the Transformers classes."""

import re
from typing import Any

from torch import nn

from unshard.parity.reference.model import Block

T5_TYPES = ("t5", "mt5", "umt5")
DECODER_TYPES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe"),
    *("gemma", "nemotron", "stablelm", "gpt2"),
)
NORM_ADDS_ONE = ("gemma", "nemotron")
EMBEDDING, POSITIONS = "the embedding", "the position table"
ENCODER_END, HEAD = "the encoder's final norm", "the final norm and output head"


class Anatomy:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._type = model.config.model_type

    def layers(self, stack: str) -> nn.ModuleList:
        found: nn.ModuleList = self._pick(stack, t5="block", gpt2="h", other="layers")
        return found

    def embedding(self, stack: str) -> nn.Module:
        found: nn.Module = self._pick(stack, t5="embed_tokens", gpt2="wte", other="embed_tokens")
        return found

    def final_norm(self, stack: str) -> nn.Module:
        found: nn.Module = self._pick(stack, t5="final_layer_norm", gpt2="ln_f", other="norm")
        return found

    def parts(self, block: Block) -> tuple[nn.Module, Any]:
        """A block's norm, and the module that follows it."""
        layer: Any = self.layers(block.stack)[block.layer]
        if self._type in T5_TYPES:
            position, name = {
                "attention": (0, "SelfAttention"),
                "cross-attention": (1, "EncDecAttention"),
                "MLP": (-1, "DenseReluDense"),
            }[block.kind]
            return layer.layer[position].layer_norm, getattr(layer.layer[position], name)
        if self._type == "gpt2":
            return (layer.ln_2, layer.mlp) if block.kind == "MLP" else (layer.ln_1, layer.attn)
        if block.kind == "MLP":
            return layer.post_attention_layernorm, layer.mlp
        return layer.input_layernorm, layer.self_attn

    def activation(self, block: Block) -> nn.Module:
        modules = self.parts(block)[1].named_modules()
        found: nn.Module = next(m for name, m in modules if re.search(r"\bact(_fn)?$", name))
        return found

    def _pick(self, stack: str, t5: str, gpt2: str, other: str) -> Any:
        if self._type in T5_TYPES:
            return getattr(getattr(self._model, stack), t5)
        return getattr(self._model.base_model, gpt2 if self._type == "gpt2" else other)


def block_of(tensor: str) -> str:
    """The name of the block that a tensor of this name belongs to."""
    if match := re.match(r"(encoder|decoder)\.block\.(\d+)\.layer\.(\d)", tensor):
        stack, layer, position = match[1], int(match[2]), int(match[3])
        is_mlp = position == (1 if stack == "encoder" else 2)
        return str(
            Block(stack, layer, "MLP" if is_mlp else "cross-attention" if position else "attention")
        )
    if match := re.search(r"\b(?:layers|h)\.(\d+)\.(\w+)", tensor):
        in_attention = match[2] in ("input_layernorm", "self_attn", "ln_1", "attn")
        return str(Block("", int(match[1]), "attention" if in_attention else "MLP"))
    if re.search(r"\b(embed_tokens|wte|shared)\.", tensor):
        return EMBEDDING
    return POSITIONS if "wpe" in tensor else ENCODER_END if tensor.startswith("encoder") else HEAD
