"""What a run's settings say about its adapter."""

from dataclasses import dataclass

from unshard.sources.settings import Settings, show

INTERLEAVES = "canonical_lora_interleaves"
_CLASSES = ("LoRA", "CanonicalLoRA", "DoRA")
_WITHOUT_EFFECT = {  # on the function, or with one that the tensors show
    *("_target_", "_call_", "dim", "target_modules", "exclude_modules", "canonical_mapping"),
    *("params_to_save", "dropout", "dropout_position", "lora_A_init_method", "lora_B_init_method"),
    *("lora_dtype", "a2a_experimental", "sequence_parallel_input_regather", "normalize_moe_lora"),
    *("share_expert_adapters", "use_transformer_engine_op_fuser"),
}


@dataclass(frozen=True)
class Scheme:
    alpha: float | None  # without one, the scale is 1
    trained_on: str = ""
    by_root_of_rank: bool = False  # the scale is alpha / sqrt(rank), not alpha / rank
    # Whether the results of separate q, k and v adapters are put in the order of the fused layer's.
    interleaves: bool | None = None

    def scale(self, rank: int) -> float:
        return (self.alpha or rank) / (rank**0.5 if self.by_root_of_rank else rank)


def of_a_class(settings: Settings, key: str, trained_on: str, interleaves: bool | None) -> Scheme:
    """NeMo 2 and Bridge dump the object that wrapped the model. `key` holds it."""
    name = (settings.text(f"{key}._target_") or "").rpartition(".")[2]
    if name not in _CLASSES:
        settings.refuse(f"{key} is {show(name)}. Of adapters, only {', '.join(_CLASSES)} convert.")
        return Scheme(None)
    for other in settings.peek(key).keys() - _WITHOUT_EFFECT - {"alpha"}:
        if not {other, f"{key}.{other}"} & set(settings.supplied.ignored):
            settings.require_off(f"{key}.{other}", why="unshard does not know such an adapter.")
    alpha = settings.number(f"{key}.alpha")
    if interleaves is None and name == "CanonicalLoRA":
        interleaves = settings.peek(INTERLEAVES)
    return Scheme(alpha, trained_on, interleaves=interleaves)


def of_nemo_1(settings: Settings) -> Scheme:
    why = "Of adapters, only lora converts."
    settings.require_off("peft.peft_scheme", "lora", why=why, default="missing")
    why = "Its layers share one adapter, which does not convert."
    settings.require_off("peft.lora_tuning.weight_tying", why=why)
    alpha = settings.optional_number("peft.lora_tuning.alpha")
    return Scheme(alpha, settings.text("restore_from_path") or "", interleaves=True)
