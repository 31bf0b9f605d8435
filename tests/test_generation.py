"""The greedy text in the report."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cases import load_model
from unshard.parity.generation import NEW_TOKENS, PROMPTS, greedy


@pytest.mark.parametrize("name", ["gpt-mistral-trained-numbers", "t5x-umt5"])
def test_both_sides_write_what_transformers_writes(converted, name):
    result = converted(name)
    model, tokenizer = (
        load_model(result.out),
        transformers.AutoTokenizer.from_pretrained(result.out),
    )
    for prompt, row in zip(PROMPTS, result.verdict.generations, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0]
        text = tokenizer.decode(ids[1 if model.config.is_encoder_decoder else len(inputs[0]) :])
        assert row == {"prompt": prompt, "source": text, "converted": text}


@given(st.integers(0, 6), st.integers(0, NEW_TOKENS), st.lists(st.integers(0, 6), max_size=8))
def test_a_draft_never_changes_the_text(first, right, wrong):
    def model(inputs):
        return torch.nn.functional.one_hot((inputs["input_ids"].cumsum(-1) + 1) % 7, 7)

    trial = SimpleNamespace(longest=100, device="cpu", rows=7)
    facts = SimpleNamespace(decoder_start=None, stop_ids=[3])
    plain = greedy(trial, facts, model, [first], draft=[])
    assert greedy(trial, facts, model, [first], (plain[:right] + wrong)[:NEW_TOKENS]) == plain
