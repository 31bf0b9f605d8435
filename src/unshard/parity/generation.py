"""Greedy text from both sides, for people to read. A near-tie may part them, so it is no check."""

from typing import Any

import torch

from unshard.parity.comparison import Comparison
from unshard.parity.text import SourceText

PROMPTS = ("The quick brown fox", "2027 =")
NEW_TOKENS = 8


def generate_on_both_sides(
    comparison: Comparison, source: SourceText, tokenizer: Any
) -> list[dict[str, str]]:
    rows = []
    for text in PROMPTS:
        prompt = tokenizer(text).input_ids
        if (count := min(NEW_TOKENS, comparison.longest - len(prompt))) > 0:
            ids = torch.tensor([prompt], device=comparison.device)
            answers = _continuations(comparison, source, ids, count)
            rows.append({"prompt": text} | {k: tokenizer.decode(v) for k, v in answers.items()})
    return rows


def _continuations(
    comparison: Comparison, source: SourceText, prompt: torch.Tensor, count: int
) -> dict[str, list[int]]:
    """The source says in one pass what it would have chosen, up to the first other choice."""
    written = comparison.candidate.generate(
        {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)},
        max_new_tokens=count,
        eos_token_id=source.stop_ids or None,
        decoder_start_token_id=source.decoder_start,
    )
    inputs, start = {"input_ids": written}, prompt.shape[1]
    if source.decoder_start is not None:
        inputs, start = {"input_ids": prompt, "decoder_input_ids": written}, 1
    converted = written[0, start:].tolist()
    chosen = comparison.reference(inputs)[0, start - 1 : -1, : comparison.rows].argmax(-1).tolist()
    parting = next((i for i, token in enumerate(chosen) if token != converted[i]), count)
    return {"source": chosen[: parting + 1], "converted": converted}
