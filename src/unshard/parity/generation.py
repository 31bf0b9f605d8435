"""Greedy text from both sides, for people to read. A near-tie may part them, so it is no check."""

from typing import Any

import torch

from unshard.parity.text import TextFacts
from unshard.parity.trial import Trial
from unshard.parity.whole_model import Model

PROMPTS = ("The quick brown fox", "2027 =")
NEW_TOKENS = 8


def generate_on_both_sides(trial: Trial, facts: TextFacts, tokenizer: Any) -> list[dict[str, str]]:
    def greedy(model: Model, text: str) -> str:
        prompt = tokenizer(text).input_ids
        written: list[int] = []
        for _ in range(min(NEW_TOKENS, trial.longest - len(prompt))):
            ids = {"input_ids": prompt + written}
            if facts.decoder_start is not None:
                ids = {"input_ids": prompt, "decoder_input_ids": [facts.decoder_start, *written]}
            inputs = {key: torch.tensor([row], device=trial.device) for key, row in ids.items()}
            written.append(int(model(inputs)[0, -1, : trial.rows].argmax()))
            if written[-1] in facts.stop_ids:
                break
        return str(tokenizer.decode(written))

    sides: dict[str, Model] = {"source": trial.reference, "converted": trial.candidate}
    return [
        {"prompt": text} | {side: greedy(model, text) for side, model in sides.items()}
        for text in PROMPTS
    ]
