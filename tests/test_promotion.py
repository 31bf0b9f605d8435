"""Which step to ship, on a real run whose last step is its worst, and a real MLflow store."""

import json
import shutil

import mlflow
import pytest

from tests.support import adapters, services, stored
from tests.support.cases import case
from tests.support.commands import run
from tests.support.sources import RUN
from unshard import Refusal, UsageError
from unshard.pipeline.out import OwnFolder
from unshard.pipeline.params import Params
from unshard.registry import open_store
from unshard.sources.standing import Run
from unshard.watching import status

pytestmark = pytest.mark.services
STEPS = (200, 400, 600, 640)
VALID = {"text": str(RUN / "valid.jsonl")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


class Project:
    """One model in a registry that the tests share."""

    def __init__(self, folder, name):
        self.folder, self.name = folder, name
        self.set(evaluate=VALID)

    @property
    def client(self):
        return services.registry(self.folder)

    def set(self, **sections):
        (self.folder / "params.yaml").write_text(json.dumps(sections))

    def register(self, *steps, **options):
        out = OwnFolder(self.folder / "models", self.name)
        saves = (RUN / "checkpoints" / f"iter_{step:07}" for step in steps)
        return [services.register(self.folder, self.name, s, out, **options) for s in saves][-1]

    def versions(self):
        return services.versions(self.folder, self.name)

    def steps(self):
        return [int(version.tags["training_step"]) for version in self.versions()]

    def aliases(self):
        """The step that each is on."""
        steps = dict(zip((int(v.version) for v in self.versions()), self.steps(), strict=True))
        return {alias: steps[n] for alias, n in services.aliases(self.folder, self.name).items()}

    def folders(self):
        return sorted(self.folder.glob(f"models/{self.name}-step*"))


@pytest.fixture
def project(folder, tmp_path):
    return Project(folder, tmp_path.name)


def test_champion_has_the_lowest_loss_and_newest_the_last_step(project):
    last = project.register(640, 200, 600, 400)
    assert project.aliases() == {"champion": 600, "newest": 640}
    assert last.notes == [
        "champion is version 3 (step 600, loss 0.8956), which has the lowest loss."
    ]
    assert project.versions()[2].description.startswith("Step 600, loss 0.8956, parity passed.")
    experiment = project.client.get_experiment_by_name("unshard").experiment_id
    (curve,) = project.client.search_runs(
        [experiment], f"run_name = '{project.name}, loss on valid.jsonl'"
    )
    drawn = {m.step: m.value for m in project.client.get_metric_history(curve.info.run_id, "loss")}
    wanted = json.loads((RUN / "losses.json").read_text())
    assert drawn == {step: pytest.approx(wanted[str(step)], abs=2e-4) for step in STEPS}


def test_an_unproven_version_gets_neither_alias(project):
    project.register(200)
    project.register(600, no_parity=True)
    assert project.aliases() == {"champion": 200, "newest": 200}


def test_champion_follows_the_current_text(project, tmp_path):
    project.set()
    project.register(600, 640)
    assert project.aliases() == {"champion": 640, "newest": 640}
    project.client.update_model_version(project.name, 1, "Approved by the team.")
    shutil.rmtree(project.folders()[0])  # the registry's copy is enough

    project.set(evaluate=VALID)
    assert project.register(640).reused
    assert project.aliases() == {"champion": 600, "newest": 640}
    assert project.versions()[0].description == (
        "Step 600, loss 0.8956, parity passed.\n\nApproved by the team."
    )

    (tmp_path / "other.txt").write_text("seven seven seven seven\n")
    project.set(evaluate={"text": str(tmp_path / "other.txt")})
    project.register(640)
    losses = {
        s.step: s.loss
        for s in status.of_all_models(Params(project.folder))
        if s.model == project.name
    }
    assert losses[640] < losses[600] and project.aliases()["champion"] == 640

    project.set(evaluate=VALID)
    project.register(640)
    assert project.aliases()["champion"] == 600
    metrics = project.client.get_run(project.versions()[0].run_id).data.metrics
    assert metrics["loss"] == pytest.approx(0.8956, abs=1e-4)

    project.set()
    project.register(600)
    assert project.aliases() == {"champion": 640, "newest": 640} and project.steps() == [600, 640]


def test_a_version_whose_files_have_changed_gets_no_loss(project):
    project.set()
    project.register(600)
    location = project.client.get_model_version_download_uri(project.name, 1)
    with open(f"{location.removeprefix('file://')}/model/model.safetensors", "r+b") as file:  # noqa: PTH123
        file.seek(-4, 2)
        file.write(b"\0\0\0\0")
    project.set(evaluate=VALID)
    project.register(200)
    assert project.aliases() == {"champion": 200, "newest": 200}
    assert project.versions()[0].description.startswith("Step 600, damaged.")


@pytest.mark.parametrize("alias", ["champion", "newest"])
@pytest.mark.parametrize("evaluate", [VALID, None])
def test_an_alias_moved_by_hand_stays_until_it_is_deleted(alias, evaluate, project):
    project.set(evaluate=evaluate)
    project.register(200, 400)
    project.client.set_registered_model_alias(project.name, alias, 1)
    assert f"{alias} is pinned" in " ".join(project.register(600).notes)
    assert project.aliases() == {"champion": 600, "newest": 600} | {alias: 200}
    project.client.set_registered_model_alias(project.name, alias, 2)  # where unshard last put it
    project.register(600)
    assert project.aliases()[alias] == 400
    project.client.delete_registered_model_alias(project.name, alias)
    assert "pinned" not in " ".join(project.register(200).notes)
    assert project.aliases() == {"champion": 600, "newest": 600}


def test_a_crash_after_moving_an_alias_does_not_pin_it(project, monkeypatch):
    project.register(200)
    move = mlflow.MlflowClient.set_registered_model_alias

    def move_and_crash(*arguments):
        move(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mlflow.MlflowClient, "set_registered_model_alias", move_and_crash)
        project.register(400)
    project.register(600)
    assert project.aliases() == {"champion": 600, "newest": 600}


@pytest.mark.parametrize("is_moved", [False, True])
def test_an_alias_from_0_1_0_is_pinned_only_if_it_was_moved(is_moved, tmp_path):
    stored.project("watched", tmp_path)
    project = Project(tmp_path, "qwen")
    project.set()
    if is_moved:
        project.client.copy_model_version("models:/numbers/1", "qwen")
        project.client.set_registered_model_alias("qwen", "champion", 2)
    number = project.register(200).version.number
    assert services.aliases(tmp_path, "qwen") == {
        "champion": 2 if is_moved else number,
        "newest": number,
    }


def test_the_alias_goes_back_with_an_undone_edit(project):
    project.set()
    for dtype, number in [(None, 1), ("float32", 2), (None, 1)]:
        project.register(200, dtype=dtype)
        assert set(services.aliases(project.folder, project.name).values()) == {number}


def test_keep_removes_old_versions_and_their_folders_but_none_with_an_alias(project):
    project.register(200, 400)
    project.client.set_registered_model_alias(project.name, "staging", 1)
    (project.folders()[1] / "notes.txt").write_text("mine")
    in_registry = len(list(project.folder.glob("mlruns/**/model.safetensors")))
    project.set(evaluate=VALID, registry={"keep": 1})
    assert "registry.keep removed version 2." in project.register(600).notes
    project.register(640)
    assert project.steps() == [200, 600, 640]
    assert [path.name for path in project.folders()[1].iterdir()] == ["notes.txt"]
    assert len(list(project.folder.glob("mlruns/**/model.safetensors"))) == in_registry + 1

    project.client.delete_registered_model_alias(project.name, "staging")
    project.register(640)
    assert project.steps() == [600, 640] and len(project.folders()) == 3
    answer = services.prediction(project.folder, f"models:/{project.name}@champion", "2027 =")
    assert answer == "two thousand twenty seven"


def test_keep_leaves_what_others_made_or_use(project, tmp_path):
    project.set(registry={"keep": 1})
    project.register(200)
    project.client.copy_model_version(f"models:/{project.name}/1", f"{project.name}-prod")
    project.client.create_model_version(project.name, str(tmp_path), tags={"training_step": "1"})
    save = RUN / "checkpoints" / "iter_0000400"
    services.register(project.folder, project.name, save, tmp_path / "my out")
    project.register(600)
    assert project.steps() == [200, 1, 600] and (tmp_path / "my out" / "config.json").exists()
    assert services.prediction(project.folder, f"models:/{project.name}-prod/1")


def test_keep_leaves_files_that_another_model_points_to(project):
    project.set(registry={"keep": 1})
    project.register(200)
    project.client.create_registered_model(other := f"{project.name}-other")
    project.client.create_model_version(other, f"models:/{project.name}/1")
    project.register(400)
    assert project.steps() == [200, 400] and services.prediction(
        project.folder, f"models:/{other}/1"
    )


def test_a_text_that_is_lost_or_unsuited_costs_no_best_step(project, tmp_path):
    project.set(evaluate=VALID, registry={"keep": 1})
    project.register(600, 640)
    (tmp_path / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "hi"}]}')
    project.set(evaluate={"text": str(tmp_path / "chat.jsonl")}, registry={"keep": 1})
    params = Params(project.folder)
    result = open_store(params).promote(project.name, Run("", {}), params.text(project.name), "cpu")
    assert result.is_stuck and "line 1 has `messages`" in result.unscored[0]
    assert project.aliases() == {"champion": 600, "newest": 640}

    project.set(evaluate={"txt": VALID["text"]})
    with pytest.raises(UsageError, match="txt"):
        project.register(640)
    project.set(registry={"keep": 1})
    project.register(640)
    assert project.steps() == [600, 640]


def test_adapters_are_evaluated_over_their_base_which_stays_while_it_is_used(project, tmp_path):
    trained = adapters.of_nemo_1(tmp_path)

    def register(base):
        out = OwnFolder(project.folder / "models", project.name)
        return services.register(
            project.folder, project.name, trained.adapter, out, base=base, adapter=True
        )

    project.set()
    register(trained.base)
    project.set(evaluate=VALID, registry={"keep": 1})
    register(trained.merged)
    assert all("loss " in v.description.splitlines()[0].lower() for v in project.versions())
    bases = services.versions(project.folder, f"{project.name}-adapter-base")
    assert {f"models:/{v.name}/{v.version}" for v in bases} >= {
        version.tags["base"] for version in project.versions()
    }


def test_a_model_that_predicts_nothing_is_registered_without_a_loss(project, tmp_path):
    source = case("nemo-t5-geglu-tied").source
    with pytest.raises(Refusal, match="has no `input` and `target`"):
        services.register(project.folder, project.name, source, tmp_path / "out")
    result = services.register(
        project.folder, project.name, source, tmp_path / "out", encoder_only=True
    )
    assert result.notes == ["It was not evaluated: an encoder predicts no tokens."]
    assert result.version.aliases == ["champion", "newest"]


def test_a_model_may_have_a_text_of_its_own(tmp_path):
    models = {"a": {"source": "a"}, "b": {"source": "b", "evaluate": {"text": "pairs.jsonl"}}}
    watch = {"runs": {"b": {"source": "run"}}}
    sections = {
        "models": models,
        "watch": watch,
        "evaluate": {"text": "lines.txt", "max_tokens": 9},
    }
    (tmp_path / "params.yaml").write_text(json.dumps(sections))
    assert [vars(Params(tmp_path).evaluate(name)) for name in "ab"] == [
        {"text": str(tmp_path / file), "max_tokens": 9} for file in ("lines.txt", "pairs.jsonl")
    ]


@pytest.mark.parametrize("theirs", [True, {"split": 0.2}])
def test_a_training_projects_own_evaluate_section_is_left_alone(theirs, tmp_path):
    (tmp_path / "params.yaml").write_text(json.dumps({"evaluate": theirs}))
    assert Params(tmp_path).text("any") is None


def test_a_deleted_experiment_gets_a_remedy_that_works(project):
    project.set(registry={"experiment": project.name})
    project.register(200)
    project.client.delete_experiment(
        project.client.get_experiment_by_name(project.name).experiment_id
    )
    with pytest.raises(UsageError, match="was deleted") as refusal:
        open_store(Params(project.folder)).require_usable()
    _, command, uri = str(refusal.value).split("`")
    run(*command.split(), env={"MLFLOW_TRACKING_URI": uri.partition("=")[2]})
    assert project.register(400).version.number == 2
