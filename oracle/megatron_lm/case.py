"""What to record."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import Any

CHECKPOINT = "checkpoints"
TOKENIZER = "tokenizer.model"
SWEEP = Path(__file__).with_name("sweep.json")
# These come first, so a case's own flags win.
_ON_A_CPU = f"""
    --transformer-impl local --distributed-backend gloo --use-cpu-initialization
    --no-masked-softmax-fusion --no-rope-fusion --no-gradient-accumulation-fusion
    --no-persist-layer-norm --no-one-logger --micro-batch-size 2 --seq-length 40
    --train-iters 10 --lr 1e-4 --save-interval 10 --save {CHECKPOINT} --load {CHECKPOINT}
"""


@dataclass(frozen=True)
class Case:
    name: str
    flags: str
    tp: int = 1
    pp: int = 1
    ep: int = 1
    seed: int = 0
    no_tokenizer: bool = False
    te_names: bool = False
    no_query_norm: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    """Fields of the model's config, set after parsing as a training script would."""
    outcome: str = "convert"

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.ep

    @property
    def with_te(self) -> bool:
        return "--transformer-impl transformer_engine" in self.flags

    @property
    def with_fsdp(self) -> bool:
        return "--use-megatron-fsdp" in self.flags

    @property
    def is_t5(self) -> bool:
        return "--decoder-seq-length" in self.flags

    @property
    def recipe(self) -> dict[str, Any]:
        """All that decides the recording, in the form of a sweep's entry."""
        return {key: value for key, value in vars(self).items() if key != "name"}

    def command_line(self) -> list[str]:
        tokenizer = f"--tokenizer-type Llama2Tokenizer --tokenizer-model {TOKENIZER}"
        if self.no_tokenizer:
            tokenizer = "--tokenizer-type NullTokenizer --vocab-size 256"
        sizes = (
            f"--tensor-model-parallel-size {self.tp} --pipeline-model-parallel-size {self.pp} "
            f"--expert-model-parallel-size {self.ep}"
        )
        return shlex.split(f"{_ON_A_CPU} {tokenizer} {sizes} {self.flags}")


def read_sweep(file: Path = SWEEP) -> list[Case]:
    """In flags, `$name` stands for the flags of an earlier entry of `bases`."""
    sweep = json.loads(file.read_text(encoding="utf-8"))
    bases: dict[str, str] = {}
    for name, flags in sweep.get("bases", {}).items():
        bases[name] = Template(flags).substitute(bases)
    return [
        Case(name, **entry | {"flags": Template(entry["flags"]).substitute(bases)})
        for name, entry in sweep["cases"].items()
    ]
