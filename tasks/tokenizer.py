"""Step 4: writes the tokenizer, the configs and the record."""

from unshard.pipeline.conversion import Conversion
from unshard.tasks.common import step


@step("tokenizer export")
def export_tokenizer(conversion: Conversion) -> None:
    conversion.export_tokenizer()
