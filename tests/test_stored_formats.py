"""What users stored with a release still opens, and still counts as the same conversion."""

import shutil
from pathlib import Path

import pytest

import unshard
from tests.support import services, stored
from tests.support.commands import run
from tests.support.sources import EXAMPLE, edit_text
from unshard.pipeline.params import Params

VERSIONS = sorted((Path(__file__).parent / "stored").iterdir())


@pytest.mark.parametrize("sample", VERSIONS, ids=lambda path: path.name)
def test_an_output_folder_is_reused(sample, tmp_path):
    result = unshard.convert(EXAMPLE.source, shutil.copytree(sample / "out", tmp_path / "out"))
    assert result.reused and result.verdict.outcome == "passed"


@pytest.mark.parametrize("sample", VERSIONS, ids=lambda path: path.name)
def test_params_are_read_whole(sample):
    params = Params(sample)
    assert params.options(params.models["numbers"].options).tolerance == 1e-4
    assert (params.registry.alias, params.watch.interval) == ("champion", 300)


def test_a_folder_from_a_later_release_is_left_alone(tmp_path):
    out = shutil.copytree(VERSIONS[0] / "out", tmp_path / "out")
    edit_text(out / "conversion" / "record.json", '"format_version": 1', '"format_version": 99')
    with pytest.raises(unshard.Refusal, match="newer unshard"):
        unshard.convert(EXAMPLE.source, out)


@pytest.mark.services
def test_a_registry_loads_and_a_rerun_adds_nothing(tmp_path, prefect_home):
    stored.project("watched", tmp_path)
    folders = sorted(tmp_path.glob("models/*"))
    assert "models:/numbers/1" in run("unshard", "run", cwd=tmp_path, env=prefect_home).stdout
    assert sorted(tmp_path.glob("models/*")) == folders
    assert services.prediction(tmp_path, "models:/numbers@champion") == "thirteen"


@pytest.mark.services
def test_the_watcher_does_not_register_its_steps_again(tmp_path, prefect_home):
    stored.project("watched", tmp_path)
    services.look(tmp_path, prefect_home)
    assert len(services.versions(tmp_path, "qwen")) == 1


@pytest.mark.services
def test_a_dvc_project_reproduces(tmp_path):
    stored.project("staged", tmp_path)
    assert "models:/numbers/1" in run("dvc", "repro", cwd=tmp_path).stdout
    assert services.prediction(tmp_path, "models:/numbers@champion") == "thirteen"
