"""What is measured. Widths are those of real models; depth sets the size."""

from dataclasses import dataclass

from benchmarks import widths

MISTRAL_7B = {"hidden": 4096, "ffn": 14336, "heads": 32, "groups": 8, "window_size": [4095, 0]}
QWEN_SMALL = {"hidden": 1024, "ffn": 3072, "heads": 16, "groups": 8, "window_size": [4095, 0]}
MANY_EXPERTS = {"hidden": 2048, "ffn": 768, "heads": 16, "groups": 4, "num_moe_experts": 128}
TINY_EXPERTS = {"hidden": 16, "ffn": 8, "heads": 2, "groups": 2, "num_moe_experts": 256}
MIXED_LENGTHS = (2000, 300, 700, 100, 500, 1000)
T5_XL = {"hidden": 2048, "ffn": 5120, "heads": 32, "head_dim": 64}
T5_LARGE = {"hidden": 1024, "ffn": 2816, "heads": 16, "head_dim": 64}
T5_SMALL = {"hidden": 512, "ffn": 1024, "heads": 6, "head_dim": 64}


@dataclass(frozen=True)
class Case:
    name: str
    size: str
    model: str  # gpt, nemo-t5, t5x or bridge
    sizes: dict[str, object]
    layout: str = "ckpt"
    ranks: int = 1
    archive: str | None = "tar"  # or gzip
    rows: int = 32000
    dtype: str | None = None
    parity: bool = False  # besides `inspect` and `convert --no-parity`
    every_interface: bool = False
    fits_in_memory: bool = True  # twice, as the lean script needs
    tokenizer: tuple[int, int] = (0, 0)  # for bridge, its tokens and merges
    adapter_rank: int = 0  # the checkpoint is then the base of a LoRA adapter, which is merged
    record_tokens: tuple[int, ...] = ()  # the converted folder is then evaluated on such records

    @property
    def key(self) -> str:
        return f"{self.size}/{self.name}"

    @property
    def has_baseline(self) -> bool:
        """The lean script does not know Bridge's families. Only the gate checks those."""
        return self.model != "bridge"

    @property
    def lean(self) -> bool:
        return self.has_baseline and self.fits_in_memory


def _each_container(
    size: str, gpt: dict, experts: dict, t5: dict, t5x: dict, rows: int
) -> list[Case]:
    return [
        Case("nemo-single-file", size, "gpt", gpt, parity=True, every_interface=True),
        Case("nemo-to-float16", size, "gpt", gpt, dtype="float16"),
        Case("nemo-8-ranks", size, "gpt", gpt, ranks=8),
        Case("nemo-torch-dist", size, "gpt", gpt, "torch_dist", ranks=2),
        Case("nemo-zarr", size, "gpt", gpt, "zarr", ranks=2),
        Case("nemo-gzip", size, "gpt", gpt, archive="gzip"),
        Case("128-experts", size, "gpt", experts, "torch_dist", parity=True),
        Case("nemo-t5", size, "nemo-t5", t5, ranks=2, rows=32256, parity=True),
        Case("t5x-gzip", size, "t5x", t5x, "gzip", rows=rows, parity=True),
        Case("t5x-to-bfloat16", size, "t5x", t5x, "gzip", rows=rows, dtype="bfloat16"),
        Case("t5x-ocdbt", size, "t5x", t5x, "ocdbt", rows=rows),
    ]


CASES = [
    *_each_container(
        "300MB",
        QWEN_SMALL | {"layers": 7},
        MANY_EXPERTS | {"layers": 2, "hidden": 512, "ffn": 256},
        T5_LARGE | {"layers": 3},
        T5_SMALL | {"layers": 8},
        rows=32128,
    ),
    *_each_container(
        "3GB",
        MISTRAL_7B | {"layers": 6},
        MANY_EXPERTS | {"layers": 2},
        T5_XL | {"layers": 12},
        T5_LARGE | {"layers": 10},
        rows=256384,
    ),
    Case("lora-merge", "3GB", "gpt", MISTRAL_7B | {"layers": 6}, adapter_rank=32),
    *(
        Case(name, "widths", "bridge", model, archive=None, parity=True, tokenizer=tokenizer)
        for name, model, tokenizer in [
            ("gpt-oss-20b", widths.GPT_OSS_20B, (200_019, 446_189)),
            ("deepseek-v3", widths.DEEPSEEK_V3, (128_815, 127_741)),
            ("qwen3-next-80b", widths.QWEN3_NEXT_80B, (151_669, 151_387)),
            ("nemotron-h-8b", widths.NEMOTRON_H_8B, (131_072, 269_443)),
        ]
    ),
    *(
        Case(name, "evaluate", "gpt", MISTRAL_7B | {"layers": layers}, record_tokens=tokens)
        for name, layers, tokens in [
            ("2-layers", 2, MIXED_LENGTHS),
            ("8-layers", 8, MIXED_LENGTHS),
            ("2-layers-short-records", 2, tuple(range(8, 88))),
            ("2-layers-one-long-record", 2, (8000,)),
        ]
    ),
    Case("2-layers", "limits", "gpt", MISTRAL_7B | {"layers": 2}, parity=True),
    Case("8-layers", "limits", "gpt", MISTRAL_7B | {"layers": 8}, parity=True),
    Case(
        "256000x8192-embedding",
        "limits",
        "gpt",
        {
            "layers": 1,
            "hidden": 8192,
            "ffn": 1024,
            "heads": 64,
            "groups": 8,
            "share_embeddings_and_output_weights": True,
        },
        rows=256000,
    ),
    *(
        Case(name, "index", "gpt", TINY_EXPERTS | {"layers": n}, "torch_dist", 2, None, 384)
        for name, n in [("376000-chunks", 61), ("1000000-chunks", 163)]
    ),
    *(
        Case(name, "bucket", "gpt", QWEN_SMALL | {"layers": 35}, layout, 8, archive)
        for name, layout, archive in [
            ("torch-dist", "torch_dist", None),
            ("rank-files", "ckpt", None),
            ("nemo-archive", "ckpt", "tar"),
        ]
    ),
    Case("mistral-7b", "machine", "gpt", MISTRAL_7B | {"layers": 32}, "torch_dist", 1, None),
    Case(
        "nemo-torch-dist",
        "30GB",
        "gpt",
        MISTRAL_7B | {"layers": 68},
        "torch_dist",
        2,
        None,
        fits_in_memory=False,
    ),
]
BY_KEY = {case.key: case for case in CASES}
