"""Settings of the newer decoders that no recording shows."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

import unshard
from tests.support import sources
from tests.support.cases import case, load_model
from tests.support.recipes import LLAMA, RECIPES, as_a_dumped_config
from unshard.families.choice import choose, families
from unshard.sources.megatron.stores import Distributed

GEMMA_4 = "gpt-gemma4-bridge"


@pytest.mark.parametrize(
    ("name", "changes", "architecture"),
    [
        ("gpt-deepseek3-bridge", {"hf_model_id": "zai-org/GLM-4.7-Flash"}, "Glm4MoeLite"),
        (
            "gpt-glm45-bridge",
            {"rotary_percent": 1.0, "extra_checkpoint_metadata": {"hf_model_id": "tencent/Hy3"}},
            "HYV3",
        ),
        (
            "gpt-qwen3next-bridge",
            {"extra_checkpoint_metadata": {"hf_model_id": "Qwen3.5-9B"}},
            "Qwen3Next",  # since Qwen3.5's class would replace this tokenizer
        ),
    ],
)
def test_the_class_that_the_run_started_from_wins(name, changes, architecture, tmp_path):
    result = unshard.convert(sources.with_model_settings(name, tmp_path, changes), tmp_path / "out")
    assert result.verdict.passed
    assert type(load_model(result.out)).__name__ == f"{architecture}ForCausalLM"


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_k_eq_v": False, "final_logit_softcapping": None},
        {"softmax_scale": 0.3},
        {"rotary_base": 5, "rotary_percent": 0.5},
    ],
    ids=str,
)
def test_gemma_4_with_other_settings(changes, tmp_path):
    source = sources.with_model_settings(GEMMA_4, tmp_path, changes)
    result = unshard.convert(source, tmp_path / "out")
    is_ignored_by_its_layers = "rotary_base" in changes
    assert result.verdict.passed
    assert (case(GEMMA_4).logit_error(result.out) < 1e-4) == is_ignored_by_its_layers


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        (GEMMA_4, {"per_layer_embed_dim": 8}, "inputs for each layer, as in E2B"),
        (GEMMA_4, {"num_kv_shared_layers": 2}, "layers share, as in E2B"),
        (GEMMA_4, {"layernorm_epsilon": 1e-5}, "`value norm epsilon` is 1e-06"),
        (GEMMA_4, {"scale_embeddings_by_hidden_size": False}, "`embedding scale` is 1"),
        (GEMMA_4, {"window_attn_skip_freq": [0, 1, 1, 1, 1, 1]}, "No Transformers class"),
        (
            "gpt-nemotronh-latent-bridge",
            {"layernorm_epsilon": 1e-6},
            "`output norm epsilon` is 1e-05",
        ),
        ("gpt-gptoss-bridge", {"softmax_type": "off-by-one"}, "softmax_type"),
        ("gpt-gptoss-bridge", {"glu_linear_offset": 0.5}, "`expert up offset` is 0.5"),
        (
            "gpt-gptoss-bridge",
            {"bias_activation_fusion": True, "moe_grouped_gemm": False},
            "clamp before they add their bias",
        ),
        ("gpt-qwen35-bridge", {"rotary_interleaved": True}, "hybrid model that is no rotation"),
        ("gpt-qwen35-bridge", {"position_embedding_type": "mrope"}, "`rope` is none"),
        ("gpt-qwen3moe-bridge", {"moe_mlp_glu_interleave_size": 8}, "0.21 and later"),
    ],
    ids=str,
)
def test_refusals(name, changes, words, tmp_path):
    with pytest.raises(unshard.Refusal, match=words):
        unshard.inspect(sources.with_model_settings(name, tmp_path, changes))


@pytest.mark.parametrize("family", families(), ids=lambda family: family.model_type)
def test_a_family_knows_whether_its_class_replaces_the_tokenizer(family, converted, tmp_path):
    for file in Path(converted("gpt-mistral-nemo2").out).glob("tokenizer*.json"):
        shutil.copy(file, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family.model_type}))
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    steps = (json.loads(loaded.to_str())["pre_tokenizer"] or {}).get("pretokenizers")
    assert (steps[0]["pattern"]["Regex"] if steps else "") == family.forced_words


def test_nemotron_h_cannot_start_with_an_mlp():
    values = LLAMA | RECIPES["NemotronHForCausalLM"] | {"hybrid_layer_pattern": "-M*"}
    with pytest.raises(unshard.Refusal, match="cannot generate with a cache"):
        choose(as_a_dumped_config(values)[1])


def test_a_hybrid_never_had_llama_3s_rope(tmp_path):
    source = sources.with_model_settings("gpt-qwen35-bridge", tmp_path, {"rope_scaling": True})
    assert unshard.inspect(source).config["rope_scaling"] is None


def test_minimaxs_norms_over_all_heads_never_add_one(tmp_path):
    changes = {"layernorm_zero_centered_gamma": True}
    source = sources.with_model_settings("gpt-minimaxm2-bridge", tmp_path, changes)
    block = sources.planned(source).checkpoint.model.stacks["decoder"].blocks[0]
    assert block.norm_before.adds_one and not block.op.query_norm.adds_one


def test_a_class_that_never_ties_gets_a_copy_of_the_embedding(tmp_path, monkeypatch):
    tied = {"share_embeddings_and_output_weights": True}
    source = sources.with_model_settings("gpt-nemotronh-latent-bridge", tmp_path, tied)
    names = Distributed.names
    monkeypatch.setattr(  # as if it had been saved without a head of its own
        Distributed, "names", lambda saved: [n for n in names(saved) if "output_layer" not in n]
    )
    result = unshard.convert(source, tmp_path / "out")
    model = load_model(result.out)
    assert result.verdict.passed
    assert model.lm_head.weight.equal(model.get_input_embeddings().weight)


def test_transformers_is_told_not_to_clamp_mambas_steps(converted):
    config = load_model(converted("gpt-nemotronh-latent-bridge").out).config
    assert transformers.AutoModelForCausalLM.from_config(config).config.time_step_min < 1e-9
