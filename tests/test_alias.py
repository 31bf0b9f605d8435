"""Which version holds the alias, on a real MLflow store."""

import shutil
import time

import pytest

from tests.support import megatron_writer, services, sources
from tests.support.cases import case
from tests.support.commands import run

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


class Training:
    def __init__(self, project, folder):
        self.project, self.folder, self.name, self.saves = project, folder, folder.name, 0

    def save(self, name, folder="run"):
        """Each save has other weights."""
        self.saves += 1
        parts = sources.random_gpt(
            self.folder / f"parts{self.saves}",
            lambda state: state["model.output_layer.weight"].add_(self.saves),
        )
        (self.folder / folder).mkdir(exist_ok=True)
        name = f"gpt--step={name}" if isinstance(name, int) else name
        time.sleep(0.01)  # so that its time is a later one
        return megatron_writer.pack(parts, self.folder / folder / f"{name}.nemo")

    def register(self, source, **options):
        """Returns the number of the version that then holds the alias."""
        out = self.folder / "out"
        services.register(self.project, self.name, source, out, overwrite=True, **options)
        aliases = services.registry(self.project).get_registered_model(self.name).aliases
        return int(aliases.get("champion", 0))


@pytest.fixture
def training(project, tmp_path):
    return Training(project, tmp_path)


def test_steps_that_arrive_out_of_order(training):
    saves = [training.save(step) for step in (900, 1000, 2000)]
    assert [training.register(save) for save in (saves[1], saves[0])] == [1, 1]
    assert training.register(saves[2], no_parity=True) == 1
    assert training.register(saves[2]) == 4
    run_id = services.versions(training.project, training.name)[1].run_id
    history = services.registry(training.project).get_metric_history(run_id, "largest_error")
    assert [metric.step for metric in history] == [900]


def test_a_save_that_the_trainer_rotated_away_is_no_rollback(training):
    early, late = training.save(10), training.save(20)
    assert training.register(late) == 1
    training.save(30)
    late.unlink()
    assert training.register(early) == 1


def test_a_lower_step_of_another_run_is_no_rollback(training):
    assert training.register(training.save(30)) == 1
    assert training.register(training.save(20, folder="other").parent) == 1


def test_a_rollback_and_the_steps_after_it(training):
    saves = {step: training.save(step) for step in (10, 30, 40)}
    assert [training.register(save) for save in saves.values()] == [1, 2, 3]
    for step in (30, 40):
        saves[step].unlink()
    assert training.register(saves[10].parent) == 1
    marked = ["abandoned" in v.tags for v in services.versions(training.project, training.name)]
    assert marked == [False, True, True]
    assert training.register(training.save(20)) == 4

    late = training.save(50)
    assert training.register(late) == 5
    late.unlink()
    assert training.register(training.save(35), no_parity=True) == 4  # not the abandoned step 30


def test_a_step_that_the_tracker_disowns(training):
    folder = shutil.copytree(case("gpt-llama-mlm-current").source, training.folder / "run")
    shutil.copytree(folder / "iter_0000010", folder / "iter_0000020")
    (tracker := folder / "latest_checkpointed_iteration.txt").write_text("20")
    assert training.register(folder, dtype="float16") == 1
    tracker.write_text("10")
    assert training.register(folder) == 2


def test_the_final_archive_outranks_its_steps_until_training_goes_on(training):
    earlier, last = training.save(800), training.save(900)
    assert training.register(last) == 1
    assert training.register(training.save("gpt").parent) == 2
    assert training.register(earlier) == 2
    assert training.register(training.save(1000)) == 4


@pytest.mark.parametrize("step", [10, 20])
def test_a_version_without_a_tokenizer_does_not_take_it(step, training):
    assert training.register(training.save(10)) == 1
    assert training.register(training.save(step), no_tokenizer=True) == 1


def test_among_saves_without_a_step_it_follows_the_newest(training):
    assert [training.register(training.save(name)) for name in ("a", "b", "a")] == [1, 2, 3]


def test_models_that_merely_share_a_folder_are_no_run(training):
    saved = shutil.copytree(case("gpt-mistral-nemo2").source, training.folder / "run" / "step ten")
    assert training.register(saved) == 1
    assert training.register(training.save("other")) == 1


@pytest.mark.parametrize("has_own_weights", [True, False])
def test_tidying_a_finished_run_is_no_rollback(has_own_weights, training):
    early, last = training.save(100), training.save(300)
    final = (
        training.save("gpt") if has_own_weights else shutil.copy(last, last.with_name("gpt.nemo"))
    )
    holder = [training.register(save) for save in (early, last, final)][-1]
    last.unlink()
    assert training.register(early) == holder == 2 + has_own_weights


def test_a_newer_save_without_a_step_follows_another_runs_final_archive(training):
    training.save(300)
    assert training.register(training.save("gpt")) == 1
    assert training.register(training.save("model", folder="other")) == 2


def test_the_holders_run_may_have_been_deleted_for_good(training):
    assert training.register(training.save(10)) == 1
    (version,) = services.versions(training.project, training.name)
    services.registry(training.project).delete_run(version.run_id)
    database = f"sqlite:///{training.project}/mlflow.db"
    run("mlflow", "gc", "--backend-store-uri", database, env={"MLFLOW_TRACKING_URI": database})
    assert training.register(training.save(20)) == 2
