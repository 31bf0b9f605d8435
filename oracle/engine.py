"""Transformer Engine's modules in plain torch, with its names for arguments and parameters."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oracle.stubs import StubModule, inert, publish


def install() -> None:
    def no_context(*_: Any, **__: Any) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    root = "transformer_engine.pytorch"
    layers = (Linear, LayerNormLinear, GroupedLinear, RMSNorm, LayerNorm, DotProductAttention)
    fp8 = SimpleNamespace(is_fp8_enabled=lambda: False, FP8_AUTOCAST_DEPTH=0, AUTOCAST_DEPTH=0)
    publish("transformer_engine", __version__="2.12.0")
    publish("transformer_engine.common.recipe", StubModule)
    publish(root, **{layer.__name__: layer for layer in layers})
    publish(root, TransformerLayer=inert("TransformerLayer"), fp8_model_init=no_context)
    publish(f"{root}.fp8", FP8GlobalStateManager=fp8)
    publish(f"{root}.fp8", fp8_autocast=no_context, fp8_model_init=no_context)
    publish(f"{root}.module.base", TransformerEngineBaseModule=Base)
    publish(f"{root}.tensor", QuantizedTensor=inert("QuantizedTensor"))
    for unused in ("ops", "distributed", "router", "permutation", "attention.rope"):
        publish(f"{root}.{unused}", StubModule)


def parameter(
    shape: tuple[int, ...], dtype: torch.dtype | None, fill: float = 0.0, split: int | None = None
) -> nn.Parameter:
    """`split` is the axis that tensor parallelism cuts."""
    value = nn.Parameter(torch.full(shape, fill, dtype=dtype))
    if split is not None:
        value.tensor_model_parallel, value.partition_dim, value.partition_stride = True, split, 1
    return value


def _normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, add_one: bool) -> Tensor:
    """LayerNorm if there is a bias, else RMSNorm."""
    scale = weight.float() + 1 if add_one else weight.float()
    if bias is None:
        return F.rms_norm(x.float(), scale.shape, scale, eps).to(x.dtype)
    return F.layer_norm(x.float(), scale.shape, scale, bias.float(), eps).to(x.dtype)


class Base(nn.Module):
    """What a module holds while FP8 is off."""

    fp8 = fp8_calibration = False
    fp8_meta: ClassVar = {"fp8_checkpoint": False}

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: object) -> None:
        pass

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        pass


class _Norm(Base):
    has_bias: ClassVar[bool]

    def __init__(
        self,
        normalized_shape: int,
        eps: float = 1e-5,
        zero_centered_gamma: bool = False,
        params_dtype: torch.dtype | None = None,
        **_: Any,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.weight = parameter((normalized_shape,), params_dtype, float(not zero_centered_gamma))
        if self.has_bias:
            self.bias = parameter((normalized_shape,), params_dtype)

    def forward(self, x: Tensor) -> Tensor:
        bias = self.bias if self.has_bias else None
        return _normalize(x, self.weight, bias, self.eps, self.zero_centered_gamma)


class RMSNorm(_Norm):
    has_bias = False


class LayerNorm(_Norm):
    has_bias = True


class _Projection(Base):
    """What the linear modules share: one weight and bias for each suffix."""

    def allocate(
        self,
        suffixes: Iterable[object],
        in_features: int,
        out_features: int,
        bias: bool = True,
        return_bias: bool = False,
        parallel_mode: str | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        init_method: Callable[[Tensor], object] | None = None,
        params_dtype: torch.dtype | None = None,
        **_: Any,
    ) -> None:
        self.parallel_mode, self.tp_group, self.tp_size = parallel_mode, tp_group, tp_size
        self.use_bias, self.return_bias = bias, return_bias
        self.apply_bias = bias and not return_bias
        self.sequence_parallel = sequence_parallel and tp_size > 1
        self.in_features = in_features // (tp_size if parallel_mode == "row" else 1)
        self.out_features = out_features // (tp_size if parallel_mode == "column" else 1)
        split = int(parallel_mode == "row")
        for suffix in suffixes:
            weight = parameter((self.out_features, self.in_features), params_dtype, split=split)
            if init_method:
                init_method(weight)
            setattr(self, f"weight{suffix}", weight)
            offset = torch.empty(0, dtype=params_dtype)
            if bias:
                offset = parameter((self.out_features,), params_dtype, split=None if split else 0)
            setattr(self, f"bias{suffix}", offset)

    def gather(self, x: Tensor) -> Tensor:
        from megatron.core.tensor_parallel import mappings

        if self.parallel_mode != "column" or self.tp_size == 1:
            return x
        if self.sequence_parallel:
            return mappings.gather_from_sequence_parallel_region(x, group=self.tp_group)
        return mappings.copy_to_tensor_model_parallel_region(x, group=self.tp_group)

    def project(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        from megatron.core.tensor_parallel import mappings

        y = F.linear(x, self.weight)
        if self.parallel_mode == "row" and self.sequence_parallel:
            y = mappings.reduce_scatter_to_sequence_parallel_region(y, group=self.tp_group)
        elif self.parallel_mode == "row" and self.tp_size > 1:
            y = mappings.reduce_from_tensor_model_parallel_region(y, group=self.tp_group)
        if self.return_bias:
            return y, self.bias
        return y + self.bias if self.use_bias else y


class Linear(_Projection):
    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__()
        self.allocate([""], in_features, out_features, **options)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Any:
        return self.project(self.gather(x))


class LayerNormLinear(_Projection):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.eps, self.normalization = eps, normalization
        self.zero_centered_gamma = zero_centered_gamma
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = False
        shape, dtype = (in_features,), options.get("params_dtype")
        self.layer_norm_weight = parameter(shape, dtype, float(not zero_centered_gamma))
        self.layer_norm_bias = parameter(shape, dtype) if normalization == "LayerNorm" else None
        self.allocate([""], in_features, out_features, **options)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Any:
        weight, bias = self.layer_norm_weight, self.layer_norm_bias
        x = _normalize(x, weight, bias, self.eps, self.zero_centered_gamma)
        whole = self.gather(x)
        out = self.project(whole)
        if not self.return_layernorm_output:
            return out
        normed = whole if self.return_layernorm_output_gathered else x
        return (*out, normed) if self.return_bias else (out, normed)


class GroupedLinear(_Projection):
    def __init__(self, num_gemms: int, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__()
        self.num_gemms = num_gemms
        self.allocate(range(num_gemms), in_features, out_features, **options)

    def forward(
        self, x: Tensor, m_splits: Sequence[int], is_first_microbatch: bool | None = None
    ) -> Any:
        biases = [getattr(self, f"bias{i}") for i in range(self.num_gemms)]
        parts = [
            F.linear(part, getattr(self, f"weight{i}"), biases[i] if self.apply_bias else None)
            for i, part in enumerate(x.split([int(n) for n in m_splits]))
        ]
        return (torch.cat(parts), biases) if self.return_bias else torch.cat(parts)


class DotProductAttention(Base):
    """Causal attention on (sequence, batch, head, channel), with a window, a cap and a sink."""

    cp_group = None

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        window_size: tuple[int, int] | None = None,
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        softcap: float = 0.0,
        tp_size: int = 1,
        **_: Any,
    ) -> None:
        super().__init__()
        channels = kv_channels if isinstance(kv_channels, int) else kv_channels[0]
        self.softmax_scale = channels**-0.5 if softmax_scale is None else softmax_scale
        self.window_size, self.softcap, self.softmax_offset = window_size, softcap, None
        if softmax_type == "off-by-one":
            self.softmax_offset = torch.zeros(num_attention_heads // tp_size)
        elif softmax_type == "learnable":
            self.softmax_offset = parameter((num_attention_heads // tp_size,), torch.float32)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        attn_mask_type: str = "causal",
        softcap: float | None = None,
    ) -> Tensor:
        if "causal" not in attn_mask_type:
            raise NotImplementedError(attn_mask_type)
        repeats = query.shape[2] // key.shape[2]
        key, value = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2)
        scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * self.softmax_scale
        if cap := softcap or self.softcap:
            scores = cap * torch.tanh(scores / cap)
        age = torch.arange(len(query))[:, None] - torch.arange(len(key))
        hidden = age < 0
        if self.window_size is not None and self.window_size[0] >= 0:
            hidden |= age > self.window_size[0]
        scores = scores.masked_fill(hidden, -torch.inf)
        if self.softmax_offset is not None:
            sink = self.softmax_offset.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, sink], -1)
        weights = scores.softmax(-1)[..., : len(key)].to(value.dtype)
        return torch.einsum("bhqk,kbhd->qbhd", weights, value).flatten(2)
