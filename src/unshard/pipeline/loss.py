"""The evaluation step: a folder's loss on the user's text."""

from functools import partial

from unshard.containers.place import Place
from unshard.errors import Refusal
from unshard.evaluation.result import Evaluation
from unshard.evaluation.text import Text
from unshard.pipeline import progress, slow_imports, written
from unshard.pipeline.planning import Planned
from unshard.pipeline.record import Description
from unshard.pipeline.written import Weights
from unshard.privacy import telemetry_off
from unshard.workers import without_blas_threads
lazy from unshard.evaluation import mean_loss


def obstacle(about: Description) -> str | None:
    """Why no text could give this model a loss."""
    if about.kind == "encoder":
        return "an encoder predicts no tokens"
    return None if about.has_tokenizer else "it has no tokenizer"


def require_suited(planned: Planned, text: Text) -> None:
    """So that a text which this model cannot score does not cost a whole conversion."""
    if (tokenizer := planned.target.tokenizer) and not obstacle(about := planned.description):
        text.require_suited(about.kind == "encoder-decoder", bool(tokenizer.chat_templates))


def measure(folder: Place, base: Weights | None, text: Text, device: str) -> Evaluation:
    if not written.has_tokenizer(folder):
        raise Refusal(f"{folder} has no tokenizer, so it cannot read a text.")
    with (
        progress.step("evaluate"),
        telemetry_off(),
        without_blas_threads(),
        written.tokenizer_on_disk(folder) as tokenizer,
    ):
        with slow_imports.meanwhile("unshard.evaluation.mean_loss"):
            weights = written.weights(folder, base)
        tell = partial(progress.advance, "evaluate")
        return mean_loss.measure(*weights, tokenizer, text, device, tell)
