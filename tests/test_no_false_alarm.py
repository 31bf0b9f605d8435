"""A folder that computes the same function passes, however it does so."""

import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import unshard
from tests.support import random_models, sources, t5x_writer
from tests.support.cases import ONE_PER_FAMILY, case, load_model
from tests.support.faults import Export
from unshard.parity.rounding import Rounding


def passes(name, folder):
    return unshard.verify(case(name).source, folder, **case(name).options).outcome == "passed"


@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_mlp_units_permuted_consistently(name, converted, tmp_path):
    export = Export(converted(name).out, tmp_path / "same")
    for matrix in export.matrices("gate") + export.matrices("up"):
        matrix.copy_(matrix.flip(0))
    for matrix in export.matrices("down"):
        matrix.copy_(matrix.flip(1))
    for key in export.keys(r"(c_fc|fc1)\.bias"):
        export.tensors[key] = export.tensors[key].flip(0)
    for key in export.keys("gate_up_proj_bias"):
        export.tensors[key] = export.tensors[key].unflatten(1, (-1, 2)).flip(1).flatten(1)
    assert passes(name, export.save())


@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_saved_again_by_transformers_in_other_shards(name, converted, tmp_path):
    load_model(converted(name).out).save_pretrained(tmp_path / "same", max_shard_size="40KB")
    assert len(list(tmp_path.glob("same/*.safetensors"))) > 1
    assert unshard.verify(
        case(name).source, tmp_path / "same", set=case(name).options["set"]
    ).passed


@pytest.mark.parametrize("name", ONE_PER_FAMILY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_old_export_as_one_bin_file_without_tokenizer(name, dtype, converted, tmp_path):
    export = Export(converted(name).out, tmp_path / "old")
    for path in export.folder.iterdir():
        if path.is_file() and path.name not in ("config.json", "generation_config.json"):
            path.unlink()
    torch.save(
        {k: t.to(dtype) for k, t in export.tensors.items()}, export.folder / "pytorch_model.bin"
    )
    assert passes(name, export.folder)


def test_vocabulary_padding_kept(converted, tmp_path):
    name = sources.EXAMPLE.folder.name
    export, stored = Export(converted(name).out, tmp_path / "same"), sources.stored_tensors(name)
    export.tensors |= {
        "model.embed_tokens.weight": stored["embedding.word_embeddings.weight"],
        "lm_head.weight": stored["output_layer.weight"],
    }
    export.config["vocab_size"] = 384
    assert passes(name, export.save())
    export.tensors["lm_head.weight"][380:] = 0
    assert passes(name, export.save())


def test_experts_in_another_order(converted, tmp_path):
    name = "gpt-mixtral-mlm-torchdist"
    export = Export(converted(name).out, tmp_path / "same")
    before = dict(export.tensors)
    for key in export.keys(r"experts\."):
        start, number, end = key.partition(key.split(".")[-3] + ".w")
        export.tensors[key] = before[f"{start}{(int(number[0]) + 1) % 4}.w{end}"]
    (router,) = export.keys(r"gate\.weight")
    export.tensors[router] = before[router].roll(-1, 0)
    assert passes(name, export.save())


def test_a_tied_t5_head_stored_as_an_untied_copy(converted, tmp_path):
    name = "nemo-t5-geglu-tied"
    export = Export(converted(name).out, tmp_path / "same")
    export.tensors["lm_head.weight"] = export.tensors["shared.weight"]
    export.tensors["decoder.final_layer_norm.weight"] /= export.config["d_model"] ** 0.5
    export.config["tie_word_embeddings"] = False
    assert passes(name, export.save())


@pytest.mark.parametrize("gap", [0, 1e-8, 1e-7, 1e-6])
def test_ties_and_near_ties_in_routing(gap, tmp_path):
    def crowd(state):
        for key in state:
            if "router" in key:
                state[key][1:] = state[key][0] + gap * torch.randn_like(state[key][1:])

    source = sources.random_gpt(tmp_path / "source", crowd, num_moe_experts=8, layers=4)
    assert unshard.convert(source, tmp_path / "out").verdict.passed


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("scale", [1, 0.125, 2**-20, 4, 128**-0.5, 3])
def test_a_fold_counts_as_exact_only_if_it_is(dtype, scale):
    torch.manual_seed(0)
    values = random_models.weights(64, 64, dtype=getattr(torch, dtype))
    folded = values.float() * scale
    is_exact = torch.equal(folded.to(values.dtype).float(), folded)
    claimed = Rounding(dtype, scale=scale).is_exact_for(dtype)
    assert claimed == is_exact if dtype == "bfloat16" else claimed <= is_exact


def test_a_deep_model_that_blows_up_rounding(tmp_path):
    arrays = random_models.umt5_arrays(layers=24, hidden=64, query_gain=20)
    t5x_writer.write_step(tmp_path / "run", arrays, "inline")
    options = {"no_tokenizer": True, "set": {"mlp_activations": ["gelu", "linear"]}}
    verdict = unshard.convert(tmp_path / "run", tmp_path / "out", **options).verdict
    (end_to_end,) = (check for check in verdict.checks if "end to end" in check.block)
    assert verdict.passed and "repeated in float64" in end_to_end.probe


@pytest.mark.parametrize("name", [*ONE_PER_FAMILY, "nemo-t5-layer-scaling", "nemo-t5-geglu-tied"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_cast_keeps_the_verdict_tight_and_reports_its_own_loss(name, dtype, converted, tmp_path):
    fixture = case(name)
    result = unshard.convert(
        fixture.source, tmp_path / "out", dtype=dtype, expect=fixture.expected, **fixture.options
    )
    exact, cast = (load_file(f"{r.out}/model.safetensors") for r in (converted(name), result))
    for key, tensor in exact.items():
        narrowed = tensor if "correction_bias" in key else tensor.to(getattr(torch, dtype))
        assert cast[key].dtype == narrowed.dtype and torch.equal(cast[key], narrowed), key
    assert result.verdict.largest_error < 2e-5
    loss = result.verdict.rounding_loss
    if all(torch.equal(cast[key].float(), exact[key].float()) for key in exact):
        assert loss is None
    else:
        assert (
            0.7 < loss["top1_agreement"] <= 1
            and 0 <= loss["mean_kl"] < 0.1
            and loss["relative_error"] > 0
        )


@pytest.mark.parametrize("wide", ["router", "output_layer", "word_embeddings", "layers.1.mlp"])
def test_some_float32_tensors_in_a_bfloat16_model(wide, tmp_path):
    def widen(state):
        for key in (key for key in state if wide in key):
            state[key] = state[key].float() + 1e-3 * torch.randn(state[key].shape)

    source = sources.random_gpt(tmp_path / "source", widen, torch.bfloat16, num_moe_experts=4)
    verdict = unshard.convert(source, tmp_path / "out").verdict
    assert verdict.largest_error < 2e-5 and verdict.rounding_loss is None


@pytest.mark.parametrize(("query", "key"), [(30, 300), (100, 300), (500, 500)])
def test_large_query_and_key_biases(query, key, tmp_path):
    source = sources.with_large_biases(tmp_path / "source", query, key)
    assert unshard.convert(source, tmp_path / "out").verdict.passed


def test_deepseek_as_other_converters_spell_it(converted, tmp_path):
    """With YaRN's gain in the config, and the queries as they were stored."""
    name = "gpt-deepseek-v2-lite-mlm"
    export = Export(converted(name).out, tmp_path / "same")
    for key, tensor in sources.stored_tensors(name).items():
        if match := re.fullmatch(
            r"decoder\.(layers\.\d)\.self_attention\.linear_q_proj\.weight", key
        ):
            export.tensors[f"model.{match[1]}.self_attn.q_proj.weight"] = tensor
    assert export.tensors["model.layers.1.self_attn.q_proj.weight"].dtype == torch.bfloat16
    export.config["rope_scaling"] |= {"mscale": 0.707, "mscale_all_dim": 0.707}
    assert passes(name, export.save())


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("generation_config.json", {"temperature": 0.6, "do_sample": True}, "temperature"),
        ("generation_config.json", {"max_new_tokens": 2048}, "max_new_tokens"),
        ("generation_config.json", {"renormalize_logits": True}, "renormalize_logits"),
        ("tokenizer_config.json", {"model_max_length": 8}, "truncates at 8"),
        ("config.json", {"architectures": ["MistralModel"]}, "names another class"),
        ("config.json", {"max_position_embeddings": 1 << 20}, "The context is longer"),
    ],
    ids=str,
)
def test_other_defaults_get_a_note(file, change, words, converted, tmp_path):
    export = Export(converted(sources.EXAMPLE.folder.name).out, tmp_path / "same")
    export.files[file] |= change
    verdict = unshard.verify(sources.EXAMPLE.source, export.save())
    assert verdict.passed and words in " ".join(verdict.notes)


@pytest.mark.parametrize(
    ("name", "words"),
    [("gpt-llama-bridge-08", "rope_parameters"), ("gpt-gemma2-bridge", "the cap on the scores")],
)
def test_what_version_5_saves_and_version_4_misreads_gets_a_note(name, words, converted, tmp_path):
    load_model(converted(name).out).save_pretrained(tmp_path / "same")
    notes = unshard.verify(case(name).source, tmp_path / "same").notes
    assert any("needs Transformers 5" in note and words in note for note in notes)
    assert "needs Transformers 5" not in str(converted(name).verdict.notes)


def test_a_chat_template_that_is_only_worded_otherwise(converted, tmp_path):
    name = "gpt-qwen3-bridge"
    template = Export(converted(name).out, tmp_path / "same").save() / "chat_template.jinja"
    template.write_text("{#- ours -#}" + template.read_text())
    assert "worded otherwise" in unshard.verify(case(name).source, template.parent).notes[0]


def test_overflow_to_infinity_is_refused(tmp_path):
    source = sources.random_gpt(
        tmp_path / "source", lambda state: state["model.output_layer.weight"][5].fill_(1e5)
    )
    with pytest.raises(unshard.Refusal, match=r"lm_head\.weight holds 1e\+05, which overflows"):
        unshard.convert(source, tmp_path / "out", dtype="float16", no_parity=True)
    assert not (tmp_path / "out").exists()


def test_expect_catches_what_both_sides_misread(tmp_path):
    fixture = case("t5x-mt5-no-gin")
    wrong = fixture.options | {"set": {"mlp_activations": ["silu", "linear"]}}
    assert (
        unshard.convert(fixture.source, tmp_path / "believed", **wrong).verdict.proof == "reference"
    )
    with pytest.raises(unshard.ParityFailure, match="the recorded logits"):
        unshard.convert(fixture.source, tmp_path / "out", expect=fixture.expected, **wrong)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop("logits"), "has no logits"),
        (lambda t: t.update(logits=t["logits"].bfloat16()), "float32 forward pass"),
        (lambda t: t.update(logits=t["logits"][:, :3].clone()), "of the shape"),
        (lambda t: t.update(logits=t["logits"][..., :9].clone()), "9 wide"),
        (lambda t: t["input_ids"].fill_(9999), "do not fit"),
    ],
)
def test_an_unusable_expect_file_is_refused(change, words, converted, tmp_path):
    tensors = {key: tensor.clone() for key, tensor in load_file(sources.EXAMPLE.expected).items()}
    change(tensors)
    save_file(tensors, tmp_path / "expect.safetensors")
    with pytest.raises(unshard.Refusal, match=words):
        unshard.verify(
            sources.EXAMPLE.source,
            converted(sources.EXAMPLE.folder.name).out,
            expect=tmp_path / "expect.safetensors",
        )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_on_a_gpu_even_with_tf32_switched_on(name, converted, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    verdict = unshard.verify(case(name).source, converted(name).out, **case(name).options)
    assert verdict.device == "cuda" and verdict.largest_error < 2e-5


def test_the_gate_imports_with_torch_transformers_and_numpy_alone():
    ours = "deflate isal zstandard tensorstore sentencepiece omegaconf pandera prefect mlflow dvc"
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({ours.split()})); import unshard.parity.gate"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
