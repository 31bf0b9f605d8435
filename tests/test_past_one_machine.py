"""A real S3 server and a real Dask cluster give the bytes of a local run."""

import itertools
import json
import re
import socket
from urllib.parse import unquote

import fsspec
import pytest
import torch

import unshard
from tests.support import megatron_writer, random_models, services, sources
from tests.support.cases import case
from tests.support.commands import background, eventually, run
from tests.support.sources import EXAMPLE, files_of
from unshard.containers import remote
from unshard.containers.blob import Scratch
from unshard.flows.children import answers, free_port
from unshard.pipeline import progress
from unshard.tasks.common import is_passing_fault

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    port = free_port()
    with (
        background(
            "moto_server", "-H", "127.0.0.1", "-p", port, cwd=tmp_path_factory.mktemp("s3")
        ) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        eventually(lambda: answers(f"http://127.0.0.1:{port}/moto-api/"), server)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "test")
        filesystem = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        filesystem.mkdir("bucket")
        filesystem.log = server.log
        yield filesystem


@pytest.mark.parametrize(
    "name",
    ["gpt-mistral-nemo2", "nemo-t5-v11-legacy-qkv-gzip", "t5x-byt5-orbax-ocdbt", "t5x-flaxformer"],
)
def test_s3_to_s3(name, s3, converted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    s3.put(str(case(name).folder), f"bucket/{name}", recursive=True)
    source, out = f"s3://bucket/{name}/{case(name).facts['checkpoint']}", f"s3://bucket/out/{name}"
    assert unshard.convert(source, out).record == converted(name).record
    assert re.findall(r"PUT (\S+)", s3.log.read_text())[-1] == f"/bucket/out/{name}/config.json"
    s3.get(out, str(tmp_path / "back"), recursive=True)
    assert files_of(tmp_path / "back") == files_of(converted(name).out)
    assert unshard.convert(source, out).reused
    with pytest.raises(unshard.Refusal, match="--overwrite"):
        unshard.convert(EXAMPLE.source, out)
    unshard.convert(EXAMPLE.source, out, overwrite=True, max_shard_size="200KB")
    assert not s3.exists(f"{out}/model.safetensors") and unshard.verify(EXAMPLE.source, out).passed


@pytest.mark.parametrize("path", ["model.nemo", "team/model.nemo", "team/run"])
def test_nothing_above_the_source_is_listed(path, s3, tmp_path):
    fixture = EXAMPLE if path.endswith(".nemo") else case("gpt-llama-mlm-current")
    s3.put(str(fixture.source), f"bucket/{path}", recursive=True)
    start = len(s3.log.read_text())
    unshard.convert(f"s3://bucket/{path}", tmp_path / "out", no_parity=True)
    requests = unquote(s3.log.read_text()[start:])
    assert set(re.findall(r"(?:GET|HEAD) /([\w-]*)", requests)) == {"bucket"}
    listed = re.findall(r"prefix=([^&\s]*)", requests)
    assert all(prefix.startswith(path.removesuffix(".nemo")) for prefix in listed), listed


@pytest.mark.long
def test_dvc_repro_reads_from_s3(s3, tmp_path):
    s3.put(str(EXAMPLE.source), "bucket/for-dvc/numbers.nemo")
    run("unshard", "init", "s3://bucket/for-dvc/numbers.nemo", cwd=tmp_path)
    assert "models:/numbers/1" in run("dvc", "repro", cwd=tmp_path).stdout


@pytest.mark.parametrize("moment", [0, 1])
def test_an_object_that_changes_during_the_run(moment, s3, tmp_path):
    def upload(step=None, done=moment):
        if step in (None, "remap") and done == moment:
            folder = sources.random_gpt(
                tmp_path / str(step),
                lambda state: [t.add_(bool(step)) for t in state.values()],
                layout="zarr",
            )
            s3.put(
                str(megatron_writer.pack(folder, folder.with_suffix(".nemo"))), "bucket/live.nemo"
            )

    upload()
    with progress.listening(upload), pytest.raises(unshard.Refusal, match="changed while"):
        unshard.convert("s3://bucket/live.nemo", tmp_path / "out", no_parity=True)
    assert not (tmp_path / "out").exists()


def test_a_store_that_does_not_answer_is_a_plain_failure(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        done = run("unshard", "convert", "s3://bucket/run", "out", cwd=tmp_path, code=1)
    assert "s3://bucket" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("gpt-mistral-nemo2", RuntimeError("connection lost")),
        ("gpt-mistral-trained-numbers", TimeoutError()),
        ("nemo-t5-v11-legacy-qkv-gzip", EOFError()),
        ("t5x-byt5-orbax-ocdbt", TimeoutError()),
        ("t5x-flaxformer", ValueError()),
    ],
)
def test_a_fault_of_the_store_is_retried_and_never_called_damage(
    name, fault, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.put(str(case(name).folder), f"{root}/in", recursive=True)

    def failing(method):
        def call(*arguments, **keywords):
            if next(calls) == unlucky:
                raise fault
            return method(*arguments, **keywords)

        return call

    for method in ("cat_file", "put_file"):
        monkeypatch.setattr(type(memory), method, failing(getattr(type(memory), method)))
    source = f"{root}/in/{case(name).facts['checkpoint']}"
    calls, unlucky = itertools.count(), None
    unshard.convert(source, f"{root}/whole", no_parity=True)
    total = next(calls)
    for unlucky in range(total - 1, -1, -total // 15):
        calls = itertools.count()
        with pytest.raises(OSError, match=type(fault).__name__) as raised:
            unshard.convert(source, f"{root}/out-{unlucky}", no_parity=True)
        assert is_passing_fault(raised.value)


def test_the_optimizer_state_stays_in_the_bucket(s3, tmp_path, monkeypatch):
    config = random_models.gpt_config(hidden=128, ffn=512)
    state = dict(random_models.gpt_state(config, 384))
    model_bytes = sum(tensor.nbytes for tensor in state.values())
    moments = [{key: torch.randn(t.shape) for key, t in state.items()} for _ in range(3)]
    torch.save(
        {"state_dict": state, "hyper_parameters": {"cfg": config}, "optimizer_states": moments},
        tmp_path / "m.ckpt",
    )
    s3.put(str(tmp_path / "m.ckpt"), "bucket/training/m.ckpt")
    sizes, read = [], remote._Object.fetch
    monkeypatch.setattr(
        remote._Object,
        "fetch",
        lambda self, at, size: sizes.append(size) or read(self, at, size),
    )
    unshard.convert(
        "s3://bucket/training/m.ckpt", tmp_path / "out", no_parity=True, no_tokenizer=True
    )
    assert model_bytes <= sum(sizes) < 1.1 * model_bytes


@pytest.mark.parametrize("layout", ["torch_dist", "ckpt", "zarr"])
def test_a_proven_conversion_fetches_the_weights_once_and_in_few_requests(layout, s3, tmp_path):
    config = random_models.gpt_config(layers=6, hidden=128, ffn=512, heads=8, groups=8)
    state = random_models.gpt_state(config, 384)
    folder = megatron_writer.write_nemo(tmp_path / "source", config, state, layout, 8)
    s3.put(str(folder), f"bucket/{layout}", recursive=True)
    start = len(s3.log.read_text())
    found = unshard.convert(f"s3://bucket/{layout}", tmp_path / "out", no_tokenizer=True)
    files = sum(path.is_file() for path in folder.rglob("*"))
    assert s3.log.read_text()[start:].count("GET") <= (1.2 if layout == "zarr" else 8) * files + 10
    assert found.record == unshard.convert(folder, tmp_path / "local", no_tokenizer=True).record


def test_without_room_for_the_download_it_reads_by_range(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(Scratch, "free_bytes", lambda _: 0)
    s3.put(str(EXAMPLE.source), "bucket/no-room.nemo")
    assert unshard.convert("s3://bucket/no-room.nemo", tmp_path / "out").verdict.passed


@pytest.mark.long
def test_a_look_lists_no_array_of_a_settled_step(s3, tmp_path, prefect_server):
    run_folder = services.t5x_run(tmp_path / "run")
    services.save_step(run_folder, "checkpoint_100", 0)
    s3.put(str(run_folder), "bucket/watched", recursive=True)
    models = {"t5": {"source": "s3://bucket/watched", "no_parity": True}}
    (tmp_path / "params.yaml").write_text(json.dumps({"models": models, "watch": {"settle": 0}}))
    assert "registered as" in services.look(tmp_path, prefect_server)[0]
    start = len(s3.log.read_text())
    assert services.look(tmp_path, prefect_server) == []
    assert "target." not in s3.log.read_text()[start:]
    s3.rm("bucket/watched/checkpoint_100", recursive=True)
    services.save_step(run_folder, "other", 1)
    s3.put(str(run_folder / "other"), "bucket/watched/checkpoint_100", recursive=True)
    assert "models:/t5/2" in services.look(tmp_path, prefect_server)[0]


def test_shards_and_models_spread_over_two_dask_workers(tmp_path, prefect_server):
    address = f"tcp://127.0.0.1:{free_port()}"
    quiet = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = [
        "dask",
        "worker",
        address,
        "--host",
        "127.0.0.1",
        "--nthreads",
        "1",
        "--no-nanny",
        *quiet,
    ]
    zipped = case("nemo-t5-v11-legacy-qkv-gzip").source
    models = {"numbers": zipped, "t5": case("t5x-flaxformer").source}
    params = {
        "cluster": {"scheduler": address},
        "models": {n: {"source": str(s), "max_shard_size": "50KB"} for n, s in models.items()},
    }
    (tmp_path / "params.yaml").write_text(json.dumps(params))
    with (
        background(
            "dask", "scheduler", "--host", address, *quiet, cwd=tmp_path, env=prefect_server
        ),
        background(*worker, cwd=tmp_path, env=prefect_server) as one,
        background(*worker, cwd=tmp_path, env=prefect_server) as two,
    ):
        for process in (one, two):
            eventually(lambda log=process.log: "Registered to" in log.read_text(), process)
        run(
            "unshard",
            "run",
            "--name",
            "numbers",
            "--out",
            "spread",
            cwd=tmp_path,
            env=prefect_server,
        )
        run("unshard", "run", cwd=tmp_path, env=prefect_server)
        for process in (one, two):
            for task in ("write shard", "check layers", "convert model"):
                assert re.search(f"{task}.*Completed", process.log.read_text()), (
                    process.log.read_text()
                )

    for name, source in models.items():
        local = files_of(unshard.convert(source, tmp_path / name, max_shard_size="50KB").out)
        assert files_of(next(tmp_path.glob(f"models/{name}-*"))) == local
        assert len(services.versions(tmp_path, name)) == 1
    assert files_of(tmp_path / "spread") == files_of(tmp_path / "numbers")
