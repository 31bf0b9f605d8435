"""The options of NeMo's and Megatron's wrapper around sentencepiece."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import unshard
from tests.support import sources
from tests.support.cases import case
from tests.test_tokenizers import VARIANTS, WORDS, exported, source_tokenizer, trained
from unshard.sources.checkpoint import Spacing

SPECIALS = ["[INST]", "[/INST]"]
TEXTS = st.lists(
    st.sampled_from(WORDS) | st.sampled_from([" ", "  ", "\n", "\t", *SPECIALS]), max_size=8
).map("".join)
KEEPS, TRIMS = Spacing(keeps_extra_spaces=True), Spacing(trimmed_piece="▁")
BOTH = Spacing(keeps_extra_spaces=True, trimmed_piece="▁")


def pieces(tokenizer, text):
    return " ".join(tokenizer.tokenize(text))


@pytest.mark.parametrize("spacing", [KEEPS, TRIMS])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_text_gets_the_frameworks_ids_unless_a_note_names_it(variant, spacing):
    specials = tuple(SPECIALS) if spacing.trimmed_piece else ()
    source = source_tokenizer(trained("bpe", variant), extra_tokens=specials, spacing=spacing)
    vocabulary, tokenizer = source.vocabulary, source.vocabulary.build()
    source.files()

    @given(TEXTS.filter(lambda text: specials or "INST" not in text))
    def agree(text):
        is_same = tokenizer.encode(text).ids == vocabulary.encode(text)
        assert is_same or (vocabulary.carried.notes and not vocabulary.is_restated(text))

    agree()


def test_extra_spaces_are_kept_as_the_framework_keeps_them(tmp_path):
    source = source_tokenizer(trained("unigram", "plain"), spacing=KEEPS)
    tokenizer = exported(source, tmp_path)
    word = pieces(tokenizer, "two")
    assert pieces(tokenizer, "  two   two ") == f"▁ ▁ {word} ▁ ▁ {word} ▁"
    assert pieces(tokenizer, "\ttwo \n two\n") == f"{word} {word}"
    assert pieces(tokenizer, " ") == "▁"
    assert "ends in an unknown character" in source.vocabulary.carried.notes[0]


def test_stray_bytes_of_the_frameworks_sign_are_named():
    source = source_tokenizer(trained("bpe", "plain", byte_fallback=True), spacing=KEEPS)
    assert "every text: the run put 2 stray byte ids" in source.vocabulary.carried.notes[0]


def test_nemo_2s_trimming_is_restated_and_the_rest_is_named(tmp_path):
    source = case("gpt-mistral-nemo2").copy_to(tmp_path).source
    specials = {"legacy": True, "special_tokens": ["<s>", "</s>", *SPECIALS]}
    sources.edit_yaml(source / "context" / "model.yaml", specials, "tokenizer")
    unshard.convert(source, out := tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    by_nemo = {  # 310 is the lone ▁
        "Hello[INST]Hello[/INST]": [310, 342, 299, 320, 316, 357, 342, 299, 320, 316, 358],
        "[INST]numbers[/INST] 12</s>": [357, 269, 331, 332, 328, 261, 319, 358, 310, 348, 349, 2],
    }
    assert {text: tokenizer(text).input_ids for text in by_nemo} == by_nemo
    assert "stays alone, as in “er”" in (out / "README.md").read_text()


def spacing_of(source):
    return sources.planned(source, no_tokenizer=True).checkpoint.tokenizer.spacing


@pytest.mark.parametrize(("version", "spacing"), [("2.1.0", Spacing()), ("2.2.0rc1", TRIMS)])
def test_nemo_1_trims_from_2_2_on(version, spacing, tmp_path):
    assert spacing_of(sources.random_gpt(tmp_path / "source", nemo_version=version)) == spacing


def test_megatron_lms_option(tmp_path):
    run = case("gpt-mixtral-mlm-torchdist").copy_to(tmp_path).source
    sources.edit_args(
        run, metadata_path=None, tokenizer_sentencepiece_ignore_extra_whitespaces=False
    )
    assert spacing_of(run) == BOTH


def test_an_early_bridges_options(tmp_path):
    run = case("gpt-llama-bridge-08").copy_to(tmp_path).source
    options = {"ignore_extra_whitespaces": False, "trim_spm_separator_after_special_token": False}
    tokenizer = {"tokenizer_type": "Llama2Tokenizer", "sp_tokenizer_kwargs": options}
    sources.edit_yaml(next(run.glob("*/run_config.yaml")), {"tokenizer": tokenizer})
    assert spacing_of(run) == KEEPS
