"""tiktoken vocabularies. The ids here follow from the ranks in `WORDS`."""

import base64
import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import unshard
from tests.support import megatron_writer, random_models, sources
from tests.support.cases import case
from unshard.containers.place import open_place
from unshard.sources.tiktoken_settings import PATTERNS, Tiktoken
from unshard.tokenizer.tiktoken_file import TiktokenFile

# No merge leads to " zebra", and "bc" outranks "ab".
WORDS = [b"bc", b"ab", b"aB", b" zebra", b"aa", b"aaa", b"aaaa", "é".encode(), b"12"]
CLASS = "nemo.collections.common.tokenizers.tiktoken_tokenizer.TiktokenTokenizer"
MIXTRAL = "gpt-mixtral-mlm-torchdist"


def write_vocabulary(file, size=400):
    tokens = [bytes([byte]) for byte in range(256)] + WORDS
    tokens += [b"\xff" + index.to_bytes(3) for index in range(size - len(tokens))]
    entries = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(entries))
    return file


def ids(first, *tokens):
    return [first + (256 + WORDS.index(t) if t in WORDS else ord(t)) for t in tokens]


def convert(source, tmp_path, **options):
    result = unshard.convert(source, tmp_path / "out", **options)
    return transformers.AutoTokenizer.from_pretrained(result.out), " ".join(result.record.notes)


def nemo2(folder, **tokenizer):
    source = case("gpt-mistral-nemo2").copy_to(folder).source
    write_vocabulary(source / "context" / "vocab.json")
    size = case("gpt-mistral-nemo2").facts["vocab_size"]
    stated = {"_target_": CLASS, "vocab_file": "vocab.json", "vocab_size": size}
    sources.edit_yaml(source / "context" / "model.yaml", {"tokenizer": stated | tokenizer})
    return source


def megatron(folder, **changes):
    run = case(MIXTRAL).copy_to(folder).source
    stated = {"tokenizer_type": "TikTokenizer", "tiktoken_num_special_tokens": 9}
    size = case(MIXTRAL).facts["vocab_size"]
    sources.edit_args(run, **stated, vocab_size=size, tiktoken_pattern="v1", **changes)
    return run


@pytest.mark.parametrize("pattern", [*PATTERNS.values(), r"\p{L}+|\p{N}{1,3}"])
def test_the_export_merges_as_tiktoken_does(pattern, tmp_path):
    file = open_place(str(write_vocabulary(tmp_path / "vocab.json")))
    vocabulary = TiktokenFile(file, Tiktoken(size=300, special_ids=8, pattern=pattern))
    exported = vocabulary.build()
    assert vocabulary.encode("abcaaaaa") == ids(8, "a", b"bc", b"aa", b"aaa")

    @given(st.lists(st.sampled_from([*"aaabcBé12 \n/.日", " zebra", "<s>"])).map("".join))
    def agree(text):
        assert exported.encode(text).ids == vocabulary.encode(text)

    agree()


def test_nemo_2(tmp_path):
    tokenizer, notes = convert(nemo2(tmp_path, num_special_tokens=16), tmp_path)
    assert tokenizer("aB zebra").input_ids == ids(16, "a", "B", b" zebra")
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id) == (1, 2, 4)
    assert tokenizer("<s>", split_special_tokens=True).input_ids == ids(16, *"<s>")
    assert "spells out a special token" in notes


def test_megatron_lm_with_its_file_called_tokenizer_json(tmp_path):
    listed = ["<pad>", "<unk>", "<s>", "</s>", "<mask>", "<cls>", "<sep>", "[INST]"]
    run = megatron(tmp_path, legacy_tokenizer=False, tokenizer_special_tokens=listed)
    write_vocabulary(run / "iter_0000010" / "tokenizer" / "tokenizer.json")
    tokenizer, notes = convert(run, tmp_path)
    assert tokenizer("[INST]aB<SPECIAL_8>").input_ids == [7, *ids(9, b"aB"), 8]
    assert (tokenizer.eos_token_id, tokenizer.pad_token_id) == (3, 0)
    assert "spells out a special token" not in notes


def test_an_early_megatron_lm_with_a_given_file(tmp_path):
    file = write_vocabulary(tmp_path / "given" / "ranks.json")
    tokenizer, _ = convert(megatron(tmp_path), tmp_path, tokenizer=str(file.parent))
    assert tokenizer.convert_ids_to_tokens([2, 3]) == ["</s>", "<SPECIAL_3>"]
    assert tokenizer.pad_token is None


def test_nemo_1_at_its_fixed_size(tmp_path):
    packed = {"library": "tiktoken", "vocab_file": "nemo:01_vocab.json"}
    config = random_models.gpt_config(hidden=16, heads=2, groups=1, layers=1, tokenizer=packed)
    state = random_models.gpt_state(config, 131072, torch.bfloat16)
    source = megatron_writer.write_nemo(tmp_path / "source", config, state)
    write_vocabulary(source / "01_vocab.json", 131072)
    tokenizer, _ = convert(source, tmp_path, no_parity=True)
    assert len(tokenizer) == 131072
    assert tokenizer("12 zebra").input_ids == [1, *ids(1000, "1", "2", b" zebra")]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"_target_": "nemo.get_nmt_tokenizer", "library": "tiktoken"}, "the run took 130,072"),
        ({"num_special_tokens": 16, "vocab_size": 500}, "has 400 tokens, and the run took 484"),
        ({"num_special_tokens": 5}, "do not fit into its 5 special ids"),
        ({"num_special_tokens": 16, "special_tokens": ["ab"]}, "both a special token and a plain"),
        ({"num_special_tokens": 16, "pattern": "("}, "pattern"),
        ({"vocab_file": None, "encoding_name": "o200k_harmony"}, "tiktoken's own encodings"),
    ],
)
def test_refusals(settings, words, tmp_path):
    with pytest.raises(unshard.Refusal, match=words):
        unshard.convert(nemo2(tmp_path, **settings), tmp_path / "out", no_parity=True)


def test_a_file_without_its_settings_is_refused(tmp_path):
    file = write_vocabulary(tmp_path / "vocab.json")
    with pytest.raises(unshard.Refusal, match="does not give the pattern"):
        unshard.convert(case(MIXTRAL).source, tmp_path / "out", tokenizer=str(file))
