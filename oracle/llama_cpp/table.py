"""Holds the table in engines/llama_cpp.py to the real converter and the real library.

Each config gets random weights. It needs the llama-cpp-python package of that source.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import llama_cpp
import numpy as np
import torch
import transformers

from oracle.llama_cpp.variants import LENGTH, ROWS, expected, models_in, nearest_configs, variants
from tests.support.cases import FIXTURES

NOISE = 3e-3  # of the logits' size. Its GELU is a table of float16 values.
IDS = np.random.default_rng(0).integers(1, ROWS, LENGTH, dtype=np.int32)


def write_random_model(config, folder):
    """Returns its logits."""
    (folder / "config.json").write_text(json.dumps(config))
    loaded = transformers.AutoConfig.from_pretrained(folder, attn_implementation="eager")
    loaded.time_step_min = 1e-3  # Mamba's first weights come from its logarithm
    torch.manual_seed(0)
    model = getattr(transformers, config["architectures"][0])(loaded).eval()
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "bias" not in name:
            weight.data.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokens = {"model": {"vocab": [""] * ROWS}, "added_tokens": []}  # Gemma's converter counts them
    (folder / "tokenizer.json").write_text(json.dumps(tokens))
    (folder / "config.json").write_text(json.dumps(config))
    return logits_in_transformers(model)


def logits_in_transformers(model):
    ids = torch.tensor(IDS[None]).long()
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(ids, **more).logits[0].numpy()


def convert(folder, file):
    """As convert_hf_to_gguf.py does, but with no vocabulary: it takes only those that it knows."""
    import conversion
    import gguf

    config = json.loads((folder / "config.json").read_text())

    def no_vocabulary(self):
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(config["vocab_size"])

    converter = conversion.get_model_class(config["architectures"][0])
    converter.set_vocab, converter.no_mtp = no_vocabulary, converter.supports_mtp_export
    with torch.inference_mode():
        converter(folder, gguf.LlamaFileType.ALL_F32, file).write()


def logits_in_llama_cpp(file):
    options = llama_cpp.llama_context_default_params()
    options.n_threads = options.n_threads_batch = 1
    options.type_k = options.type_v = llama_cpp.GGML_TYPE_F32
    options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    model = llama_cpp.llama_model_load_from_file(
        bytes(file), llama_cpp.llama_model_default_params()
    )
    if not (model and (context := llama_cpp.llama_init_from_model(model, options))):
        raise RuntimeError("not loaded")
    batch = llama_cpp.llama_batch_init(LENGTH, 0, 1)
    batch.n_tokens = LENGTH
    for at, token in enumerate(IDS):
        batch.token[at], batch.pos[at], batch.logits[at] = token, at, True
        batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
    failed = llama_cpp.llama_model_has_encoder(model) and llama_cpp.llama_encode(context, batch)
    if failed or llama_cpp.llama_decode(context, batch):
        raise RuntimeError("not computed")
    rows = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (LENGTH, rows))


def compare(folder, wanted):
    """An outcome and its evidence. In a process of its own, since llama.cpp may abort."""

    def run():
        os.environ["GGML_NO_BACKTRACE"] = "1"
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
        convert(folder, file)
        np.save(result, logits_in_llama_cpp(file))

    with tempfile.TemporaryDirectory() as work:
        log, file, result = (Path(work, name) for name in ("log", "model.gguf", "logits.npy"))
        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        process.join()
        if process.exitcode:
            lines = log.read_text(errors="replace").splitlines()
            told = (line for line in lines if any(w in line for w in ("rror", "ASSERT", "fatal")))
            return "rejected", next(told, "")[-140:]
        found = np.load(result)[:, : wanted.shape[1]]
    error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    return "same" if error < NOISE else "other", f"{error:.1e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="llama.cpp's folder")
    parser.add_argument("model_types", nargs="*", help="only these")
    parser.add_argument("--fixtures", type=Path, default=FIXTURES)
    given = parser.parse_args()
    sys.path[:0] = [given.source, f"{given.source}/gguf-py"]
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for nearest in nearest_configs(list(models_in(given.fixtures))):
        if given.model_types and nearest["model_type"] not in given.model_types:
            continue
        for change, config in variants(nearest):
            with tempfile.TemporaryDirectory() as work:
                outcome, evidence = compare(Path(work), write_random_model(config, Path(work)))
            said = next(iter(expected(config)), "same")
            counts[outcome if outcome == said else "wrong"] += 1
            verdict = "" if outcome == said else f"WRONG, the table says {said}: "
            print(f"{verdict}{config['model_type']} {change}: {outcome} ({evidence})", flush=True)
    print(dict(counts))
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
