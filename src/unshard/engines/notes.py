"""Tells of each engine that would reject a folder, or compute another function from it."""

from unshard.engines.engine import Config
from unshard.engines.llama_cpp import LLAMA_CPP
from unshard.engines.vllm import VLLM
from unshard.sources.model import Cited, Model
from unshard.sources.ops.attention import Attention


def engine_notes(architecture: str, config: Config, source: Model) -> list[str]:
    """At most one for each engine."""
    plain = {key: v.value if isinstance(v, Cited) else v for key, v in config.items()}
    # The config does not tell this bias from the zeros that stand in for it.
    plain["has_output_bias"] = any(op.output_bias for op in source.ops(Attention))
    notes = []
    for engine in (VLLM, LLAMA_CPP):
        rejected, ignored = engine.faults(architecture, plain)
        clauses = [f"rejects {' and '.join(rejected)}"] if rejected else []
        if ignored:
            clauses.append(f"silently computes another function for {' and '.join(ignored)}")
        if clauses:
            notes.append(f"{engine.name} {', and '.join(clauses)}.")
    return notes
