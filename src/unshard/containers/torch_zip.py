"""What `torch.save` writes: a zip with one pickle and one stored member for each storage."""

import struct
import zipfile
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from isal import isal_zlib

from unshard.containers.blob import Blob
from unshard.containers.storage import Storage
from unshard.containers.tensor import Shape, Tensor
from unshard.containers.unpickle import unpickle
from unshard.errors import Refusal, damage, parsing

MAGIC = b"PK\x03\x04"
_HAS_DESCRIPTOR = 8  # a member's flag
OLD_MAGIC = b"\x80\x02\x8a\x0al"
_STORAGE_DTYPES = {
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Double": "float64",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
}


@dataclass(frozen=True, slots=True)
class SavedTensor:
    """A tensor as the pickle describes it. Optimizer state never gets further than this."""

    archive: _Archive
    key: str
    dtype: str
    offset: int
    shape: Shape
    strides: Shape

    def open(self, name: str) -> Tensor:
        with parsing(self.archive.blob.name):
            storage = self.archive.storage(f"data/{self.key}")
            return Tensor.over(name, self.dtype, self.shape, storage, self.offset, self.strides)


def load(blob: Blob) -> Any:
    """The saved object, with a `SavedTensor` for each tensor."""
    with parsing(blob.name):
        archive = _Archive(blob)

        def tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> SavedTensor:
            kind = storage[1].pickled_name.removeprefix("torch.").removesuffix("Storage")
            # Newer types, such as float8, have an untyped storage and name their dtype.
            dtype = _STORAGE_DTYPES.get(kind) or (torch_dtype(rest[2]) if rest[2:] else kind)
            return SavedTensor(archive, storage[2], dtype, offset, tuple(shape), tuple(strides))

        rebuilders = {
            "torch._utils._rebuild_tensor_v2": tensor,
            "torch._utils._rebuild_tensor_v3": tensor,
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            "torch._tensor._rebuild_from_type_v2": lambda build, _, given, __: build(*given),
        }
        return unpickle(blob.name, archive.read("data.pkl"), rebuilders)


def checksum_after(archive: Blob, member: Blob) -> int | None:
    """torch repeats a member's CRC-32 in a descriptor behind its bytes."""
    descriptor = archive.read(member.start - archive.start + member.size, 8)
    return int.from_bytes(descriptor[4:], "little") if descriptor[:4] == b"PK\x07\x08" else None


def torch_dtype(pickled: Any) -> str:
    return str(pickled.pickled_name).removeprefix("torch.")


class _Archive:
    def __init__(self, blob: Blob) -> None:
        self.blob = blob
        try:
            with zipfile.ZipFile(blob.open()) as archive:
                members = archive.infolist()
        except zipfile.BadZipFile as error:
            if isinstance(fault := error.__context__, OSError):  # zipfile renames a failed read
                raise fault from None
            if blob.head(len(OLD_MAGIC)) == OLD_MAGIC:
                raise Refusal(
                    f"{blob.name} is in the format of torch before 1.6. Save it again with a "
                    "newer torch."
                ) from None
            raise damage(blob.name, "it is cut off, or not a torch file") from None
        self._members = {member.filename.partition("/")[2]: member for member in members}
        self._following = dict(pairwise(sorted(member.header_offset for member in members)))
        self._storages: dict[str, Storage] = {}
        # torch can be told to write no checksums, and then writes zero for all.
        self._has_checksums = any(member.CRC for member in members)

    def read(self, name: str) -> bytes:
        storage = self.storage(name)
        data = storage.blob.read()
        if storage.stored_checksum() not in (None, isal_zlib.crc32(data)):
            raise damage(storage.blob.name, "its bytes do not match the stored checksum")
        return data

    def storage(self, name: str) -> Storage:
        if name not in self._storages:
            self._storages[name] = self._open(name)
        return self._storages[name]

    def _open(self, name: str) -> Storage:
        member = self._members.get(name)
        if member is None:
            raise damage(self.blob.name, f"its member {name} is missing")
        if member.compress_type != zipfile.ZIP_STORED:
            raise Refusal(f"{self.blob.name} was zipped again. Use the file that torch wrote.")
        start = self._start_by_torchs_rule(member) or self._start_by_header(member)
        blob = self.blob.part(start, member.file_size, f"{self.blob.name} (member {name})")
        return Storage(blob, member.CRC if self._has_checksums else None)

    def _start_by_torchs_rule(self, member: zipfile.ZipInfo) -> int | None:
        """torch pads its data to 64 bytes, and puts a descriptor between it and the next member.
        That spares a request for each tensor, and the checksum will show that it was right."""
        following = self._following.get(member.header_offset)
        if not (following and member.flag_bits & _HAS_DESCRIPTOR and self._has_checksums):
            return None
        starts = (following - descriptor - member.file_size for descriptor in (16, 24))
        earliest = member.header_offset + 30 + len(member.filename)
        return next((at for at in starts if at % 64 == 0 and 0 <= at - earliest < 128), None)

    def _start_by_header(self, member: zipfile.ZipInfo) -> int:
        header = self.blob.read(member.header_offset, 30)
        if header[:4] != MAGIC:
            raise damage(self.blob.name, f"its member {member.filename} has no header")
        return member.header_offset + 30 + int(sum(struct.unpack("<HH", header[26:])))
