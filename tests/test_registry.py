"""The registry, on a real MLflow store."""

import os
from pathlib import Path
from unittest.mock import Mock

import mlflow
import pytest
import transformers

from tests.support import services
from tests.support.cases import case, load_model
from tests.support.commands import background, eventually
from tests.support.sources import EXAMPLE
from unshard.flows.children import answers, free_port

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry") / "my models 100%"
    folder.mkdir()
    return folder


@pytest.fixture
def register(project, tmp_path):
    def register(name, source, out=None, **options):
        return services.register(project, name, source, out or tmp_path / "out", **options)

    mlflow.set_tracking_uri(f"sqlite:///{project}/mlflow.db".replace("%", "%25"))
    os.environ.pop("MLFLOW_TRACKING_URI")
    yield register
    mlflow.set_tracking_uri(None)


def test_a_causal_model_answers_each_text(register):
    name = "it's \"v1.1\" 100% ' OR name != '"
    result = register(name, EXAMPLE.source, expect=EXAMPLE.expected)
    version = result.version
    greedy = EXAMPLE.facts["greedy"]
    model = mlflow.pyfunc.load_model(version.uri)
    assert model.predict([row["prompt"] for row in greedy]) == [row["text"] for row in greedy]
    assert model.predict(["2027 ="], params={"max_new_tokens": 1}) == ["two"]
    pipeline = mlflow.transformers.load_model(version.uri)
    assert pipeline("13 =", do_sample=False, max_new_tokens=5)[0]["generated_text"].endswith(
        "thirteen"
    )

    page = mlflow.MlflowClient().get_model_version(name, version.number)
    assert (
        page.tags.items()
        >= {
            "verdict": "passed",
            "proof": "recorded",
            "dtype": "bfloat16",
            "fingerprint": result.record.fingerprint,
        }.items()
    )
    assert "MistralForCausalLM" in page.description and page.run_id in page.description
    assert mlflow.get_run(page.run_id).data.metrics["largest_error"] == result.verdict.largest_error
    assert "Parity passed" in mlflow.artifacts.load_text(
        f"runs:/{page.run_id}/conversion/report.html"
    )
    assert not register(name, EXAMPLE.source).version.is_new


def test_editing_the_folder_leaves_the_version_as_it_was(register, tmp_path):
    out = tmp_path / "out"
    version = register("edited", EXAMPLE.source).version
    stored = Path(mlflow.artifacts.download_artifacts(version.uri), "model")
    for name in ("config.json", "tokenizer.json", "README.md", "model.safetensors"):
        before = (out / name).read_bytes()
        (out / name).write_text("{}")
        assert (stored / name).read_bytes() == before


def test_a_sequence_to_sequence_model_writes_what_transformers_writes(register):
    result = register("umt5", case("t5x-umt5").source, **case("t5x-umt5").options)
    out = result.out
    texts = ["the quick fox", "hello"]
    answers = mlflow.pyfunc.load_model(result.version.uri).predict(texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    for text, answer in zip(texts, answers, strict=True):
        ids = load_model(out).generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=256)
        assert answer == tokenizer.decode(ids[0], skip_special_tokens=True)


def test_an_encoder_gives_a_vector_for_each_text(register, tmp_path):
    result = register("encoder", case("t5x-t5-1-0-tied").source, encoder_only=True)
    vectors = mlflow.pyfunc.load_model(result.version.uri).predict(["a", "the fox", "a"])
    assert len(vectors) == 3 and vectors[0] == vectors[2] != vectors[1]
    assert len(vectors[0]) == load_model(result.out).config.d_model


def test_the_alias_follows_the_highest_proven_step(register, tmp_path):
    run_folder = services.t5x_run(tmp_path / "run")

    def step(number, weights, **options):
        source = run_folder / f"checkpoint_{number}"
        if not source.exists():
            services.save_step(run_folder, source.name, weights)
        version = register("steps", source, overwrite=True, **options).version
        return version.number, mlflow.MlflowClient().get_model_version_by_alias(
            "steps", "champion"
        ).tags["training_step"]

    assert step(1000, 0) == (1, "1000")
    assert step(900, 1) == (2, "1000")
    assert step(2000, 2, no_parity=True) == (3, "1000")
    assert mlflow.MlflowClient().get_model_version("steps", 3).tags["verdict"] == "unproven"
    assert step(2000, 2) == (4, "2000")
    run_id = mlflow.MlflowClient().get_model_version("steps", 2).run_id
    assert [m.step for m in mlflow.MlflowClient().get_metric_history(run_id, "largest_error")] == [
        900
    ]


def test_a_crash_before_the_last_call_leaves_no_version(register, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            mlflow.MlflowClient, "finalize_logged_model", Mock(side_effect=KeyboardInterrupt)
        )
        register("crashed", EXAMPLE.source)
    assert not mlflow.search_model_versions(filter_string="name = 'crashed'")
    assert register("crashed", EXAMPLE.source).version.number == 1


def test_through_a_tracking_server_and_served(register, tmp_path, monkeypatch):
    tracking, serving = free_port(), free_port()
    command = ["mlflow", "server", "--host", "127.0.0.1", "--port", tracking, "--workers", "1"]
    with background(
        *command, cwd=tmp_path, env={"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    ) as server:
        eventually(lambda: answers(f"http://127.0.0.1:{tracking}/health"), server)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{tracking}")
        version = register("remote", EXAMPLE.source).version
        assert (version.number, version.alias) == (1, "champion")
        assert not register("remote", EXAMPLE.source).version.is_new
        command = [
            "mlflow",
            "models",
            "serve",
            "-m",
            "models:/remote@champion",
            "--env-manager",
            "local",
            "--port",
            serving,
        ]
        with background(*command, cwd=tmp_path) as served:
            eventually(lambda: answers(f"http://127.0.0.1:{serving}/ping"), served)
            answer = services.post(
                f"http://127.0.0.1:{serving}/invocations", {"inputs": ["2027 =", "13 ="]}
            )
        assert answer == {"predictions": ["two thousand twenty seven", "thirteen"]}
    stored = [p for p in tmp_path.rglob("*") if p.is_file() and p.suffix != ".log"]
    assert not any(b"hunter2" in path.read_bytes() for path in stored)
    with pytest.raises(ConnectionError, match="MLflow at http://127") as failure:
        register("remote", EXAMPLE.source)
    assert "hunter2" not in str(failure.value)
