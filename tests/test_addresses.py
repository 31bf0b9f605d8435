"""Sources on web servers, on the hub, and behind permissions that end at the checkpoint."""

import fsspec
import pytest

import unshard
from tests.support import web
from tests.support.cases import case
from tests.support.sources import EXAMPLE
from unshard.privacy import without_credentials


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    "name",
    [EXAMPLE.folder.name, "gpt-llama-mlm-current", "nemo-t5-tp2-ckpt-gelu", "t5x-flaxformer"],
)
def test_a_web_server(name, ranges, converted, tmp_path):
    fixture = case(name).copy_to(tmp_path / "my runs")
    with web.serving(tmp_path, ranges) as address:
        source = f"{address}/my%20runs/{name}/{fixture.facts['checkpoint']}?signature=1"
        result = unshard.convert(source, tmp_path / "out", no_parity=True, **fixture.options)
    assert result.record == converted(name).record


def test_a_web_servers_answers_are_told_apart(tmp_path):
    with web.serving(EXAMPLE.folder, password="right") as address:
        with pytest.raises(PermissionError, match="401"):
            unshard.inspect(f"{address}/model.nemo")
        with pytest.raises(unshard.Refusal, match="does not exist"):
            unshard.inspect(f"{address.replace('://', '://me:right@')}/nothing.nemo")
        with pytest.raises(unshard.UsageError, match="only be read"):
            unshard.convert(EXAMPLE.source, f"{address}/out")


@pytest.mark.hub
def test_the_hub(tmp_path):
    with pytest.raises(unshard.Refusal, match="already is a Transformers model"):
        unshard.inspect("hf://openai-community/gpt2")
    with pytest.raises(unshard.Refusal, match="has 32,100 ids"):
        unshard.inspect(case("t5x-umt5").source, tokenizer="hf://google-t5/t5-small/tokenizer.json")


@pytest.mark.parametrize("name", [EXAMPLE.folder.name, "gpt-llama-mlm-current", "gpt-gemma-nemo2"])
def test_permissions_that_end_at_the_checkpoint(name, converted, tmp_path, monkeypatch):
    """As under an S3 policy for one prefix, where a missing key is forbidden too."""
    memory, root = fsspec.filesystem("memory"), f"/{tmp_path.name}/team/{case(name).source.name}"
    memory.put(str(case(name).source), root, recursive=True)
    files, info, ls = set(memory.find(root)), memory.info, memory.ls

    def permitted(method, is_allowed):
        def call(_, path, **options):
            if not is_allowed(path):
                raise PermissionError("Access Denied")
            return method(path, **options)

        return call

    monkeypatch.setattr(type(memory), "info", permitted(info, files.__contains__))
    monkeypatch.setattr(type(memory), "ls", permitted(ls, lambda p: f"{p}/".startswith(f"{root}/")))
    result = unshard.convert(f"memory:/{root}", tmp_path / "out", no_parity=True)
    assert result.record == converted(name).record
    with pytest.raises(PermissionError):
        unshard.inspect(f"memory://{tmp_path.name}/another-team")


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("http://me:secret@host/a?token=secret", "http://host/a"),
        ("sftp://me:sec@ret@host:22/a", "sftp://host:22/a"),
        ("s3://key:sec/ret@bucket/a", "s3://bucket/a"),
        ("http://me:sec ret@host/a", "http://host/a"),
        ("http://me:sec#ret?@host/a", "http://host/a"),
        ("http://host:8080 and me@home", "http://host:8080 and me@home"),
        ("http://host:8080/a@b", "http://host:8080/a@b"),
        ("hf://team/model@main/a", "hf://team/model@main/a"),
    ],
)
def test_credentials_are_cut_from_an_address(typed, shown):
    assert without_credentials(f"at {typed} now") == f"at {shown} now"


@pytest.mark.parametrize("password", ["hunter2#1", "hunter2?1", "hunter2/1"])
def test_a_password_that_needs_escaping_is_not_quoted(password, cli):
    said = cli("inspect", f"http://me:{password}@127.0.0.1:1/model.nemo", code=2)
    assert "%23" in said and "hunter2" not in said
