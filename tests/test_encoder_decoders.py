"""Encoder-decoders beyond their recordings: other sizes and spellings, and what is refused."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import unshard
from tests.support import sources
from tests.support.cases import TOLERANCE, case, load_model
from tests.support.faults import Export
from unshard.registry.unshard_loader import TextModel

NARROW, RANK_FILES = "nemo-t5-stock-narrow-heads", "mlm-t5-rank-files"


def narrow_with(folder, changes, change_weights=lambda state: None):
    source = sources.unpacked(NARROW, folder / "source")
    for stack in ("encoder", "decoder"):
        sources.edit_yaml(source / "model_config.yaml", changes, stack)
    for file in source.rglob("model_weights.ckpt"):
        sources.edit_torch_file(file, change_weights)
    return source


def rank_files_with(folder, change_weights=lambda state: None, **args):
    fixture = case(RANK_FILES).copy_to(folder)
    for file in fixture.source.rglob("model_optim_rng.pt"):
        saved = sources.load_without_megatron(file)
        vars(saved["args"]).update(args)
        change_weights(saved["model"])
        torch.save(saved, file)
    return fixture


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_another_epsilon_with_a_tied_head(dtype, tmp_path):
    fixture = rank_files_with(tmp_path, norm_epsilon=1e-3)
    result = unshard.convert(fixture.source, tmp_path / "out", dtype=dtype, **fixture.options)
    assert result.verdict.passed and load_model(result.out).config.tie_word_embeddings
    assert fixture.logit_error(result.out) > 1e-3  # the epsilon has come through


def test_a_stream_that_is_scaled_only_in_part_is_caught(converted, tmp_path):
    export = Export(converted(NARROW).out, tmp_path / "faulty")
    export.tensors["model.decoder.layers.1.encoder_attn.out_proj.weight"] *= 10
    with pytest.raises(unshard.ParityFailure, match="decoder layer 1 cross-attention"):
        unshard.verify(case(NARROW).source, export.save())


@pytest.mark.parametrize(("heads", "channels"), [(2, 12), (4, 6)])
def test_heads_that_need_more_channels(heads, channels, tmp_path):
    source = narrow_with(tmp_path, {"num_attention_heads": heads, "kv_channels": channels})
    result = unshard.convert(source, tmp_path / "out")
    assert result.verdict.passed
    assert load_model(result.out).config.encoder_attention_heads == heads


def test_scores_that_grow_with_the_layer(tmp_path):
    changes = {"normalize_attention_scores": False, "apply_query_key_layer_scaling": True}
    assert unshard.convert(narrow_with(tmp_path, changes), tmp_path / "out").verdict.passed


def test_biases_of_zeros_are_written_again(tmp_path):
    def clear(state):
        for key in (key for key in state if key.endswith("bias")):
            state[key].zero_()

    result = unshard.convert(narrow_with(tmp_path, {}, clear), tmp_path / "out")
    written = load_file(f"{result.out}/model.safetensors")
    assert result.verdict.passed and not written["final_logits_bias"].any()


def test_a_folder_survives_being_saved_again(converted, tmp_path):
    load_model(converted(NARROW).out).save_pretrained(tmp_path)
    assert case(NARROW).logit_error(tmp_path) <= TOLERANCE


@pytest.mark.parametrize(
    ("name", "kind", "loader"),
    [
        (NARROW, "encoder-decoder", "AutoModelForSeq2SeqLM"),
        ("gpt-gptoss-bridge", "decoder", "AutoModelForCausalLM"),
    ],
)
def test_the_record_and_the_card_say_what_a_model_is(name, kind, loader, converted):
    out = Path(converted(name).out)
    assert json.loads((out / "conversion/record.json").read_text())["kind"] == kind
    assert f"{loader}.from_pretrained" in (out / "README.md").read_text()


def test_a_registered_model_stops_at_the_end_of_its_position_table(converted):
    model = TextModel(converted(NARROW).out, "encoder-decoder", "narrow")
    assert model.predict(["the river"], {"max_new_tokens": 500})[0]
    with pytest.raises(ValueError, match="whole context"):
        model.predict(["the river " * 100])


def test_megatron_lm_puts_nothing_around_the_encoders_text(converted):
    tokenizer = transformers.AutoTokenizer.from_pretrained(converted(RANK_FILES).out)
    assert tokenizer("the").input_ids == tokenizer("the", add_special_tokens=False).input_ids


@pytest.mark.parametrize(
    ("args", "last_token", "start"),
    [
        ({}, "<extra_id_9>", "[BOS]"),
        ({"legacy_tokenizer": True}, "<extra_id_9>", "[BOS]"),
        ({"legacy_tokenizer": False, "tokenizer_type": "BertWordPieceLowerCase"}, None, "[CLS]"),
    ],
    ids=str,
)
def test_megatron_lms_wordpiece_by_release(args, last_token, start, tmp_path):
    fixture = rank_files_with(tmp_path, **args)
    target = sources.planned(fixture.source, **fixture.options).target
    tokens = target.tokenizer.vocabulary.tokens()
    assert tokens[target.special_ids.decoder_start] == start
    assert tokens[-1] == last_token if last_token else "extra_id" not in tokens[-1]


def test_nemo_2s_buckets_never_reached_the_model(tmp_path):
    changes = {"relative_attention_max_distance": 20, "relative_attention_num_buckets": 8}
    source = sources.with_model_settings("nemo2-t5-relative", tmp_path, changes)
    assert unshard.inspect(source).config["relative_attention_max_distance"] == 128


def test_nemo_2s_unknown_sentinels_are_noted_and_can_be_had_back(converted, tmp_path):
    fixture = case("nemo2-t5-relative")
    assert "as <unk> where white space" in str(converted(fixture.folder.name).record.notes)
    given = str(fixture.source / "context" / "hf_tokenizer")
    out = unshard.convert(fixture.source, tmp_path / "out", tokenizer=given).out
    assert 84 in transformers.AutoTokenizer.from_pretrained(out)("a <extra_id_0> b").input_ids


def test_with_mcore_t5_the_decoders_settings_are_ignored(tmp_path):
    source = sources.unpacked("nemo-t5-mcore", tmp_path / "source")
    ignored = {"activation": "swiglu", "layernorm_epsilon": 0.1, "megatron_legacy": True}
    sources.edit_yaml(source / "model_config.yaml", ignored, "decoder")
    assert unshard.inspect(source).config == unshard.inspect(case("nemo-t5-mcore").source).config


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"transformer_block_type": "post_ln"}, "post_ln.*pre-LN"),
        ({"transformer_block_type": "normformer"}, "normformer.*pre-LN"),
        ({"activation": "geglu"}, "learned positions, LayerNorm and a gated MLP.*`gated` is yes"),
        ({"kv_channels": 16}, "`head dim` is 16|heads divide"),
        ({"position_embedding_type": "rope"}, "Only learned_absolute, relative"),
    ],
    ids=str,
)
def test_a_network_that_no_class_computes(changes, words, tmp_path):
    with pytest.raises(unshard.Refusal, match=words):
        unshard.inspect(narrow_with(tmp_path, changes))


def test_blenderbot_has_no_encoder_alone(tmp_path):
    with pytest.raises(unshard.Refusal, match="no class for its encoder alone"):
        unshard.convert(case(NARROW).source, tmp_path / "out", encoder_only=True)


@pytest.mark.parametrize(
    ("target", "words"),
    [("MegatronBertModel", "This is a BERT"), ("MegatronNMTModel", "This is a translation model")],
)
def test_nemos_other_models_are_named(target, words, tmp_path):
    source = sources.unpacked(NARROW, tmp_path / "source")
    sources.edit_yaml(source / "model_config.yaml", {"target": f"nemo.models.{target}"})
    with pytest.raises(unshard.Refusal, match=words):
        unshard.inspect(source)


def test_megatron_lms_bert_is_told_by_its_tensors(tmp_path):
    def as_bert(state):
        for key in [key for key in state if key.startswith("decoder.")]:
            del state[key]
        state["lm_head.dense.weight"] = torch.zeros(32, 32)

    with pytest.raises(unshard.Refusal, match="This is a BERT"):
        unshard.inspect(rank_files_with(tmp_path, as_bert).source)
