"""Greedy text from both sides, for people to read. A near-tie may part them, so it is no check."""

from typing import Any

import torch

from unshard.parity.text import TextFacts
from unshard.parity.trial import Trial
from unshard.parity.whole_model import Model

PROMPTS = ("The quick brown fox", "2027 =")
NEW_TOKENS = 8


def generate_on_both_sides(trial: Trial, facts: TextFacts, tokenizer: Any) -> list[dict[str, str]]:
    rows = []
    for text in PROMPTS:
        prompt = tokenizer(text).input_ids
        source = greedy(trial, facts, trial.reference, prompt, draft=[])
        converted = greedy(trial, facts, trial.candidate, prompt, draft=source)
        texts = {"source": tokenizer.decode(source), "converted": tokenizer.decode(converted)}
        rows.append({"prompt": text} | texts)
    return rows


def greedy(
    trial: Trial, facts: TextFacts, model: Model, prompt: list[int], draft: list[int]
) -> list[int]:
    """The draft never changes the result. One pass confirms all that it has right."""
    written: list[int] = []
    while len(written) < min(NEW_TOKENS, trial.longest - len(prompt)):
        guesses = draft[len(written) : -1]
        answer = written + guesses
        ids = {"input_ids": prompt + answer}
        if facts.decoder_start is not None:
            ids = {"input_ids": prompt, "decoder_input_ids": [facts.decoder_start, *answer]}
        inputs = {key: torch.tensor([row], device=trial.device) for key, row in ids.items()}
        choices = model(inputs)[0, -len(guesses) - 1 :, : trial.rows].argmax(-1).tolist()
        for token, guess in zip(choices, [*guesses, None], strict=True):
            written.append(token)
            if token in facts.stop_ids:
                return written
            if token != guess:
                break
    return written
