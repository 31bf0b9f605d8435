"""What the summary says of vLLM and llama.cpp, and how they bear on the choice of a class."""

import json
from dataclasses import replace

import pytest
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import unshard
from tests.support import random_models, sources
from tests.support.cases import case
from unshard.engines.llama_cpp import LLAMA_CPP
from unshard.engines.notes import engine_notes
from unshard.engines.vllm import VLLM
from unshard.families import choice
from unshard.families.llama import LLAMA
from unshard.families.mistral import MISTRAL

GEGLU = {"activation": "geglu", "bias_activation_fusion": False}
EXPERTS = {"num_moe_experts": 4}
WINDOW = {"window_size": [7, 0]}
OTHER = "silently computes another function for"
ALTERNATING = ["sliding_attention", "full_attention"]


def of_engines(notes):
    return [note for note in notes if note.startswith(("vLLM ", "llama.cpp "))]


def faults(engine, name, **changes):
    """For a fixture's config, with sizes that no fixture has."""
    target = sources.planned(case(name).source, **case(name).options).target
    return engine.faults(target.architecture, target.config | changes)


@pytest.mark.parametrize(
    "name",
    [
        "gpt-llama-mlm-current",
        "gpt-llama31-nemo1-unpacked",
        "gpt-yarn-mlm",
        "gpt-qwen2-mlm-legacy",
        "gpt-qwen3-bridge",
        "gpt-qwen3moe-bridge",
        "gpt-mixtral-mlm-torchdist",
        "gpt-deepseek-v3-mlm",
        "gpt-gemma-nemo2",
        "gpt-nemotron-nemo2",
    ],
)
def test_an_ordinary_model_gets_no_note(name):
    assert of_engines(unshard.inspect(case(name).source, **case(name).options).notes) == []


def test_the_summary_and_the_record_tell_of_a_gelu_in_the_llama_class(cli, tmp_path):
    said = cli("convert", sources.random_gpt(tmp_path / "in", **GEGLU), tmp_path / "out")
    note = f'llama.cpp {OTHER} hidden_act="gelu".'
    assert note in " ".join(said.split())
    assert unshard.convert(tmp_path / "in", tmp_path / "out").record.notes == [note]


CASES = {
    "a window": (WINDOW, [f"llama.cpp {OTHER} sliding_window=8."]),
    "a window that no text outgrows": (WINDOW | {"max_position_embeddings": 8}, []),
    "GELU experts": (
        EXPERTS | GEGLU,
        [f'vLLM {OTHER} hidden_act="gelu".', f'llama.cpp {OTHER} hidden_act="gelu".'],
    ),
    "Qwen3 with GELU": (
        GEGLU | {"qk_layernorm": True},
        ['vLLM rejects hidden_act="gelu".', f'llama.cpp {OTHER} hidden_act="gelu".'],
    ),
    "Qwen3 with a window in one layer": (
        WINDOW | {"qk_layernorm": True, "window_attn_skip_freq": 2},
        [f"vLLM {OTHER} sliding_window=8.", f"llama.cpp {OTHER} sliding_window=8."],
    ),
    "Qwen3 with zeros for its output bias": ({"qk_layernorm": True, "qkv_bias": True}, []),
    "shares that do not sum to one": (
        EXPERTS | {"qk_layernorm": True, "moe_router_pre_softmax": True},
        [f"llama.cpp {OTHER} norm_topk_prob=false."],
    ),
    "both kinds in one note": (
        EXPERTS | WINDOW | {"qk_layernorm": True, "moe_layer_freq": 2},
        [f"llama.cpp rejects mlp_only_layers=[1], and {OTHER} sliding_window=8."],
    ),
}


@pytest.mark.parametrize("title", CASES)
def test_a_note_names_the_engine_the_setting_and_the_kind(title, tmp_path):
    settings, notes = CASES[title]
    assert unshard.inspect(sources.random_gpt(tmp_path / "in", **settings)).notes == notes


def test_a_class_that_an_engine_lacks_is_named():
    notes = unshard.inspect(case("t5x-umt5").source, **case("t5x-umt5").options).notes
    assert of_engines(notes) == ["vLLM rejects UMT5ForConditionalGeneration."]


def test_a_class_that_the_tables_do_not_know_gets_no_note(tmp_path):
    model = sources.planned(sources.random_gpt(tmp_path / "in", **GEGLU)).checkpoint.model
    assert engine_notes("NovelForCausalLM", LLAMA.config(model), model) == []


def test_vllm_drops_a_real_output_bias_of_qwen3():
    changes = {"attention_bias": True, "has_output_bias": True}
    assert faults(VLLM, "gpt-qwen3-bridge", **changes).ignored == ["attention_bias=true"]


@pytest.mark.parametrize(
    "layers, scalar, is_followed", [(7, 16, True), (7, 8, False), (62, 8, True), (62, 16, False)]
)
def test_llama_cpp_takes_the_score_scale_of_gemma_from_its_depth(layers, scalar, is_followed):
    changes = {"num_hidden_layers": layers, "query_pre_attn_scalar": scalar}
    assert any(faults(LLAMA_CPP, "gpt-gemma3-bridge", **changes)) != is_followed


@pytest.mark.parametrize("engine", [VLLM, LLAMA_CPP], ids=lambda engine: engine.name)
@pytest.mark.parametrize("types", [ALTERNATING, ALTERNATING[::-1]], ids=["released", "swapped"])
def test_gpt_oss_is_followed_only_with_its_own_windows(engine, types):
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    config = {
        "rope_scaling": yarn | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        "max_position_embeddings": 131072,
        "sliding_window": 128,
        "layer_types": types * 12,
        "swiglu_limit": 7.0,
        "rms_norm_eps": 1e-5,
        "hidden_act": "silu",
        "attention_bias": True,
        "tie_word_embeddings": False,
    }
    ignored = [] if types == ALTERNATING else ["this model's layer_types"]
    assert engine.faults("GptOssForCausalLM", config) == ([], ignored)


@pytest.mark.parametrize("engine", [VLLM, LLAMA_CPP], ids=lambda engine: engine.name)
def test_no_class_in_a_table_is_misspelled(engine):
    named = {name for limit in engine.limits for name in f"{limit.only} {limit.but}".split()}
    assert named <= set(engine.serves.split())
    ends = "", "ForCausalLM", "ForConditionalGeneration", "LMHeadModel"
    classes = set(dir(transformers))
    for name in f"{engine.serves} {engine.lacks}".split():
        assert any(name + end in classes for end in ends), name


@pytest.mark.parametrize(
    "settings, chosen",
    [(WINDOW, "MistralForCausalLM"), (WINDOW | GEGLU, "MinistralForCausalLM")],
    ids=["vLLM computes both", "vLLM rejects the usual class"],
)
def test_a_class_that_more_engines_compute_is_preferred(settings, chosen, tmp_path):
    result = unshard.convert(sources.random_gpt(tmp_path / "in", **settings), tmp_path / "out")
    assert result.record.architecture == chosen and "vLLM" not in str(result.record.notes)


def test_the_class_that_the_run_names_comes_before_the_engines(tmp_path):
    source = sources.random_gpt(tmp_path / "in", **WINDOW, **GEGLU)
    assert choice.choose(sources.planned(source).checkpoint.model, "Mistral").family is MISTRAL


def test_transformers_4_comes_before_the_engines(tmp_path, monkeypatch):
    model = sources.planned(sources.random_gpt(tmp_path / "in", **GEGLU)).checkpoint.model
    newer = replace(LLAMA, fault_in_version_4=lambda config: "it fails")
    monkeypatch.setattr(choice, "families", lambda: [newer, MISTRAL])
    assert choice.choose(model).family is MISTRAL


def tokenizer_config(name, **options):
    target = sources.planned(case(name).source, **options).target
    return json.loads(target.small_files()["tokenizer_config.json"])


def test_llama_cpp_is_told_that_a_text_gets_no_bos():
    name = "gpt-llama-mlm-current"
    assert tokenizer_config(name, **case(name).options)["add_bos_token"] is False


def test_llama_cpp_is_told_nothing_where_its_defaults_hold():
    config = tokenizer_config(sources.EXAMPLE.folder.name)
    assert not config.keys() & {"add_bos_token", "add_prefix_space"}


def test_llama_cpp_is_told_that_a_text_gets_no_space(tmp_path):
    model = ModelProto.FromString(random_models.sentencepiece_model(sources.ROWS))
    model.normalizer_spec.add_dummy_prefix = False
    (file := tmp_path / "plain.model").write_bytes(model.SerializeToString())
    unshard.convert(sources.random_gpt(tmp_path / "in"), tmp_path / "out", tokenizer=file)
    config = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert config["add_prefix_space"] is False
