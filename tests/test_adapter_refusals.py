"""What cannot be merged rightly is refused, with its cause."""

import shutil

import pytest
import torch
import yaml

import unshard
from tests.support import adapters, sources
from tests.support.cases import case
from tests.support.sources import edit_json, edit_yaml

QWEN = "gpt-qwen3-bridge"
A = "decoder.layers.mlp.linear_fc2.adapter.linear_in.weight"


def refused(words, source, **options):
    with pytest.raises(unshard.Refusal, match=words):
        unshard.inspect(source, **options)


def config_of(run):
    return next(run.adapter.glob("*/run_config.yaml"))


def test_the_bases_path_is_suggested_and_never_followed(tmp_path):
    run = adapters.of_nemo_1(tmp_path)
    edit_yaml(run.adapter / "model_config.yaml", {"restore_from_path": str(run.base)})
    refused(f"LoRA of rank 4.*Pass --base.*{run.base}", run.adapter)


def test_bases_that_are_none(tmp_path):
    run = adapters.of_nemo_1(tmp_path)
    refused("--base: .*nowhere does not exist", run.adapter, base=tmp_path / "nowhere")
    refused("--base: .*is an adapter itself", run.adapter, base=run.adapter)
    refused("whole model, and --adapter needs", run.base, adapter=True)


def test_a_base_that_is_not_needed_gets_a_note(tmp_path):
    run = adapters.of_nemo_1(tmp_path)
    assert "--base was not used" in str(unshard.inspect(run.merged, base=run.base).notes)


def test_out_is_never_the_base(converted, tmp_path):
    run = adapters.on_a_bridge_fixture(QWEN, tmp_path)
    base = shutil.copytree(converted(QWEN).out, tmp_path / "base")
    with pytest.raises(unshard.Refusal, match="and --base lie one inside the other"):
        unshard.convert(run.adapter, base, base=base, overwrite=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rotary_base": 500}, "rope base is 500 in the adapter and 10000 in the base"),
        ({"layernorm_epsilon": 1e-6}, "epsilon is 1e-06 in the adapter"),
        ({"peft": {"peft_scheme": "lora,ptuning"}}, "only lora converts"),
        ({"peft": {"peft_scheme": "qlora"}}, "only lora converts"),
        ({"peft": {"peft_scheme": "lora", "lora_tuning": {"weight_tying": True}}}, "weight_tying"),
        ({"peft": None}, "give no adapter, and so no alpha"),
        ({"num_layers_in_first_pipeline_stage": 1}, "do not show their layers"),
    ],
    ids=str,
)
def test_nemo_1s_settings(change, words, tmp_path):
    run = adapters.of_nemo_1(tmp_path, stages=2)
    edit_yaml(run.adapter / "model_config.yaml", change)
    refused(words, run.adapter, base=run.base)


def test_a_statement_may_serve_the_base_alone(tmp_path):
    run = adapters.of_nemo_1(tmp_path)
    edit_yaml(run.base / "model_config.yaml", {"rotary_base": "${unknown}"})
    assert unshard.inspect(run.adapter, base=run.base, set={"rotary_base": 10000}).base
    refused("--set rotary_bass", run.adapter, base=run.merged, set={"rotary_bass": 1})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rope_theta": 123.0}, "rope base is .* in the adapter and 123 in the base"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope scaling is none"),
        ({"hidden_act": "relu"}, "activation is silu in the adapter and relu"),
        ({"num_hidden_layers": 5}, "the layers"),
        ({"model_type": "llama"}, "disagree with the base's class"),
        ({"model_type": "falcon"}, "falcon"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
    ],
    ids=str,
)
def test_a_folder_that_disagrees(change, words, converted, tmp_path):
    run = adapters.on_a_bridge_fixture(QWEN, tmp_path)
    edit_json(shutil.copytree(converted(QWEN).out, tmp_path / "base") / "config.json", **change)
    refused(words, run.adapter, base=tmp_path / "base")


def test_a_folder_whose_weights_training_would_have_run_otherwise(tmp_path):
    run = adapters.of_nemo_1(tmp_path, rotary_interleaved=True)
    base = unshard.convert(run.base, tmp_path / "folder", no_parity=True).out
    refused("q_proj.weight as it is.*pass the Megatron or NeMo checkpoint", run.adapter, base=base)


def test_a_folder_with_biases_that_training_lacked(tmp_path):
    run = adapters.of_nemo_1(tmp_path, qkv_bias=True)
    other = sources.random_gpt(tmp_path / "other", layers=4, bias=True)
    base = unshard.convert(other, tmp_path / "folder", no_parity=True).out
    refused("disagree|without", run.adapter, base=base)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"_target_": "my.MultiLoRA"}, "MultiLoRA"),
        ({"experts_shared_outer_loras": True}, "experts_shared_outer_loras"),
        ({"use_rslora": True}, "use_rslora"),
        ({"alpha": None}, "--set peft.alpha"),
    ],
    ids=str,
)
def test_bridges_settings(change, words, tmp_path):
    run = adapters.on_a_bridge_fixture(QWEN, tmp_path)
    edit_yaml(config_of(run), change, "peft")
    refused(words, run.adapter, base=run.base)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.pop(A), "lacks its other factor, A"),
        (lambda state: state.update({A: state[A][..., 1:]}), "linear_in.weight has the shape"),
        (lambda state: state.update({A: state[A][..., 0]}), "which no adapter has"),
        (lambda state: state.update({A.replace("fc2", "fc3"): state[A]}), "adapts no linear layer"),
        (lambda s: s.update({"decoder.final_layernorm.weight": torch.ones(32)}), "holds others"),
    ],
    ids=["no A", "narrow A", "flat A", "unknown layer", "a trained norm"],
)
def test_tensors_that_do_not_fit(change, words, tmp_path):
    run = adapters.on_a_bridge_fixture(QWEN, tmp_path)
    change(state := adapters.tensors_of(run.adapter))
    adapters.replace_tensors(run.adapter, state)
    refused(words, run.adapter, base=run.base)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"kind": "DoRA", "targets": "linear_proj"}, "norms of its own columns"),
        ({"targets": "linear_fc1"}, "order of its rows cannot be told"),
    ],
    ids=str,
)
def test_what_two_ranks_cannot_have_saved_or_meant(changes, words, tmp_path):
    run = adapters.on_a_bridge_fixture(QWEN, tmp_path, **changes)
    sources.edit_text(
        config_of(run), " tensor_model_parallel_size: 1", " tensor_model_parallel_size: 2"
    )
    refused(words, run.adapter, base=run.base)


def test_canonical_lora_of_an_unknown_release(tmp_path):
    fixture, run = adapters.recorded("lora-bridge-canonical-b")
    run = run._replace(adapter=fixture.copy_to(tmp_path).source)
    config = yaml.safe_load(config_of(run).read_text())
    del config["tensor_inspect"]
    config["model"]["tensor_model_parallel_size"] = 1  # with one group on a rank, all agree
    config_of(run).write_text(yaml.safe_dump(config))
    refused("--set canonical_lora_interleaves", run.adapter, base=run.base)
    assert unshard.inspect(
        run.adapter, base=run.base, set={"canonical_lora_interleaves": True}
    ).base


def test_another_models_checkpoint(tmp_path):
    run = adapters.on_a_bridge_fixture(QWEN, tmp_path)
    refused("disagree with the base's", run.adapter, base=case("gpt-gemma3-bridge").source)
