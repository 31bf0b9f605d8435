"""What users stored with a release still opens, and still counts as the same conversion."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import unshard
from tests.support import random_models, services, sources, stored
from tests.support.cases import TOLERANCE
from tests.support.commands import run
from tests.support.sources import EXAMPLE, edit_text, files_of, tree_of
from unshard.pipeline.out import OwnFolder
from unshard.pipeline.params import Params
from unshard.registry import open_store
from unshard.watching.earlier_release import registered_as
from unshard.watching.memory import Memory

VERSIONS = sorted((Path(__file__).parent / "stored").iterdir())


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(stored.FORMAT_1 / "out", tmp_path / "out")


@pytest.mark.parametrize("no_parity", [False, True])
def test_a_rerun_brings_a_folder_up_to_date(no_parity, out, tmp_path):
    fresh = unshard.convert(EXAMPLE.source, tmp_path / "fresh")
    (out / "notes.txt").write_text("mine")
    result = unshard.convert(EXAMPLE.source, out, no_parity=no_parity)
    assert (result.record, result.verdict.outcome) == (fresh.record, "passed")
    assert files_of(out) == files_of(fresh.out) | {"notes.txt": b"mine"}
    assert unshard.convert(EXAMPLE.source, out).reused


def test_a_folder_loads_and_is_proven_as_it_is(out):
    assert EXAMPLE.logit_error(out) <= TOLERANCE and unshard.verify(EXAMPLE.source, out).passed


def test_a_sentencepiece_file_that_the_user_copied_in_stays(out, converted):
    file = shutil.copy(f"{converted(EXAMPLE.folder.name).out}/tokenizer.model", out)
    before = Path(file).stat()
    unshard.convert(EXAMPLE.source, out)
    assert Path(file).stat().st_ctime_ns == before.st_ctime_ns


def test_another_tokenizer_is_not_taken_for_it(out, tmp_path):
    (tmp_path / "other.model").write_bytes(random_models.sentencepiece_model(380))
    with pytest.raises(unshard.Refusal, match="holds another model"):
        unshard.convert(EXAMPLE.source, out, tokenizer=tmp_path / "other.model")


@pytest.mark.parametrize("changed", ["a weight", "a setting"])
def test_another_model_of_the_same_shape_is_not_taken_for_it(changed, out, tmp_path):
    source, before = sources.unpacked(EXAMPLE.folder.name, tmp_path / "source"), tree_of(out)
    if changed == "a setting":
        sources.edit_yaml(source / "model_config.yaml", {"rotary_base": 77})
    else:
        tensors = sources.planned(source).checkpoint.inventory.stored
        zeros = {t.name: torch.zeros(t.shape, dtype=torch.bfloat16) for t in tensors}
        shutil.rmtree(source / "model_weights")
        torch.save(zeros, source / "model_weights.ckpt")
    with pytest.raises(unshard.Refusal, match="holds another model"):
        unshard.convert(source, out)
    assert tree_of(out) == before


@pytest.mark.parametrize("sample", VERSIONS, ids=lambda path: path.name)
def test_params_are_read_whole(sample):
    params = Params(sample)
    assert params.options(params.models["numbers"].options).tolerance == 1e-4
    assert (params.registry.alias, params.watch.interval) == ("champion", 300)


def test_a_folder_from_a_later_release_is_left_alone(out):
    edit_text(out / "conversion" / "record.json", '"format_version": 1', '"format_version": 99')
    with pytest.raises(unshard.Refusal, match="newer unshard"):
        unshard.convert(EXAMPLE.source, out)


@pytest.mark.services
@pytest.mark.parametrize("moved", [False, True])
def test_a_registry_loads_and_a_rerun_adds_nothing(moved, tmp_path):
    stored.project("watched", tmp_path, moved)
    (folder,) = tmp_path.glob("models/numbers-*")
    own_folder = OwnFolder(tmp_path / "models", "numbers")
    result = services.register(tmp_path, "numbers", tmp_path / "model.nemo", own_folder)
    assert (result.out, result.version.uri) == (str(folder), "models:/numbers/1")
    assert (folder / "tokenizer.model").exists()
    assert services.register(tmp_path, "numbers", tmp_path / "model.nemo", own_folder).reused
    assert services.prediction(tmp_path, "models:/numbers@champion") == "thirteen"


@pytest.mark.services
def test_the_watcher_does_not_register_its_steps_again(tmp_path, prefect_server):
    stored.project("watched", tmp_path)
    assert services.look(tmp_path, prefect_server) == ["qwen: newest went to version 1 (step 10)."]
    (tmp_path / "run/iter_0000010/tokenizer/chat_template.jinja").write_text("new")
    assert services.look(tmp_path, prefect_server) == [
        "qwen, iter_0000010: registered as models:/qwen/2, champion, newest."
    ]


@pytest.mark.services
@pytest.mark.parametrize("changed", ["nothing", "the weights", "the template"])
def test_a_remembered_step_counts_only_while_it_gives_the_same_model(changed, tmp_path):
    params = Params(stored.project("watched", tmp_path))
    step = replace(params.watched["qwen"], source=str(tmp_path / "run" / "iter_0000010"))
    if changed == "the template":
        Path(step.source, "tokenizer/chat_template.jinja").write_text("new")
    planned = sources.planned(step.source)
    if changed == "the weights":
        outputs = planned.target.plan.shards[0].outputs
        one, other = [i for i, (_, o) in enumerate(outputs) if "q_proj" in o.rule.target][:2]
        for at, source in [(one, outputs[other][1]), (other, outputs[one][1])]:
            outputs[at] = outputs[at][0], replace(outputs[at][1], tensor=source.tensor)
    memory = Memory(tmp_path / ".unshard" / "watched.json")
    found = registered_as(step, planned, memory, open_store(params), tmp_path)
    assert (found is not None) == (changed == "nothing")


@pytest.mark.services
def test_a_dvc_project_reproduces_and_can_be_upgraded(tmp_path):
    stored.project("staged", tmp_path)
    assert "models:/numbers/1" in run("dvc", "repro", cwd=tmp_path).stdout
    assert services.prediction(tmp_path, "models:/numbers@champion") == "thirteen"
    edit_text(tmp_path / "params.yaml", "model.nemo\n", "model.nemo\n    dtype: float32\n")
    assert "models:/numbers/2" in run("dvc", "repro", cwd=tmp_path).stdout

    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
    run("sh", "-ec", re.search(r"```sh\n(.*?)```", changelog, re.DOTALL)[1], cwd=tmp_path)
    assert "identify@numbers" in (tmp_path / "dvc.lock").read_text()
    assert len(services.versions(tmp_path, "numbers")) == 2
    assert (tmp_path / "model.nemo").stat().st_nlink == 1
