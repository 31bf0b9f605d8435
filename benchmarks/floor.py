"""The floor, as a program: a synced copy of SOURCE, after bare decompression on all cores."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def write(target: Path, fill) -> None:
    with target.open("wb") as file:
        fill(file)
        file.flush()
        os.fsync(file.fileno())


def copy(source: Path, target: Path) -> None:
    with source.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    if not compressed:
        shutil.copyfile(source, target)
        with target.open("rb") as file:
            os.fsync(file.fileno())
    elif source.suffix == ".nemo":
        from isal import igzip

        with igzip.open(source) as stream:
            write(target, lambda file: shutil.copyfileobj(stream, file, 4 << 20))
    else:
        import deflate

        write(target, lambda file: file.write(deflate.gzip_decompress(source.read_bytes())))


def copy_database(state: Path, out: Path, pool: ThreadPoolExecutor) -> None:
    import tensorstore
    import zstandard

    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{state}/"}).result()

    def unpack(number: int, key: bytes) -> None:
        data = zstandard.ZstdDecompressor().stream_reader(store[key]).read(64 << 20)
        write(out / str(number), lambda file: file.write(data))

    keys = [key for key in store.list().result() if not key.endswith(b".zarray")]
    list(pool.map(unpack, range(len(keys)), keys))


def main(source: Path, out: Path) -> None:
    out.mkdir()
    files = [source] if source.is_file() else [p for p in source.rglob("*") if p.is_file()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if state := next((p.parent for p in files if p.name == "manifest.ocdbt"), None):
            copy_database(state, out, pool)
        else:
            list(pool.map(copy, files, (out / str(number) for number in range(len(files)))))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
