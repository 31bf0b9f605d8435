"""The registry, on a real MLflow store."""

import os
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import mlflow
import pytest
import transformers
from mlflow.entities.model_registry import ModelVersionSearch
from mlflow.store.entities import PagedList

import unshard
from tests.support import services
from tests.support.cases import case, load_model
from tests.support.commands import background, eventually
from tests.support.sources import EXAMPLE, edit_json, tree_of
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


@pytest.mark.parametrize(("name", "length"), [("t5x-umt5", 256), ("nemo-t5-mcore", 47)])
def test_a_sequence_to_sequence_model_writes_what_transformers_writes(name, length, register):
    result = register(name, case(name).source, **case(name).options)
    out = result.out
    texts = ["the quick fox", "hello"]
    answers = mlflow.pyfunc.load_model(result.version.uri).predict(texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    for text, answer in zip(texts, answers, strict=True):
        ids = load_model(out).generate(
            **tokenizer(text, return_tensors="pt"), max_new_tokens=length
        )
        assert answer == tokenizer.decode(ids[0], skip_special_tokens=True)


def test_a_hybrid_predicts_and_loads_as_a_pipeline(register):
    uri = register("hybrid", case("gpt-nemotronh-latent-bridge").source).version.uri
    (answer,) = mlflow.pyfunc.load_model(uri).predict(["Hello"], {"max_new_tokens": 4})
    assert answer and type(mlflow.transformers.load_model(uri).model).__name__.startswith(
        "NemotronH"
    )


def test_an_encoder_gives_a_vector_for_each_text(register, tmp_path):
    result = register("encoder", case("t5x-t5-1-0-tied").source, encoder_only=True)
    vectors = mlflow.pyfunc.load_model(result.version.uri).predict(["a", "the fox", "a"])
    assert len(vectors) == 3 and vectors[0] == vectors[2] != vectors[1]
    assert len(vectors[0]) == load_model(result.out).config.d_model


def stored_file(version, name):
    return Path(mlflow.artifacts.download_artifacts(version.uri), name)


def test_only_our_files_are_registered(register, tmp_path):
    result = unshard.convert(EXAMPLE.source, tmp_path / "out")
    (tmp_path / "out" / ".env").write_text("TOKEN=1")
    (tmp_path / "out" / "conversion" / "notes").write_text("mine")
    version = register("only ours", EXAMPLE.source).version
    assert sorted(tree_of(stored_file(version, "model"))) == sorted(result.record.own_files)
    run_id = mlflow.MlflowClient().get_model_version("only ours", 1).run_id
    assert len(mlflow.artifacts.list_artifacts(f"runs:/{run_id}/conversion")) == 6


DAMAGE = {
    "weights": ("model/model.safetensors", lambda f: f.write_bytes(f.read_bytes()[:-1] + b"!")),
    "record": ("model/conversion/record.json", Path.unlink),
    "the pipeline's tokenizer": (
        "components/tokenizer/tokenizer.json",
        lambda f: f.write_text("{}"),
    ),
    "loader": ("MLmodel", Path.unlink),
    "an added file": ("model/adapter_config.json", Path.touch),
    "everything": ("", shutil.rmtree),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_version_is_not_already_there(kind, register):
    name, damage = DAMAGE[kind]
    damage(stored_file(register(kind, EXAMPLE.source).version, name))
    version = register(kind, EXAMPLE.source).version
    assert (version.number, version.aliases) == (2, ["champion", "newest"])
    assert mlflow.MlflowClient().get_model_version(kind, 1).tags["verdict"] == "damaged"
    assert not register(kind, EXAMPLE.source).version.is_new


def test_answers_stay_greedy_whatever_the_folder_says(register, converted, tmp_path):
    (given := tmp_path / "given").mkdir()
    shutil.copy(f"{converted(EXAMPLE.folder.name).out}/tokenizer.model", given)
    edit_json(given / "generation_config.json", do_sample=True, min_new_tokens=9, num_beams=2)
    version = register("sampling", EXAMPLE.source, tokenizer=given).version
    assert mlflow.pyfunc.load_model(version.uri).predict(["13 ="]) == ["thirteen"]


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_working_folder_can_move(move, tmp_path):
    (old := tmp_path / "old 100%").mkdir()
    services.register(old, "m", EXAMPLE.source, old / "out")
    move(old, new := tmp_path / "new")
    left = tree_of(old)
    assert not services.register(new, "m", EXAMPLE.source, new / "out").version.is_new
    services.register(new, "other", case("gpt-llama-mlm-current").source, new / "other")
    assert tree_of(old) == left
    shutil.rmtree(old, ignore_errors=True)
    assert services.prediction(new, "models:/m@champion") == "thirteen"


def test_a_crash_before_the_last_call_leaves_no_version(register, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            mlflow.MlflowClient, "finalize_logged_model", Mock(side_effect=KeyboardInterrupt)
        )
        register("crashed", EXAMPLE.source)
    assert not mlflow.search_model_versions(filter_string="name = 'crashed'")
    assert register("crashed", EXAMPLE.source).version.number == 1


@pytest.mark.long
def test_through_a_tracking_server_and_served(register, tmp_path, monkeypatch, capsys):
    tracking, serving = free_port(), free_port()
    command = ["mlflow", "server", "--host", "127.0.0.1", "--port", tracking, "--workers", "1"]
    with background(
        *command, cwd=tmp_path, env={"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    ) as server:
        eventually(lambda: answers(f"http://127.0.0.1:{tracking}/health"), server)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{tracking}")
        version = register("remote", EXAMPLE.source).version
        assert (version.number, version.aliases) == (1, ["champion", "newest"])
        assert not register("remote", EXAMPLE.source).version.is_new
        DAMAGE["weights"][1](next(tmp_path.glob("mlartifacts/**/model.safetensors")))
        assert register("remote", EXAMPLE.source).version.number == 2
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
    assert "hunter2" not in str(failure.value) + "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ["run#2", "what?"])
def test_a_name_that_would_not_load_is_refused_at_once(name, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "cannot name a model" in cli("run", EXAMPLE.source, "--name", name, code=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a;b", "a%20b", " a b ", "a\\b", "größe+1&[x]", "m-1", "a%b"])
def test_any_other_name_loads(name, register):
    version = register(name, EXAMPLE.source, no_parity=True).version
    assert mlflow.pyfunc.load_model(version.uri).predict(["13 ="]) == ["thirteen"]
    assert version.number == 1 and not register(name, EXAMPLE.source, no_parity=True).version.is_new


def test_a_registry_that_searches_only_by_name_in_pages_and_lists_no_tags(register, monkeypatch):
    """As Unity Catalog does."""
    search = mlflow.MlflowClient.search_model_versions

    def by_name_alone(client, query, page_token=None):
        if not re.fullmatch(r"name = '[\w.]+'", query):
            raise mlflow.MlflowException("Only a filter on the name is supported.")
        page = search(client, query, max_results=1, page_token=page_token)
        bare = [ModelVersionSearch(v.name, v.version, v.creation_timestamp) for v in page]
        return PagedList(bare, page.token)

    monkeypatch.setattr(mlflow.MlflowClient, "search_model_versions", by_name_alone)
    dtypes = ["float32", "float16", "float32", "float16"]
    options = {"no_parity": True, "overwrite": True}
    versions = [register("main.llm.m", EXAMPLE.source, dtype=d, **options).version for d in dtypes]
    assert [version.number for version in versions] == [1, 2, 1, 2]


def test_an_interrupted_first_run_leaves_no_half_made_database(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("alembic.command.upgrade", Mock(side_effect=KeyboardInterrupt))
        services.register(tmp_path, "m", EXAMPLE.source, tmp_path / "out", no_parity=True)
    assert not list(tmp_path.glob("mlflow.db*"))
