"""The ways that only large models, large indexes and many cores take, on small inputs."""

import gc
import pickle
import re
import threading
from functools import partial

import pytest
import torch

import unshard
from benchmarks import large_index
from tests.support import op_faults, sources  # noqa: F401
from tests.support.cases import ONE_PER_FAMILY, case
from tests.support.faults import FAULTS, Export
from tests.support.sources import files_of
from unshard import workers
from unshard.containers import torch_dist_index
from unshard.containers.blob import Blob
from unshard.containers.place import open_place
from unshard.containers.storage import Storage
from unshard.containers.tensor import Tensor
from unshard.flows import handover
from unshard.parity import gate, read_ahead, streaming
from unshard.pipeline import proof, slow_imports
from unshard.weights import writer

INDEXES = [
    "gpt-deepseek-v3-mlm",
    "gpt-mistral-nemo2",
    "gpt-llama-bridge-08",
    "gpt-gpt2-mlm-torchdist",
]


def read_index(file, large, monkeypatch):
    monkeypatch.setattr(torch_dist_index, "LARGE", 0 if large else 1 << 30)
    return torch_dist_index.read(open_place(file).blob(), "optimizer")


@pytest.mark.parametrize("name", INDEXES)
def test_both_readers_of_an_index_agree(name, monkeypatch):
    file = next(case(name).folder.rglob(".metadata"))
    assert read_index(file, True, monkeypatch) == read_index(file, False, monkeypatch)


def doubled(times):
    return b"\x80\x04}K\x01\x85" + b"2\x86" * times + b"K\x01s."


HARMFUL = {
    "a huge memo": b"\x80\x04Nr\xff\xff\xff\x7f.",
    "a key that takes for ever to hash": doubled(80),
    "a key that overflows the stack": b"\x80\x04}K\x01" + b"\x85" * 1_000_000 + b"K\x01s.",
    "a call": b"cos\nsystem\n(S'touch pwned'\ntR.",
    "cut off": pickle.dumps(list(range(1000)))[:500],
}


@pytest.mark.parametrize("kind", HARMFUL)
def test_the_fast_reader_refuses(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".metadata").write_bytes(HARMFUL[kind])
    with pytest.raises(unshard.Refusal, match="is damaged"):
        read_index(tmp_path / ".metadata", True, monkeypatch)
    assert [path.name for path in tmp_path.iterdir()] == [".metadata"]


def test_many_experts_with_optimizer_state(tmp_path, monkeypatch):
    sizes = {"layers": 4, "hidden": 16, "ffn": 8, "heads": 2, "groups": 2, "num_moe_experts": 96}
    large_index.write(tmp_path / "source", sizes, 2, 384)
    index = read_index(tmp_path / "source/model_weights/.metadata", True, monkeypatch)
    assert all(
        bool(rows) != key.startswith("optimizer") for key, (*_, rows) in index.tensors.items()
    )
    result = unshard.convert(tmp_path / "source", tmp_path / "out")
    report = (tmp_path / "out/conversion/report.html").read_text()
    assert result.verdict.passed and report.count("experts.*.") == 3


def test_shards_that_are_filled_side_by_side(converted, tmp_path, monkeypatch):
    source, options = (
        case("gpt-qwen3moe-bridge").source,
        {"max_shard_size": "40KB", "no_parity": True},
    )
    wanted = files_of(unshard.convert(source, tmp_path / "in turn", **options).out)
    monkeypatch.setattr(writer, "cores", lambda: 16)
    monkeypatch.setattr(writer, "SMALL_BYTES", 512)
    assert files_of(unshard.convert(source, tmp_path / "at once", **options).out) == wanted


@pytest.mark.parametrize("name", ["gpt-gptoss-bridge", "gpt-gpt2-mlm-torchdist", "t5x-umt5"])
def test_the_gate_in_many_blocks(name, converted, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_ELEMENTS", 512)
    verdict = unshard.verify(case(name).source, converted(name).out, **case(name).options)
    assert verdict.largest_error < 2e-5


def in_three_shares(folder, trial):
    file = handover.put(trial, folder)
    trials = (handover.take(file) for _ in range(3))
    return [gate.judge_share(t, gate.share_of(t.source.model, i, 3)) for i, t in enumerate(trials)]


@pytest.fixture
def spread(tmp_path, monkeypatch):
    """As a large model is judged on a cluster."""
    monkeypatch.setattr(gate, "SMALL_MODEL", 0)
    return partial(proof.judge, elsewhere=partial(in_three_shares, tmp_path / "shared"))


@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_in_shares_every_block_is_proven(name, converted, spread):
    whole = converted(name)
    verdict = spread(
        sources.planned(case(name).source, **case(name).options), open_place(whole.out)
    )
    assert verdict.passed and gate.IN_SHARES in verdict.notes

    def in_layers(checks):
        return {
            (c.block, c.probe[:12]) for c in checks if "layer" in c.block and "cache" not in c.probe
        }

    assert in_layers(verdict.checks) == in_layers(whole.verdict.checks)


@pytest.mark.parametrize("name", ["gpt-mixtral-mlm-torchdist", "t5x-t5-1-1-bf16"])
def test_in_shares_every_fault_is_caught(name, converted, spread, tmp_path, subtests):
    planned = sources.planned(case(name).source, **case(name).options)
    for title, plant in FAULTS.items():
        if place := plant(export := Export(converted(name).out, tmp_path / title)):
            with subtests.test(title):
                assert re.search(
                    place, spread(planned, open_place(export.save())).first_difference()
                )


@pytest.mark.parametrize("tokens", [1, 48, 300])
@pytest.mark.parametrize("is_kernel", [False, True])
def test_products_of_large_matrices(tokens, is_kernel):
    random = torch.Generator().manual_seed(0)
    weights = torch.randn(1100, 1300, generator=random).bfloat16()
    storage = Storage(Blob.of("", weights.view(torch.uint8).numpy().tobytes()))
    stored, exact = Tensor.over("", "bfloat16", (1100, 1300), storage), weights.double()
    product = streaming.times if is_kernel else streaming.times_transposed
    exact = exact if is_kernel else exact.T
    x = torch.randn(1, tokens, 2 * len(exact), generator=random)[..., ::2]
    with read_ahead.pool():
        assert (product(x, stored) - x.double() @ exact).abs().max() < 1e-3


def test_all_jobs_run_while_the_imports_take_a_core(monkeypatch):
    monkeypatch.setattr(workers, "a_core_is_taken", taken := threading.Event())
    monkeypatch.setattr(workers, "cores", lambda: 2)
    taken.set()
    threads = []
    workers.run_all(lambda: threads.append(threading.get_ident()) for _ in range(100))
    assert len(threads) == 100 and len(set(threads)) == 1


@pytest.mark.parametrize("is_collecting", [False, True])
def test_the_imports_leave_the_garbage_collector_as_it_was(is_collecting):
    gc.enable() if is_collecting else gc.disable()
    try:
        with slow_imports.meanwhile("json", "no_such_module"):
            pass
        assert gc.isenabled() == is_collecting and not workers.a_core_is_taken.is_set()
    finally:
        gc.enable()
