"""Trained weights have outliers that random ones lack. They come back unchanged, and pass."""

import shutil

import pytest
import torch
import transformers

import unshard
from tests.support import real_models
from tests.support.cases import load_model

TEXTS = [
    "Translate English to German: How old are you?",
    "The capital of France is",
    "Crème brûlée costs $3.50, doesn't it?",
]


@pytest.mark.hub
@pytest.mark.parametrize("packing", real_models.PACKINGS)
def test_round_trip(packing, tmp_path):
    name, pack = real_models.PACKINGS[packing]
    original_folder = real_models.download_or_skip(name)
    source, options = pack(tmp_path / "source")
    result = unshard.convert(source, tmp_path / "out", **options)
    assert result.verdict.passed and result.verdict.largest_error < result.verdict.tolerance / 2

    auto = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    models = auto.from_pretrained(original_folder, dtype=torch.float32), load_model(result.out)
    tokenizers = [
        transformers.AutoTokenizer.from_pretrained(f) for f in (original_folder, result.out)
    ]
    for text in TEXTS:
        assert tokenizers[0](text).input_ids == tokenizers[1](text).input_ids
    inputs = tokenizers[1](TEXTS[0], return_tensors="pt")
    options = {
        "max_new_tokens": 10,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    wanted, found = (model.generate(**inputs, **options) for model in models)
    assert torch.equal(found.sequences, wanted.sequences)
    for mine, theirs in zip(found.logits, wanted.logits, strict=True):
        torch.testing.assert_close(mine, theirs[:, : mine.shape[1]], rtol=1e-5, atol=1e-4)
    assert tokenizers[1].chat_template == tokenizers[0].chat_template

    # The hub's own folder is one that another tool wrote. Transformers 5 rebuilds the tokenizers
    # of all but GPT-2 in a way that gives other ids for some texts, so those are left out.
    theirs = shutil.copytree(original_folder, tmp_path / "theirs")
    options = {} if name == real_models.GPT2 else {"no_tokenizer": True}
    assert unshard.verify(source, theirs, **options).passed
