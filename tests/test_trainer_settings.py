"""What each trainer builds from a Transformers config, or from its own dump of the settings."""

import shutil
from itertools import product

import pytest
import torch
import transformers

import unshard
from tests.support import megatron_writer, sources, trainers
from tests.support.cases import TOLERANCE, case
from tests.support.trainers import LLAMA, QWEN3, write
from unshard.sources.settings import Settings, Supplied
from unshard.sources.trainers import transformers_config
from unshard.sources.trainers.config_rope import Builder

QWEN3_MOE, YARN = "gpt-qwen3moe-bridge", "gpt-yarn-mlm"
LLAMA3 = case(LLAMA).facts["hf_config"]["rope_parameters"]


def inspect(source, **options):
    return unshard.inspect(source, no_tokenizer=True, **options)


def error(name, source, tmp_path, **options):
    unshard.convert(source, tmp_path / "out", no_tokenizer=True, no_parity=True, **options)
    return case(name).logit_error(tmp_path / "out")


@pytest.fixture
def base(tmp_path):
    return lambda name, **changes: str(
        trainers.transformers_folder(tmp_path / "base", name, **changes)
    )


@pytest.mark.parametrize(
    "name",
    [
        *(LLAMA, QWEN3, QWEN3_MOE, YARN, "gpt-qwen2moe-mlm", "gpt-deepseek-v2-lite-mlm"),
        *("gpt-deepseek3-bridge", "gpt-glm45-bridge", "gpt-gptoss-bridge"),
    ],
)
def test_ms_swift_4_builds_from_the_base(name, base, tmp_path):
    step = trainers.swift_step(tmp_path / "v0", 20, name, seq_length=7)
    assert error(name, step, tmp_path, base=base(name)) <= TOLERANCE


@pytest.mark.parametrize("name", [LLAMA, QWEN3_MOE])
def test_in_bridge_mode_the_settings_in_args_do_not_count(name, base, tmp_path):
    step = trainers.slime_step(tmp_path / "run", 9, name, num_layers=7, rotary_base=5, spec=["x"])
    assert error(name, step, tmp_path, base=base(name)) <= TOLERANCE


@pytest.mark.parametrize(
    ("name", "has_dump"),
    [(QWEN3, True), (QWEN3, False), ("gpt-glm45-bridge", True), ("gpt-qwen2moe-mlm", False)],
)
def test_verl_builds_from_its_saved_config(name, has_dump, tmp_path):
    step = trainers.verl_step(tmp_path / "run", 20, name, has_dump)
    assert error(name, step, tmp_path) <= TOLERANCE


def test_verl_runs_mixtral_without_renormalising(tmp_path):
    name = "gpt-mixtral-presoftmax-nemo2"
    step = trainers.verl_step(tmp_path / "run", 20, name, has_dump=False)
    assert error(name, step, tmp_path) <= TOLERANCE


@pytest.mark.parametrize(
    "family",
    [
        *("llama-bridge-08", "qwen3-bridge", "deepseek3-bridge", "gptoss-bridge", "olmoe-bridge"),
        *("gemma2-bridge", "gemma3-bridge", "exaone4-bridge", "minimaxm2-bridge"),
        *("ernie45moe-bridge", "qwen3next-bridge", "nemotronh-latent-bridge"),
    ],
)
def test_a_providers_dump_gives_the_model_of_its_run_config(family, tmp_path):
    name = f"gpt-{family}"
    step = trainers.verl_0_9_step(tmp_path, 20, name)
    found, true = (sources.planned(s, no_tokenizer=True) for s in (step, case(name).source))
    assert found.checkpoint.model == true.checkpoint.model


def test_a_dump_wins_over_the_config(tmp_path):
    step = trainers.verl_step(tmp_path, 20, rms_norm_eps=0.5)
    assert inspect(step).config["rms_norm_eps"] == 1e-6


def test_the_saved_config_wins_over_the_base(base, tmp_path):
    step = trainers.transformers_folder(trainers.swift_step(tmp_path / "v0", 20), QWEN3)
    assert inspect(step, base=base(QWEN3, rope_theta=5.0)).config["rope_theta"] == 1e6


@pytest.mark.parametrize(
    ("lay_out", "named"), [(trainers.swift_step, "org/base"), (trainers.slime_step, "/models/base")]
)
def test_a_config_that_was_not_saved_is_asked_for(lay_out, named, tmp_path):
    with pytest.raises(unshard.Refusal, match=f"Pass --base .* calls it '{named}'"):
        inspect(lay_out(tmp_path, 20))


def test_a_path_in_args_is_not_followed(base, tmp_path):
    with pytest.raises(unshard.Refusal, match="Pass --base"):
        inspect(trainers.swift_step(tmp_path / "v0", 20, model=base(QWEN3)))


def test_verls_layers_alone_are_not_enough(base, tmp_path):
    step = trainers.verl_step(tmp_path / "run", 20)
    (step / "actor/huggingface/config.json").unlink()
    with pytest.raises(unshard.Refusal, match="Pass --base"):
        inspect(step)
    assert inspect(step, base=base(QWEN3)).config["rope_theta"] == 1e6
    with pytest.raises(unshard.Refusal, match="base seems to be another model"):
        inspect(step, base=base(QWEN3, num_hidden_layers=9))


@pytest.mark.parametrize(
    ("way", "kind"), [("config", "llama3"), ("linear", "linear"), ("none", None)]
)
def test_verls_builders_scale_rope_in_three_ways(way, kind, tmp_path):
    step = trainers.verl_step(tmp_path, 20, LLAMA)
    with pytest.raises(unshard.Refusal, match="--set rope_as=VALUE"):
        inspect(step)
    scaling = inspect(step, set={"rope_as": way}).config["rope_scaling"] or {}
    assert scaling.get("rope_type") == kind


def test_only_some_releases_of_bridge_apply_yarn(base, tmp_path):
    step = trainers.slime_step(tmp_path / "run", 9, YARN)
    with pytest.raises(unshard.Refusal, match="--set rope_as=VALUE"):
        inspect(step, base=base(YARN))
    assert error(YARN, step, tmp_path, base=base(YARN), set={"rope_as": "config"}) <= TOLERANCE


@pytest.mark.parametrize(("backend", "context"), [("mcore-bridge", 64), ("megatron-bridge", 8192)])
def test_megatrons_own_llama3_rope_takes_only_the_factor(backend, context, base, tmp_path):
    step = trainers.swift_step(tmp_path / "v0", 20, LLAMA, bridge_backend=backend)
    folder = base(LLAMA, rope_parameters=LLAMA3 | {"original_max_position_embeddings": 64})
    scaling = inspect(step, base=folder).config["rope_scaling"]
    assert scaling["original_max_position_embeddings"] == context


def test_ms_swifts_own_rope_scaling_replaces_the_configs(base, tmp_path):
    scaling = {"type": "linear", "factor": 2.0}
    step = trainers.swift_step(tmp_path / "v0", 20, LLAMA, rope_scaling=scaling)
    config = inspect(step, base=base(LLAMA)).config
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}
    assert config["rope_theta"] == 500000


def test_qwens_window_never_ran(base, tmp_path):
    folder = base(QWEN3, sliding_window=8, use_sliding_window=True)
    found = inspect(trainers.swift_step(tmp_path / "v0", 20), base=folder)
    assert found.config["sliding_window"] is None
    assert any("ignored sliding_window" in note for note in found.notes)


def test_only_mcore_bridge_is_sure_to_follow_norm_topk_prob(base, tmp_path):
    folder = base(QWEN3_MOE, norm_topk_prob=False)
    swift = trainers.swift_step(tmp_path / "v0", 20, QWEN3_MOE)
    assert inspect(swift, base=folder).config["norm_topk_prob"] is False
    slime = trainers.slime_step(tmp_path / "run", 9, QWEN3_MOE)
    with pytest.raises(unshard.Refusal, match="--set moe_router_pre_softmax=false"):
        inspect(slime, base=folder)
    found = inspect(slime, base=folder, set={"moe_router_pre_softmax": False})
    assert found.config["norm_topk_prob"] is True


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma2"}, "model type 'gemma2'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rms_norm_eps": None}, "--set rms_norm_eps"),
        ({"logits_scaling": 2.0}, "--ignore-setting logits_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": LLAMA3 | {"rope_type": "dynamic"}}, 'type "dynamic"'),
        ({"rope_parameters": LLAMA3 | {"alpha": 2}}, "rope_parameters.alpha"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "twice"),
        (
            {
                "rope_parameters": {"rope_type": "yarn", "factor": 4},
                "transformers_version": "4.51.0",
            },
            "4.56",
        ),
        ({"model_type": "mistral", "sliding_window": 8}, "--set window_size"),
        ({"model_type": "mistral"}, "--set sliding_window"),
        ({"vocab_size": 100}, "another model"),
    ],
    ids=str,
)
def test_a_config_fails_closed(changes, cause, base, tmp_path):
    with pytest.raises(unshard.Refusal, match=cause):
        inspect(trainers.swift_step(tmp_path / "v0", 20, LLAMA), base=base(LLAMA, **changes))


@pytest.mark.parametrize(
    "model_type",
    [
        *("llama", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "deepseek_v3"),
        *("glm4_moe", "glm4_moe_lite", "gpt_oss"),
    ],
)
def test_every_key_that_transformers_saves_is_known(model_type):
    values = transformers.AutoConfig.for_model(model_type).to_diff_dict()
    config = Settings(values, "config.json", "ms-swift", Supplied())
    assert transformers_config.restate(config, Builder.MCORE_BRIDGE).unknown == []


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"megatron_extra_kwargs": {"rotary_base": 5}}, "megatron_extra_kwargs"),
        ({"task_type": "seq_cls"}, "reward model"),
    ],
    ids=str,
)
def test_ms_swifts_args_fail_closed(args, cause, base, tmp_path):
    with pytest.raises(unshard.Refusal, match=cause):
        inspect(trainers.swift_step(tmp_path / "v0", 20, **args), base=base(QWEN3))


def test_the_bases_tokenizer_lacks_added_tokens(base, tmp_path):
    step = trainers.swift_step(tmp_path / "v0", 20)
    sources.edit_json(step / "args.json", new_special_tokens=["<new>"])
    with pytest.raises(unshard.Refusal, match="new_special_tokens"):
        unshard.convert(step, tmp_path / "out", base=base(QWEN3))


@pytest.mark.parametrize(
    "own",
    [
        {"train_type": "full", "use_rope_scaling": False, "rope_scaling": LLAMA3},
        {"hf_checkpoint": "/base", "use_rope_scaling": True, "rope_scaling_factor": 32.0}
        | {"rotary_seq_len_interpolation_factor": 2, "megatron_to_hf_mode": "raw"},
    ],
    ids=["ms-swift 3", "slime passes on no rope factor"],
)
def test_trainers_that_build_from_args(own, tmp_path):
    sizes = {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4}
    args = sizes | {"group_query_attention": True, "num_query_groups": 2, "swiglu": True}
    args |= {"normalization": "RMSNorm", "norm_epsilon": 1e-6, "add_bias_linear": False}
    args |= {"position_embedding_type": "rope", "rotary_base": 500000}
    args |= {"untie_embeddings_and_output_weights": True, "max_position_embeddings": 131072}
    step = trainers.weights(tmp_path / "checkpoint-5/iter_0000005", LLAMA, args | own)
    write(step / "run_config.yaml", "model: null")  # as from Megatron-LM 0.20
    assert error(LLAMA, step, tmp_path) <= TOLERANCE


def factors_of_fc2(a, b):
    for layer, (name, shape) in product(range(3), [(a, (4, 56)), (b, (40, 4))]):
        yield f"decoder.layers.{layer}.mlp.linear_fc2.{name}.weight", torch.ones(shape)


def scales(source, base):
    adapter = sources.planned(source, base=base).checkpoint.inventory.adapter
    return {low_rank.scale for low_rank in adapter.low_ranks.values()}


def test_verls_adapter_has_its_alpha_in_the_peft_folder(converted, tmp_path):
    model = trainers.verl_0_9_step(tmp_path, 20) / "actor/model"
    (model / "dist_ckpt").rename(tmp_path / "base")
    factors = factors_of_fc2("adapter.linear_in", "adapter.linear_out")
    megatron_writer.write_torch_dist(model / "dist_ckpt", factors)
    with pytest.raises(unshard.Refusal, match="--set lora_alpha"):
        inspect(tmp_path)
    write(model / "huggingface/adapter/adapter_config.json", {"lora_alpha": 12})
    assert scales(tmp_path, converted(QWEN3).out) == {12 / 4}


def test_ms_swifts_adapter_may_scale_by_the_root_of_its_rank(converted, tmp_path):
    step = trainers.swift_step(tmp_path, 20, tuner_type="lora", lora_alpha=32.0, use_rslora=True)
    (save,) = step.glob("iter_*")
    common = torch.load(save / "common.pt", weights_only=False)
    shutil.rmtree(save)
    factors = factors_of_fc2("lora_A.default", "lora_B.default")
    megatron_writer.write_torch_dist(save, factors, common=common)
    assert scales(step, converted(QWEN3).out) == {32 / 2}


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        ("output_layer.weight", (1, 40)),
        ("output_layer.weight", (3, 40)),
        ("output_layer.bias", (1,)),
        ("rm_head.weight", (1, 40)),
    ],
)
def test_a_value_head_is_refused_as_such(key, shape, tmp_path):
    step = tmp_path / "iter_0000000"
    state = sources.stored_tensors(QWEN3) | {key: torch.zeros(shape)}
    megatron_writer.write_torch_dist(step, state.items())
    write(step / "run_config.yaml", (trainers.saved_in(QWEN3) / "run_config.yaml").read_text())
    with pytest.raises(unshard.Refusal, match="value head"):
        inspect(step)
