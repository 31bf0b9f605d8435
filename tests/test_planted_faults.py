"""No fault gets through the gate, and each is named where it lies."""

import re

import pytest
import torch

import unshard
from tests.support import sources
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
    with pytest.raises(unshard.ParityFailure, match="parallel"):
        unshard.verify(case(name).source, export.save())


@pytest.mark.parametrize("title", ["k_and_v_exchanged", "one_norm_off_by_one_percent"])
def test_rounding_does_not_hide_a_fault(title, tmp_path):
    fixture = case("nemo-t5-geglu-tied")
    result = unshard.convert(fixture.source, tmp_path / "out", dtype="bfloat16")
    export = Export(result.out, tmp_path / "faulty")
    assert_caught(fixture.source, export, FAULTS[title](export))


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
