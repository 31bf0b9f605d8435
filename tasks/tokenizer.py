"""Step 4: writes the tokenizer, the configs and the record."""

from unshard.pipeline import build
from unshard.tasks.common import step

export_tokenizer = step("tokenizer export")(build.finish)
