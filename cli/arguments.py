"""The arguments and options that several commands take."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from unshard.errors import Refusal, UsageError
lazy from unshard.containers.documents import parse_yaml
lazy from unshard.pipeline.options import Options

SOURCE_HELP = "The archive, the run folder, a step folder or one rank's file."
Source = Annotated[str, Argument(metavar="SOURCE", help=SOURCE_HELP)]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Tokenizer = Annotated[
    str | None,
    Option(metavar="PATH_OR_HUB_NAME", help="The tokenizer, if the checkpoint does not hold it."),
]
NoTokenizer = Annotated[bool, Option("--no-tokenizer", help="Leave the tokenizer out.")]
NoParity = Annotated[
    bool, Option("--no-parity", help="Skip the proof. The model is marked unproven.")
]
Dtype = Annotated[
    str | None,
    Option(metavar="TYPE", help="float32, float16 or bfloat16.", show_default="as stored"),
]
EncoderOnly = Annotated[bool, Option("--encoder-only", help="Of a T5 model, only the encoder.")]
MaxShardSize = Annotated[
    str | None, Option(metavar="SIZE", help="Of one safetensors file.", show_default="5GB")
]
Device = Annotated[
    str | None,
    Option(
        "--device",
        metavar="NAME",
        help="For parity and evaluation: auto, cpu, cuda or cuda:N.",
        show_default="auto",
    ),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an earlier conversion at OUT, and no other file.")
]
Set = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="A training setting that the checkpoint lacks. Repeatable.",
    ),
]
IgnoreSettings = Annotated[
    list[str] | None,
    Option(
        "--ignore-setting",
        metavar="NAME",
        help="An unknown training setting that you know to leave the math alone. Repeatable.",
    ),
]
Base = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="What an adapter or a fine-tune started from: a checkpoint or a Transformers folder.",
    ),
]
Adapter = Annotated[
    bool, Option("--adapter", help="Write a PEFT folder, and do not merge into the base.")
]
Expect = Annotated[
    str | None,
    Option(metavar="FILE", help="Inputs and logits recorded in the training framework."),
]


def given_options(context: typer.Context) -> dict[str, Any]:
    """The options that were typed, under the names that params.yaml gives them."""
    typed = {k: v for k, v in context.params.items() if v and k in Options.__dataclass_fields__}
    return typed | {key: _assignments(typed[key]) for key in ("set", "given_sizes") if key in typed}


def _assignments(texts: list[str]) -> dict[str, Any]:
    values = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not (key and equals and value):
            raise UsageError(f"--set {text} needs the form KEY=VALUE.")
        if value.startswith("(") and value.endswith(")"):  # a tuple, as gin writes it
            value = f"[{value[1:-1]}]"
        try:
            values[key] = parse_yaml(f"The value of --set {key}", value)
        except Refusal as refusal:
            raise UsageError(str(refusal)) from None
    return values
