"""A setting that is unknown, stale, absent or stated twice never gives another model in silence."""

import argparse
import json

import pytest
import torch
import yaml

import unshard
from tests.support import megatron_writer, sources
from tests.support.cases import TOLERANCE, case
from unshard.pipeline.params import Params

LLAMA = case("gpt-llama31-nemo1-unpacked")
BRIDGE, NEMO2 = "gpt-llama-bridge-08", "gpt-mistral-nemo2"
LLAMA3_DICT = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.fixture
def with_args(tmp_path):
    """The Llama 3.1 fixture's tensors, as a Megatron-LM step without run_config.yaml."""

    def write(without=(), **changes):
        config = yaml.safe_load((LLAMA.source / "model_config.yaml").read_text())
        names = "num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups"
        args = {key: config[key] for key in [*names.split(), "kv_channels", "rotary_base"]} | {
            "max_position_embeddings": config["max_position_embeddings"],
            "norm_epsilon": float(config["layernorm_epsilon"]),
            "untie_embeddings_and_output_weights": not config[
                "share_embeddings_and_output_weights"
            ],
            "group_query_attention": True,
            "swiglu": True,
            "normalization": "RMSNorm",
            "add_bias_linear": False,
            "position_embedding_type": "rope",
            "use_rope_scaling": True,
            "ckpt_format": "torch_dist",
            "curr_iteration": 19,
        }
        args = {key: value for key, value in (args | changes).items() if key not in without}
        state = sources.stored_tensors(LLAMA.folder.name).items()
        step = tmp_path / "iter_0000020"
        megatron_writer.write_torch_dist(step, state, common={"args": argparse.Namespace(**args)})
        return step

    return write


def convert(source, tmp_path, **options):
    return unshard.convert(source, tmp_path / "out", no_tokenizer=True, **options)


@pytest.mark.parametrize(
    "flag",
    [
        {"embedding_multiplier": 3.0},
        {"mup_logit_scale": 0.5},
        {"attention_rank_gate": True},
        {"log_position_scaling": True},
        {"use_te_sandwich_norm": True},
        {"expert_dropout_path_bias": 0.1},
        {"residual_multiplier": 1.0},
        {"train_activation_variant": "xielu"},
    ],
    ids=str,
)
def test_a_flag_in_args_that_speaks_of_the_model(flag, with_args, tmp_path):
    (name,), source = flag, with_args(**flag)
    with pytest.raises(unshard.Refusal, match=f"{name} is .* --ignore-setting {name}"):
        convert(source, tmp_path)
    record = convert(source, tmp_path, ignore_settings=[name]).record
    assert record.unknown_settings == [name] and f"{name} is" in record.notes[0]


@pytest.mark.parametrize(
    "flag",
    [{"embedding_multiplier": None}, {"use_sandwich_norm": False}, {"slack_channel": "x"}],
    ids=str,
)
def test_a_flag_that_is_off_or_about_something_else_is_only_listed(flag, with_args):
    assert unshard.inspect(with_args(**flag)).unknown_settings == list(flag)


@pytest.mark.parametrize(
    "change", [{"frobnicate": True}, {"variant": "v2"}, {"extras": {"a": 1}}], ids=str
)
@pytest.mark.parametrize("name", [BRIDGE, NEMO2, "gpt-llama-mlm-current", LLAMA.folder.name])
def test_any_unknown_key_of_a_model_section_that_is_on(name, change, tmp_path):
    source = sources.with_model_settings(name, tmp_path, change)
    with pytest.raises(unshard.Refusal, match=f"--ignore-setting {next(iter(change))}"):
        unshard.inspect(source)
    assert unshard.inspect(source, ignore_settings=list(change)).unknown_settings == list(change)


def test_only_unknown_settings_can_be_ignored(with_args):
    with pytest.raises(unshard.Refusal, match="qk_l2_norm is true"):
        unshard.inspect(with_args(qk_l2_norm=True), ignore_settings=["qk_l2_norm"])


def test_the_option_on_the_command_line_and_in_params(with_args, tmp_path, cli, monkeypatch):
    source = with_args(embedding_multiplier=1.0, logit_scale=1.0)
    monkeypatch.chdir(tmp_path)
    both = ["--ignore-setting", "embedding_multiplier", "--ignore-setting", "logit_scale"]
    assert "logit_scale is 1" in cli("convert", source, "out", "--no-tokenizer", *both)
    assert "logit_scale" in (tmp_path / "out/conversion/record.json").read_text()
    models = {"models": {"m": {"source": str(source), "ignore_settings": ["logit_scale"]}}}
    (tmp_path / "params.yaml").write_text(json.dumps(models))
    params = Params(tmp_path)
    options = params.options(params.listed_options("m"), {"ignore_settings": ["other"]})
    assert options.ignore_settings == ["logit_scale", "other"]


def test_ms_swift_3_keeps_its_rope_in_a_dict(with_args, tmp_path):
    source = with_args(use_rope_scaling=False, rope_scaling=LLAMA3_DICT)
    assert LLAMA.logit_error(convert(source, tmp_path).out) <= TOLERANCE


@pytest.mark.parametrize("kind", ["yarn", "dynamic", "longrope"])
def test_its_other_kinds_of_rope_are_refused(kind, with_args):
    with pytest.raises(unshard.Refusal, match=f'rope_scaling has the type "{kind}"'):
        unshard.inspect(with_args(rope_scaling={"rope_type": kind, "factor": 4.0}))


@pytest.mark.parametrize(
    ("key", "asked"), [("rotary_base", "rotary_base"), ("norm_epsilon", "layernorm_epsilon")]
)
def test_a_key_that_this_release_always_saves_has_no_default(key, asked, with_args):
    with pytest.raises(unshard.Refusal, match=f"--set {asked}=VALUE"):
        unshard.inspect(with_args(without=[key]))


def test_a_release_from_before_rotary_base_ran_with_10000(with_args):
    source = with_args(without=["rotary_base", "use_rope_scaling", "ckpt_format"])
    assert unshard.inspect(source).config["rope_theta"] == 10000


def test_args_without_model_settings_get_no_defaults(with_args):
    source = with_args(
        without=["num_layers", "swiglu", "use_rope_scaling", "ckpt_format", "rotary_base"]
    )
    with pytest.raises(unshard.Refusal, match=r"(?s)no model settings.*swiglu.*rotary_base"):
        unshard.inspect(source, set={"num_layers": 2})


@pytest.mark.parametrize("key", ["rotary_base", "layernorm_epsilon"])
@pytest.mark.parametrize("name", [BRIDGE, NEMO2])
def test_a_dumped_config_has_no_default_for_them_either(name, key, tmp_path):
    with pytest.raises(unshard.Refusal, match=f"--set {key}=VALUE"):
        unshard.inspect(sources.with_model_settings(name, tmp_path, {key: None}))


def test_run_config_wins_over_stale_args(tmp_path):
    changes = {"layernorm_epsilon": 0.05, "rotary_base": 123.0}
    found = unshard.inspect(sources.with_model_settings("gpt-llama-mlm-current", tmp_path, changes))
    assert (found.config["rms_norm_eps"], found.config["rope_theta"]) == (0.05, 123)
    assert found.origins["rms_norm_eps"] == "run_config.yaml: layernorm_epsilon = 0.05"


@pytest.mark.parametrize(
    "second",
    [
        {"layernorm_epsilon": 0.5},
        {"encoder_num_layers": 9},
        {"apply_layernorm_1p": True, "layernorm_zero_centered_gamma": False},
    ],
    ids=str,
)
def test_two_spellings_that_disagree(second, with_args):
    with pytest.raises(unshard.Refusal, match="states one setting twice"):
        unshard.inspect(with_args(**second))


def test_a_nested_config_that_contradicts_itself(tmp_path):
    source = case(BRIDGE).copy_to(tmp_path).source
    sources.edit_yaml(next(source.glob("*/run_config.yaml")), {"layernorm_epsilon": 0.5}, "model")
    with pytest.raises(unshard.Refusal, match="states layernorm_epsilon twice"):
        unshard.inspect(source)


def test_nemo_1_runs_its_own_keys_and_then_the_customized_ones(tmp_path):
    ignored = {"gated_linear_unit": False, "rotary_percent": 0.5}
    custom = {"mcore_customization_config": {"layernorm_epsilon": 0.25}}
    source = sources.with_model_settings(LLAMA.folder.name, tmp_path, ignored | custom)
    assert unshard.inspect(source).config == unshard.inspect(LLAMA.source).config | {
        "rms_norm_eps": 0.25
    }


@pytest.mark.parametrize("key", ["use_te_activation_func", "use_transformer_engine_op_fuser"])
def test_transformer_engine_computes_the_tanh_gelu(key, with_args, tmp_path):
    def activation(**args):
        gpt2 = case("gpt-gpt2-mlm-torchdist").copy_to(tmp_path / str(len(list(tmp_path.iterdir()))))
        stated = args.pop("set", {})
        sources.edit_args(gpt2.source, bias_gelu_fusion=False, **args)
        return unshard.inspect(gpt2.source, set=stated).config["activation_function"]

    assert activation() == "gelu"
    assert activation(transformer_impl="transformer_engine", **{key: True}) == "gelu_new"
    assert activation(transformer_impl="local", set={"gelu_form": "erf"}, **{key: True}) == "gelu"
    with pytest.raises(unshard.Refusal, match="--set gelu_form=tanh"):
        activation(transformer_impl="local", **{key: True})


def test_an_activation_with_a_bound_argument(tmp_path):
    name, gelu = "gpt-gemma-nemo2", {"_target_": "torch._C._nn.gelu", "_partial_": True}
    tanh = sources.with_model_settings(
        name, tmp_path / "a", {"activation_func": gelu | {"approximate": "tanh"}}
    )
    assert unshard.inspect(tanh).config == unshard.inspect(case(name).source).config
    other = sources.with_model_settings(
        name, tmp_path / "b", {"activation_func": gelu | {"slope": 2}}
    )
    with pytest.raises(unshard.Refusal, match="gelu with slope"):
        unshard.inspect(other)


@pytest.mark.parametrize(
    "change",
    [
        {"_target_": "fork.GPTConfig"},
        {"activation_func": {"_target_": "fork.silu"}},
        {"transformer_layer_spec": {"_target_": "fork.default_layer_spec"}},
    ],
    ids=str,
)
def test_a_forks_code_under_a_stock_name(change, tmp_path):
    with pytest.raises(unshard.Refusal, match=r"fork\."):
        unshard.inspect(sources.with_model_settings(NEMO2, tmp_path, change))


@pytest.mark.parametrize("change", [{"softmax_scale": 1e-200}, {"mscale_all_dim": 1e200}], ids=str)
def test_a_number_of_no_usual_size(change, tmp_path):
    with pytest.raises(unshard.Refusal, match="usual size"):
        unshard.inspect(sources.with_model_settings("gpt-deepseek3-bridge", tmp_path, change))


def test_a_refusal_does_not_quote_free_text(with_args):
    with pytest.raises(unshard.Refusal, match="yaml_cfg is set") as refusal:
        unshard.inspect(with_args(yaml_cfg='{"token": "hunter2"}'), ignore_settings=None)
    assert "hunter2" not in str(refusal.value)


def test_the_optimizers_of_a_chain_are_left_out_at_any_depth(with_args, tmp_path):
    common = torch.load(with_args() / "common.pt", weights_only=False)
    state = sources.stored_tensors(LLAMA.folder.name)
    state["chained_0.chained_1.optimizer.state.momentum_buffer"] = torch.ones(3)
    megatron_writer.write_torch_dist(tmp_path / "release", state.items(), common=common)
    assert LLAMA.logit_error(convert(tmp_path / "release", tmp_path).out) <= TOLERANCE
