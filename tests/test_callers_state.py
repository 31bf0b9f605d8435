"""Called from Python, unshard neither trips over the caller's state nor changes it."""

from contextlib import contextmanager

import pytest
import torch

import unshard
from tests.support.sources import EXAMPLE

BACKENDS = [torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]


@contextmanager
def precision(*changes, overall="highest"):
    torch.set_float32_matmul_precision(overall)
    for backend in BACKENDS if overall == "highest" else ():
        backend.fp32_precision = "none"
    for change in changes:
        setattr(*change)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend in BACKENDS:
            backend.fp32_precision = "none"


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


STATES = {
    "untouched": precision,
    "allow_tf32": lambda: precision((BACKENDS[1], "allow_tf32", True)),
    "tf32 for one backend": lambda: precision((BACKENDS[1], "fp32_precision", "tf32")),
    "tf32 for all": lambda: precision((BACKENDS[0], "fp32_precision", "tf32")),
    "medium": lambda: precision(overall="medium"),
    "both ways mixed": lambda: precision((BACKENDS[1], "allow_tf32", False), overall="medium"),
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference mode": torch.inference_mode,
    "bfloat16 by default": lambda: default_dtype(torch.bfloat16),
    "another default device": lambda: torch.device("meta"),
}


def torch_state():
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:
        overall = "mixed"
    return (
        overall,
        [backend.fp32_precision for backend in BACKENDS],
        torch.is_autocast_enabled("cpu"),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("state", STATES)
def test_the_gate_gives_the_same_verdict_and_leaves_torch_as_it_was(state, converted):
    out = converted(EXAMPLE.folder.name).out
    usual = unshard.verify(EXAMPLE.source, out)
    with STATES[state]():
        before = torch_state()
        assert unshard.verify(EXAMPLE.source, out) == usual
        assert torch_state() == before
