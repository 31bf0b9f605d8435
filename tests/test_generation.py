"""generate() on the written folders, and the greedy text in the report."""

import shutil

import pytest
import torch
import transformers

import unshard
from tests.support.cases import CONVERTIBLE, case, load_model
from tests.support.sources import edit_text
from unshard.parity.generation import NEW_TOKENS, PROMPTS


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


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("name", [name for name in CONVERTIBLE if "t5" in name])
def test_a_t5_of_any_depths_generates_with_a_cache(name, beams, converted):
    model, ids = load_model(converted(name).out), case(name).recording()[0]["input_ids"][:1]
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "num_beams": beams}
    assert torch.equal(
        model.generate(ids, **options), model.generate(ids, use_cache=False, **options)
    )


def test_the_gate_fails_a_decoder_that_is_deeper_than_its_cache(converted, tmp_path):
    fixture = case("nemo-t5-v11-legacy-qkv-gzip")
    out = shutil.copytree(converted(fixture.folder.name).out, tmp_path / "out")
    edit_text(out / "config.json", '"decoder_layers"', '"unused"')
    with pytest.raises(unshard.ParityFailure, match=r"generate\(\) fails"):
        unshard.verify(fixture.source, out)
