"""Differences so large that the two sides cannot even be lined up."""

from collections.abc import Iterator

from unshard.parity.trial import Trial
from unshard.parity.verdict import Check
from unshard.sources.spec import T5Spec

STRUCTURE = "the model's structure"


def faults(trial: Trial, vocabulary_size: int | None) -> list[Check]:
    found = dict.fromkeys(_differences(trial, vocabulary_size))
    return [Check(STRUCTURE, "config.json", fault=fault) for fault in found]


def _differences(trial: Trial, vocabulary_size: int | None) -> Iterator[str]:
    config = trial.candidate.config
    if trial.candidate.is_t5 != isinstance(trial.reference.spec, T5Spec):
        yield f"the source is no {config.model_type} model"
        return
    for what, mine, theirs in _sizes(trial):
        if mine != theirs:
            yield f"{what} is {mine}, where the source has {theirs}"
    if getattr(config, "use_parallel_residual", False):
        yield "attention and MLP run in parallel, where the source runs them in turn"
    if "decoder" in trial.reference.stacks:
        cached = config.get_text_config(decoder=True).num_hidden_layers
        if cached < (layers := len(trial.candidate.anatomy.layers("decoder"))):
            yield (
                f"generate() would make a cache for {cached} of the decoder's {layers} layers; "
                f"config.json needs decoder_layers: {layers}"
            )
    stored = sum(rank.shape[0] for rank in trial.reference.weights.parameters["embedding"])
    if not (vocabulary_size or 1) <= config.vocab_size <= stored:
        used = f"uses {vocabulary_size} and " if vocabulary_size else ""
        yield f"the vocabulary has {config.vocab_size} rows, where the source {used}stores {stored}"


def _sizes(trial: Trial) -> Iterator[tuple[str, int, int]]:
    spec, config, layers = (
        trial.reference.spec,
        trial.candidate.config,
        trial.candidate.anatomy.layers,
    )
    yield "the hidden size", config.hidden_size, spec.hidden
    if isinstance(spec, T5Spec):
        yield "the number of heads", config.num_heads, spec.heads
        for stack in trial.reference.stacks:
            yield f"the number of {stack} layers", len(layers(stack)), spec.layers(stack)
        return
    yield "the number of layers", len(layers("")), spec.layers
    positions = 0 if spec.rope else spec.context
    yield "the number of learned positions", getattr(config, "n_positions", 0), positions
    if spec.experts:
        yield (
            "the number of experts for a token",
            getattr(config, "num_experts_per_tok", 0),
            spec.top_k,
        )
    for layer in layers(""):
        experts = getattr(layer.mlp, "experts", None)
        yield "the number of experts", experts.num_experts if experts else 0, spec.experts
