"""A user's own folder, from `unshard init` through `dvc repro` to a clone and `dvc pull`."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import pytest

from tests.support import services
from tests.support.cases import case
from tests.support.commands import run
from tests.support.sources import EXAMPLE, edit_text, files_of

pytestmark = pytest.mark.services
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
T5 = "t5 v1.1 $(touch pwned)"


def stages_run(folder):
    lines = run("dvc", "repro", cwd=folder).stdout.splitlines()
    return {
        line.split("'")[1]
        for line in lines
        if line.startswith("Running stage") and "register@" not in line
    }


def test_the_whole_sequence(tmp_path):
    project = tmp_path / "project"
    shutil.copytree(case("t5x-mt5-no-gin").folder, project / "it's $(touch pwned)")
    shutil.copy(EXAMPLE.source, project / "numbers.nemo")
    run("git", "init", cwd=project)
    run("unshard", "init", "numbers.nemo", cwd=project)
    entry = {
        "source": "it's $(touch pwned)/run1",
        "tokenizer": "it's $(touch pwned)/vocab/sentencepiece.model",
        "set": {"mlp_activations": ["gelu", "linear"]},
    }
    edit_text(project / "params.yaml", "\nmodels:\n", f"\nmodels:\n  {T5}: {json.dumps(entry)}\n")
    run("unshard", "init", cwd=project)
    run("git", "add", ".", cwd=project)
    run(*GIT, "commit", "-m", "Start", cwd=project)

    assert stages_run(project) == {
        f"{stage}@{name}" for stage in ("build", "parity") for name in ("numbers", T5)
    }
    assert not list(project.rglob("pwned"))
    (version,) = services.versions(project, "numbers")
    assert version.tags["dvc_hash"] in (project / "numbers.nemo.dvc").read_text()
    assert version.tags["git_commit"] == run("git", "rev-parse", "HEAD", cwd=project).stdout.strip()
    assert "matching_digits" in run("dvc", "metrics", "show", cwd=project).stdout
    assert "layer 2 MLP" in run("dvc", "plots", "show", "--json", cwd=project).stdout
    weights = project / "models" / "numbers" / "model.safetensors"
    copies = [
        p for p in project.rglob("*") if p.is_file() and p.stat().st_size == weights.stat().st_size
    ]
    assert len(copies) >= 4 and len({path.stat().st_ino for path in copies}) == 1
    inode = weights.stat().st_ino

    assert stages_run(project) == set()
    edit_text(project / "params.yaml", "1.0e-4", "5e-5")
    assert stages_run(project) == {"parity@numbers", f"parity@{T5}"}
    assert weights.stat().st_ino == inode
    assert [len(services.versions(project, name)) for name in ("numbers", T5)] == [1, 1]
    edit_text(project / "params.yaml", "numbers.nemo\n", "numbers.nemo\n    dtype: float32\n")
    assert stages_run(project) == {"build@numbers", "parity@numbers"}
    assert [len(services.versions(project, name)) for name in ("numbers", T5)] == [2, 1]

    run("dvc", "remote", "add", "--default", "store", tmp_path / "store", cwd=project)
    run("dvc", "push", cwd=project)
    run("git", "add", ".", cwd=project)
    run(*GIT, "commit", "-m", "Convert", cwd=project)
    run("git", "clone", project, clone := tmp_path / "clone")
    assert not (clone / "numbers.nemo").exists()
    run("dvc", "pull", cwd=clone)
    assert (clone / "numbers.nemo").read_bytes() == EXAMPLE.source.read_bytes()
    assert files_of(clone / "models" / "numbers") == files_of(project / "models" / "numbers")
    assert run("dvc", "repro", "register@numbers", cwd=clone).stdout.count("Running stage") == 1


def test_without_git_a_failed_gate_publishes_nothing(tmp_path):
    run("unshard", "init", EXAMPLE.source, "--name", "numbers", cwd=tmp_path)
    edit_text(tmp_path / "params.yaml", "1.0e-4", "1.0e-12")
    assert "Parity failed" in run("dvc", "repro", cwd=tmp_path, code=255).stderr
    assert not (tmp_path / "models" / "numbers").exists()
    run("unshard", "step", "register", "--model", "numbers", cwd=tmp_path, code=4)
    assert services.versions(tmp_path, "numbers") == []


def test_a_tokenizer_that_changed_behind_dvcs_back_is_noticed(tmp_path, cli, monkeypatch):
    fixture = case("t5x-umt5").copy_to(tmp_path)
    entry = {"source": str(fixture.source), "tokenizer": fixture.options["tokenizer"]}
    (tmp_path / "params.yaml").write_text(json.dumps({"models": {"m": entry}}))
    monkeypatch.chdir(tmp_path)
    cli("step", "build", "--model=m")
    cli("step", "parity", "--model=m")
    shutil.copy(case("t5x-mt5-no-gin").options["tokenizer"], entry["tokenizer"])
    assert "dvc repro --force" in cli("step", "register", "--model=m", code=3)


@pytest.mark.parametrize("name", ["dvc.yaml", "prefect.yaml"])
def test_the_projects_own_files_are_those_that_init_writes(name):
    assert (Path(__file__).parents[1] / name).read_text() == (
        files("unshard.cli") / "templates" / name
    ).read_text()
