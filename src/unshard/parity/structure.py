"""Wrong sizes and missing tensors, with which no numbers can be compared."""

from collections.abc import Iterator

from unshard.parity.comparison import Comparison
from unshard.sources.roles import EMBEDDING

STRUCTURE = "the model's structure"


def check(comparison: Comparison, vocabulary_size: int | None) -> None:
    if fault := next(_differences(comparison, vocabulary_size), ""):
        comparison.state(STRUCTURE, "config.json", fault)
    candidate = comparison.candidate
    for name, fault in reversed(candidate.loading.faults.items()):  # a block's first one stays
        block = comparison.anatomy.label_of(candidate, name)
        comparison.state(block, "the tensors in the files", fault)


def _differences(comparison: Comparison, vocabulary_size: int | None) -> Iterator[str]:
    model, parameters = comparison.reference.model, comparison.reference.weights.parameters
    tokens, *positions = (t.weight.shape for t in next(iter(comparison.anatomy.tables.values())))
    if tokens[1] != model.hidden:
        yield f"the hidden size is {tokens[1]}, where the source has {model.hidden}"
    if positions and positions[0][0] != (wanted := model.embedding.learned_positions):
        yield f"the number of learned positions is {positions[0][0]}, where the source has {wanted}"
    stored = sum(piece.shape[0] for piece in parameters[EMBEDDING].pieces)
    if not (vocabulary_size or 1) <= tokens[0] <= stored:
        used = f"uses {vocabulary_size} and " if vocabulary_size else ""
        yield f"the vocabulary has {tokens[0]} rows, where the source {used}stores {stored}"
