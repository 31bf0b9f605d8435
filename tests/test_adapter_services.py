"""Adapters under the watcher, in the registry and in DVC."""

import json
import shutil

import mlflow
import pytest
import torch
import transformers
import yaml

import unshard
from tests.support import adapters, services
from tests.support.commands import run

pytestmark = pytest.mark.services
QWEN = "gpt-qwen3-bridge"


def greedy(model, tokenizer, text, count):
    ids = torch.tensor([tokenizer(text).input_ids])
    written = model.generate(input_ids=ids, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)


def test_a_watched_run_stores_its_base_once_and_predicts(tmp_path, prefect_server, monkeypatch):
    trained = adapters.on_a_bridge_fixture(QWEN, tmp_path)
    earlier = adapters.on_a_bridge_fixture(QWEN, tmp_path / "earlier", "linear_proj").adapter
    shutil.move(earlier / "iter_0000020", trained.adapter / "iter_0000010")
    model = {"source": "adapter", "base": str(trained.base), "adapter": True}
    params = {"models": {"chat": model}, "watch": {"settle": 0}}
    (tmp_path / "params.yaml").write_text(json.dumps(params))
    services.look(tmp_path, prefect_server)

    versions = services.versions(tmp_path, "chat")
    assert [version.tags["training_step"] for version in versions] == ["10", "20"]
    assert {version.tags["base"] for version in versions} == {"models:/chat-adapter-base/1"}
    for kept in ("mlruns", "models"):
        assert len(list((tmp_path / kept).rglob("model.safetensors"))) == 1
    assert services.inputs(tmp_path, versions[0].run_id)["base"] == model["base"]

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    served = mlflow.pyfunc.load_model("models:/chat@champion")
    (answer,) = served.predict(["Hello"], params={"max_new_tokens": 8})
    wanted = unshard.convert(trained.merged, tmp_path / "wanted", no_parity=True).out
    tokenizer = transformers.AutoTokenizer.from_pretrained(wanted)
    assert answer == greedy(adapters.load_model(wanted), tokenizer, "Hello", 8)


def test_the_same_adapter_over_another_base_is_another_version(tmp_path):
    trained = adapters.of_nemo_1(tmp_path)
    for index, base in enumerate([trained.base, trained.merged, trained.base]):
        options = {"base": base, "adapter": True, "no_parity": True}
        services.register(tmp_path, "a", trained.adapter, tmp_path / f"out{index}", **options)
    bases = [version.tags["base"] for version in services.versions(tmp_path, "a")]
    assert bases == ["models:/a-adapter-base/1", "models:/a-adapter-base/2"]


@pytest.mark.long
def test_the_base_is_a_dependency_in_dvc(tmp_path):
    trained = adapters.of_nemo_1(tmp_path)
    run("unshard", "init", "adapter", "--base", "base", "--name", "a", cwd=tmp_path)
    run("dvc", "repro", cwd=tmp_path)
    stages = yaml.safe_load((tmp_path / "dvc.lock").read_text())["stages"]
    assert [given["path"] for given in stages["identify@a"]["deps"]] == ["adapter", "base"]
    assert (tmp_path / "base.dvc").exists()
    shutil.copy(trained.merged / "model_weights.ckpt", trained.base)
    run("dvc", "repro", cwd=tmp_path)
    assert len(services.versions(tmp_path, "a")) == 2
