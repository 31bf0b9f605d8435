"""As a program: writes a case's checkpoint to the given path."""

import random
import re
import sys
from functools import partial
from pathlib import Path

from isal import igzip
from tokenizers import Tokenizer

import unshard
from benchmarks import large_index
from benchmarks.cases import BY_KEY, Case
from tests.support import adapters, megatron_writer, random_bridge, random_models, t5x_writer


def write_adapter(config: dict, case: Case, base: Path) -> None:
    """On every linear layer. PEFT gets the same base and the same adapter in its own formats."""
    state, rank = {}, case.adapter_rank
    for key, weight in random_models.gpt_state(config, case.rows):
        if match := re.fullmatch(r"(.*)\.linear_(\w+)\.weight", key):
            path = f"{match[1]}.adapter_layer.lora_{adapters.IN_NEMO_1[match[2]]}_adapter"
            factors = adapters.random_factors(weight, rank)
            state |= {
                f"{path}.linear_{n}.weight": f for n, f in zip(("in", "out"), factors, strict=True)
            }
    config = config | {"peft": {"peft_scheme": "lora"}}
    adapter = megatron_writer.write_nemo(base.with_name("adapter"), config, state.items())
    unshard.convert(base, base.with_name("converted"), no_parity=True)
    unshard.convert(adapter, base.with_name("peft"), base=base, adapter=True, no_parity=True)


def write_text(case: Case, source: Path) -> None:
    """Beside the converted folder, with records of about the case's lengths."""
    folder = Path(unshard.convert(source, source.with_name("converted"), no_parity=True).out)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode(Path(random.__file__).read_text().replace("\n", " ")).ids
    lines = (tokenizer.decode(ids[n : 2 * n]) for n in case.record_tokens)
    source.with_name("text.txt").write_text("\n".join(lines))


def generate(case: Case, path: Path) -> None:
    if case.model == "bridge":
        tokenizer = random_bridge.byte_level_tokenizer(*case.tokenizer)
        megatron_writer.write_bridge(path, case.sizes, random_bridge.state(case.sizes), tokenizer)
        return
    if case.size == "index":
        large_index.write(path, case.sizes, case.ranks, case.rows)
        return
    if case.model == "t5x":
        t5x_writer.write_step(
            path, random_models.umt5_arrays(**case.sizes, rows=case.rows), case.layout
        )
        (path / "config.gin").write_text(random_models.UMT5_GIN)
        (path / "sentencepiece.model").write_bytes(
            random_models.sentencepiece_model(case.rows - 128, "UNIGRAM")
        )
        return
    if case.model == "gpt":
        config = random_models.gpt_config(**case.sizes)
        state, pieces = random_models.gpt_state(config, case.rows), case.rows
    else:
        config = random_models.nemo_t5_config(**case.sizes)
        state, pieces = (
            random_models.nemo_t5_state(config, case.rows),
            case.rows - 4,
        )  # NeMo adds four
    folder = path.with_suffix(".unpacked") if case.archive else path
    tokenizer = random_models.sentencepiece_model(pieces)
    megatron_writer.write_nemo(folder, config, state, case.layout, case.ranks, tokenizer)
    if case.archive:
        megatron_writer.pack(
            folder, path, partial(igzip.open, compresslevel=1) if case.archive == "gzip" else open
        )
    if case.adapter_rank:
        write_adapter(config, case, path)
    if case.record_tokens:
        write_text(case, path)


if __name__ == "__main__":
    generate(BY_KEY[sys.argv[1]], Path(sys.argv[2]))
