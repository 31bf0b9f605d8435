"""What a user gets without asking: where generation starts and stops, its rules, and the context.

A default that rules out an answer of the source is a fault. One that only steers sampling, which
any call can override, gets a note.
"""

import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import transformers

from unshard.errors import some
from unshard.parity.comparison import Comparison
from unshard.parity.text import SourceText

SPECIAL_IDS, GENERATION, CONTEXT = "the special token ids", "generation", "the context"
LOADING = "how config.json loads"
_STEERING = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "repetition_penalty", "encoder_repetition_penalty"),
    *("num_beams", "length_penalty", "early_stopping", "num_return_sequences"),
    *("no_repeat_ngram_size", "max_length", "max_new_tokens", "min_length", "min_new_tokens"),
    *("use_cache", "cache_implementation", "bos_token_id", "pad_token_id"),
    *("renormalize_logits", "remove_invalid_values", "prefill_chunk_size", "low_memory"),
}
_CHECKED_ELSEWHERE = {"eos_token_id", "decoder_start_token_id", "transformers_version"}
_NOT_THE_TEXT = ("_", "output_", "return_", "disable_compile", "assistant_", "num_assistant_")


def check(comparison: Comparison, source: SourceText, saved: dict[str, Any] | None) -> None:
    """`saved` is the folder's generation_config.json."""
    _check_context(comparison)
    _check_loading(comparison)
    if not comparison.reference.model.head:
        return
    try:
        transformers.GenerationConfig(**deepcopy(saved or {}))
    except (ValueError, TypeError) as error:
        comparison.state(GENERATION, "generation_config.json", f"it does not load ({error})"[:300])
    # generate() reads generation_config.json, and config.json only where that file is missing.
    # Version 4 takes the rules in config.json too.
    config = comparison.candidate.config.to_dict() | comparison.candidate.written_config
    for values, file in [(config, "config.json"), (saved, "generation_config.json")]:
        if values is not None:
            is_decisive = saved is None or values is saved
            fault = next(_wrong_ids(values, source, is_decisive), "")
            comparison.state(SPECIAL_IDS, f"eos and the decoder's start in {file}", fault)
            _check_rules(comparison, source.generation, values, file, is_decisive)


def _check_context(comparison: Comparison) -> None:
    wanted = comparison.reference.model.context
    found = getattr(comparison.candidate.config, "max_position_embeddings", None)
    if wanted and found:
        difference = f"max_position_embeddings is {found:,}, where the source has {wanted:,}"
        comparison.state(CONTEXT, "config.json", difference if found < wanted else "")
        if found > wanted:
            comparison.notes.append(f"The context is longer: {difference}.")


def _check_loading(comparison: Comparison) -> None:
    """The keys of config.json that the gate overrides, or that only other loaders follow."""
    written, loaded = comparison.candidate.written_config, type(comparison.candidate.model).__name__
    for key in ("attn_implementation", "_attn_implementation"):
        if not re.fullmatch(r"None|eager|sdpa|flash_attention_\d", kind := str(written.get(key))):
            comparison.state(LOADING, key, f"it selects {kind:.60}, which was not what ran here")
    if written.get("architectures") not in (None, [loaded]):
        comparison.notes.append(f"config.json names another class than {loaded}, which was proven.")
    if "auto_map" in written:
        comparison.notes.append("config.json names code of its own (auto_map), which was not run.")
    if written.get("rope_parameters") and "rope_theta" not in written:
        comparison.note_fault_in_version_4("rope_parameters is ignored")


def _wrong_ids(values: dict[str, Any], source: SourceText, is_decisive: bool) -> Iterator[str]:
    eos, start = values.get("eos_token_id"), values.get("decoder_start_token_id")
    stops = eos if isinstance(eos, list) else [] if eos is None else [eos]
    lacks_eos = is_decisive and source.eos not in stops
    if source.eos is not None and (lacks_eos or any(s not in source.stop_ids for s in stops)):
        yield f"eos_token_id is {eos}, where the source stops on {source.stop_ids}"
    if source.decoder_start not in (None, start) and (is_decisive or start is not None):
        yield f"decoder_start_token_id is {start}, and the source's is {source.decoder_start}"


def _check_rules(
    comparison: Comparison,
    wanted: Mapping[str, Any],
    found: Mapping[str, Any],
    file: str,
    is_decisive: bool,
) -> None:
    blank = transformers.GenerationConfig()
    usual = blank._get_default_generation_params()

    def in_effect(values: Mapping[str, Any], key: str) -> Any:
        value = values.get(key)
        return None if value in (usual.get(key), [], {}) or value is False else value

    differing = [
        key
        for key in blank.to_dict()
        if key not in _CHECKED_ELSEWHERE
        and not key.startswith(_NOT_THE_TEXT)
        and in_effect(found, key) != in_effect(wanted, key)
        and (is_decisive or in_effect(found, key) is not None)
    ]
    rules = [key for key in differing if key not in _STEERING]
    fault = f"it differs from the source in {some(rules)}, which limits what can be generated"
    comparison.state(GENERATION, f"the rules in {file}", fault if rules else "")
    if differing and is_decisive and not rules:
        comparison.notes.append(f"{file} has other defaults than the source: {some(differing)}.")
