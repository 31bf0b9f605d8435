"""The exported tokenizer gives the source library's ids, on more than the conversion checks."""

import functools
import io
import json

import pytest
import sentencepiece
import transformers
from hypothesis import given
from hypothesis import strategies as st

import unshard
from tests.support import sources
from tests.support.cases import case
from unshard.sources.checkpoint import TokenizerSource
from unshard.tokenizer.export import SourceTokenizer
from unshard.tokenizer.sentencepiece_file import SentencePieceFile
from unshard.tokenizer.vocabulary import AWKWARD_TEXTS

VARIANTS = {
    "plain": {},
    "byte fallback, no normalizer": {
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    },
    "no leading space": {"add_dummy_prefix": False},
    "own symbols": {"user_defined_symbols": ["<tag>", "(x)", "+"], "control_symbols": ["[INST]"]},
    "pieces across words": {"split_by_whitespace": False, "normalization_rule_name": "nmt_nfkc_cf"},
}
WORDS = [word for text in AWKWARD_TEXTS for word in text.split()]
TEXTS = st.lists(
    st.sampled_from([*WORDS, " ", " ", "  ", "\n", "\t", "<tag>", "(x)", "<0x41>", "ж", "▁"]),
    max_size=8,
).map("".join)


@functools.cache
def trained(model_type, variant, **more):
    model, options = io.BytesIO(), VARIANTS[variant] | more
    size = 150 + 256 * options.get("byte_fallback", False)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*AWKWARD_TEXTS, "a < 0 > b"] * 3),
        model_writer=model,
        model_type=model_type,
        vocab_size=size,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def source_tokenizer(model, **source):
    return SourceTokenizer(
        SentencePieceFile("test", model), TokenizerSource(kind="sentencepiece", **source)
    )


def exported(tokenizer, folder):
    for name, data in tokenizer.files().items():
        (folder / name).write_bytes(data)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_any_text_gets_sentencepieces_ids(model_type, variant, tmp_path):
    original = sentencepiece.SentencePieceProcessor(model_proto=trained(model_type, variant))
    ours = exported(source_tokenizer(trained(model_type, variant)), tmp_path)

    @given(TEXTS)
    def agree(text):
        assert ours(text).input_ids == original.encode(text)

    agree()
    assert ours.decode(ours("lazy dog").input_ids) == "lazy dog"


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize("reversed_order", [True, False])
def test_seqios_sentinels_match_only_as_its_pieces_do(model_type, reversed_order, tmp_path):
    model = trained(model_type, "plain", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    size = len(sentencepiece.SentencePieceProcessor(model_proto=model))
    source = source_tokenizer(
        model,
        additions="seqio",
        sentinels=5,
        sentinels_reversed=reversed_order,
        adds_eos=True,
        decoder_start="pad",
    )
    ours = exported(source, tmp_path)
    assert ours.convert_tokens_to_ids("<extra_id_0>") == size + 4 * reversed_order
    for text in ["<extra_id_0>", "the <extra_id_1>, and<extra_id_2> <extra_id_3>dog"]:
        assert ours(text).input_ids == [*source.vocabulary.encode(text), 1]


def test_megatrons_old_sentencepiece_tokenizer_grows(tmp_path):
    model = trained("bpe", "plain")
    size = len(sentencepiece.SentencePieceProcessor(model_proto=model))
    source = source_tokenizer(model, additions="megatron", sentinels=1)
    tokens = ["<CLS>", "<SEP>", "<EOD>", "<MASK>", "<PAD>", "<extra_id_0>"]
    assert exported(source, tmp_path).convert_tokens_to_ids(tokens) == list(range(size, size + 6))
    assert source.vocabulary.stop_ids == [size + 2]


def test_nemo_takes_sentinels_that_the_file_already_has(tmp_path):
    model = (case("t5x-t5-1-1-bf16").folder / "vocab" / "sentencepiece.model").read_bytes()
    source = source_tokenizer(
        model, additions="nemo-t5", sentinels=100, sentinels_first=True, decoder_start="bos"
    )
    assert exported(source, tmp_path).convert_tokens_to_ids(["<extra_id_0>", "<cls>"]) == [319, 320]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("gpt-mistral-nemo1-ckpt", [1], []),  # NeMo 1.x generates with bos
        ("gpt-mistral-nemo2", [], []),
        ("gpt-llama-interleaved-mlm-legacy", [1], []),  # Llama2Tokenizer before 0.15
        ("gpt-llama-mlm-current", [], []),
        ("gpt-gemma-nemo2", [2], []),  # a Transformers tokenizer's own rule
        ("gpt-gpt2-mlm-torchdist", [], []),
        ("nemo-t5-flat-config-wordpiece", [], [3]),
        ("t5x-byt5-orbax-ocdbt", [], [1]),
    ],
)
def test_a_plain_call_gives_what_the_model_expects(name, before, after, converted):
    tokenizer = transformers.AutoTokenizer.from_pretrained(converted(name).out)
    encoded = tokenizer("the fox")
    assert (
        encoded.input_ids
        == before + tokenizer("the fox", add_special_tokens=False).input_ids + after
    )
    assert set(encoded) == {"input_ids", "attention_mask"}


def test_a_jinja_chat_template_and_several_stop_ids_are_carried_over(tmp_path):
    fixture = case("gpt-qwen2-mlm-legacy").copy_to(tmp_path)
    (fixture.folder / "tokenizer" / "generation_config.json").write_text(
        '{"eos_token_id": [330, 328]}'
    )
    out = unshard.convert(fixture.source, tmp_path / "out", **fixture.options).out
    template = (fixture.folder / "tokenizer" / "chat_template.jinja").read_text()
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == template
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())[
        "eos_token_id"
    ] == [330, 328]


def test_nemos_own_chat_template_is_restated(tmp_path):
    roles = {"user": '[INST] "{{x}}" {_content_} [/INST]', "assistant": "{_content_}{_eos_id_}"}
    source = sources.random_gpt(
        tmp_path / "source", tokenizer={"chat_template": {"prefix": "{_bos_id_}", "roles": roles}}
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        unshard.convert(source, tmp_path / "out").out
    )
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]
    assert (
        tokenizer.apply_chat_template(chat, tokenize=False) == '<s>[INST] "{{x}}" hi [/INST]yes</s>'
    )


@pytest.mark.parametrize(
    ("name", "tokenizer", "words"),
    [
        (
            "gpt-llama31-nemo1-unpacked",
            None,
            "calls it 'meta-llama/Meta-Llama-3.1-8B'. Pass --tokenizer",
        ),
        ("t5x-umt5", "missing/file.model", "does not exist"),
        ("t5x-umt5", case("t5x-umt5").expected, "not a sentencepiece model"),
        (
            "nemo-t5-tp2-ckpt-gelu",
            case("t5x-t5-1-1-bf16").options["tokenizer"],
            "do not belong together",
        ),
        (
            "gpt-mixtral-mlm-torchdist",
            case("nemo-t5-tp2-ckpt-gelu").options["tokenizer"],
            "another tokenizer",
        ),
    ],
)
def test_a_missing_or_wrong_tokenizer_is_refused(name, tokenizer, words, tmp_path):
    with pytest.raises(unshard.Refusal, match=words):
        unshard.convert(case(name).source, tmp_path / "out", tokenizer=tokenizer)


def test_a_class_that_would_load_the_tokenizer_wrongly_gives_way(tmp_path):
    source = sources.random_gpt(tmp_path / "source", qkv_bias=True, window_size=[5, 0])
    assert unshard.inspect(source).architecture == "SmolLM3ForCausalLM"
    assert unshard.inspect(source, no_tokenizer=True).architecture == "Qwen2ForCausalLM"


def test_no_tokenizer_still_cuts_the_padding_that_a_packed_one_shows(tmp_path):
    unshard.convert(sources.EXAMPLE.source, tmp_path / "out", no_tokenizer=True)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["vocab_size"] == 380
    assert not list(tmp_path.glob("out/tokenizer*"))
