"""A downloaded checkpoint runs no code, reaches nothing outside itself, and leaks nothing."""

import gzip
import io
import json
import os
import pickle
import resource
import socket
import tarfile

import msgpack
import pytest

import unshard
from tests.support import megatron_writer, sources
from tests.support.cases import case
from tests.support.commands import run


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_or_yaml_runs_code(tmp_path):
    mark = tmp_path / "mark"
    source = sources.random_gpt(tmp_path / "source")
    sources.edit_torch_file(
        source / "model_weights.ckpt", lambda state: state.update(x=MakesFolder(mark))
    )
    with (source / "model_config.yaml").open("a") as file:
        file.write(f"one: !!python/object/apply:os.mkdir [{mark}]\n")
        file.write(f"two: {{_target_: os.mkdir, path: {mark}}}\n")
    assert unshard.convert(source, tmp_path / "out", ignore_settings=["one", "two"]).verdict.passed
    assert not mark.exists()


def test_no_secret_path_or_environment_reaches_the_output(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("PRIVATE", "hunter2")
    config = {
        "data": {"data_prefix": ["/mnt/hunter2/corpus"]},
        "wandb_api_key": "hunter2",
        "odd_hook": "https://me:hunter2@example.invalid",
        "tokenizer": {"vocab_file": "${oc.env:PRIVATE}", "type": "hunter2"},
    }
    source = sources.random_gpt(tmp_path / "source", **config)
    said = cli("convert", source, tmp_path / "out") + cli("inspect", source, "--json")
    written = b"".join(
        path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()
    )
    assert "hunter2" not in said and b"hunter2" not in written
    assert (
        str(tmp_path).encode() not in written
        and socket.gethostname().encode() + b"/" not in written
    )


def test_text_stays_text_in_the_report_and_the_terminal(tmp_path, cli):
    source = sources.random_gpt(tmp_path / "source", **{"<script>alert(1)</script>\x1b[2J": 0})
    assert "\x1b" not in cli("convert", source, tmp_path / "out")
    report = (tmp_path / "out" / "conversion" / "report.html").read_text()
    assert "&lt;script&gt;" in report and "<script" not in report and "http:" not in report


@pytest.mark.parametrize(
    "named", ["{outside}", "../outside.model", "nemo:../outside.model", "link.model"]
)
def test_a_tokenizer_outside_the_archive_is_only_suggested(named, tmp_path):
    source = sources.random_gpt(tmp_path / "source")
    outside = (source / "0123_tokenizer.model").rename(tmp_path / "outside.model")
    (source / "link.model").symlink_to(outside)
    sources.edit_yaml(
        source / "model_config.yaml", {"model": named.format(outside=outside)}, "tokenizer"
    )
    with pytest.raises(unshard.Refusal, match=r"the config calls it .*Pass --tokenizer"):
        unshard.convert(megatron_writer.pack(source, tmp_path / "x.nemo"), tmp_path / "out")


@pytest.mark.parametrize("name", ["../escaped", "/tmp/escaped"])
def test_an_archive_member_outside(name, tmp_path):
    with tarfile.open(tmp_path / "x.nemo", "w") as tar:
        tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(unshard.Refusal, match="lies outside"):
        unshard.inspect(tmp_path / "x.nemo")


def test_a_relative_path_outside(tmp_path):
    source = sources.random_gpt(tmp_path / "source", layout="torch_dist")
    (source / "model_weights" / "__0_0.distcp").rename(tmp_path / "outside")
    index = pickle.loads((file := source / "model_weights" / ".metadata").read_bytes())
    for item in index.storage_data.values():
        item.relative_path = "../../outside"
    file.write_bytes(pickle.dumps(index))
    with pytest.raises(unshard.Refusal, match="outside the checkpoint"):
        unshard.inspect(source)


def test_a_tensorstore_spec_is_never_opened_as_it_stands(tmp_path):
    fixture = case("t5x-t5-1-0-tied").copy_to(tmp_path)
    tree = msgpack.unpackb(fixture.source.read_bytes())
    spec = tree["optimizer"]["target"]["token_embedder"]["embedding"]["kvstore"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        spec |= {"driver": "http", "base_url": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        fixture.source.write_bytes(msgpack.packb(tree))
        assert unshard.convert(fixture.source, tmp_path / "out").verdict.passed
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    spec["path"] = str(fixture.source.parent / spec["path"])
    fixture.source.write_bytes(msgpack.packb(tree))
    with pytest.raises(unshard.Refusal, match="outside the checkpoint"):
        unshard.inspect(fixture.source)


def _config(text):
    def make(folder):
        (sources.random_gpt(folder) / "model_config.yaml").write_text(text)
        return folder

    return make


def _index(data):
    def make(folder):
        (
            sources.random_gpt(folder, layout="torch_dist") / "model_weights" / ".metadata"
        ).write_bytes(data)
        return folder

    return make


def _file(data):
    return lambda path: path.write_bytes(data) and path


def _zarr(**change):
    def make(folder):
        header = next(
            sources.random_gpt(folder, layout="zarr").rglob("*output_layer.weight/.zarray")
        )
        header.write_text(json.dumps(json.loads(header.read_text()) | change))
        return folder

    return make


def _huge_index(folder):
    os.truncate(_index(b"x")(folder) / "model_weights" / ".metadata", 4 << 30)
    return folder


def _settings(**change):
    return lambda folder: (
        sources.edit_yaml(sources.random_gpt(folder) / "model_config.yaml", change) or folder
    )


ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(40)
)
TUPLES = b"\x80\x02})" + b"\x85N0" * 500_000 + b"Ns."
PAST_THE_LIMITS = {
    "aliases": (_config(ALIASES), "aliases expanded"),
    "yaml nesting": (_config("a: " + "[" * 100_000), "nesting"),
    "config size": (_config("#" * (17 << 20)), "size of a config"),
    "header size": (_huge_index, "header size"),
    "pickle memo": (_index(b"\x80\x02Nr\xff\xff\xff\x7f."), "is damaged"),
    "pickle length": (_index(b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little")), "is damaged"),
    "pickle nesting": (_index(TUPLES), "nesting"),
    "pickle doubling": (_index(b"\x80\x02})" + b"q\x00h\x00\x86" * 80 + b"Ns."), "limit"),
    "msgpack nesting": (_file(b"\x81\xa1a" * 100_000), "nesting"),
    "msgpack count": (_file(b"\x81\xa1a\xdd\xff\xff\xff\xff" + b"\0" * 3_000_000), "entries"),
    "gzip": (_file(gzip.compress(bytes(64 << 20), 9) * 40), "unpacked size"),
    "chunk count": (_zarr(shape=[1 << 30, 1 << 30], chunks=[1, 1]), "chunks"),
    "chunk size": (_zarr(shape=[1 << 30, 1 << 30], chunks=[1 << 30, 1 << 30]), "one chunk"),
    "layers": (_settings(num_layers=2_000_000_000), "num_layers"),
    "experts": (_settings(num_moe_experts=2_000_000_000), "experts"),
    "heads": (
        _settings(num_attention_heads=1 << 30, num_query_groups=1 << 30, kv_channels=2),
        "shape",
    ),
    "ranks": (
        _settings(tensor_model_parallel_size=1 << 30, pipeline_model_parallel_size=1 << 30),
        "missing",
    ),
}


@pytest.mark.parametrize("kind", PAST_THE_LIMITS)
def test_past_a_limit_the_refusal_is_quick_and_small(kind, tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    make, words = PAST_THE_LIMITS[kind]
    done = run(
        "unshard",
        "inspect",
        make(tmp_path / "source"),
        code=3,
        preexec_fn=cap,
        env={"OPENBLAS_NUM_THREADS": "1"},
    )
    assert words in done.stderr
