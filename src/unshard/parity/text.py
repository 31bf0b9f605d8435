"""What lies between text and the model: the tokenizer, and where generation starts and stops."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from unshard.parity.reference.model import Inputs
from unshard.parity.trial import Trial

TOKENIZER, SPECIAL_IDS = "the tokenizer", "the special token ids"
PROMPTS = ("The quick brown fox", "2027 =")
NEW_TOKENS = 8


@dataclass(frozen=True)
class TextFacts:
    """What the source says. Whatever is empty is unknown, and goes unchecked."""

    vocabulary_size: int | None = None
    eos: int | None = None
    stop_ids: list[int] = field(default_factory=list)
    decoder_start: int | None = None
    samples: list[tuple[str, list[int]]] = field(default_factory=list)
    before: list[int] = field(default_factory=list)  # what is put around a text's ids
    after: list[int] = field(default_factory=list)
    tokens: list[str] = field(default_factory=list)


def check_special_ids(
    trial: Trial, facts: TextFacts, generation_config: dict[str, Any] | None
) -> None:
    # generate() reads generation_config.json, and config.json only where that file is missing.
    config = trial.candidate.config.to_dict()
    for file, values in [("config.json", config), ("generation_config.json", generation_config)]:
        if values is None or not trial.reference.has_head:
            continue
        if facts.eos is not None:
            stops = values.get("eos_token_id")
            stops = stops if isinstance(stops, list) else [stops]
            complete = facts.eos in stops or (
                file == "config.json" and generation_config is not None
            )
            right = complete and stops and set(stops) <= set(facts.stop_ids)
            fault = f"eos_token_id is {stops}, where the source stops on {facts.stop_ids}"
            trial.state(SPECIAL_IDS, f"eos in {file}", "" if right else fault)
        if facts.decoder_start is not None:
            start = values.get("decoder_start_token_id")
            fault = f"decoder_start_token_id is {start}, and the source's is {facts.decoder_start}"
            trial.state(
                SPECIAL_IDS,
                f"the decoder's start in {file}",
                "" if start == facts.decoder_start else fault,
            )


def check_tokenizer(trial: Trial, facts: TextFacts, folder: Path) -> Any:
    """Returns the tokenizer, as users will load it."""
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        trial.state(TOKENIZER, "loading", f"it does not load ({type(error).__name__})")
        return None

    def first(faults: Any) -> str:
        return next(iter(faults), "")

    found = tokenizer.convert_ids_to_tokens(list(range(min(len(facts.tokens), len(tokenizer)))))
    spelled = zip(found + [None] * (len(facts.tokens) - len(found)), facts.tokens, strict=True)
    misplaced = (
        f"id {index} is {mine!r}, where the source has {theirs!r}"
        for index, (mine, theirs) in enumerate(spelled)
        if theirs and _usual_spelling(mine) != _usual_spelling(theirs)
    )
    trial.state(TOKENIZER, "every token's id", first(misplaced))
    encoders = {"": lambda text: tokenizer(text, add_special_tokens=False).input_ids}
    is_generic = type(tokenizer) is transformers.PreTrainedTokenizerFast
    if not is_generic and (folder / "tokenizer.json").exists():
        # Version 5's classes rebuild parts of this file. Version 4 and servers take it as it is.
        plain = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
        encoders[", by tokenizer.json alone"] = lambda text: plain.encode(
            text, add_special_tokens=False
        )
    for how, encode in encoders.items():
        wrong = (
            f"{text!r} gives {mine}, where the source gives {theirs}"
            for text, theirs in facts.samples
            if (mine := encode(text)) != theirs
        )
        trial.state(TOKENIZER, f"{len(facts.samples)} awkward texts{how}", first(wrong))
    text, ids = facts.samples[0]
    mine, theirs = tokenizer(text).input_ids, facts.before + ids + facts.after
    fault = f"a plain call gives {mine}, where the model expects {theirs}"
    trial.state(TOKENIZER, "the tokens around a text", "" if mine == theirs else fault)
    fault = f"its eos is {tokenizer.eos_token_id}, where the source's is {facts.eos}"
    trial.state(
        TOKENIZER,
        "its eos",
        "" if facts.eos is None or tokenizer.eos_token_id in facts.stop_ids else fault,
    )
    return tokenizer


def _usual_spelling(token: str | None) -> str | None:
    return token and token.replace("▁<extra_id_", "<extra_id_")


def generate_on_both_sides(trial: Trial, facts: TextFacts, tokenizer: Any) -> list[dict[str, str]]:
    """For people to read. A near-tie may part the two, so the verdict does not rest on it."""

    def greedy(model: Any, prompt: list[int]) -> str:
        is_t5 = facts.decoder_start is not None
        written: list[int] = []
        for _ in range(
            min(NEW_TOKENS, getattr(trial.reference.spec, "context", 1 << 30) - len(prompt))
        ):
            ids = (
                {"input_ids": prompt, "decoder_input_ids": [facts.decoder_start, *written]}
                if is_t5
                else {"input_ids": prompt + written}
            )
            inputs: Inputs = {
                key: torch.tensor([row], device=trial.device) for key, row in ids.items()
            }
            written.append(int(model(inputs)[0, -1, : trial.rows].argmax()))
            if written[-1] in facts.stop_ids:
                break
        return str(tokenizer.decode(written))

    prompts = {text: tokenizer(text).input_ids for text in PROMPTS}
    return [
        {
            "prompt": text,
            "source": greedy(trial.reference, ids),
            "converted": greedy(trial.candidate, ids),
        }
        for text, ids in prompts.items()
    ]
