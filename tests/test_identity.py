"""A conversion's identity is the bytes that it uses, and the options that change its output."""

import shutil

import pytest
import torch

import unshard
from tests.support import sources
from tests.support.cases import case
from tests.support.sources import EXAMPLE, edit_json, edit_text, edit_yaml, planned, tree_of
from unshard.families import decoder
from unshard.families.tensors import Tensors
from unshard.pipeline import progress

QWEN = "gpt-qwen2-mlm-legacy"
ADDED = '"added_tokens_decoder": {'
EDITS = {
    "the gin beside the step": (
        "t5x-scalable-relu-steps",
        "run1/checkpoint_1000",
        lambda folder: edit_text(folder / "run1/config.gin", "('relu',)", "('gelu',)"),
    ),
    "the chat template": (
        QWEN,
        "checkpoints",
        lambda folder: (folder / "tokenizer/chat_template.jinja").write_text("{{ messages }}"),
    ),
    "a further template": (
        QWEN,
        "checkpoints",
        lambda folder: shutil.copytree(
            folder / "tokenizer", folder / "tokenizer/additional_chat_templates"
        ),
    ),
    "eos": (
        QWEN,
        "checkpoints",
        lambda f: edit_json(f / "tokenizer/tokenizer_config.json", eos_token="<|endoftext|>"),
    ),
    "an added token": (
        QWEN,
        "checkpoints",
        lambda folder: edit_text(
            folder / "tokenizer/tokenizer_config.json", ADDED, ADDED + '"331": {"content": "<x>"},'
        ),
    ),
    "a generation config that appears": (
        QWEN,
        "checkpoints",
        lambda folder: edit_json(folder / "tokenizer/generation_config.json", do_sample=True),
    ),
    "the class in model.yaml": (
        "gpt-gemma-nemo2",
        "model",
        lambda folder: edit_text(folder / "model/context/model.yaml", "Gemma", "Llama"),
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_changed_input_is_another_conversion(edit, tmp_path):
    name, source, change = EDITS[edit]
    fixture = case(name).copy_to(tmp_path)
    options, out = fixture.options | {"no_parity": True}, tmp_path / "out"
    before = unshard.convert(fixture.folder / source, out, **options).record
    change(fixture.folder)
    with pytest.raises(unshard.Refusal, match="Pass --overwrite"):
        unshard.convert(fixture.folder / source, out, **options)
    after = unshard.convert(fixture.folder / source, out, overwrite=True, **options).record
    assert after.fingerprint != before.fingerprint and after.files != before.files


@pytest.mark.parametrize("layout", ["ckpt", "torch_dist", "zarr"])
def test_it_follows_the_weights(layout, tmp_path):
    def fingerprint(name, change):
        return planned(sources.random_gpt(tmp_path / name, change, layout=layout)).fingerprint

    def swap(state):
        state[one], state[other] = state[other], state[one]

    one, other = (f"model.decoder.layers.{layer}.mlp.linear_fc2.weight" for layer in range(2))
    usual = fingerprint("a", len)
    assert usual == fingerprint("b", len)
    assert usual != fingerprint("c", lambda state: state[one][0, :1].add_(1))
    assert usual != fingerprint("d", swap)


@pytest.mark.parametrize("layout", ["ckpt", "torch_dist", "zarr"])
def test_it_ignores_the_optimizers_state(layout, tmp_path):
    def with_moment(state):
        state["optimizer.state.exp_avg.model.output_layer.weight"] = torch.ones(384, 32)

    plain, trained = (
        sources.random_gpt(tmp_path / change.__name__, change, layout=layout)
        for change in (len, with_moment)
    )
    assert planned(plain).fingerprint == planned(trained).fingerprint


def test_it_ignores_paths_comments_and_the_order_of_keys(tmp_path):
    source = sources.unpacked(EXAMPLE.folder.name, tmp_path / "elsewhere")
    edit_yaml(config := source / "model_config.yaml", {})
    config.write_bytes(b"\xef\xbb\xbf# ours\r\n" + config.read_bytes().replace(b"\n", b"\r\n"))
    tokenizer = shutil.copy(next(source.glob("*.model")), tmp_path / "renamed.model")
    assert planned(source, tokenizer=tokenizer).fingerprint == planned(EXAMPLE.source).fingerprint


def test_it_ignores_the_order_of_our_own_tables(tmp_path, monkeypatch):
    before = unshard.convert(EXAMPLE.source, tmp_path / "out")
    rules, config = Tensors.rules, decoder.config
    monkeypatch.setattr(Tensors, "rules", lambda *a: rules(*a)[::-1])
    monkeypatch.setattr(decoder, "config", lambda *a, **k: dict(reversed(config(*a, **k).items())))
    after = unshard.convert(EXAMPLE.source, tmp_path / "out")
    assert after.record.fingerprint == before.record.fingerprint
    assert after.record.files["config.json"] != before.record.files["config.json"]


@pytest.mark.parametrize(
    ("options", "is_same"),
    [
        ({"dtype": "bfloat16"}, True),
        ({"max_shard_size": "1GB"}, True),
        ({"no_parity": True, "device": "cpu", "tolerance": 0.1, "overwrite": True}, True),
        ({"dtype": "float32"}, False),
        ({"max_shard_size": "100KB"}, False),
        ({"no_tokenizer": True}, False),
    ],
)
def test_only_options_that_change_the_output_count(options, is_same):
    usual = planned(EXAMPLE.source).fingerprint
    assert (planned(EXAMPLE.source, **options).fingerprint == usual) == is_same


def test_the_fingerprint_of_the_example_is_the_one_that_users_have_stored():
    assert planned(EXAMPLE.source).fingerprint.startswith("7dfe56bc1e41")


def test_an_edit_that_leaves_the_bytes_alone_needs_no_overwrite(tmp_path):
    source = sources.unpacked(EXAMPLE.folder.name, tmp_path / "source")
    unshard.convert(source, tmp_path / "out")
    edit_yaml(source / "model_config.yaml", {"optim": {"lr": 0.5}})
    unshard.convert(source, tmp_path / "out")
    assert tree_of(tmp_path / "out") == tree_of(unshard.convert(source, tmp_path / "fresh").out)


def test_a_file_that_changes_after_it_was_read_is_noticed(tmp_path):
    source = sources.unpacked(EXAMPLE.folder.name, tmp_path / "source")

    def rewrite(step, done):
        if (step, done) == ("remap", 1):
            edit_yaml(source / "model_config.yaml", {"rotary_base": 5})

    with progress.listening(rewrite), pytest.raises(unshard.Refusal, match="yaml changed while"):
        unshard.convert(source, tmp_path / "out", no_parity=True)
    assert not (tmp_path / "out").exists()
