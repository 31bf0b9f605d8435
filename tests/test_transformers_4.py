"""The same folder gives the same logits and token ids in Transformers 4.57."""

import json
import re
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import unshard
from tests.support import sources
from tests.support.cases import CONVERTIBLE, TOLERANCE, case, load_model
from tests.support.commands import OVERLAY, run
from unshard.tokenizer.vocabulary import AWKWARD_TEXTS

PROGRAM = """
import json, sys, torch, transformers
from safetensors.torch import load_file, save_file
assert transformers.__version__.startswith("4.57")
answers = []
for folder, inputs, texts, result in json.load(sys.stdin):
    name = json.load(open(folder + "/config.json"))["architectures"][0]
    load = getattr(transformers, name).from_pretrained
    config = transformers.AutoConfig.from_pretrained(folder)  # as its auto classes do
    model, loading = load(folder, config=config, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), (folder, loading)
    if model.can_generate():
        ids = load_file(inputs)["input_ids"][:1, :16]
        steps = dict(attention_mask=ids * 0 + 1, min_new_tokens=3, max_new_tokens=3)
        steps.update(do_sample=False, output_logits=True, return_dict_in_generate=True)
        last = [model.generate(ids, use_cache=c, **steps).logits[-1] for c in (True, False)]
        assert (last[0] - last[1]).abs().max() < 1e-4, folder
    save_file({"output": model(**load_file(inputs))[0].detach().contiguous()}, result)
    answers.append(transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids)
print(json.dumps(answers))
"""
NEED_VERSION_5 = [
    *("gpt-gemma4-bridge", "gpt-minimaxm2-bridge", "gpt-nemotronh-latent-bridge"),
    *("gpt-qwen35-bridge", "gpt-qwen35moe-bridge"),
]
# Mixes of features that no fixture has, but that a family claims.
MIXES = {
    "mistral, uneven heads": {"hidden": 30, "kv_channels": 8},
    "mistral, llama 3 rope": {
        "window_size": [5, 0],
        "scale_positional_embedding": True,
        "old_context_len": 16,
    },
    "llama, 1 + w and geglu": {
        "layernorm_zero_centered_gamma": True,
        "activation": "fast-geglu",
        "bias_activation_fusion": False,
    },
    "gemma, erf and linear rope": {
        "apply_embedding_scaling": True,
        "activation": "geglu",
        "bias_activation_fusion": False,
        "seq_len_interpolation_factor": 3,
    },
    "qwen3, window, interleaved": {
        "qk_layernorm": True,
        "window_size": [5, 0],
        "rotary_interleaved": True,
    },
    "mixtral, window": {"num_moe_experts": 4, "window_size": [5, 0], "kv_channels": 6},
    "qwen2 moe, linear rope": {
        "num_moe_experts": 4,
        "moe_router_pre_softmax": True,
        "seq_len_interpolation_factor": 2,
    },
    "qwen3 moe, softmax first": {
        "num_moe_experts": 4,
        "moe_router_pre_softmax": True,
        "qk_layernorm": True,
    },
    "qwen2 moe, a shared expert without a gate": {
        "num_moe_experts": 4,
        "moe_shared_expert_intermediate_size": 24,
    },
    "qwen3 moe, window, dense layers, a factor": {
        "num_moe_experts": 4,
        "qk_layernorm": True,
        "window_size": [5, 0],
        "moe_layer_freq": 2,
        "moe_router_topk_scaling_factor": 2.5,
    },
    "qwen3, a window in one layer, a score scale": {
        "qk_layernorm": True,
        "layernorm_zero_centered_gamma": True,
        "window_size": [5, 0],
        "window_attn_skip_freq": 2,
        "softmax_scale": 0.2,
    },
    "qwen2, window": {"qkv_bias": True, "window_size": [5, 0], "kv_channels": 6},
    "llama, qkv bias with a tokenizer that is not Qwen's": {"qkv_bias": True},
    "ministral, a window in one layer": {"window_size": [5, 0], "window_attn_skip_freq": 2},
    "smollm3, a layer without rope": {"no_rope_freq": 2},
    "smollm3, a window and biases": {"window_size": [5, 0], "bias": True},
    "starcoder2, a window": {
        "normalization": "layernorm",
        "activation": "gelu",
        "bias": True,
        "window_size": [5, 0],
    },
    "glm4 moe, a shared expert that is one and a half wide": {
        "num_moe_experts": 4,
        "ffn": 16,
        "moe_router_score_function": "sigmoid",
        "moe_shared_expert_intermediate_size": 24,
    },
    "arcee, squared relu": {"activation": "squared-relu"},
    "phi3, half rope": {"rotary_percentage": 0.5, "window_size": [5, 0]},
    "llama, biases": {"bias": True},
    "nemotron, plain norm, biases": {
        "normalization": "layernorm",
        "activation": "gelu",
        "bias": True,
        "rotary_percentage": 0.5,
    },
    "stablelm, qkv bias, linear rope": {
        "normalization": "layernorm",
        "qkv_bias": True,
        "seq_len_interpolation_factor": 2,
        "rotary_percentage": 0.5,
        "rotary_interleaved": True,
    },
    "gpt2, untied, no biases": {
        "normalization": "layernorm1p",
        "activation": "squared-relu",
        "position_embedding_type": "learned_absolute",
        "groups": 4,
        "max_position_embeddings": 24,
    },
}


# The same, for math that NeMo 1.x lacks.
EDITED = {
    "GraniteForCausalLM": (
        "gpt-llama-bridge-08",
        {"use_mup": True, "mup_embedding_mult": 3.0, "mup_output_mult": 0.25},
    ),
}


@pytest.mark.skipif(not OVERLAY.exists(), reason="`make test` installs Transformers 4.57")
def test_every_fixture_and_every_mix(converted, tmp_path, subtests):
    names = [name for name in CONVERTIBLE if name not in NEED_VERSION_5]
    folders = [(converted(name).out, case(name).recording()[0]) for name in names]
    ids = {"input_ids": torch.arange(40).view(2, 20) + 9}
    for index, (title, config) in enumerate(MIXES.items()):
        source, options = sources.random_gpt(tmp_path / f"mix{index}", **config), {}
        if title == "qwen2, window":
            options = case("gpt-qwen2-mlm-legacy").options | {"set": {"override_vocab_size": 384}}
        result = unshard.convert(source, tmp_path / title, **options)
        assert result.record.architecture.lower().startswith(title.split(",")[0].replace(" ", ""))
        assert "needs Transformers 5" not in str(result.record.notes)
        folders.append((result.out, ids))
    for architecture, (name, changes) in EDITED.items():
        source = sources.with_model_settings(name, tmp_path / architecture, changes)
        result = unshard.convert(source, tmp_path / architecture / "out")
        assert result.record.architecture == architecture
        folders.append((result.out, ids))
    for name in ("t5x-umt5", "nemo-t5-geglu-tied"):
        out = unshard.convert(
            case(name).source, tmp_path / name, encoder_only=True, **case(name).options
        ).out
        folders.append((out, ids))

    texts = [*AWKWARD_TEXTS, "the <extra_id_0> walks<extra_id_1>, <extra_id_2>."]
    requests = []
    for index, (folder, inputs) in enumerate(folders):
        save_file(inputs, tmp_path / f"in{index}")
        requests.append(
            [folder, str(tmp_path / f"in{index}"), texts, str(tmp_path / f"out{index}")]
        )
    done = run(
        sys.executable, "-c", PROGRAM, input=json.dumps(requests), env={"PYTHONPATH": str(OVERLAY)}
    )

    for (folder, inputs), request, found in zip(
        folders, requests, json.loads(done.stdout), strict=True
    ):
        with subtests.test(folder):
            difference = load_file(request[3])["output"] - load_model(folder)(**inputs)[0]
            assert difference.abs().max() <= TOLERANCE
            assert found == transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_only_the_others_say_that_they_need_version_5(name, converted):
    assert ("needs Transformers 5" in str(converted(name).record.notes)) == (name in NEED_VERSION_5)


@pytest.mark.parametrize(
    ("config", "why"),
    [
        ({"num_moe_experts": 4, "moe_router_pre_softmax": True, "kv_channels": 6}, "head_dim"),
        ({"num_moe_experts": 4, "moe_router_pre_softmax": True, "window_size": [5, 0]}, "window"),
        (
            {"normalization": "layernorm", "activation": "gelu", "rotary_percentage": 0.5}
            | {"seq_len_interpolation_factor": 2},
            "rope",
        ),
    ],
    ids=str,
)
def test_what_4_57_gets_wrong_says_so_everywhere(config, why, tmp_path, cli):
    summary = cli("convert", sources.random_gpt(tmp_path / "source", **config), tmp_path / "out")
    card, record = (
        (tmp_path / "out" / f).read_text() for f in ("README.md", "conversion/record.json")
    )
    for text in (" ".join(summary.split()), card, record):
        assert re.search(f"needs Transformers 5.*{why}", text)
