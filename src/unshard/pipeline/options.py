"""The options of one conversion, under the names that params.yaml and the Python API use."""

import os
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from unshard.errors import UsageError

DEFAULT_TOLERANCE = 1e-4
_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32"), "float32"),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}


@dataclass(frozen=True)
class Options:
    tokenizer: str | None = None
    no_tokenizer: bool = False
    no_parity: bool = False
    dtype: str | None = None
    encoder_only: bool = False
    max_shard_size: str = "5GB"
    device: str = "auto"
    tolerance: float = DEFAULT_TOLERANCE
    overwrite: bool = False
    expect: str | None = None
    set: dict[str, Any] = field(default_factory=dict)
    ignore_settings: list[str] = field(default_factory=list)
    base: str | None = None
    adapter: bool = False
    # What the command lines of the stand-alone scripts supply.
    given_config: str | None = None
    given_sizes: dict[str, int] = field(default_factory=dict)
    fallback_tokenizer: str | None = None
    tokenizer_optional: bool = False

    def __post_init__(self) -> None:
        normalize = partial(object.__setattr__, self)
        normalize("tokenizer", os.fspath(self.tokenizer) if self.tokenizer else None)
        normalize("expect", os.fspath(self.expect) if self.expect else None)
        normalize("base", os.fspath(self.base) if self.base else None)
        if isinstance(self.ignore_settings, str):
            raise UsageError(f"ignore_settings is a list of names: [{self.ignore_settings}].")
        normalize("ignore_settings", list(self.ignore_settings or ()))
        if self.dtype is not None:
            name = str(self.dtype).lower().removeprefix("torch.")
            if name not in _DTYPES:
                raise UsageError(f"dtype is {self.dtype}. Choose float32, float16 or bfloat16.")
            normalize("dtype", _DTYPES[name])
        normalize("device", self.device.lower())
        if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", self.device):
            raise UsageError(f"device is {self.device}. Choose auto, cpu, cuda or cuda:N.")
        if not 0 < self.tolerance < 1:
            raise UsageError(f"tolerance is {self.tolerance}. It is relative: above 0 and below 1.")
        if self.tokenizer and self.no_tokenizer:
            raise UsageError("--tokenizer and --no-tokenizer contradict each other.")
        if self.expect and self.no_parity:
            raise UsageError("--expect is part of parity, which --no-parity switches off.")
        parse_size(self.max_shard_size)


def parse_size(text: str | int) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", str(text).strip().upper())
    size = 0.0
    if match:
        number, prefix, is_binary = match.groups()
        size = float(number) * (1024 if is_binary else 1000) ** " KMGT".index(prefix or " ")
    if size < 1:
        raise UsageError(f"max_shard_size is {text}. Write it like 5GB, 500MB or 2GiB.")
    return int(size)
