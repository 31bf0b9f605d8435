"""An adapter gives what its framework computed, merged or as a PEFT folder, over either base."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import unshard
from tests.support import adapters, sources
from tests.support.cases import CONVERTIBLE, TOLERANCE, case, logits_of

BRIDGE = [name for name in CONVERTIBLE if any(case(name).source.glob("iter_*/run_config.yaml"))]
BRIDGE = list({case(n).facts["hf_architecture"]: n for n in BRIDGE if "bridge" in n}.values())
IDS = {"input_ids": torch.arange(5, 35).view(2, 15)}


def weights_in(folder):
    return load_file(next(Path(folder).glob("*.safetensors")))


def require_right(run, folder, as_peft=True):
    """Against the checkpoint that was merged by hand."""
    wanted = unshard.convert(run.merged, folder / "wanted", no_parity=True)
    base = unshard.convert(run.base, folder / "converted base", no_parity=True).out
    merged = unshard.convert(run.adapter, folder / "out", base=run.base, dtype="float32")
    assert merged.verdict.largest_error < 2e-5
    torch.testing.assert_close(weights_in(merged.out), weights_in(wanted.out))
    if as_peft:
        adapter = unshard.convert(run.adapter, folder / "peft", base=run.base, adapter=True)
        assert adapter.verdict.largest_error < 2e-5
        with torch.no_grad():
            logits = adapters.over(base, adapter.out)(**IDS).logits
        torch.testing.assert_close(logits, logits_of(wanted.out, IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", adapters.RECORDED)
def test_merged_it_gives_the_recorded_logits_and_ids(name, tmp_path):
    fixture, run = adapters.recorded(name)
    result = unshard.convert(run.adapter, tmp_path / "out", base=run.base, dtype="float32")
    assert fixture.logit_error(result.out) <= TOLERANCE
    assert result.verdict.rounding_loss is None and result.record.unknown_settings == []
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.out)
    for sample in fixture.facts["tokenizer_samples"]:
        assert tokenizer(sample["text"], add_special_tokens=False).input_ids == sample["ids"]


@pytest.mark.parametrize("name", adapters.RECORDED)
def test_peft_gives_the_recorded_logits(name, tmp_path):
    fixture, run = adapters.recorded(name)
    base = unshard.convert(run.base, tmp_path / "base", no_parity=True).out
    result = unshard.convert(
        run.adapter, tmp_path / "out", base=base, adapter=True, expect=fixture.expected
    )
    inputs, recorded = fixture.recording()
    with torch.no_grad():
        logits = adapters.over(base, result.out)(**inputs).logits
    assert (logits - recorded[..., : logits.shape[-1]]).abs().max() <= TOLERANCE
    assert result.verdict.proof == "recorded" and result.record.is_adapter
    assert "PeftModel.from_pretrained" in Path(result.out, "README.md").read_text()


@pytest.mark.parametrize("name", ["dora-bridge", "lora-bridge-canonical-b"])
def test_by_default_it_is_rounded_once_to_the_bases_dtype(name, tmp_path):
    fixture, run = adapters.recorded(name)
    result = unshard.convert(run.adapter, tmp_path / "out", base=run.base, expect=fixture.expected)
    exact = unshard.convert(
        run.adapter, tmp_path / "exact", base=run.base, dtype="float32", no_parity=True
    )
    rounded = {key: tensor.bfloat16() for key, tensor in weights_in(exact.out).items()}
    torch.testing.assert_close(weights_in(result.out), rounded, rtol=0, atol=0)
    assert result.verdict.largest_error < 2e-5
    assert 1e-3 < result.verdict.rounding_loss["relative_error"] < 0.1


@pytest.mark.parametrize("name", BRIDGE)
def test_every_linear_layer_of_a_family(name, tmp_path):
    targets = adapters.LINEAR.replace("|out_proj", "" if "nemotronh" in name else "|out_proj")
    require_right(adapters.on_a_bridge_fixture(name, tmp_path, targets), tmp_path)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt-qwen3moe-bridge", {"expert_rank": 3}),
        ("gpt-qwen3moe-bridge", {"targets": "linear_fc1"}),
        ("gpt-gptoss-bridge", {"targets": "linear_fc2"}),
        ("gpt-gptoss-bridge", {"targets": "linear_qkv|linear_proj", "kind": "DoRA"}),
        ("gpt-qwen35-bridge", {"targets": r"linear_\w+", "kind": "DoRA"}),
        ("gpt-gemma3-bridge", {"targets": "output_layer"}),
        ("gpt-qwen3moe-bridge", {"targets": "output_layer", "kind": "DoRA"}),
    ],
    ids=str,
)
def test_other_targets_and_ranks(name, changes, tmp_path):
    require_right(adapters.on_a_bridge_fixture(name, tmp_path, **changes), tmp_path)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("gpt-qwen3moe-bridge", {"kind": "DoRA"}), ("gpt-nemotronh-latent-bridge", {})],
    ids=str,
)
def test_what_peft_cannot_run_is_refused_and_merges(name, changes, tmp_path):
    run = adapters.on_a_bridge_fixture(name, tmp_path, **changes)
    with pytest.raises(unshard.Refusal, match=r"PEFT.*Leave out --adapter"):
        unshard.convert(run.adapter, tmp_path / "peft", base=run.base, adapter=True, no_parity=True)
    require_right(run, tmp_path, as_peft=False)


@pytest.mark.parametrize(
    "changes",
    [
        {"ranks": 2, "stages": 2, "selected": [1, 2]},
        {"stages": 2, "virtual": 2, "selected": [0, 1, 3]},
        {"ranks": 2, "rotary_interleaved": True, "softmax_scale": 0.3},
        {"rotary_percentage": 0.5, "ranks": 2},
        {"normalization": "layernorm", "activation": "gelu", "bias": True, "groups": 4}
        | {"position_embedding_type": "learned_absolute", "max_position_embeddings": 32},
    ],
    ids=["TP and PP", "virtual stages", "folds", "fused targets", "GPT-2"],
)
def test_nemo_1s_rank_files(changes, tmp_path):
    require_right(adapters.of_nemo_1(tmp_path, **changes), tmp_path)


def test_the_one_adapter_of_all_experts(tmp_path):
    run = adapters.on_a_bridge_fixture("gpt-qwen3moe-bridge", tmp_path, "linear_fc2")
    stacked = adapters.tensors_of(run.adapter)
    old = {key.replace("experts.experts", "experts"): t[:, 0] for key, t in stacked.items()}
    found = []
    for state in (old, {key: t[:, :1].expand_as(t) for key, t in stacked.items()}):
        adapters.replace_tensors(run.adapter, state)
        out = unshard.convert(run.adapter, tmp_path / "out", base=run.base, overwrite=True).out
        found.append(weights_in(out))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_all_modules_have_one_scale_for_engines_that_read_no_patterns(tmp_path):
    run = adapters.on_a_bridge_fixture("gpt-qwen3moe-bridge", tmp_path, expert_rank=2)
    unshard.convert(run.adapter, tmp_path / "out", base=run.base, adapter=True, no_parity=True)
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    scales = {config["alpha_pattern"][name] / r for name, r in config["rank_pattern"].items()}
    assert scales == {config["lora_alpha"] / config["r"]}


@pytest.mark.parametrize(
    "name", ["gpt-gptoss-bridge", "gpt-qwen3next-bridge", "gpt-ernie45moe-bridge"]
)
def test_a_folder_as_the_base_gives_the_same_weights(name, converted, tmp_path):
    run = adapters.on_a_bridge_fixture(name, tmp_path)
    one = unshard.convert(run.adapter, tmp_path / "one", base=run.base, no_parity=True)
    other = unshard.convert(run.adapter, tmp_path / "other", base=converted(name).out)
    torch.testing.assert_close(weights_in(one.out), weights_in(other.out), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["gpt-qwen3moe-bridge", "gpt-llama-bridge-08", "gpt-qwen35-bridge"]
)
def test_a_base_as_transformers_5_saves_it(name, converted, tmp_path):
    run = adapters.on_a_bridge_fixture(name, tmp_path, "linear_qkv")
    adapters.load_model(converted(name).out).save_pretrained(tmp_path / "saved")
    options = {"base": tmp_path / "saved", "no_tokenizer": True}
    assert unshard.convert(run.adapter, tmp_path / "out", **options).verdict.outcome == "passed"


def test_the_longer_context_counts(tmp_path):
    run = adapters.of_nemo_1(tmp_path)
    for trained, wanted in [(2048, 32768), (65536, 65536)]:
        sources.edit_yaml(run.adapter / "model_config.yaml", {"max_position_embeddings": trained})
        config = unshard.inspect(run.adapter, base=run.base).config
        assert config["max_position_embeddings"] == wanted


@pytest.mark.parametrize("adapter", [False, True])
def test_the_base_is_part_of_the_identity(adapter, tmp_path):
    run, options = adapters.of_nemo_1(tmp_path), {"adapter": adapter, "no_parity": True}
    first = unshard.convert(run.adapter, tmp_path / "out", base=run.base, **options)
    moved = run.base.rename(tmp_path / "moved")
    assert unshard.convert(run.adapter, tmp_path / "out", base=moved, **options).reused
    with pytest.raises(unshard.Refusal, match="holds another model"):
        unshard.convert(run.adapter, tmp_path / "out", base=run.merged, **options)
    other = unshard.convert(run.adapter, tmp_path / "other", base=run.merged, **options)
    assert other.record.fingerprint != first.record.fingerprint
    assert other.record.base_fingerprint != first.record.base_fingerprint


def test_one_form_replaces_the_other_whole(tmp_path):
    run = adapters.of_nemo_1(tmp_path)
    (out := tmp_path / "out").mkdir()
    for adapter, stem in [(False, ""), (True, "adapter_"), (False, "")]:
        unshard.convert(
            run.adapter, out, base=run.base, adapter=adapter, overwrite=True, no_parity=True
        )
        (out / "notes.txt").touch()
        found = {file.name.removeprefix("adapter_"): file.name for file in out.iterdir()}
        assert len(found) == len(list(out.iterdir()))
        assert (found["config.json"], found["model.safetensors"]) == (
            f"{stem}config.json",
            f"{stem}model.safetensors",
        )
