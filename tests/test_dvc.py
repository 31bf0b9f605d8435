"""A user's own folder, from `unshard init` through `dvc repro` to a clone and `dvc pull`."""

import json
import re
import shutil
from importlib.resources import files
from pathlib import Path

import pytest

import unshard
from tests.support import services
from tests.support.cases import case
from tests.support.commands import run
from tests.support.sources import EXAMPLE, edit_text, files_of

pytestmark = pytest.mark.services
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
T5 = "t5 v1.1 $(touch pwned)"


def stages_run(folder, *targets):
    """Of those that do the work. Two always run, and one needs a text."""
    lines = run("dvc", "repro", *targets, cwd=folder).stdout.splitlines()
    return {
        line.split("'")[1]
        for line in lines
        if line.startswith("Running stage") and not re.search("(identify|evaluate|register)@", line)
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
    assert stages_run(clone, "register@numbers") == set()
    assert not list((clone / ".unshard").rglob("*.safetensors"))
    edit_text(clone / "params.yaml", "5e-5", "6e-5")
    assert stages_run(clone, "register@numbers") == {"parity@numbers"}
    assert stages_run(clone, "register@numbers") == set()


def test_without_git_a_failed_gate_publishes_nothing(tmp_path):
    run("unshard", "init", EXAMPLE.source, "--name", "numbers", cwd=tmp_path)
    edit_text(tmp_path / "params.yaml", "1.0e-4", "1.0e-12")
    assert "Parity failed" in run("dvc", "repro", cwd=tmp_path, code=255).stderr
    assert not (tmp_path / "models" / "numbers").exists()
    run("unshard", "step", "register", "--model", "numbers", cwd=tmp_path, code=4)
    assert services.versions(tmp_path, "numbers") == []


def test_every_input_and_option_reaches_the_model(tmp_path):
    """With no `parity` section, and with a file of the user's in the output."""
    shutil.copytree(case("t5x-mt5-no-gin").folder, tmp_path / "t5")
    (tmp_path / "params.yaml").write_text(
        "models:\n  m:\n    source: t5/run1/checkpoint_1000\n    no_parity: true\n"
        "    tokenizer: t5/vocab\n    set: {mlp_activations: [gelu, linear]}\n"
    )
    run("unshard", "init", cwd=tmp_path)
    assert stages_run(tmp_path) == {"build@m", "parity@m"}
    (tmp_path / "models/m/notes.txt").write_text("mine")
    for change in [
        lambda: edit_text(tmp_path / "params.yaml", "linear]", "linear], reverse_extra_ids: false"),
        lambda: (tmp_path / "t5/vocab/chat_template.jinja").write_text("new"),
    ]:
        change()
        assert stages_run(tmp_path) == {"build@m", "parity@m"}
    assert (tmp_path / "models/m/chat_template.jinja").read_text() == "new"
    assert (tmp_path / "models/m/notes.txt").read_text() == "mine"


@pytest.fixture
def built_by_its_stage(tmp_path, cli, monkeypatch):
    params = {"models": {"m": {"source": str(EXAMPLE.source)}}, "evaluate": {"text": "text.txt"}}
    (tmp_path / "params.yaml").write_text(json.dumps(params))
    (tmp_path / "text.txt").write_text("one two three\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DVC_EXP_NAME", "needs-no-registry")
    cli("step", "build", "--model=m")


@pytest.mark.parametrize("stage", ["parity", "evaluate", "register"])
@pytest.mark.parametrize("left", [[], ["model.safetensors"], ["model-00001-of-00002.safetensors"]])
@pytest.mark.usefixtures("built_by_its_stage")
def test_a_build_that_dvc_restored_without_its_weights(stage, left, tmp_path, cli):
    built = files_of(work := tmp_path / ".unshard/work/m")
    weights = (work / "model.safetensors").read_bytes()
    (work / "model.safetensors").unlink()
    for name in left:
        (work / name).write_bytes(weights[:-64] + bytes(64))
    cli("step", stage, "--model=m")
    if stage == "register":
        assert (tmp_path / "models/m/model.safetensors").read_bytes() == weights
    else:
        assert files_of(work) == built


@pytest.fixture
def published(built_by_its_stage, tmp_path, cli):
    """The weights in models/m, after every stage has run."""
    for stage in ("parity", "evaluate", "register"):
        cli("step", stage, "--model=m")
    return tmp_path / "models/m/model.safetensors"


@pytest.mark.parametrize("stage", ["parity", "evaluate"])
def test_a_later_stage_reads_the_published_weights(stage, published, cli):
    report = files_of(Path("reports/m"))
    assert "Writing" not in cli("step", stage, "--model=m")
    assert list(Path.cwd().rglob("*.safetensors")) == [published]
    assert files_of(Path("reports/m")) == report


def test_a_stronger_proof_takes_the_published_weights(built_by_its_stage, cli, monkeypatch):
    edit_text(Path("params.yaml"), '"source"', '"no_parity": true, "source"')
    cli("step", "register", "--model=m")
    edit_text(Path("params.yaml"), '"no_parity": true, ', "")
    monkeypatch.delattr("unshard.weights.writer.write_shards")
    cli("step", "parity", "--model=m")
    assert "passed" in cli("step", "register", "--model=m")
    assert unshard.verify(EXAMPLE.source, "models/m").passed


@pytest.mark.parametrize("name", ["model.safetensors", "chat_template.jinja"])
def test_a_published_folder_that_has_changed_is_not_what_gets_proven(name, published, cli):
    weights = published.read_bytes()
    published.with_name(name).write_bytes(weights[:-64] + bytes(64))
    assert "passed" in cli("step", "parity", "--model=m")
    assert Path(".unshard/work/m/model.safetensors").read_bytes() == weights


def test_the_first_stage_refuses_an_alias_that_mlflow_would(tmp_path, cli, monkeypatch):
    params = {"models": {"m": {"source": str(EXAMPLE.source)}}, "registry": {"alias": "latest"}}
    (tmp_path / "params.yaml").write_text(json.dumps(params))
    monkeypatch.chdir(tmp_path)
    assert "'latest' as an alias" in cli("step", "identify", "--model=m", code=2)


def test_the_last_stage_never_publishes_a_stale_build(tmp_path, cli, monkeypatch):
    """Under the dvc.yaml of 0.1.0, it alone runs when the gin beside a step changes."""
    run_folder = case("t5x-scalable-relu-steps").copy_to(tmp_path).source
    entry = {"source": str(run_folder / "checkpoint_1000")}
    (tmp_path / "params.yaml").write_text(json.dumps({"models": {"m": entry}}))
    monkeypatch.chdir(tmp_path)
    cli("step", "build", "--model=m")
    cli("step", "parity", "--model=m")
    assert "Proving" not in cli("step", "register", "--model=m")
    edit_text(run_folder / "config.gin", "('relu',)", "('gelu',)")
    assert "converted again" in cli("step", "register", "--model=m")
    assert unshard.verify(entry["source"], "models/m").passed


@pytest.mark.parametrize("source", ["run", "run/iter_0000010"])
@pytest.mark.parametrize("cache", ["copy", "hardlink,copy"])
def test_init_leaves_the_trainers_files_as_they_are(source, cache, tmp_path, cli, monkeypatch):
    shutil.copytree(case("gpt-llama-mlm-current").source, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    run("git", "init")
    if cache != "copy":
        run("dvc", "init")
        run("dvc", "config", "cache.type", cache)
    before = {path: path.stat().st_ctime_ns for path in tmp_path.glob("run/*/**/*")}
    cli("init", source)
    assert {path: path.stat().st_ctime_ns for path in before} == before
    assert Path(f"{source}.dvc").exists() == (source != "run" and cache == "copy")
    assert "distcp" not in run("git", "status", "--porcelain", "--untracked-files").stdout


@pytest.mark.parametrize("name", ["dvc.yaml", "prefect.yaml"])
def test_the_projects_own_files_are_those_that_init_writes(name):
    assert (Path(__file__).parents[1] / name).read_text() == (
        files("unshard.cli") / "templates" / name
    ).read_text()


@pytest.mark.long
def test_a_new_text_is_evaluated_and_an_experiment_registers_nothing(tmp_path):
    shutil.copy(EXAMPLE.source, tmp_path / "numbers.nemo")
    (tmp_path / "valid.txt").write_text("13 = thirteen\n")
    run("git", "init", cwd=tmp_path)
    run("git", "config", "user.name", "test", cwd=tmp_path)
    run("git", "config", "user.email", "test@example.invalid", cwd=tmp_path)
    run("unshard", "init", "numbers.nemo", cwd=tmp_path)
    edit_text(tmp_path / "params.yaml", "  text: #", "  text: valid.txt #")
    assert run("dvc", "repro", cwd=tmp_path).stderr.count("Evaluating\n") == 1
    run("git", "add", ".", cwd=tmp_path)
    run("git", "commit", "-m", "Start", cwd=tmp_path)

    (tmp_path / "valid.txt").write_text("13 = fourteen\n")
    assert stages_run(tmp_path) == set()
    loss = json.loads((tmp_path / "reports/numbers/loss.json").read_text())["loss"]
    # As a command, so with as many threads as the stage had.
    direct = run("unshard", "evaluate", "models/numbers", "--json", cwd=tmp_path)
    assert loss == json.loads(direct.stdout)["loss"]
    (version,) = services.versions(tmp_path, "numbers")
    assert version.description.startswith(f"Loss {loss:.4f}, parity passed.")
    table = run("dvc", "metrics", "diff", "--all", cwd=tmp_path).stdout.splitlines()
    shown = {row.split()[1]: float(row.split()[3]) for row in table[1:] if row.strip()}
    assert shown.keys() >= {"loss", "largest_error_ppm"} and all(shown.values())

    edit_text(tmp_path / "params.yaml", "numbers.nemo\n", "numbers.nemo\n    dtype: float32\n")
    said = run("dvc", "exp", "run", cwd=tmp_path).stdout
    assert "registers nothing" in said and "models:/" not in said
    assert services.aliases(tmp_path, "numbers") == {"champion": 1, "newest": 1}
