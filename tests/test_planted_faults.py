"""No fault gets through the gate, and each is named where it lies."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import DynamicCache

import unshard
from tests.support import op_faults, sources  # noqa: F401
from tests.support.cases import ONE_PER_FAMILY, case
from tests.support.commands import run
from tests.support.faults import FAULTS, Export


def assert_caught(source, export, place, **options):
    with pytest.raises(unshard.ParityFailure) as failure:
        unshard.verify(source, export.save(), **options)
    assert re.search(rf"first difference is in {place} \(", str(failure.value)), failure.value
    return failure.value


@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_every_fault_that_applies(name, converted, tmp_path, subtests):
    planted = 0
    for title, plant in FAULTS.items():
        export = Export(converted(name).out, tmp_path / title)
        if place := plant(export):
            planted += 1
            with subtests.test(title):
                assert_caught(case(name).source, export, place, **case(name).options)
    assert planted >= 14


def test_the_chart_of_a_nan_is_not_green(converted, tmp_path):
    name = ONE_PER_FAMILY[0]
    place = FAULTS["one_nan"](export := Export(converted(name).out, tmp_path / "faulty"))
    page = Path(assert_caught(case(name).source, export, place, **case(name).options).report)
    assert re.search(rf'<circle class="failed".*cy="0".*<title>{place}: .*NaN', page.read_text())
    assert "Parity failed: faulty" in page.read_text()


def test_each_fault_applies_somewhere(converted, tmp_path):
    for title, plant in FAULTS.items():
        exports = (Export(converted(n).out, tmp_path / title / n) for n in ONE_PER_FAMILY)
        assert any(map(plant, exports)), title


@pytest.mark.parametrize("context", [64, 32768])
@pytest.mark.parametrize("window", [4095, 4097, None])
def test_a_window_of_4096_that_is_off(window, context, tmp_path):
    source = sources.random_gpt(
        tmp_path / "source", window_size=[4095, 0], max_position_embeddings=context
    )
    export = Export(unshard.convert(source, tmp_path / "out").out, tmp_path / "faulty")
    assert export.config["sliding_window"] == 4096
    export.config["sliding_window"] = window
    assert "the source sees 4,096" in str(assert_caught(source, export, "layer 0 attention"))


def test_one_wrong_expert_among_64_that_no_token_reaches(tmp_path):
    def silence(state):
        for key in state:
            if "router" in key:
                state[key][41] = 0  # two of the 63 others always score above zero

    source = sources.random_gpt(tmp_path / "source", silence, num_moe_experts=64, ffn=8)
    export = Export(unshard.convert(source, tmp_path / "out").out, tmp_path / "faulty")
    export.tensors["model.layers.1.block_sparse_moe.experts.41.w2.weight"] *= 1.01
    assert "of which 41 differs most" in str(assert_caught(source, export, "layer 1 MLP"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_hidden_layers": 1}, "layers is 1"),
        ({"vocab_size": 300}, "vocabulary has 300 rows"),
        ({"model_type": "t5"}, "no t5 model"),
        ({"num_key_value_heads": 4}, "k_proj.weight is"),
        ({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8}, "layer 0 attention"),
    ],
)
def test_another_structure(change, words, converted, tmp_path):
    export = Export(converted(sources.EXAMPLE.folder.name).out, tmp_path / "faulty")
    export.config.update(change)
    with pytest.raises(unshard.ParityFailure, match=words):
        unshard.verify(sources.EXAMPLE.source, export.save())


def test_a_parallel_residual_is_a_difference(converted, tmp_path):
    name = "nemo-gpt-legacy-layernorm1p-partial-rope"
    export = Export(converted(name).out, tmp_path / "faulty")
    export.config["use_parallel_residual"] = True
    with pytest.raises(unshard.ParityFailure, match="runs a norm, an op, an op, where"):
        unshard.verify(case(name).source, export.save())


@pytest.mark.parametrize("title", ["k_and_v_exchanged", "one_norm_off_by_one_percent"])
def test_rounding_does_not_hide_a_fault(title, tmp_path):
    fixture = case("nemo-t5-geglu-tied")
    result = unshard.convert(fixture.source, tmp_path / "out", dtype="bfloat16")
    export = Export(result.out, tmp_path / "faulty")
    assert_caught(fixture.source, export, FAULTS[title](export))


def test_a_block_that_blows_up_rounding_still_shows_a_faint_fault(tmp_path):
    source = sources.with_large_biases(tmp_path / "source", query=100, key=300)
    export = Export(unshard.convert(source, tmp_path / "out").out, tmp_path / "faulty")
    key = "model.layers.0.self_attn.v_proj.weight"
    export.tensors[key] = export.tensors[key].float() * 1.001
    assert_caught(source, export, "layer 0 attention")


@pytest.mark.parametrize("change", ["WRONG", None, "{template}{{{{ ' ' if tools }}}}"], ids=str)
def test_another_chat_template(change, converted, tmp_path):
    name = "gpt-qwen3-bridge"
    export = Export(converted(name).out, tmp_path / "faulty")
    file = export.folder / "chat_template.jinja"
    template = file.read_text()
    file.unlink()
    if change:
        file.write_text(change.format(template=template))
    assert_caught(case(name).source, export, "the chat template")


@pytest.mark.parametrize(
    ("file", "rule"),
    [
        ("generation_config.json", {"begin_suppress_tokens": [5]}),
        ("generation_config.json", {"bad_words_ids": [[5]]}),
        ("generation_config.json", {"forced_bos_token_id": 5}),
        ("generation_config.json", {"sequence_bias": [[[5], 9.0]]}),
        ("generation_config.json", {"stop_strings": ["e"]}),
        ("config.json", {"suppress_tokens": [5]}),
    ],
    ids=str,
)
def test_a_rule_that_limits_generation(file, rule, converted, tmp_path):
    export = Export(converted(sources.EXAMPLE.folder.name).out, tmp_path / "faulty")
    export.files[file] |= rule
    assert next(iter(rule)) in str(assert_caught(sources.EXAMPLE.source, export, "generation"))


def test_the_weights_that_config_json_names_are_the_ones_that_count(converted, tmp_path):
    right = converted(sources.EXAMPLE.folder.name).out
    export = Export(right, tmp_path / "faulty")
    place = FAULTS["k_and_v_exchanged"](export)
    export.config["transformers_weights"] = "other.safetensors"
    (export.save() / "model.safetensors").rename(export.folder / "other.safetensors")
    shutil.copy(f"{right}/model.safetensors", export.folder)
    with pytest.raises(unshard.ParityFailure, match=place):
        unshard.verify(sources.EXAMPLE.source, export.folder)


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("adapter_config.json", {"peft_type": "LORA"}, "holds an adapter"),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "Quantized"),
        ("config.json", {"transformers_weights": "../x.safetensors"}, "names no file"),
    ],
    ids=str,
)
def test_a_folder_that_loads_in_another_way_is_refused(file, change, words, converted, tmp_path):
    folder = Export(converted(sources.EXAMPLE.folder.name).out, tmp_path / "other").save()
    sources.edit_json(folder / file, **change)
    with pytest.raises(unshard.Refusal, match=words):
        unshard.verify(sources.EXAMPLE.source, folder)


@pytest.mark.parametrize(
    ("file", "change", "place"),
    [
        ("config.json", {"sliding_window": 4096}, "layer 0 attention"),
        ("config.json", {"attention_chunk_size": 4096}, "layer 0 attention"),
        ("config.json", {"is_causal": False}, "layer 0 attention"),
        ("config.json", {"attn_implementation": "paged|eager"}, "how config.json loads"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "the tokenizer"),
        (
            "tokenizer_config.json",
            {"model_input_names": ["input_ids", "token_type_ids"]},
            "the tokenizer",
        ),
    ],
    ids=str,
)
def test_a_key_that_changes_how_llama_is_used(file, change, place, converted, tmp_path):
    name = "gpt-llama-bridge-08"
    export = Export(converted(name).out, tmp_path / "faulty")
    export.files[file] |= change
    assert_caught(case(name).source, export, place)


def test_a_fault_that_only_shows_with_a_cache(converted, monkeypatch):
    out, update = converted(sources.EXAMPLE.folder.name).out, DynamicCache.update

    def spoiled(cache, keys, values, layer, *more, **options):
        is_later_step = layer == 1 and keys.shape[2] == 1
        return update(cache, keys, -values if is_later_step else values, layer, *more, **options)

    monkeypatch.setattr(DynamicCache, "update", spoiled)
    with pytest.raises(unshard.ParityFailure, match=r"layer 1 attention \(generation with a cache"):
        unshard.verify(sources.EXAMPLE.source, out)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_source_that_is_not_finite_fails_and_names_the_tensor(value, tmp_path):
    def spoil(state):
        state["model.decoder.layers.1.mlp.linear_fc2.weight"][2, 3] = value

    source = sources.random_gpt(tmp_path / "source", spoil)
    with pytest.raises(unshard.ParityFailure, match=r"layers\.1\.mlp\.down_proj\.weight holds NaN"):
        unshard.convert(source, tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.report.html", "source"]


def test_the_command_exits_4_and_changes_nothing(converted, tmp_path):
    export = Export(converted(sources.EXAMPLE.folder.name).out, tmp_path / "faulty")
    FAULTS["k_and_v_exchanged"](export)
    before = sources.files_of(export.save())
    done = run("unshard", "verify", sources.EXAMPLE.source, export.folder, code=4)
    assert "layer 1 attention" in done.stderr and f"{export.folder}.report.html" in done.stderr
    assert "Parity failed" in (tmp_path / "faulty.report.html").read_text()
    assert sources.files_of(export.folder) == before


def test_the_curve_of_an_activation_that_is_held_by_the_layer(converted):
    probes = {(check.block, check.probe) for check in converted("nemo-t5-mcore").verdict.checks}
    assert ("decoder layer 1 MLP", "the activation's curve") in probes
