"""Only the files that unshard wrote are ever replaced."""

import os
import shutil

import fsspec
import pytest

import unshard
from tests.support.cases import case
from tests.support.sources import EXAMPLE, edit_json, tree_of
from unshard.containers.remote import Remote
from unshard.pipeline.destination import Folder

OTHER = case("gpt-llama-mlm-current")
QUICK = {"no_parity": True}
FOREIGN = {".git/HEAD": b"ref", ".env": b"TOKEN=1", "lora/a.bin": b"a", "conversion/notes": b"n"}


@pytest.fixture
def out(tmp_path):
    unshard.convert(EXAMPLE.source, tmp_path / "out", max_shard_size="100KB", **QUICK)
    return tmp_path / "out"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tree_of(unshard.convert(OTHER.source, tmp_path_factory.mktemp("other"), **QUICK).out)


def add(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def test_the_record_lists_every_file(tmp_path):
    result = unshard.convert(EXAMPLE.source, tmp_path / "out", max_shard_size="100KB")
    assert sorted(result.record.own_files) == sorted(tree_of(result.out))


def test_overwrite_replaces_our_files_and_leaves_the_others_untouched(out, other):
    add(out, FOREIGN)
    before = {name: (out / name).stat() for name in FOREIGN}
    unshard.convert(OTHER.source, out, overwrite=True, **QUICK)
    assert tree_of(out) == other | FOREIGN
    assert all((out / name).stat().st_ctime_ns == before[name].st_ctime_ns for name in FOREIGN)


def test_a_folder_of_foreign_files_is_never_used(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    for out in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(unshard.Refusal, match=r"not a model that unshard converted|is a file"):
            unshard.convert(EXAMPLE.source, out, overwrite=True)
    assert tree_of(tmp_path) == {"thesis.tex": b"years of work"}


@pytest.mark.parametrize("source", [EXAMPLE.source, OTHER.source], ids=["same", "another"])
def test_an_out_without_its_config_is_not_empty(source, out):
    (out / "config.json").rename(out / "config.json.bak")
    before = tree_of(out)
    with pytest.raises(unshard.Refusal, match="Pass --overwrite"):
        unshard.convert(source, out, max_shard_size="100KB", **QUICK)
    assert tree_of(out) == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "adapter_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
    ],
)
def test_a_foreign_file_that_changes_what_loads_is_refused(name, overwrite, out):
    add(out, {name: b"{}"})
    before = tree_of(out)
    with pytest.raises(unshard.Refusal, match=f"did not write.*{name.partition('/')[0]}"):
        unshard.convert(EXAMPLE.source, out, max_shard_size="100KB", overwrite=overwrite, **QUICK)
    assert tree_of(out) == before


def test_a_foreign_file_under_a_name_that_we_need(tmp_path):
    unshard.convert(EXAMPLE.source, out := tmp_path / "out", no_tokenizer=True, **QUICK)
    add(out, {"tokenizer.json": b"mine"})
    assert unshard.convert(EXAMPLE.source, out, no_tokenizer=True, **QUICK).reused
    with pytest.raises(unshard.Refusal, match=r"written over: tokenizer\.json"):
        unshard.convert(EXAMPLE.source, out, overwrite=True, **QUICK)


def test_a_file_that_arrives_at_the_last_moment_is_kept(out, other, monkeypatch):
    publish = Folder.publish
    monkeypatch.setattr(Folder, "publish", lambda *given: (add(out, FOREIGN), publish(*given)))
    unshard.convert(OTHER.source, out, overwrite=True, **QUICK)
    assert tree_of(out) == other | FOREIGN and os.listdir(out.parent) == ["out"]  # noqa: PTH208


@pytest.mark.parametrize("name", ["../thesis.tex", ".git/HEAD", "/etc/hostname"])
def test_a_record_cannot_claim_other_files(name, out):
    edit_json(out / "conversion" / "record.json", reports=[name])
    with pytest.raises(unshard.Refusal, match="would not write"):
        unshard.convert(OTHER.source, out, overwrite=True, **QUICK)


def test_an_edited_card_outlasts_a_renewal_but_not_overwrite(tmp_path):
    out = tmp_path / "out"
    unshard.convert(shutil.copy(EXAMPLE.source, tmp_path / "m--step=1.nemo"), out, **QUICK)
    (out / "README.md").write_text("Our model")
    renamed = (tmp_path / "m--step=1.nemo").rename(tmp_path / "m--step=2.nemo")
    assert unshard.convert(renamed, out, **QUICK).record.step == 2
    assert (out / "README.md").read_text() == "Our model"
    unshard.convert(OTHER.source, out, overwrite=True, **QUICK)
    assert "LlamaForCausalLM" in (out / "README.md").read_text()


def test_a_failed_gate_replaces_only_its_own_report(tmp_path):
    (tmp_path / "out.report.html").write_text("mine")
    for _ in range(2):
        with pytest.raises(unshard.ParityFailure, match=r"out\.report-2\.html"):
            unshard.convert(EXAMPLE.source, tmp_path / "out", tolerance=1e-12)
    assert (tmp_path / "out.report.html").read_text() == "mine"


@pytest.mark.parametrize("files_sent", [1, 2, 9, 12])
def test_a_cut_off_upload_is_marked_and_finished(files_sent, other, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    memory, out = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/out"
    unshard.convert(EXAMPLE.source, out, max_shard_size="100KB", **QUICK)
    memory.pipe({f"{out}/{name}": data for name, data in FOREIGN.items()})
    upload, allowed = Remote.upload, iter(range(files_sent))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(Remote, "upload", lambda *given: (next(allowed), upload(*given)))
        unshard.convert(OTHER.source, out, overwrite=True, **QUICK)
    assert not memory.exists(f"{out}/config.json")

    unshard.convert(OTHER.source, out, **QUICK)
    memory.get(out, "back", recursive=True)
    assert tree_of("back") == other | FOREIGN


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_changed_file_in_a_bucket_is_noticed(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    memory, out = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/out"
    unshard.convert(EXAMPLE.source, out, **QUICK)
    memory.pipe(f"{out}/{name}", memory.cat(f"{out}/{name}")[:-1] + b"!")
    with pytest.raises(unshard.Refusal, match="files have changed"):
        unshard.convert(EXAMPLE.source, out, **QUICK)
