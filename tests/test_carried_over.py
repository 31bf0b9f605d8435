"""The written tokenizer behaves as AutoTokenizer does on the folder that was given."""

import json
import shutil
import sys

import pytest
import transformers

import unshard
from tests.support import sources
from tests.support.cases import case
from tests.support.commands import OVERLAY, run
from tests.support.sources import EXAMPLE, edit_json
from unshard.tokenizer.vocabulary import AWKWARD_TEXTS

QWEN = case("gpt-qwen2-mlm-legacy")
GIVEN = QWEN.folder / "tokenizer"
GEMMA = case("gpt-gemma-nemo2").source / "context" / "nemo_tokenizer"
BEHAVIOUR = """
import json, sys, transformers

def behaviour(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [*texts, *(f"a {token} b{token}c" for token in sorted(tokenizer.all_special_tokens))]
    ids = tokenizer(texts).input_ids
    chat, tools = [{"role": "user", "content": "hi"}], [{"type": "function"}]
    return {
        "ids": ids,
        "texts": [tokenizer.batch_decode(ids, skip_special_tokens=skip) for skip in (False, True)],
        "fitted": tokenizer(texts, padding=True, truncation=True, max_length=9).input_ids,
        "length": tokenizer.model_max_length,
        "special": sorted(tokenizer.all_special_tokens),
        "chats": tokenizer.chat_template
        and [tokenizer.apply_chat_template(chat, tools=t, tokenize=False) for t in (None, tools)],
    }
"""
exec(BEHAVIOUR, script := {})


def config(**changes):
    return lambda folder: edit_json(folder / "tokenizer_config.json", **changes)


def named_token(folder):
    config(extra_special_tokens={"eot_token": "<|im_end|>"}, go_token="<|im_start|>")(folder)
    (folder / "chat_template.jinja").write_text("{{go_token}}{{messages[0].content}}{{eot_token}}")


def named_templates(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = {"default": "D {{messages}}", "tool_use": "T {{tools}}"}
    tokenizer.save_pretrained(folder)


def listed_templates(folder):
    (folder / "chat_template.jinja").unlink()
    templates = [{"name": name, "template": name} for name in ("default", "tool_use")]
    config(chat_template=templates)(folder)


EDITS = {
    "as it is": (GIVEN, config()),
    "the defaults of a class": (GEMMA, config(mask_token=None)),
    "add_prefix_space": (GIVEN, config(add_prefix_space=True, tokenizer_class="GPT2Tokenizer")),
    "add_prefix_space for Qwen": (GIVEN, config(add_prefix_space=True)),
    "legacy": (GEMMA, config(tokenizer_class="LlamaTokenizer", legacy=False)),
    "split_special_tokens": (GIVEN, config(split_special_tokens=True)),
    "extra tokens": (GIVEN, config(additional_special_tokens=["<|im_start|>", "<new>"])),
    "extra tokens of version 5": (GIVEN, config(extra_special_tokens=["<|im_start|>"])),
    "named tokens": (GIVEN, named_token),
    "named templates": (GIVEN, named_templates),
    "listed templates": (GIVEN, listed_templates),
    "sides and length": (
        GIVEN,
        config(padding_side="left", truncation_side="left", model_max_length=4096),
    ),
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    def export(edit):
        original, change = EDITS[edit]
        folder = tmp_path_factory.mktemp("carried")
        given = shutil.copytree(original, folder / "given")
        change(given)
        source = QWEN.source if original != GEMMA else case("gpt-gemma-nemo2").source
        return str(given), unshard.convert(source, folder / "out", tokenizer=given).out

    return {edit: export(edit) for edit in EDITS}


@pytest.fixture(scope="module")
def in_version_4(exports):
    program = BEHAVIOUR + "folders, texts = json.load(sys.stdin)\n"
    program += "print(json.dumps({folder: behaviour(folder, texts) for folder in folders}))"
    request = json.dumps([[out for _, out in exports.values()], AWKWARD_TEXTS])
    done = run(sys.executable, "-c", program, input=request, env={"PYTHONPATH": str(OVERLAY)})
    return json.loads(done.stdout)


@pytest.mark.parametrize("edit", EDITS)
def test_it_behaves_as_the_given_one(edit, exports):
    given, out = (script["behaviour"](folder, AWKWARD_TEXTS) for folder in exports[edit])
    assert out == given


@pytest.mark.skipif(not OVERLAY.exists(), reason="`make test` installs Transformers 4.57")
@pytest.mark.parametrize("edit", EDITS)
def test_also_in_transformers_4(edit, exports, in_version_4):
    given, out = exports[edit]
    assert in_version_4[out] == script["behaviour"](given, AWKWARD_TEXTS)


@pytest.mark.parametrize("given", [None, "tokenizer.json", "."])
def test_where_the_class_departs_from_the_file_a_note_says_which_was_followed(given, tmp_path):
    source = case("gpt-gemma-nemo2").copy_to(tmp_path).source
    config(tokenizer_class="LlamaTokenizer")(packed := source / "context" / "nemo_tokenizer")
    result = unshard.convert(source, tmp_path / "out", tokenizer=given and packed / given)
    followed = packed if given == "." else GEMMA
    one, other = map(transformers.AutoTokenizer.from_pretrained, (result.out, followed))
    assert one("the fox").input_ids == other("the fox").input_ids
    assert (
        f"{'AutoTokenizer' if given == '.' else 'The file'} was followed" in result.record.notes[0]
    )


def test_a_token_that_only_the_class_knows_gets_no_id(converted, tmp_path):
    fixture = case("gpt-gemma-nemo2")
    record = unshard.convert(fixture.source, tmp_path / "out", tokenizer=GEMMA).record
    assert record.parameters == converted(fixture.folder.name).record.parameters
    assert "mask_token that no file has" in record.notes[0]


def test_the_given_template_wins_over_the_one_in_the_settings(tmp_path):
    stated = {"library": "huggingface", "type": "elsewhere", "chat_template": "old"}
    source = sources.random_gpt(tmp_path / "source", override_vocab_size=384, tokenizer=stated)
    planned = sources.planned(source, tokenizer=GIVEN)
    assert (
        planned.small_files["chat_template.jinja"] == (GIVEN / "chat_template.jinja").read_bytes()
    )
    assert "replaces the one in the training settings" in planned.description.notes[0]


def test_no_path_secret_or_code_is_passed_on(tmp_path):
    given = shutil.copytree(GIVEN, tmp_path / "given")
    secrets = dict.fromkeys(("name_or_path", "vocab_file", "cache_dir", "token"), "/mnt/hunter2")
    config(auto_map={"AutoTokenizer": ["hunter2.T", None]}, our_option=3, **secrets)(given)
    result = unshard.convert(QWEN.source, tmp_path / "out", tokenizer=given)
    written = (tmp_path / "out" / "tokenizer_config.json").read_text()
    assert "hunter2" not in written and '"our_option": 3' in written
    assert "auto_map" in result.record.notes[0]


def test_sampling_defaults_are_passed_on(tmp_path):
    given = shutil.copytree(GIVEN, tmp_path / "given")
    defaults = {"do_sample": True, "temperature": 0.6, "top_k": 0, "repetition_penalty": 1.1}
    edit_json(given / "generation_config.json", transformers_version="4.1", **defaults)
    out = unshard.convert(QWEN.source, tmp_path / "out", tokenizer=given).out
    assert transformers.GenerationConfig.from_pretrained(out).to_dict().items() >= defaults.items()


def test_defaults_with_which_the_model_would_not_load_fail_the_gate(tmp_path):
    given = shutil.copytree(GIVEN, tmp_path / "given")
    edit_json(given / "generation_config.json", max_new_tokens=-1)
    with pytest.raises(unshard.ParityFailure, match=r"generation_config\.json.*max_new_tokens"):
        unshard.convert(QWEN.source, tmp_path / "out", tokenizer=given)


def test_defaults_in_the_checkpoint_are_passed_on_without_the_dumps_own(tmp_path):
    source = case("gpt-mistral-nemo2").copy_to(tmp_path).source
    dump = {"do_sample": True, "top_p": 0.9, "top_k": 50, "max_length": 20, "min_p": None}
    generation = {"generation_config": {"config_dict": dump | {"eos_token_id": [2, 5]}}}
    sources.edit_yaml(source / "context" / "model.yaml", generation, "config")
    assert sources.planned(source).target.generation_config == {
        "bos_token_id": 1,
        "eos_token_id": [2, 5],
        "do_sample": True,
        "top_p": 0.9,
    }


@pytest.mark.parametrize("is_saved", [True, False])
def test_defaults_that_nemo_2_saves_beside_its_config_are_passed_on(is_saved, tmp_path):
    context = case("gpt-mistral-nemo2").copy_to(tmp_path).source / "context"
    reference = {"_target_": "from_pretrained", "pretrained_model_name_or_path": "artifacts"}
    sources.edit_yaml(context / "model.yaml", {"generation_config": reference}, "config")
    saved = {"eos_token_id": [2, 5], "top_p": 0.9} if is_saved else {}
    if is_saved:
        (context / "artifacts").mkdir()
        edit_json(context / "artifacts" / "generation_config.json", **saved)
    written = sources.planned(context).target.generation_config
    assert written == {"bos_token_id": 1, "eos_token_id": 2} | saved


def test_a_sentencepiece_run_keeps_its_ids_and_takes_the_rest_from_the_folder(converted, tmp_path):
    plain = converted(EXAMPLE.folder.name)
    (given := tmp_path / "given").mkdir()
    shutil.copy(f"{plain.out}/tokenizer.model", given)
    config(tokenizer_class="LlamaTokenizer", padding_side="left", chat_template="hi")(given)
    result = unshard.convert(EXAMPLE.source, tmp_path / "out", tokenizer=given)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.out)
    assert (tokenizer.padding_side, tokenizer.chat_template) == ("left", "hi")
    assert result.record.files["tokenizer.json"] == plain.record.files["tokenizer.json"]
    assert "read a sentencepiece file" in result.record.notes[0]


@pytest.mark.parametrize(
    ("name", "original", "written"),
    [
        ("gpt-mistral-nemo2", "model/context/tokenizer.model", "tokenizer.model"),
        ("gpt-gemma-nemo2", "model/context/nemo_tokenizer/tokenizer.model", "tokenizer.model"),
        ("t5x-t5-1-1-bf16", "vocab/sentencepiece.model", "spiece.model"),
    ],
)
def test_the_sentencepiece_file_is_kept(name, original, written, converted):
    files = sources.files_of(converted(name).out)
    assert files[written] == (case(name).folder / original).read_bytes()


def test_tokens_past_the_end_of_that_file_are_listed_beside_it(converted):
    files = sources.files_of(converted("nemo-t5-tp2-ckpt-gelu").out)
    assert json.loads(files["added_tokens.json"])["<cls>"] == 197


def test_a_sentencepiece_file_with_other_ids_is_left_out(tmp_path):
    given = shutil.copytree(GIVEN, tmp_path / "given")
    shutil.copy(GEMMA / "tokenizer.model", given)
    record = unshard.convert(QWEN.source, tmp_path / "out", tokenizer=given).record
    assert "tokenizer.model" not in record.files and "left out" in record.notes[0]
