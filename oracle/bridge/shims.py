"""Lets Megatron-Bridge run on a CPU. Call `install()` before anything imports `megatron`.

Transformer Engine (TE) is replaced at its own boundary, so Megatron's wrappers, layer specs and
checkpoint keys are those of a GPU run.
"""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from oracle import engine, recurrent, stubs
from oracle.cpu import Idle, is_cuda, let_ranks_send_tensors, returning

_SUMMARY = (
    "torch.cuda calls and the RNG tracker sent to the CPU; gloo for NCCL; torch.compile off; "
    "CUDA-only fusions off after saving; Transformer Engine's Linear, LayerNormLinear, "
    "GroupedLinear, norms and DotProductAttention (window, sink and softmax included) replaced by "
    "plain-torch stand-ins with its parameter names, under Megatron's own TE wrappers and layer "
    "specs; unused libraries (ModelOpt, Triton and others) stubbed"
)
# The shims that run only if the Transformers config sets the field.
_BY_FIELD = {
    "linear_conv_kernel_dim": "Megatron's torch delta rule, with a plain-torch convolution",
    "num_nextn_predict_layers": "the multi-token prediction loss skipped",
    "mamba_num_heads": "mamba_ssm's convolution, scan and gated norm are plain-torch stand-ins",
}


def summary(settings: dict[str, Any]) -> str:
    return "; ".join([_SUMMARY, *(text for key, text in _BY_FIELD.items() if settings.get(key))])


def install() -> None:
    for name in ("peft", "transformers.modeling_utils"):  # they would take a stub for a library
        importlib.import_module(name)
    torch.jit.script = lambda function: function  # torch has dropped it, and Bridge 0.6.2 needs it
    _send_cuda_to_cpu()
    _use_gloo()
    engine.install()
    recurrent.install_mamba()
    stubs.stub_imports()
    from megatron.core.tensor_parallel import layers, random

    layers._grad_accum_fusion_available = True  # only a backward pass would need apex for it
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    random.CudaRNGStatesTracker.fork = returning(contextlib.nullcontext())
    with contextlib.suppress(ImportError, AttributeError):  # older releases are laid out otherwise
        recurrent.install_delta_net()
    importlib.import_module("megatron.bridge")
    let_ranks_send_tensors()


class _CudaIsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if func is torch.device and args and is_cuda(args[0]):
            args = ("cpu",)
        elif func is torch.Tensor.to and args[1:] and is_cuda(args[1]):
            args = (args[0], "cpu", *args[2:])
        return func(*args, **kwargs)


def _send_cuda_to_cpu() -> None:
    cuda, tensor = torch.cuda, torch.Tensor
    cuda.current_device = returning(0)
    cuda.set_device = cuda.synchronize = cuda.empty_cache = returning(None)
    cuda.nvtx.range_push = cuda.nvtx.range_pop = tensor.record_stream = returning(None)
    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.current_stream = cuda.default_stream = cuda.Stream = cuda.Event = Idle
    cuda.stream = returning(contextlib.nullcontext())
    cuda.is_current_stream_capturing = returning(False)
    tensor.cuda = tensor.pin_memory = torch.nn.Module.cuda = lambda self, *_, **__: self
    torch.compile = lambda function=None, **_: function or (lambda later: later)
    _CudaIsCpu().__enter__()  # for the rest of this process


def _use_gloo() -> None:
    new_group, all_to_all = dist.new_group, dist.all_to_all_single

    def with_plain_sizes(
        output: torch.Tensor,
        input: torch.Tensor,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        **options: Any,
    ) -> Any:
        """Megatron turns the sizes into plain numbers only as it moves them off a GPU."""
        both = (output_split_sizes, input_split_sizes)
        plain = [sizes if sizes is None else [int(size) for size in sizes] for sizes in both]
        return all_to_all(output, input, *plain, **options)

    dist.new_group = lambda ranks=None, **_: new_group(ranks, backend="gloo")
    dist.all_to_all_single = with_plain_sizes
