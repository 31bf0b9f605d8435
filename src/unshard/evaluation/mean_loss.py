"""Opens the model and its tokenizer, and scores a whole text."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from unshard.containers.tensor import Tensor
from unshard.errors import Refusal, some
from unshard.evaluation.pieces import Cutter
from unshard.evaluation.result import Evaluation
from unshard.evaluation.scoring import Scorer
from unshard.evaluation.text import Text
from unshard.parity import read_ahead
from unshard.parity.candidate import Candidate
from unshard.parity.torch_state import choose_device, plain_float32


def measure(
    config: dict[str, Any],
    tensors: Mapping[str, Tensor],
    adapter_config: dict[str, Any] | None,
    tokenizer_folder: Path,
    text: Text,
    device_name: str,
    progress: Callable[[float], None],
) -> Evaluation:
    device = choose_device(device_name)
    with plain_float32(device), read_ahead.pool():
        candidate = Candidate(config, tensors, device, adapter_config)
        _require_predicting(candidate)
        tokenizer = _tokenizer(tokenizer_folder)
        text.require_suited(candidate.config.is_encoder_decoder, bool(tokenizer.chat_template))
        cutter = Cutter(tokenizer, candidate.config)
        # A first reading, so that a line that does not suit the model is named at once.
        tokens = sum(len(piece.labels) for piece in cutter.pieces(text))
        if not tokens:
            raise Refusal(f"No record of {text.file} has a second token to predict.")
        notes = cutter.notes()
        if unused := [key for key in tensors if key not in candidate.loading.homes]:
            notes.append(f"Its class does not use these tensors: {some(unused, 3)}.")

        def advance(before: int, count: int, share: float) -> None:
            progress((before + share * count) / tokens)

        scorer, total, done = Scorer(candidate), 0.0, 0
        for pieces in scorer.passes(cutter.pieces(text)):
            count = sum(len(piece.labels) for piece in pieces)
            total += scorer.total_loss(pieces, partial(advance, done, count))
            done += count
            if not math.isfinite(total):
                raise Refusal("The loss is not finite: the model computes NaN or infinity.")
    return Evaluation(total / tokens, tokens, text.digest, notes)


def _require_predicting(candidate: Candidate) -> None:
    named = candidate.written_config.get("architectures") or [type(candidate.model).__name__]
    if not named[0].endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        raise Refusal(f"The folder holds a {named[0]}, which predicts no next token.")
    if faults := list(candidate.loading.faults.values()):
        raise Refusal(f"The folder's weights do not fit its config.json: {some(faults, 3)}.")


def _tokenizer(folder: Path) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise Refusal(f"The folder's tokenizer does not load: {error!s:.300}") from error
