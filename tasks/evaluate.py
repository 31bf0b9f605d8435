"""Step 6, if there is a text: the loss on it."""

from unshard.evaluation.text import Text
from unshard.pipeline import release
from unshard.pipeline.params import Params
from unshard.pipeline.release import Proven
from unshard.registry import open_store
from unshard.tasks.common import progress_bar, show_text, step


@step("evaluation")
def evaluate(proven: Proven, text: Text, name: str, params: Params) -> Proven:
    known = open_store(params).known_loss(name, proven.record, text)
    with progress_bar("evaluate"):
        evaluated = release.evaluate(proven, text, known)
    if found := evaluated.evaluation:
        show_text("loss", "Loss", f"{found.loss:.4f} on {found.tokens:,} tokens of {text.file}.")
    return evaluated
