"""Any sizes and any parallel split give the same output; each layout operation matches numpy."""

import tempfile
import zlib
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import unshard
from tests.support import sources
from tests.support.cases import case
from unshard.containers import checksum, strided
from unshard.containers.blob import Blob
from unshard.containers.checksum import Ledger
from unshard.containers.storage import Storage
from unshard.containers.tensor import Tensor, checked_chunk, concatenate
from unshard.containers.torch_dist import _tiles
from unshard.sources.roles import Arrangement, Fusion, Parameter
from unshard.weights import arithmetic, layouts, writer
from unshard.weights.bands import Band
from unshard.weights.plan import Output
from unshard.weights.rules import Rule, Zeros

SIZES = st.integers(1, 4)


def stored(data, *shape):
    """Random values, cut anywhere, each chunk in either order inside a larger storage."""
    values = np.random.default_rng(data.draw(st.integers(0, 99))).random(shape, np.float32)
    cuts = [sorted({0, n, *data.draw(st.sets(st.integers(0, n), max_size=2))}) for n in shape]
    chunks = []
    for edges in product(*map(pairwise, cuts)):
        piece = np.array(
            values[tuple(slice(*edge) for edge in edges)], order=data.draw(st.sampled_from("CF"))
        )
        storage = Storage(Blob.of("test", bytes(8) + piece.tobytes("A")))
        origin, strides = tuple(edge[0] for edge in edges), tuple(s // 4 for s in piece.strides)
        chunks.append(checked_chunk("float32", origin, piece.shape, storage, 2, strides))
    return Tensor("test", "float32", shape, lambda: iter(chunks)), values


def same(tensor, values):
    assert tensor.shape == values.shape and np.array_equal(tensor.read(), values)


@given(st.data(), SIZES, SIZES, st.integers(1, 9))
def test_tensor_operations(data, a, b, c):
    tensor, values = stored(data, a, b, c)
    start, stop, step = data.draw(st.integers(0, c)), data.draw(st.integers(0, c)), data.draw(SIZES)
    same(tensor.slice(2, start, stop, step), values[:, :, start:stop:step])
    same(tensor.transpose(), values.T)
    same(tensor.merge_axes(0), values.reshape(a * b, c))
    same(tensor.merge_axes(1), values.reshape(a, b * c))
    same(concatenate([tensor, tensor], 1), np.concatenate([values, values], 1))
    for index, piece in enumerate(tensor.unstack(1)):
        same(piece, values[:, index])


@given(st.data(), SIZES, SIZES, SIZES, SIZES, SIZES)
def test_layouts(data, ranks, groups, queries, half, columns):
    width = 2 * half
    pairs = [stored(data, groups * (queries + 2) * width, columns * ranks) for _ in range(ranks)]
    tensors, values = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    whole = np.concatenate(values)

    def joined(arrangement, fusion=None):
        return layouts.whole(Parameter(tensors, arrangement, fusion))

    same(joined(Arrangement.ROWS), whole)
    same(joined(Arrangement.COLUMNS), np.concatenate(values, 1))
    same(joined(Arrangement.KERNEL), values[0].T)
    own = [np.split(v, ranks, 1)[rank] for rank, v in enumerate(values)]
    same(joined(Arrangement.OWN_COLUMNS), np.concatenate(own, 1))
    halves = (len(whole) // 2,) * 2
    second_halves = np.concatenate([np.split(v, 2)[1] for v in values])
    same(joined(Arrangement.ROWS, Fusion(halves, ranks, 1)), second_halves)
    same(joined(Arrangement.ROWS, Fusion(halves, halves[0], 1)), whole[1::2])

    heads = whole.reshape(ranks * groups, queries + 2, width, -1)
    sizes = tuple(ranks * groups * width * count for count in (queries, 1, 1))
    q, k = (joined(Arrangement.ROWS, Fusion(sizes, ranks * groups, part)) for part in (0, 1))
    same(q, heads[:, :queries].reshape(-1, whole.shape[1]))
    turned = 2 * data.draw(st.integers(1, half))
    order = [*range(0, turned, 2), *range(1, turned, 2), *range(turned, width)]
    same(
        layouts.rope_halves(k, width, turned), heads[:, queries, order].reshape(-1, whole.shape[1])
    )


@given(st.lists(st.tuples(SIZES, st.sampled_from([1, 3.0])), min_size=1), st.data())
def test_any_rows_of_joined_bands_get_their_own_factors(bands, data):
    factors = np.concatenate([np.full(rows, factor, np.float32) for rows, factor in bands])
    parts = [Band(Tensor.zeros("float32", (rows,)), (), 0, factor) for rows, factor in bands]
    output = Output.of(Rule("test", Zeros(factors.shape)), parts, None)
    start = data.draw(st.integers(0, len(factors) - 1))
    stop = data.draw(st.integers(start + 1, len(factors)))
    found = arithmetic.compute(output, start, np.ones(stop - start, np.float32))
    assert np.array_equal(found, factors[start:stop])


@settings(max_examples=25)
@given(
    st.sampled_from(["ckpt", "torch_dist", "zarr"]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.tuples(SIZES, SIZES, SIZES, SIZES, SIZES),
    st.sampled_from([0, 0, 3]),
    st.sampled_from([64, 1000, 1 << 21]),
)
def test_any_split_gives_the_same_tensors(layout, ranks, dtype, sizes, experts, block_bytes):
    layers, groups, queries, half, units = sizes
    config = {
        "layers": layers,
        "groups": 4 * groups,
        "heads": 4 * groups * queries,
        "kv_channels": 2 * half,
    }
    config |= {"hidden": 6 * units, "ffn": 4 * units, "num_moe_experts": experts, "dtype": dtype}
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        folder = Path(scratch)
        unshard.convert(sources.random_gpt(folder / "whole", **config), folder / "one")
        patch.setattr(writer, "COPY_BYTES", block_bytes)
        patch.setattr(strided, "WORTH_ONE_READ", 8)
        split = sources.random_gpt(folder / "split", layout=layout, ranks=ranks, **config)
        unshard.convert(split, folder / "other", no_parity=True)
        assert sources.files_of(folder / "one") == sources.files_of(folder / "other")


@pytest.mark.parametrize("name", ["gpt-gpt2-mlm-torchdist", "t5x-umt5", "nemo-t5-layer-scaling"])
def test_small_blocks_and_bands_give_the_same_bytes(name, converted, tmp_path, monkeypatch):
    right = converted(name).record
    for constant, value in [
        ("COPY_BYTES", 200),
        ("COMPUTE_BYTES", 100),
        ("TRANSPOSE_BYTES", 900),
    ]:
        monkeypatch.setattr(writer, constant, value)
    monkeypatch.setattr("unshard.parity.streaming.BLOCK_ELEMENTS", 1 << 10)
    assert (
        unshard.convert(case(name).source, tmp_path / "out", **case(name).options).record == right
    )


@given(
    st.lists(
        st.floats(width=32, min_value=-(2.0**127), max_value=2.0**127) | st.just(np.nan), min_size=1
    )
)
def test_bfloat16_rounds_as_torch_does(numbers):
    values = np.array(numbers, np.float32)
    band = Band(Tensor.zeros("float32", values.shape), ())
    output = Output.of(Rule("test", Zeros(values.shape)), [band], "bfloat16")
    found = torch.from_numpy(arithmetic.compute(output, 0, values)).view(torch.bfloat16)
    torch.testing.assert_close(
        found, torch.from_numpy(values).bfloat16(), rtol=0, atol=0, equal_nan=True
    )


def lengths(most):
    """Half of them are round, so that pieces often touch and overlap."""
    return st.integers(0, most) | st.sampled_from(range(0, most, 5000))


@settings(max_examples=300)
@given(st.lists(st.tuples(lengths(40_000), lengths(20_000)), max_size=12))
def test_the_ledger_totals_pieces_in_any_order(pieces):
    data, ledger = np.random.default_rng(0).bytes(40_000), Ledger()
    for start, size in pieces:
        ledger.note(start, memoryview(data)[start : start + size])
    assert ledger.total(Blob.of("test", data)) == zlib.crc32(data)


@pytest.mark.parametrize("size", [0, 1, 999, 1000, 1001, 25_500])
def test_a_file_that_is_summed_in_parts(size, monkeypatch):
    monkeypatch.setattr(checksum, "PART_BYTES", 1000)
    files = {"one": np.random.default_rng(0).bytes(size), "other": b"x" * 2500}
    found = checksum.of_each({name: Blob.of(name, data) for name, data in files.items()})
    assert found == {name: zlib.crc32(data) for name, data in files.items()}


@given(st.permutations(range(0, 40_000, 5000)))
def test_pieces_that_fill_a_range_leave_one_entry_and_nothing_to_read(starts):
    data, ledger = np.random.default_rng(0).bytes(40_000), Ledger()
    for start in starts:
        ledger.note(start, memoryview(data)[start : start + 5000])
    assert len(ledger._pieces) == 1
    assert ledger.total(Blob.of("never read", bytes(len(data)))) == zlib.crc32(data)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(*[st.integers(0, 1)] * 2, *[st.integers(1, 2)] * 2), min_size=1, max_size=4)
)
def test_tiling_is_judged_as_by_painting(boxes):
    canvas = np.zeros((3, 3))
    for row, column, height, width in boxes:
        canvas[row : row + height, column : column + width] += 1
    exact = (canvas[:2, :2] == 1).all() and canvas.sum() == 4
    assert _tiles([(box[:2], box[2:]) for box in boxes], (2, 2)) == exact
