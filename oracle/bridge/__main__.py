"""Record a Megatron-Bridge checkpoint of a tiny random model, with Megatron's logits."""

import argparse
import functools
import json
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from oracle.bridge import rank, shims, source
from oracle.recording import TEXTS, Failed, run_ranks, write_description

TOLERANCE = 2e-5


def record(options: argparse.Namespace, scratch: Path) -> str:
    """Returns the case's outcome."""
    torch.set_num_threads(1)  # ranks are forked, and thread pools do not survive that
    folder, settings = scratch / rank.SOURCE, json.loads(options.config.read_text())
    load = transformers.AutoTokenizer.from_pretrained
    tokenizer = load(options.tokenizer) if options.tokenizer else source.tiny_tokenizer()
    torch.manual_seed(options.seed)
    source.write(folder, settings, tokenizer, dict(options.gain))
    if options.keep_source:
        shutil.copytree(folder, options.keep_source, dirs_exist_ok=True)
    work = functools.partial(rank.run, options, torch.randint(len(tokenizer), (2, 40)))
    run_ranks(work, options.pp * max(options.tp, options.ep), scratch)

    expected = load_file(scratch / rank.EXPECTED)
    error, settings = source.logit_error(folder, expected, {}, {})
    print(f"{options.out.name}: the imported model is off by {error:.1e}")
    if options.proof or options.proof_scale:
        changes, factors = dict(options.proof), dict(options.proof_scale)
        error, settings = source.logit_error(folder, expected, changes, factors)
        print(f"{options.out.name}: with the proof's changes it is off by {error:.1e}")

    description = _describe(options, next(scratch.glob("*/iter_*")), error, settings)
    shutil.copytree(scratch / rank.CHECKPOINT, options.out / rank.CHECKPOINT)
    shutil.copy(scratch / rank.EXPECTED, options.out)
    write_description(options.out, description)
    return description["outcome"]


def _describe(
    options: argparse.Namespace, saved: Path, error: float, settings: dict[str, Any]
) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved / "tokenizer")
    nested = "\n  transformer:\n" in (saved / "run_config.yaml").read_text()
    changed = "".join(f", {key}={json.dumps(value)}" for key, value in options.set)
    solved = "convert" if error <= TOLERANCE else "unsolved"
    return {
        "name": options.out.name,
        "checkpoint": rank.CHECKPOINT,
        "written_by": (
            f"Megatron-Bridge {version('megatron-bridge')} (AutoBridge import, "
            f"{'ModelConfig' if nested else 'provider'} API, save_megatron_model) with "
            f"megatron-core {version('megatron-core')} on torch {torch.__version__}, "
            f"TP={options.tp} PP={options.pp} EP={options.ep}{changed}; logits from the Megatron "
            f"model's fp32 forward in the saving processes. Shims: {shims.summary(settings)}."
        ),
        "outcome": "refuse" if options.refuse else solved,
        "hf_architecture": None if options.refuse else settings["architectures"][0],
        "refuse_because": options.refuse,
        "vocab_size": len(tokenizer),
        "tokenizer_samples": [
            {"text": text, "ids": tokenizer(text, add_special_tokens=False).input_ids}
            for text in TEXTS
        ],
        "special_token_ids": {
            name: getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk")
        },
        "needs": None,
        "notes": (
            f"{options.notes} Transformers {transformers.__version__} with hf_config and "
            f"hf_weight_factors is within {error:.1e} (eager attention)."
        ).strip(),
        "hf_config": settings,
        "hf_weight_factors": dict(options.proof_scale),
    }


def _pair(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    try:
        return key, json.loads(value)
    except json.JSONDecodeError:
        return key, value


def _path(text: str) -> Path:
    return Path(text).resolve()  # ranks work in another folder


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m oracle.bridge", description=__doc__)
    add = parser.add_argument
    add("out", type=_path, help="the case folder to make")
    add("config", type=_path, help="a Transformers config with model_type and tiny sizes")
    for name, kind in (("tp", "tensor"), ("pp", "pipeline"), ("ep", "expert")):
        add(f"--{name}", type=int, default=1, help=f"{kind} parallel size")
    for name, form, meaning in (
        ("--set", "FIELD=JSON", "change Megatron's config before the model is built"),
        ("--gain", "REGEX=FACTOR", "scale tensors before the import, to reach a clamp, say"),
        ("--proof", "FIELD=JSON", "change the Transformers config, in the proof only"),
        ("--proof-scale", "REGEX=FACTOR", "scale tensors, in the proof only"),
    ):
        add(name, type=_pair, action="append", default=[], metavar=form, help=meaning)
    add("--refuse", help="why no Transformers class can express this case")
    add("--provider", action="store_true", help="use the provider API, as older releases do")
    add("--tokenizer", type=_path, help="a Transformers tokenizer (default: a tiny BPE)")
    add("--keep-source", type=_path, help="keep the imported Transformers folder here")
    add("--export", type=_path, help="write Bridge's own export here")
    add("--seed", type=int, default=0, help="for the weights and the inputs")
    add("--notes", default="", help="for case.json")
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists. Delete it, or choose another folder.")
    shims.install()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return 1 if record(options, Path(scratch)) == "unsolved" else 0
    except Failed as failure:
        raise SystemExit(f"{options.out.name}: {failure}") from None


if __name__ == "__main__":
    sys.exit(main())
