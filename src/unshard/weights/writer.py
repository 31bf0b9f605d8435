"""Carries out the plan: each source byte is read once, and each output byte written once."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, islice, product
from pathlib import Path

import numpy as np

from unshard.containers import dtypes, strided
from unshard.containers.storage import LARGEST_IN_MEMORY, PackedStorage
from unshard.containers.tensor import Chunk, Tensor
from unshard.weights import arithmetic
from unshard.weights.plan import Output, Shard, storages_of
from unshard.weights.shard_file import ShardFile
from unshard.workers import MOST_THREADS, Job, MemoryBudget, cores, run_all, without_blas_threads

COPY_BYTES = 4 << 20  # a block stays in the cache from its read, through its checksum, to its write
SMALL_BYTES = 16 << 10
COMPUTE_BYTES = 1 << 20  # less, to leave room for intermediate results
TRANSPOSE_BYTES = 32 << 20
MEMORY_BYTES = 256 << 20  # for whole chunks and transposed bands, over all threads

Placement = tuple[ShardFile, Output, Chunk]


def write_shards(
    shards: list[Shard],
    folder: Path,
    finished: Callable[[str, int], None],
    progress: Callable[[int], None],
    keep_cached: bool = False,
    keep_unpacked: bool = False,
) -> None:
    """Calls `finished` with the name and CRC-32 of each file, once it is whole. It is not synced.

    For a step that reads them next, the output can stay cached and the source unpacked.
    """
    files = [ShardFile(shard, folder, finished, keep_cached) for shard in shards]
    try:
        with without_blas_threads():
            jobs = _jobs(shards, files, keep_unpacked)
            run_all(jobs, lambda: progress(sum(file.written for file in files)))
    finally:
        for file in files:
            file.close()
    verify_source(shards)


def verify_source(shards: list[Shard]) -> None:
    """Settles the stored checksums. It reads only what the copy did not."""
    run_all(storage.verify for storage in storages_of(shards) if not storage.is_verified)


def unpack_source(shards: list[Shard]) -> None:
    """On all cores, for a reader that would otherwise unpack one chunk after the other."""
    budget = MemoryBudget(MEMORY_BYTES)

    def unpack(storage: PackedStorage) -> None:
        with budget.holding(2 * min(storage.size, LARGEST_IN_MEMORY)):
            storage.keep()

    run_all(partial(unpack, s) for s in storages_of(shards) if isinstance(s, PackedStorage))


def _jobs(shards: list[Shard], files: list[ShardFile], keep_unpacked: bool) -> Iterator[Job]:
    """Plain bytes are fetched for each output block. A compressed chunk is unpacked once, and
    handed out to all the outputs that it feeds: with scanned layers, one for each layer."""
    budget = MemoryBudget(MEMORY_BYTES)
    packed: dict[PackedStorage, list[Placement]] = defaultdict(list)
    each = (_shard_jobs(*pair, packed, budget) for pair in zip(shards, files, strict=True))
    # A file takes one write at a time, and a thread spends about half its time writing.
    yield from _in_turns(each, max(1, min(cores(), MOST_THREADS) // 2))
    for storage, placements in packed.items():
        yield partial(_hand_out, storage, placements, budget, keep_unpacked)


def _in_turns(queues: Iterator[Iterator[Job]], at_once: int) -> Iterator[Job]:
    active = deque(islice(queues, at_once))
    while active:
        if job := next(active[0], None):
            yield job
            active.rotate(-1)
        else:
            active.popleft()
            active.extend(islice(queues, 1))


def _shard_jobs(
    shard: Shard,
    file: ShardFile,
    packed: dict[PackedStorage, list[Placement]],
    budget: MemoryBudget,
) -> Iterator[Job]:
    for is_small, alike in groupby((output for _, output in shard.outputs), _is_small):
        while is_small and (run := list(islice(alike, COPY_BYTES // SMALL_BYTES))):
            yield partial(_fetch_whole, file, run)
        for output in alike:
            chunks = output.tensor.chunks
            storages = [chunk.storage for chunk in chunks]
            small = [s for s in storages if isinstance(s, PackedStorage) and s.fits_in_memory]
            if len(small) == len(chunks) and not _interleaves(output.tensor):
                for storage, chunk in zip(small, chunks, strict=True):
                    packed[storage].append((file, output, chunk))
            elif strided.lies_by_column(chunks[0].strides):
                yield from _band_jobs(file, output, budget)
            else:
                for rows, block in output.tensor.blocks(_block_elements(output)):
                    yield partial(_fetch, file, output, rows.start, block)


def _is_small(output: Output) -> bool:
    chunks = output.tensor.chunks
    return output.nbytes <= SMALL_BYTES and not isinstance(chunks[0].storage, PackedStorage)


def _fetch_whole(file: ShardFile, outputs: list[Output]) -> None:
    """Neighbours in the file, with one write."""
    values = (arithmetic.compute(output, 0, output.tensor.read()) for output in outputs)
    file.write_from(outputs[0], memoryview(b"".join(each.tobytes() for each in values)))


def _interleaves(tensor: Tensor) -> bool:
    """Whether its chunks mingle too finely to be written one by one."""
    return any(c.shape[2:] != tensor.shape[2:] or c.shape[1:] == (1,) for c in tensor.chunks)


def _block_elements(output: Output) -> int:
    size = COMPUTE_BYTES if arithmetic.changes_values(output) else COPY_BYTES
    return size // dtypes.itemsize(output.tensor.dtype)


def _fetch(file: ShardFile, output: Output, row: int, block: Tensor) -> None:
    file.write(output, row, 0, arithmetic.compute(output, row, block.read()))


def _band_jobs(file: ShardFile, output: Output, budget: MemoryBudget) -> Iterator[Job]:
    """A transposed matrix goes in large bands, so that neither reads nor writes are tiny."""

    def transpose(row: int, column: int, band: Tensor) -> None:
        with budget.holding(band.nbytes):
            _write_view(file, output, row, column, band.transpose().read().T)

    tensor = output.tensor
    cells = TRANSPOSE_BYTES // (math.prod(tensor.shape[2:]) * dtypes.itemsize(tensor.dtype))
    # A stack's matrices are stored apart, so no band gains by spanning two of them.
    rows, columns = output.shape[-2], tensor.shape[1]
    height = min(rows, max(1 << 14, cells // columns))
    width = max(1, cells // height)
    for top, column in product(range(0, tensor.shape[0], rows), range(0, columns, width)):
        strip = tensor.slice(1, column, min(column + width, columns))
        for row in range(top, top + rows, height):
            yield partial(
                transpose, row, column, strip.slice(0, row, min(row + height, top + rows))
            )


def _hand_out(
    storage: PackedStorage, placements: list[Placement], budget: MemoryBudget, keep: bool
) -> None:
    with budget.holding(storage.size + storage.blob.size):
        unpacked = storage.unpack()
        if keep:
            storage.keep(unpacked)
        data = memoryview(unpacked)
        for file, output, chunk in placements:
            carrier = dtypes.CARRIERS[output.tensor.dtype]
            values = strided.view(data, carrier, chunk.offset, chunk.shape, chunk.strides)
            row, column = (*chunk.origin, 0)[:2]
            _write_view(file, output, row, column, values)


def _write_view(file: ShardFile, output: Output, row: int, column: int, view: dtypes.Array) -> None:
    step = max(1, _block_elements(output) * len(view) // view.size)
    for start in range(0, len(view), step):
        block = view[start : start + step]
        if not block.flags.c_contiguous:
            block, scattered = np.empty(block.shape, block.dtype), block
            strided.copy(scattered, block)
        file.write(output, row + start, column, arithmetic.compute(output, row + start, block))
