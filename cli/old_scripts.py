"""The command lines of three stand-alone conversion scripts, translated into our own."""

import argparse

_SOURCES = ("--nemo_model_path", "--input_name_or_path", "--t5x_checkpoint_path")
_SIZES = ("hidden_size", "num_heads", "kv_dim")
_PRECISIONS = {
    "32": "float32",
    "16": "float16",
    "16-mixed": "float16",
    "bf16": "bfloat16",
    "bf16-mixed": "bfloat16",
}


def translate(arguments: list[str]) -> list[str]:
    names = {argument.partition("=")[0] for argument in arguments}
    if arguments[:1] != ["convert"] or not names & set(_SOURCES):
        return arguments
    parser = argparse.ArgumentParser("unshard convert", allow_abbrev=False)
    parser.add_argument(*_SOURCES, dest="source", required=True)
    parser.add_argument("--output_path", "--pytorch_dump_path", dest="out", required=True)
    parser.add_argument("--hf_config_path", "--config_file", dest="config")
    parser.add_argument("--hf_model_path", "--hf_model_name", dest="fallback_tokenizer")
    parser.add_argument("--precision", choices=_PRECISIONS)
    parser.add_argument("--checkpoint_version", type=float)
    for size in _SIZES:
        parser.add_argument(f"--{size}", type=int)
    # The arrays show whether attention is scalable, so that flag has nothing left to say.
    for flag in ("--fix_qkv", "--is_encoder_only", "--scalable_attention"):
        parser.add_argument(flag, action="store_true")
    old, ordinary = parser.parse_known_args(arguments[1:])

    precision = old.precision or ("bf16" if "--input_name_or_path" in names else None)
    values = {
        "--dtype": _PRECISIONS.get(precision or ""),
        "--given-config": old.config,
        "--fallback-tokenizer": old.fallback_tokenizer,
        "--set": "checkpoint_version=1" if old.fix_qkv and old.checkpoint_version == 1 else None,
    }
    translated = [f"{option}={value}" for option, value in values.items() if value]
    translated += [
        f"--given-size={s}={getattr(old, s)}" for s in _SIZES if getattr(old, s) is not None
    ]
    translated += ["--encoder-only"] * old.is_encoder_only
    translated += ["--tokenizer-optional"] * ("--t5x_checkpoint_path" in names)
    return ["convert", *translated, *ordinary, "--", old.source, old.out]
