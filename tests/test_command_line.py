"""What the commands print, and how they take flags and params.yaml."""

import json
import re
from pathlib import Path

import pytest

import unshard
from tests.support.cases import case
from tests.support.sources import EXAMPLE
from unshard.pipeline.params import Params

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_summary_says_what_it_was_and_what_it_became(cli, tmp_path):
    said = cli("convert", EXAMPLE.source, "out", "--dtype", "bf16", "--expect", EXAMPLE.expected)
    for words in (
        "NeMo 1.x GPT",
        "MistralForCausalLM",
        "Largest error",
        "recorded",
        f"{tmp_path}/out",
        "Next",
    ):
        assert words in said
    assert "passed" in cli("verify", EXAMPLE.source, "out", "--device", "cpu")
    assert "unshard verify" in cli("convert", EXAMPLE.source, "quick", "--no-parity")


@pytest.mark.parametrize("value", ['["silu","linear"]', "[silu, linear]", "('silu', 'linear')"])
def test_inspect_as_json_with_a_setting(value, cli):
    said = cli(
        "inspect", case("t5x-mt5-no-gin").source, "--json", "--set", f"mlp_activations={value}"
    )
    found = json.loads(said)
    assert (found["step"], found["config"]["dense_act_fn"]) == (1000, "silu")
    assert "Pass --tokenizer" in found["notes"][0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dtype", "int8"], "Choose float32"),
        (["--device", "tpu"], "Choose auto"),
        (["--device", "cuda:99"], "no device cuda:99"),
        (["--max-shard-size", "big"], "like 5GB"),
        (["--set", "oops"], "KEY=VALUE"),
        (["--set", "a=[1"], "not valid YAML"),
        (["--tokenizer", "x", "--no-tokenizer"], "contradict"),
        (["--expect", "x", "--no-parity"], "part of parity"),
        (["--frobnicate"], "No such option"),
    ],
)
def test_wrong_usage_exits_2(flags, words, cli, tmp_path):
    assert words in cli("convert", EXAMPLE.source, "out", *flags, code=2)
    assert list(tmp_path.iterdir()) == []


def test_run_says_at_once_what_it_cannot_do(cli):
    assert "unshard init" in cli("run", code=2)
    assert "cannot name a model" in cli("run", EXAMPLE.source, "--name", "a/b", code=2)
    assert "does not exist" in cli("run", "nothing.nemo", code=3)


def test_params_as_people_type_them_then_flags_on_top(tmp_path):
    text = """\ufeff# ours
train: {lr: "${oc.env:LR}"}
parity:
  tolerance: 1e-5  # tight
models:
  t5-v1.1:
    source: my runs/café=1/
    max-shard-size: 2000000
    no_tokenizer: yes
    set: {epsilon: 1e-6, extra_ids: 3}
"""
    (tmp_path / "params.yaml").write_bytes(text.replace("\n", "\r\n").encode())
    params = Params(tmp_path)
    model = params.models["t5-v1.1"]
    assert model.source == str(tmp_path / "my runs" / "café=1")
    options = params.options(model.options, {"tokenizer": "x", "set": {"extra_ids": 100}})
    assert (options.tolerance, options.max_shard_size, options.no_tokenizer) == (
        1e-5,
        "2000000",
        False,
    )
    assert options.set == {"epsilon": 1e-6, "extra_ids": 100}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("models:\n  m:\n    source: x\n    dtpye: bf16", "models.m.dtpye"),
        ("models:\n  m:\n    dtype: bf16", "needs a `source`"),
        ("models:\n  m:\n    source: ${root}/x", "DVC would not resolve"),
        ("models:\n  m: {source: x}\nparity: {tolerance: tight}", "parity.tolerance"),
        ("models:\n\tm: x", "line 2"),
        ("- a list", "key: value"),
    ],
)
def test_mistakes_in_params_are_named(text, words, cli, tmp_path):
    (tmp_path / "params.yaml").write_text(text)
    assert words in cli("run", code=2)


def test_the_manuals_python_example(tmp_path, capsys):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs" / "commands.md").read_text(), re.DOTALL)[1]
    )
    assert capsys.readouterr().out.split()[::3] == ["24", "passed"]


@pytest.mark.parametrize("command", ["convert", "run", "serve", "status", "evaluate"])
def test_help_asks_for_no_value_after_a_switch(command, cli):
    assert "bool" not in cli(command, "--help")


def test_without_a_terminal_progress_is_told_in_lines(tmp_path, cli):
    said = cli("convert", EXAMPLE.source, tmp_path / "out", "--no-parity")
    assert re.search(r"^\[ *\d+\.\d s\] Writing the weights$", said, re.MULTILINE)


def test_the_manual_shows_a_real_family():
    family = (Path(unshard.__file__).parent / "families" / "mixtral.py").read_text()
    assert family in (ROOT / "docs" / "add-a-family.md").read_text() and family.count("\n") <= 60
