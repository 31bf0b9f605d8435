"""No refusal over a setting that leaves the math alone, and no silence over one that changes it."""

import pytest

import unshard
from tests.support import sources
from tests.support.cases import case
from unshard.sources.megatron import arguments
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.rope import LinearScaling, Llama3Scaling
from unshard.sources.settings import Settings, Supplied

NEMO2 = ("gpt-mistral-nemo2", "context/model.yaml", "config")
MOE = ("gpt-qwen3moe-bridge", "iter_0000000/run_config.yaml", "model")


@pytest.fixture
def edited(tmp_path):
    def inspect(where, changes, **options):
        name, file, section = where
        fixture = case(name).copy_to(tmp_path)
        sources.edit_yaml(fixture.source / file, changes, section)
        return unshard.inspect(fixture.source, **options)

    return inspect


@pytest.fixture
def nemo1(tmp_path):
    def inspect(changes, name="gpt-mistral-nemo1-torchdist", section=None, **options):
        source = sources.unpacked(name, tmp_path / "source")
        sources.edit_yaml(source / "model_config.yaml", changes, section)
        return unshard.inspect(source, **options)

    return inspect


def test_every_cause_is_named_at_once(edited):
    changes = {
        "window_size": [5, 5],
        "softmax_type": "off-by-one",
        "qk_l2_norm": True,
        "enable_mhc_connections": True,
        "experimental_attention_variant": "dsa",
        "apply_residual_connection_post_layernorm": True,
        "position_embedding_type": "alibi",
        "is_hybrid_model": True,
        "heterogeneous_block_specs": True,
        "use_grouped_gemm_for_dense_mlp": True,
        "activation_func": {"_target_": "megatron.core.activations.mish"},
        "transformer_layer_spec": {"_target_": "my.own_layers"},
        "layernorm_epsilon": "small",
    }
    with pytest.raises(unshard.Refusal) as refusal:
        edited(NEMO2, changes | {"_target_": "nemo.collections.llm.HyenaConfig"})
    assert all(word in str(refusal.value) for word in [*changes, "HyenaConfig"])


@pytest.mark.parametrize(
    "change",
    [
        {"moe_router_score_function": "sqrtsoftplus"},
        {"moe_router_load_balancing_type": ["aux_loss", "sinkhorn"]},
        {"moe_router_enable_expert_bias": True},
        {"moe_router_group_topk": 2},
        {"moe_shared_expert_intermediate_size": 64},
        {"moe_layer_freq": [0, 1, 1, 1, 1]},
        {"moe_mlp_glu_interleave_size": 32},
        {"moe_router_force_load_balancing": True},
    ],
    ids=str,
)
def test_routing_settings_count_only_where_there_are_experts(change, edited):
    with pytest.raises(unshard.Refusal, match=next(iter(change))):
        edited(MOE, change)
    assert edited(NEMO2, change).architecture == "MistralForCausalLM"


def test_noise_in_real_configs_changes_nothing(nemo1):
    noise = {
        "exp_dir": "???",
        "data": {"data_prefix": "${oc.env:DATA}", "delimiter": "\0"},
        "pipeline_model_parallel_split_rank": "${divide_floor:${.pipeline_model_parallel_size}, 2}",
        "precision": 16,
        "moe_router_topk": 2,
        "mcore_customization_config": {"parallel_attention": True},  # only Falcon's layers read it
        "peft": {"peft_scheme": "lora"},  # merged: all the weights are here
        "brand_new_logit_trick": False,
        "our_wiki_page": "https://example.invalid/runs",
    }
    found = nemo1(noise)
    assert found.config == unshard.inspect(case("gpt-mistral-nemo1-torchdist").source).config
    assert found.unknown_settings == ["brand_new_logit_trick", "exp_dir", "our_wiki_page"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "megatron_falcon_gpt"}, "custom layers"),
        ({"mcore_customization_config": {"query_pre_attn_scalar": 224}}, "query_pre_attn_scalar"),
        ({"num_kv_heads": 2}, "Neuron"),
        ({"target": "nemo.MegatronGPTRewardModel"}, "target is"),
        ({"num_layers": 5}, "stack of 5"),
        ({"ffn_hidden_size": 64}, "linear_fc1.weight has the shape"),
        ({"share_embeddings_and_output_weights": True}, "should be copies|no place"),
        ({"rotary_base": "${oc.env:HOME}"}, "never evaluated"),
        ({"bias": True}, "missing: decoder.0.attention.query.bias"),
    ],
    ids=str,
)
def test_nemo_1_refusals(change, words, tmp_path):
    source = sources.unpacked("gpt-mistral-nemo1-torchdist", tmp_path / "source")
    sources.edit_yaml(source / "model_config.yaml", change)
    with pytest.raises(unshard.Refusal, match=words):
        unshard.convert(source, tmp_path / "out", no_parity=True)


@pytest.mark.parametrize(
    "change",
    [
        {"normalization": "layernorm1p"},
        {"transformer_block_type": "post_ln"},
        {"headscale": True},
        {"position_embedding_type": "alibi"},
        {"relative_position_bias_self_attention_only": False},
        {"arch": "perceiver"},
        {"num_moe_experts": 4},
        {"layernorm_epsilon": 1e-3},
        {"activation": "swiglu"},
    ],
    ids=str,
)
def test_nemo_t5_refusals(change, nemo1):
    with pytest.raises(unshard.Refusal, match=next(iter(change))):
        nemo1(change, "nemo-t5-geglu-tied", "decoder")


def test_references_are_followed(nemo1):
    changes = {"rotary_base": "${model.bases.long}", "bases": {"long": "${.short}", "short": 5e5}}
    assert nemo1(changes).config["rope_theta"] == 5e5


def test_the_decoder_may_start_with_pad(nemo1):
    found = nemo1({"data": {"train_ds": {"replace_bos_with_pad": True}}}, "nemo-t5-geglu-tied")
    assert found.config["decoder_start_token_id"] == found.config["pad_token_id"] == 207


def test_token_dropping_is_noted(edited):
    assert "drops none" in edited(MOE, {"moe_expert_capacity_factor": 1.0}).notes[0]


@pytest.mark.parametrize(
    "change",
    [
        {"scale_factor": 32, "old_context_len": 8192},
        {"rope_scaling": True, "rope_scaling_factor": 32},
    ],
)
def test_both_spellings_of_llama_3_rope(change, edited):
    assert edited(MOE, change).config["rope_scaling"]["factor"] == 32


def test_a_size_set_outright_is_kept(nemo1):
    assert (
        nemo1({"override_vocab_size": 384}, "gpt-mistral-trained-numbers").config["vocab_size"]
        == 384
    )


@pytest.mark.parametrize(
    ("args", "release", "stated", "scaling"),
    [
        (
            {"use_rope_scaling": True, "rope_scaling_factor": 32.0},
            (True, False),
            {},
            Llama3Scaling(8, 1, 4, 8192),
        ),
        (
            {"use_rope_scaling": True, "rope_scaling_factor": 32.0},
            (True, True),
            {},
            Llama3Scaling(32, 1, 4, 8192),
        ),
        (
            {"use_rope_scaling": True},
            (False, False),
            {"scale_factor": 32},
            Llama3Scaling(32, 1, 4, 8192),
        ),
        ({"rotary_seq_len_interpolation_factor": 2}, (False, False), {}, None),
        ({"rotary_seq_len_interpolation_factor": 2}, (True, False), {}, LinearScaling(2)),
        (
            {"rotary_seq_len_interpolation_factor": 2},
            (None, False),
            {"seq_len_interpolation_factor": 2},
            LinearScaling(2),
        ),
        ({"rotary_seq_len_interpolation_factor": 2}, (None, False), {}, "refused"),
    ],
)
def test_megatron_lm_ran_rope_as_its_release_did(args, release, stated, scaling):
    sizes = {
        "num_layers": 1,
        "hidden_size": 8,
        "num_attention_heads": 2,
        "max_position_embeddings": 8,
        "norm_epsilon": 1e-5,
        "rotary_base": 10000,
    }
    settings = Settings(
        sizes | args | {"position_embedding_type": "rope"}, "args", "test", Supplied(stated)
    )
    (attention,) = arguments.read_model(settings, arguments.Release(*release), False).ops(Attention)
    assert ("refused" if settings.causes else attention.rope.scaling) == scaling


def test_rope_frequencies_that_nemo_rounded_need_consent(tmp_path):
    source = sources.unpacked("nemo-gpt-legacy-layernorm1p-partial-rope", tmp_path / "source")
    sources.edit_torch_file(
        source / "model_weights.ckpt",
        lambda state: state.update({k: t.bfloat16() for k, t in state.items()}),
    )
    with pytest.raises(unshard.Refusal, match="exact_rope_frequencies=true"):
        unshard.inspect(source)
    assert (
        "rounded to bfloat16"
        in unshard.inspect(source, set={"exact_rope_frequencies": True}).notes[0]
    )


@pytest.mark.parametrize(
    ("stated", "words"),
    [({"rotary_base": 5}, "contradicts"), ({"rotary_bse": 5}, "no setting of that name")],
)
def test_set_neither_contradicts_nor_misspells(stated, words):
    with pytest.raises(unshard.Refusal, match=words):
        unshard.inspect(sources.EXAMPLE.source, set=stated)


def test_origins_tell_stored_default_stated_and_assumed_apart():
    origins = unshard.inspect(case("gpt-mistral-nemo1-ckpt").source).origins
    assert origins["sliding_window"] == "model_config.yaml: window_size = [15, 0]"
    assert origins["rope_theta"] == "NeMo default: rotary_base = 10000"
    origins = unshard.inspect(
        case("t5x-mt5-no-gin").source, **case("t5x-mt5-no-gin").options
    ).origins
    assert origins["dense_act_fn"].startswith("--set mlp_activations")
    assert origins["relative_attention_max_distance"] == "T5X assumed: max_distance = 128"


def test_a_hand_edited_yaml(tmp_path):
    source = sources.unpacked("gpt-mistral-trained-numbers", tmp_path / "source")
    file = source / "model_config.yaml"
    text = file.read_text().replace("1.0e-05", "1e-5  # café").replace("100000.0", "1e5")
    file.write_bytes(("\ufeff# edited\n" + text).replace("\n", "\r\n").encode())
    assert unshard.inspect(source).config == unshard.inspect(sources.EXAMPLE.source).config
    file.write_text(text + "rotary_base: 10\n")
    with pytest.raises(unshard.Refusal, match="rotary_base is set twice"):
        unshard.inspect(source)
