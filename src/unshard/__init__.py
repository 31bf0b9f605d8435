"""Convert NeMo, Megatron and T5X checkpoints to Transformers folders, and prove the result."""

from unshard.errors import ParityFailure, Refusal, UnshardError, UsageError
lazy from unshard.flows.api import run
lazy from unshard.pipeline.api import (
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
