"""Judges a converted folder against its case, with Transformers alone.

As a program it answers one request a line, so that another release of Transformers can judge too.
"""

import contextlib
import json
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

# Right conversions are within 2e-5, and the faintest known fault costs 3.5e-4.
TOLERANCE = 1e-4
_GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


class Wrong(Exception):
    """The outcome is not the recorded one."""


def read_case(case: Path) -> dict[str, Any]:
    return json.loads((case / "case.json").read_text(encoding="utf-8"))


def judge(out: Path, case: Path) -> float:
    """The largest error of any logit. Raises `Wrong`, or whatever Transformers raises."""
    facts, inputs = read_case(case), load_file(case / "expected.safetensors")
    recorded = inputs.pop("logits")
    inputs.pop("encoder_hidden_states", None)
    has_encoder = "decoder_input_ids" in inputs
    model = _load(out, has_encoder)
    with torch.no_grad():
        logits = model(**inputs).logits
    rows = logits.shape[-1]
    if not facts["vocab_size"] <= rows <= recorded.shape[-1]:  # padding may be kept or cut
        raise Wrong(f"it has {rows} rows for {facts['vocab_size']} tokens")
    error = (logits - recorded[..., :rows]).abs().max().item()
    if not error <= TOLERANCE:  # also NaN
        raise Wrong(f"the logits are off by {error:.1e}")
    _judge_cache(model, inputs["input_ids"][:1, :-4])
    if has_encoder:
        _judge_search(model, inputs["input_ids"][:1], facts["special_token_ids"]["decoder_start"])
        _judge_decoding(model, inputs, recorded[..., :rows])
    if facts["tokenizer_samples"]:
        _judge_tokens(out, facts, model.generation_config.eos_token_id)
    return error


def explain(error: Exception) -> str:
    """One line. For a crash it says where."""
    text = " ".join(str(error).split())
    if isinstance(error, Wrong):
        return text
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {text}"


def quieten() -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)  # more are slower on models this small


def _load(out: Path, has_encoder: bool) -> Any:
    auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model, loading = auto.from_pretrained(out, dtype=torch.float32, output_loading_info=True)
    if complaints := {kind: found for kind, found in loading.items() if found}:
        raise Wrong(f"it loads with complaints: {complaints}")
    if model.config.architectures != [type(model).__name__]:
        raise Wrong(f"{model.config.architectures} loads as {type(model).__name__}")
    return model.eval()


def _judge_cache(model: Any, ids: torch.Tensor) -> None:
    steps = {"min_new_tokens": 3, "max_new_tokens": 3, **_GREEDY}
    cached, plain = (
        model.generate(ids, attention_mask=torch.ones_like(ids), use_cache=on, **steps).logits[1]
        for on in (True, False)
    )
    if not (error := (cached - plain).abs().max().item()) <= TOLERANCE:
        raise Wrong(f"with a cache, generate() is off by {error:.1e}")


def _judge_decoding(model: Any, inputs: dict[str, torch.Tensor], recorded: torch.Tensor) -> None:
    """Steers generate() along the recorded tokens: one at a time, cached, in a padded batch."""
    tokens, source = inputs["decoder_input_ids"], inputs["input_ids"]
    steps = tokens.shape[1] - 1
    found = model.generate(
        source,
        attention_mask=inputs["attention_mask"],
        decoder_start_token_id=tokens[:, 0].tolist(),
        prefix_allowed_tokens_fn=lambda row, so_far: [int(tokens[row, len(so_far)])],
        eos_token_id=recorded.shape[-1],  # no such token, so that no row ends early
        max_new_tokens=steps,
        use_cache=True,
        **_GREEDY,
    )
    error = (torch.stack(found.logits, 1) - recorded[:, :steps]).abs().max().item()
    if not error <= TOLERANCE:
        raise Wrong(f"token by token, the logits are off by {error:.1e}")


def _judge_search(model: Any, ids: torch.Tensor, start: int | None) -> None:
    """Left to itself, generate() must start as training did, and bar or force no token."""
    first = int(model.generate(ids, max_new_tokens=1, **_GREEDY).sequences[0, 0])
    if start is not None and first != start:
        raise Wrong(f"the decoder starts with {first}, not {start}")
    echo = torch.cat([torch.tensor([[first]]), ids[:, :4]], 1)  # Blenderbot bars that by default
    found = model.generate(
        ids, decoder_input_ids=echo, max_new_tokens=1, output_scores=True, **_GREEDY
    )
    if not torch.equal(found.scores[0], found.logits[0]):
        raise Wrong("the folder's generation settings change the scores")


def _judge_tokens(out: Path, facts: dict[str, Any], stops: int | list[int] | None) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    for sample in facts["tokenizer_samples"]:
        ids = tokenizer(sample["text"], add_special_tokens=False).input_ids
        if ids != sample["ids"]:
            raise Wrong(f"{sample['text']!r} becomes {ids}, not {sample['ids']}")
    end = facts["special_token_ids"]["eos"]
    if tokenizer.eos_token_id != end:
        raise Wrong(f"the tokenizer ends a text with {tokenizer.eos_token_id}, not {end}")
    if end not in (stops if isinstance(stops, list) else [stops]):
        raise Wrong(f"generation stops on {stops}, not {end}")


def _serve(release: str) -> None:
    if not transformers.__version__.startswith(release):
        raise SystemExit(f"This is Transformers {transformers.__version__}, not {release}.")
    quieten()
    for request in sys.stdin:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                answer: float | str = judge(*map(Path, json.loads(request)))
        except Exception as error:
            answer = explain(error)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
