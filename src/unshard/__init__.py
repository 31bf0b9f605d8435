"""Convert NeMo, Megatron and T5X checkpoints to Transformers folders, and prove the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unshard.errors import ParityFailure, Refusal, UnshardError, UsageError

if TYPE_CHECKING:
    from unshard.flows.api import run
    from unshard.pipeline.api import (
        Evaluation,
        Inspection,
        Result,
        Verdict,
        convert,
        evaluate,
        inspect,
        verify,
    )

__version__ = "0.2.0"
__all__ = [
    "Evaluation",
    "Inspection",
    "ParityFailure",
    "Refusal",
    "Result",
    "UnshardError",
    "UsageError",
    "Verdict",
    "convert",
    "evaluate",
    "inspect",
    "run",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Imports the pipeline on first use, so that `--help` does not pay for it."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(f"unshard.{'flows' if name == 'run' else 'pipeline'}.api"), name)
