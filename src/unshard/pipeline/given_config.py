"""A config.json that the user wrote for a T5 model. It only fills the checkpoint's gaps."""

from typing import Any

from unshard.containers.documents import read_typed_json
from unshard.containers.inputs import Inputs
from unshard.containers.place import open_place
from unshard.errors import Causes, Refusal
from unshard.pipeline.options import Options
from unshard.sources.settings import show

_LAYER_SIZES = (
    *("d_model", "d_ff", "d_kv", "num_heads", "num_layers", "num_decoder_layers"),
    "relative_attention_num_buckets",
)
_ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
    "kv_dim": "d_kv",
}
_NOT_THE_FUNCTION = ("use_cache", "is_encoder_decoder", "dropout_rate", "torch_dtype")


def read(options: Options, inputs: Inputs) -> dict[str, Any]:
    if not options.given_config:
        return {}
    place = open_place(options.given_config, inputs)
    file = place / "config.json" if place.is_dir() else place
    if not file.exists():
        raise Refusal(f"The config {file} does not exist.")
    return read_typed_json(file)


def as_training_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Under T5X's names. NeMo always stores its settings."""
    if not given:
        return {}
    class_default = "relu" if given.get("model_type") == "t5" else "gated-gelu"
    kind, _, activation = str(given.get("feed_forward_proj", class_default)).rpartition("-")
    activation = str(given.get("dense_act_fn", activation))
    activation = "gelu" if activation.startswith("gelu") else activation  # T5X has only one GELU
    return {
        "mlp_activations": [activation, "linear"]
        if given.get("is_gated_act", kind)
        else [activation],
        "max_distance": given.get("relative_attention_max_distance"),
        "epsilon": given.get("layer_norm_epsilon"),
    }


def compare(given: dict[str, Any], options: Options, config: dict[str, Any]) -> list[str]:
    """Refuses layer sizes that contradict the checkpoint. Returns notices of other differences."""
    causes, notices = Causes(), []
    stated = [(f"{key} in the given config.json", key, value) for key, value in given.items()]
    stated += [(f"--{key}", key, value) for key, value in options.given_sizes.items()]
    for where, key, value in stated:
        key = _ALIASES.get(key, key)
        if (
            value is None
            or config.get(key, value) in (value, _as_number(value))
            or key in _NOT_THE_FUNCTION
        ):
            continue
        difference = f"{where} is {show(value)}, but the checkpoint gives {show(config[key])}"
        if key in _LAYER_SIZES:
            causes.append(f"{difference}. It seems to belong to another model.")
        else:
            notices.append(f"{difference}, which was used.")
    causes.refuse_if_any()
    return notices


def _as_number(value: Any) -> Any:
    """People put numbers in quotes."""
    try:
        return float(value)
    except TypeError, ValueError:
        return value
