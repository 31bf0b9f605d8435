"""What users stored with a release still opens, and still counts as the same conversion."""

import shutil
from pathlib import Path

import pytest

import unshard
from tests.support.sources import EXAMPLE, edit_text
from unshard.pipeline.params import Params

VERSIONS = sorted((Path(__file__).parent / "stored").iterdir())


@pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)
def test_an_output_folder_is_reused(stored, tmp_path):
    result = unshard.convert(EXAMPLE.source, shutil.copytree(stored / "out", tmp_path / "out"))
    assert result.reused and result.verdict.outcome == "passed"


@pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)
def test_params_are_read_whole(stored):
    params = Params(stored)
    assert params.options(params.models["numbers"].options).tolerance == 1e-4
    assert (params.registry.alias, params.watch.interval) == ("champion", 300)


def test_a_folder_from_a_later_release_is_left_alone(tmp_path):
    out = shutil.copytree(VERSIONS[0] / "out", tmp_path / "out")
    edit_text(out / "conversion" / "record.json", '"format_version": 1', '"format_version": 99')
    with pytest.raises(unshard.Refusal, match="newer unshard"):
        unshard.convert(EXAMPLE.source, out)
