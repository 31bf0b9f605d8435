"""Tar archives, read in place. A gzipped one is first unpacked into the scratch file."""

import posixpath
import tarfile
from concurrent.futures import ThreadPoolExecutor

from unshard.containers import limits
from unshard.containers.blob import Blob, Scratch
from unshard.containers.place import Place, stays_inside
from unshard.containers.storage import open_stream
from unshard.errors import Refusal, damage, parsing

GZIP_MAGIC = b"\x1f\x8b"


def is_archive(head: bytes) -> bool:
    return head.startswith(GZIP_MAGIC) or head[257:262] == b"ustar"


def open_archive(place: Place) -> Place:
    blob = place.blob()
    if blob.head(2) == GZIP_MAGIC:
        blob = _gunzip(blob, place.inputs.scratch)
    files: dict[str, Blob] = {}
    links: dict[str, str] = {}
    with parsing(blob.name), tarfile.open(fileobj=blob.open(), mode="r:", tarinfo=_Member) as tar:
        for count, member in enumerate(tar):
            limits.enforce(blob.name, "archive members", count, limits.ENTRIES)
            name = posixpath.normpath(member.name)
            if not stays_inside(name):
                raise Refusal(f"{blob.name} has the member {name!r}, which lies outside it.")
            if member.issparse():
                raise Refusal(f"{blob.name} has the sparse member {name!r}. Unpack it first.")
            if member.isreg():
                files[name] = blob.part(member.offset_data, member.size, f"{blob.name}/{name}")
            elif member.islnk() or member.issym():
                folder = posixpath.dirname(name) if member.issym() else ""
                links[name] = posixpath.normpath(posixpath.join(folder, member.linkname))
        # tarfile takes a damaged or missing header for the end of the archive.
        if tar.offset + tarfile.BLOCKSIZE > blob.size or any(blob.read(tar.offset, 512)):
            raise damage(blob.name, f"it is cut off or unreadable after byte {tar.offset:,}")
    # A link counts only if it leads to another member.
    return place.holding(files | {name: files[to] for name, to in links.items() if to in files})


class _Member(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> _Member:
        member = super().frombuf(buf, encoding, errors)
        if not member.isreg():  # tarfile reads long names and extended headers whole
            limits.enforce("A tar header", "its size in bytes", member.size, limits.CONFIG_BYTES)
        return member


def _gunzip(blob: Blob, scratch: Scratch) -> Blob:
    allowed = limits.ARCHIVE_ALLOWANCE + limits.ARCHIVE_RATIO * blob.size
    start, size = scratch.reserve(0), 0
    with parsing(blob.name), open_stream(blob, "gzip") as stream, ThreadPoolExecutor(1) as ahead:
        coming = ahead.submit(stream.read, 4 << 20)
        while block := coming.result():
            coming = ahead.submit(stream.read, 4 << 20)
            limits.enforce(blob.name, "unpacked size in bytes", size + len(block), allowed)
            scratch.write(scratch.reserve(len(block)), block)
            size += len(block)
    return Blob(blob.name, scratch, start, size)
