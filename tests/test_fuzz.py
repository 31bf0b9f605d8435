"""Whatever a file holds, our parsers give a result or a refusal.

For a long run: pytest tests/test_fuzz.py --hypothesis-profile=long
"""

import io
import json
import zipfile
from argparse import Namespace
from contextlib import suppress
from copy import deepcopy

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import unshard
from tests.support import sources
from tests.support.cases import case
from unshard.containers import torch_zip
from unshard.containers.place import open_place
from unshard.pipeline.params import Params

EDITS = st.lists(
    st.tuples(
        st.floats(0, 1, exclude_max=True),
        st.integers(0, 4),
        st.binary(max_size=4)
        | st.sampled_from([b"0", b"9", b"-", b"[", b"'", b"%", b"\n", b"\xff\xff\xff\xff"]),
    ),
    min_size=1,
    max_size=3,
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 70)
    | st.floats()
    | st.sampled_from(["", "x", "${.x}", "rope", "1e-5"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["_target_", "source", "roles", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)
TARGETS = {
    "tar": ("gpt-mistral-nemo1-zarr", "model.nemo"),
    "index": ("gpt-mistral-nemo2", "**/.metadata"),
    "zip": ("gpt-llama-interleaved-mlm-legacy", "**/model_optim_rng.pt"),
    "args": ("gpt-gpt2-mlm-torchdist", "**/common.pt"),
    "omegaconf": ("nemo-t5-ul2-ckpt-hf-tokenizer", "**/*.ckpt"),
    "msgpack": ("t5x-umt5", "**/checkpoint"),
    "zarr": ("t5x-umt5", "**/target.token_embedder.embedding/.zarray"),
    "gin": ("t5x-umt5", "**/config.gin"),
    "flaxformer": ("t5x-flaxformer", "**/config.gin"),
    "orbax": ("t5x-byt5-orbax-ocdbt", "**/_METADATA"),
    "ocdbt": ("t5x-byt5-orbax-ocdbt", "**/state/manifest.ocdbt"),
    "yaml": ("gpt-mistral-nemo2", "**/model.yaml"),
    "tokenizer": ("gpt-gemma-nemo2", "**/tokenizer_config.json"),
}


def edited(data, edits):
    for share, removed, inserted in edits:
        position = int(share * len(data))
        data = data[:position] + inserted + data[position + removed :]
    return data


def with_edited_pickle(data, edits):
    """Zipped again, so that the checksum does not stop the edit before it is parsed."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, edited(old.read(name), edits if name.endswith(".pkl") else []))
    return result.getvalue()


def plan(source, options):
    with suppress(unshard.Refusal):
        planned = sources.planned(source, **options)
        assert planned.fingerprint and planned.description.parameters > 0 and planned.small_files


@pytest.mark.parametrize("parser", TARGETS)
def test_edited_bytes(parser, tmp_path):
    name, pattern = TARGETS[parser]
    fixture = case(name).copy_to(tmp_path)
    file = next(fixture.folder.glob(pattern))
    original = file.read_bytes()

    @given(EDITS)
    def survives(edits):
        file.write_bytes(
            (with_edited_pickle if parser in ("args", "omegaconf") else edited)(original, edits)
        )
        plan(fixture.source, fixture.options)

    survives()


@pytest.mark.parametrize(
    ("name", "section"),
    [
        ("gpt-mistral-nemo1-ckpt", None),
        ("gpt-mistral-nemo1-ckpt", "tokenizer"),
        ("nemo-t5-flat-config-wordpiece", None),
        ("nemo-t5-geglu-tied", "tokenizer"),
    ],
)
def test_settings_of_any_type(name, section, tmp_path):
    source = sources.unpacked(name, tmp_path / "source")
    file = source / "model_config.yaml"
    original = file.read_text()
    tree = yaml.safe_load(original)
    keys = [
        *(tree[section] if section else tree),
        "special_tokens",
        "chat_template",
        "num_moe_experts",
        "relative_attention_num_buckets",
    ]

    @given(st.dictionaries(st.sampled_from(keys), VALUES, min_size=1, max_size=2))
    def survives(changes):
        file.write_text(original)
        sources.edit_yaml(file, changes, section)
        plan(source, {})

    survives()


def edited_tree(tree, changes):
    """Replaces values at any depth."""

    def slots(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from slots(node[key])

    for index, value in changes:
        found = list(slots(tree))
        node, key = found[index % len(found)]
        node[key] = deepcopy(value)
    return tree


YAML = yaml.safe_load, yaml.safe_dump
JSON = json.loads, json.dumps
DOCUMENTS = {
    "nemo 2": ("gpt-mistral-nemo2", "**/model.yaml", YAML),
    "bridge": ("gpt-qwen3moe-bridge", "**/run_config.yaml", YAML),
    "nemo 1": ("gpt-llama31-nemo1-unpacked", "**/model_config.yaml", YAML),
    "zarr": ("t5x-umt5", "**/target.token_embedder.embedding/.zarray", JSON),
    "orbax": ("t5x-byt5-orbax-ocdbt", "**/_METADATA", JSON),
    "tokenizer": ("gpt-gemma-nemo2", "**/tokenizer_config.json", JSON),
}
CHANGES = st.lists(st.tuples(st.sampled_from(range(1000)), VALUES), min_size=1, max_size=3)


@pytest.mark.parametrize("document", DOCUMENTS)
def test_any_value_of_a_document_of_any_type(document, tmp_path):
    name, pattern, (load, dump) = DOCUMENTS[document]
    fixture = case(name).copy_to(tmp_path)
    file = next(fixture.folder.glob(pattern))
    original = load(file.read_text())
    slowness = 10 if document == "tokenizer" else 1  # each example starts a process

    @settings(max_examples=settings().max_examples // slowness)
    @given(CHANGES)
    def survives(changes):
        file.write_text(dump(edited_tree(deepcopy(original), changes)))
        plan(fixture.source, fixture.options)

    survives()


def test_megatrons_args_of_any_type(tmp_path):
    fixture = case("gpt-gpt2-mlm-torchdist").copy_to(tmp_path)
    file = next(fixture.folder.glob("**/common.pt"))
    saved = torch_zip.load(open_place(file).blob())["args"].state
    args = {
        key: value for key, value in saved.items() if isinstance(value, str | float | int | None)
    }

    @given(CHANGES, st.sampled_from(["args", "iteration", "hyper_parameters", "x"]), VALUES)
    def survives(changes, key, value):
        torch.save({"args": Namespace(**edited_tree(dict(args), changes)), key: value}, file)
        plan(fixture.source, fixture.options)

    survives()


def test_params_of_any_type(tmp_path):
    keys = st.sampled_from(
        [
            "source",
            "tolerance",
            "dtype",
            "set",
            "max_shard_size",
            "tokenizer",
            "device",
            "steps",
            "runs",
            "alias",
            "x",
        ]
    )
    section = VALUES | st.dictionaries(keys, VALUES, max_size=3)
    model = st.dictionaries(keys, VALUES, max_size=2).map(
        lambda entry: {"m": {"source": "s"} | entry}
    )

    @given(
        st.fixed_dictionaries(
            {},
            optional={
                "models": model | section,
                "parity": section,
                "watch": section,
                "registry": section,
            },
        )
    )
    def survives(tree):
        (tmp_path / "params.yaml").write_text(yaml.safe_dump(tree))
        with suppress(unshard.UsageError):
            params = Params(tmp_path)
            assert isinstance(params.registry.alias, str)
            for listed in params.watched.values():
                assert params.options(listed.options).tolerance > 0

    survives()
