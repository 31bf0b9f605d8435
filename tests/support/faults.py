"""Faults to plant in a correct output folder.

Each changes an `Export` and returns the place that the gate has to name, or None where it does
not apply. Weights are changed in the second layer, so that naming the first block proves nothing.
"""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

HEAD, EMBEDDING, TOKENIZER = "the final norm and output head", "the embedding", "the tokenizer"
SPECIAL_IDS = "the special token ids"
FAULTS = {}


class Export:
    """A copy of an output folder, without its record."""

    def __init__(self, original, folder):
        self.folder = Path(
            shutil.copytree(original, folder, ignore=shutil.ignore_patterns("conversion"))
        )
        self.tensors = {
            k: t.clone() for k, t in load_file(self.folder / "model.safetensors").items()
        }
        self.files = {
            path.name: json.loads(path.read_bytes()) for path in self.folder.glob("*.json")
        }
        self.config = self.files["config.json"]
        self.is_t5 = "t5" in self.config["model_type"]
        self.is_gpt2 = self.config["model_type"] == "gpt2"
        self.stack = "encoder " if self.is_t5 else ""

    def save(self):
        tensors = {key: tensor.contiguous().clone() for key, tensor in self.tensors.items()}
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})
        for name, content in self.files.items():
            (self.folder / name).write_text(json.dumps(content))
        return self.folder

    def keys(self, pattern, layer=1):
        inside = rf"(encoder\.block|\blayers|\bh)\.{layer}\."
        return [key for key in self.tensors if re.search(inside, key) and re.search(pattern, key)]

    def matrices(self, role):
        """Views as [out, in], one for each expert."""
        if self.is_gpt2 and role in "qkv":
            return [self.tensors[self.keys(r"c_attn\.weight")[0]].T.chunk(3)["qkv".index(role)]]
        pattern = {
            "gate": "gate_proj|w1|wi_0",
            "up": "up_proj|w3|wi_1|wi|c_fc",
            "down": r"down_proj|w2|wo|mlp\.c_proj",
            "o": r"o_proj|o|attn\.c_proj",
        }.get(role, f"{role}_proj|{role}")
        found = [self.tensors[key] for key in sorted(self.keys(rf"\.({pattern})\.weight"))]
        return [matrix.T if self.is_gpt2 else matrix for matrix in found]

    def block(self, kind, layer=1):
        return f"{self.stack}layer {layer} {kind}"

    def key_in_config(self, *keys):
        return next((key for key in keys if key in self.config), None)


def fault(function):
    FAULTS[function.__name__] = function
    return function


def _exchange(one, other):
    kept = one.clone()
    one.copy_(other)
    other.copy_(kept)


@fault
def k_and_v_exchanged(export):
    _exchange(export.matrices("k")[0], export.matrices("v")[0])
    return export.block("attention")


@fault
def gate_and_up_exchanged(export):
    if gates := export.matrices("gate"):
        _exchange(gates[0], export.matrices("up")[0])
        return export.block("MLP")
    return None


@fault
def heads_interleaved_wrongly(export):
    (q,) = export.matrices("q")
    heads = export.config[export.key_in_config("num_attention_heads", "num_heads", "n_head")]
    q.copy_(q.unflatten(0, (-1, heads)).transpose(0, 1).flatten(0, 1).clone())
    return export.block("attention")


@fault
def ranks_joined_in_the_wrong_order(export):
    down = export.matrices("down")[0]
    down.copy_(down.roll(down.shape[1] // 2, 1))
    return export.block("MLP")


@fault
def two_layers_exchanged(export):
    for key in export.keys(""):
        _exchange(export.tensors[key], export.tensors[key.replace(".1.", ".0.", 1)])
    return export.block("attention", layer=0)


@fault
def a_square_matrix_transposed(export):
    (o,) = export.matrices("o")
    side = min(o.shape)  # all of it, where it is square
    o[:side, :side] = o[:side, :side].T.clone()
    return export.block("attention")


@fault
def the_query_scale_missing(export):
    if export.is_t5:
        export.matrices("q")[0].mul_(export.config["d_kv"] ** 0.5)
        return export.block("attention")
    return None


@fault
def the_output_scale_missing(export):
    if export.is_t5:
        export.tensors["decoder.final_layer_norm.weight"] /= export.config["d_model"] ** 0.5
        return HEAD
    return None


@fault
def one_norm_off_by_one_percent(export):
    (key,) = export.keys(r"(post_attention_layernorm|ln_2|layer\.1\.layer_norm)\.weight")
    offset = float(export.config["model_type"] in ("gemma", "nemotron"))
    export.tensors[key] = ((export.tensors[key].float() + offset) * 1.01 - offset).to(
        export.tensors[key]
    )
    return export.block("MLP")


@fault
def a_tensor_missing(export):
    del export.tensors[export.keys(r"(down_proj|w2|wo|mlp\.c_proj)\.weight")[0]]
    return export.block("MLP")


@fault
def one_nan(export):
    export.matrices("up")[0][3, 5] = torch.nan
    return export.block("MLP")


@fault
def one_wrong_embedding_row(export):
    table = next(
        t for key, t in export.tensors.items() if re.search("embed_tokens|wte|shared.w", key)
    )
    table[-2] = table[-3]
    return EMBEDDING


@fault
def one_wrong_head_row(export):
    if "lm_head.weight" in export.tensors:
        export.tensors["lm_head.weight"][-2] = export.tensors["lm_head.weight"][-3]
        return HEAD
    return None


@fault
def one_wrong_expert(export):
    if len(ups := export.matrices("up")) > 1:
        ups[1].copy_(ups[0])
        return export.block("MLP")
    return None


@fault
def head_tied_or_untied_wrongly(export):
    export.config["tie_word_embeddings"] = not export.config["tie_word_embeddings"]
    return HEAD


@fault
def head_dropped_and_tied(export):
    if export.tensors.pop("lm_head.weight", None) is not None:
        export.config["tie_word_embeddings"] = True
        return HEAD
    return None


@fault
def rope_base(export):
    if "rope_theta" in export.config:
        export.config["rope_theta"] *= 2
        return export.block("attention", layer=0)
    return None


@fault
def rope_scaling_dropped(export):
    return export.block("attention", layer=0) if export.config.pop("rope_scaling", None) else None


@fault
def window_off_by_one(export):
    if export.config.get("sliding_window"):
        export.config["sliding_window"] -= 1
        return export.block("attention", layer=0)
    return None


@fault
def the_other_gelu(export):
    key = export.key_in_config("dense_act_fn", "hidden_act", "activation_function")
    if "gelu" in export.config[key]:
        export.config[key] = "gelu_new" if export.config[key] == "gelu" else "gelu_python"
        return export.block("MLP", layer=0)
    return None


@fault
def the_other_epsilon(export):
    key = export.key_in_config("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon")
    export.config[key] = 1e-6 if export.config[key] == 1e-5 else 1e-5
    return export.block("attention", layer=0)


@fault
def the_bucket_distance(export):
    if export.is_t5:
        export.config["relative_attention_max_distance"] += 8
        return export.block("attention", layer=0)
    return None


@fault
def top_k_renormalisation(export):
    if "norm_topk_prob" in export.config:
        export.config["norm_topk_prob"] = not export.config["norm_topk_prob"]
        return export.block("MLP", layer=0)
    return None


@fault
def the_wrong_eos(export):
    export.files["generation_config.json"]["eos_token_id"] = 7
    return SPECIAL_IDS


@fault
def the_wrong_decoder_start(export):
    if export.is_t5:
        export.files["generation_config.json"]["decoder_start_token_id"] += 1
        return SPECIAL_IDS
    return None


@fault
def token_ids_shifted_by_one(export):
    model = export.files["tokenizer.json"]["model"]
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):
        vocabulary.insert(10, vocabulary.pop())
    else:
        last = len(vocabulary) - 1
        model["vocab"] = {
            t: i if i < 10 else 10 if i == last else i + 1 for t, i in vocabulary.items()
        }
    return TOKENIZER


@fault
def sentinels_reversed(export):
    sentinels = [
        t for t in export.files["tokenizer.json"]["added_tokens"] if "extra_id" in t["content"]
    ]
    for token, content in zip(sentinels, [t["content"] for t in sentinels][::-1], strict=True):
        token["content"] = content
    return TOKENIZER if sentinels else None


@fault
def the_leading_space_rule_changed(export):
    tokenizer = export.files["tokenizer.json"]
    text = json.dumps([tokenizer["normalizer"], tokenizer["pre_tokenizer"]])
    changed = text.replace('"add_prefix_space": false', '"add_prefix_space": true')
    changed = changed.replace(
        '{"type": "Prepend", "prepend": "\\u2581"}', '{"type": "Sequence", "normalizers": []}'
    )
    tokenizer["normalizer"], tokenizer["pre_tokenizer"] = json.loads(changed)
    return TOKENIZER if changed != text else None
