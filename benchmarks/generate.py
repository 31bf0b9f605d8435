"""As a program: writes a case's checkpoint to the given path."""

import sys
from functools import partial
from pathlib import Path

from isal import igzip

from benchmarks.cases import BY_KEY, Case
from tests.support import megatron_writer, random_bridge, random_models, t5x_writer


def generate(case: Case, path: Path) -> None:
    if case.model == "bridge":
        tokenizer = random_bridge.byte_level_tokenizer(*case.tokenizer)
        megatron_writer.write_bridge(path, case.sizes, random_bridge.state(case.sizes), tokenizer)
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


if __name__ == "__main__":
    generate(BY_KEY[sys.argv[1]], Path(sys.argv[2]))
