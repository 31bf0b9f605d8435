"""What leaves the math alone converts, and each release's keys get that release's meaning."""

import re
import shutil

import pytest
import yaml

import unshard
from tests.support import sources
from tests.support.cases import TOLERANCE, case

SLIDING, FULL = "sliding_attention", "full_attention"
NEMO_CLASSES = "nemo.collections.llm.gpt.model."


def assert_right(name, source, tmp_path, **options):
    result = unshard.convert(source, tmp_path / "out", **case(name).options | options)
    assert case(name).logit_error(result.out) <= TOLERANCE
    return result


def test_multi_token_prediction_is_left_out_with_a_note(converted):
    assert "multi-token prediction layers were left out" in str(
        converted("gpt-deepseek-v3-mlm").record.notes
    )


def test_mrope_on_text_is_rope(tmp_path):
    name, mrope = (
        "gpt-llama-bridge-08",
        {"position_embedding_type": "mrope", "mrope_section": [2, 1, 1]},
    )
    assert_right(name, sources.with_model_settings(name, tmp_path, mrope), tmp_path)


@pytest.mark.parametrize("placeholder", ["???", "${multiply:4,${.hidden_size}}"])
@pytest.mark.parametrize(
    "key", ["ffn_hidden_size", "hidden_size", "num_layers", "kv_channels", "num_query_groups"]
)
@pytest.mark.parametrize(
    ("name", "section"),
    [
        ("gpt-mistral-nemo1-torchdist", None),
        ("gpt-llama-nemo1-mprank", None),
        ("nemo-t5-tp2-fast-swiglu-bf16", "decoder"),
        ("nemo-t5-pp4-reglu", "encoder"),
    ],
)
def test_a_placeholder_where_the_tensors_show_the_size(name, section, key, placeholder, tmp_path):
    source, options = sources.unpacked(name, tmp_path / "source"), case(name).options
    wanted = unshard.inspect(source, **options).config
    sources.edit_yaml(source / "model_config.yaml", {key: placeholder}, section)
    assert unshard.inspect(source, **options).config == wanted


@pytest.mark.parametrize(
    "name",
    [
        "gpt-llama-bridge-08",
        "gpt-mistral-nemo1-ckpt",
        "gpt-qwen2-mlm-legacy",
        "gpt-deepseek3-bridge",
    ],
)
def test_a_rope_model_may_get_a_longer_context_but_no_shorter_one(name):
    before = unshard.inspect(case(name).source).config
    longer = unshard.inspect(case(name).source, set={"max_position_embeddings": 1 << 20}).config
    assert longer == before | {"max_position_embeddings": 1 << 20}
    with pytest.raises(unshard.Refusal, match="may only be raised"):
        unshard.inspect(case(name).source, set={"max_position_embeddings": 8})


def test_a_table_of_positions_fixes_the_context():
    with pytest.raises(unshard.Refusal, match="contradicts"):
        unshard.inspect(
            case("gpt-gpt2-mlm-torchdist").source, set={"max_position_embeddings": 9999}
        )


def test_t5_stacks_that_differ_in_row_order_and_score_scale(tmp_path):
    name = "nemo-t5-geglu-tied"
    source = sources.unpacked(name, tmp_path / "source")
    stack = yaml.safe_load((source / "model_config.yaml").read_text())["decoder"]
    heads = stack["num_attention_heads"]

    def restate(state):
        for key in (key for key in state if re.search(r"decoder\.model.*\.query\w*\.weight", key)):
            rows = state[key].float().unflatten(0, (heads, 3 if "key_value" in key else 1, -1))
            rows[:, 0] *= rows.shape[2] ** -0.5
            state[key] = rows.transpose(0, 1).flatten(0, 2).contiguous()
        for key in (key for key in state if key.endswith("inter_attention.key_value.weight")):
            state[key] = (
                state[key].unflatten(0, (heads, 2, -1)).transpose(0, 1).flatten(0, 2).clone()
            )

    sources.edit_torch_file(source / "model_weights.ckpt", restate)
    changes = {"megatron_legacy": True, "normalize_attention_scores": False}
    sources.edit_yaml(source / "model_config.yaml", changes, "decoder")
    assert_right(name, source, tmp_path)


def test_the_class_that_the_run_names_wins_where_several_fit(tmp_path):
    name, no_window = "gpt-mistral-nemo2", {"window_size": None}
    assert unshard.inspect(
        sources.with_model_settings(name, tmp_path, no_window)
    ).architecture.startswith("Mistral")
    assert unshard.inspect(case("gpt-llama-bridge-08").source).architecture.startswith("Llama")


def as_nemo_2(name, folder, config_class, model_class, changes):
    """A Bridge fixture as NeMo 2 saves it, whose config lacks the keys that Bridge added."""
    (step,) = case(name).source.glob("iter_*")
    config = yaml.safe_load((step / "run_config.yaml").read_text())["model"]
    config = {
        k: v for k, v in config.items() if not k.startswith(("yarn_", "hf_model", "logit_dtype"))
    }
    config |= {"_target_": NEMO_CLASSES + config_class, **changes}
    shutil.copytree(step, folder / "weights", ignore=shutil.ignore_patterns("run_config.yaml"))
    (folder / "context").mkdir()
    model = {"_target_": NEMO_CLASSES + model_class, "config": config}
    (folder / "context/model.yaml").write_text(yaml.safe_dump(model))
    return folder


@pytest.mark.parametrize(
    ("name", "config_class", "model_class", "changes"),
    [
        (
            "gpt-gemma3-bridge",
            "Gemma3Config1B",
            "Gemma3Model",
            {"window_size": 7, "qk_layernorm": False},
        ),
        ("gpt-deepseek3-bridge", "DeepSeekV3Config", "DeepSeekModel", {}),
    ],
)
def test_nemo_2_saves_the_same_layers(name, config_class, model_class, changes, tmp_path):
    source = as_nemo_2(name, tmp_path / "source", config_class, model_class, changes)
    assert_right(name, source, tmp_path, no_tokenizer=True)


def test_nemo_2_has_gemma_2s_windows_in_the_other_layers(tmp_path):
    source = as_nemo_2("gpt-gemma2-bridge", tmp_path, "Gemma2Config9B", "Gemma2Model", {})
    found = unshard.inspect(source, no_tokenizer=True)
    assert found.config["layer_types"] == [FULL, SLIDING] * 2 and "attention mask" in found.notes[0]


@pytest.mark.parametrize(
    ("absent", "window", "first_layers"),
    [
        ([], 8, [SLIDING, FULL, FULL]),
        (["logit_dtype"], 8, [SLIDING, SLIDING, FULL]),
        (["logit_dtype", "hf_model_revision", "yarn_beta_fast"], 9, [SLIDING, SLIDING, FULL]),
    ],
    ids=["Bridge 0.8", "Bridge 0.6", "Bridge 0.3"],
)
def test_gemma_3s_windows_by_release(absent, window, first_layers, tmp_path):
    pattern = {"interleaved_attn_pattern": [1, 2]}
    source = sources.with_model_settings("gpt-gemma3-bridge", tmp_path, pattern, absent)
    config = unshard.inspect(source).config
    assert (config["sliding_window"], config["layer_types"][:3]) == (window, first_layers)


def test_keys_that_fit_no_release_need_it_stated(tmp_path):
    source = sources.with_model_settings("gpt-gemma3-bridge", tmp_path, {}, ["yarn_beta_fast"])
    with pytest.raises(unshard.Refusal, match="--set megatron_bridge_release"):
        unshard.inspect(source)
    assert (
        unshard.inspect(source, set={"megatron_bridge_release": "0.3.1"}).config["sliding_window"]
        == 9
    )


def test_keys_that_tell_the_release_are_not_overruled():
    with pytest.raises(unshard.Refusal, match="--set megatron_bridge_release"):
        unshard.inspect(case("gpt-gemma3-bridge").source, set={"megatron_bridge_release": 0.3})


def test_gemmas_config_in_another_model_class(tmp_path):
    source = as_nemo_2("gpt-gemma2-bridge", tmp_path, "Gemma2Config9B", "GPTModel", {})
    with pytest.raises(unshard.Refusal, match="Gemma2Config9B runs in GPTModel"):
        unshard.inspect(source)


@pytest.mark.parametrize("name", ["MistralNeMo2407Config12B", "Llama31NemotronNano8BConfig"])
def test_stock_classes_that_only_set_sizes(name, tmp_path):
    changes = {"_target_": NEMO_CLASSES + name, "rope_scaling": False}
    assert unshard.inspect(
        sources.with_model_settings("gpt-mistral-nemo2", tmp_path, changes)
    ).config


def test_latent_attention_before_core_0_14_has_other_keys_for_yarn(tmp_path):
    name, later = (
        "gpt-deepseek3-bridge",
        ["original_max_position_embeddings", "cache_mla_latents", "moe_router_fusion"],
    )
    # There mscale sets the scores' gain, and the ratio of the two that of cos and sin.
    source = sources.with_model_settings(name, tmp_path, {"max_position_embeddings": 16}, later)
    assert assert_right(name, source, tmp_path).verdict.passed
    sources.edit_yaml(next(source.glob("*/run_config.yaml")), {"mscale": 0.5}, "model")
    assert unshard.inspect(source).config["rope_scaling"]["mscale_all_dim"] == 0.5


def test_groups_that_megatron_scores_otherwise_are_refused(tmp_path):
    source = sources.with_model_settings("gpt-deepseek3-bridge", tmp_path, {"moe_router_topk": 3})
    with pytest.raises(unshard.Refusal, match=r"groups scored by` is 1 .*moe_router_group_topk"):
        unshard.inspect(source)
