"""Faults to plant in a correct output folder.

Each changes an `Export` and returns the place that the gate has to name, or None where it does
not apply. Weights are changed in a later layer, so that naming the first block proves nothing.
"""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

HEAD, EMBEDDING, TOKENIZER = "the final norm and output head", "the embedding", "the tokenizer"
SPECIAL_IDS, GENERATION, CONTEXT = "the special token ids", "generation", "the context"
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
        self.is_seq2seq = self.config.get("is_encoder_decoder", False)
        self.is_gpt2 = self.config["model_type"] == "gpt2"
        self.is_latent = "kv_lora_rank" in self.config
        self.has_norms_after = any("post_feedforward_layernorm" in key for key in self.tensors)
        self.stack = "encoder " if self.is_seq2seq else ""
        self.layer = 1  # where the last search for keys ended

    def save(self):
        tensors = {key: tensor.contiguous().clone() for key, tensor in self.tensors.items()}
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})
        for name, content in self.files.items():
            (self.folder / name).write_text(json.dumps(content))
        return self.folder

    def keys(self, pattern, first=1):
        """In the earliest layer from `first` on that has any. In a hybrid, not every layer has."""
        for layer in range(first, 8):
            inside = rf"(encoder\.block|(?<!decoder\.)\blayers|\bh)\.{layer}\..*({pattern})"
            if found := sorted(key for key in self.tensors if re.search(inside, key)):
                self.layer = layer
                return found
        return []

    def tensor(self, pattern):
        return next((self.tensors[key] for key in self.keys(pattern)), None)

    def matrices(self, role):
        """Views as [out, in], one for each expert."""
        if self.is_gpt2 and role in "qkv":
            return [self.tensor(r"c_attn\.weight").T.chunk(3)["qkv".index(role)]]
        if "swiglu_limit" in self.config and role in ("gate", "up", "down"):
            both = self.tensor("gate_up_proj$")
            stacks = {"gate": both[..., ::2], "up": both[..., 1::2]}
            return list(stacks.get(role, self.tensor("down_proj$")).mT)
        pattern = {
            "gate": "gate_proj|w1|wi_0",
            "up": "up_proj|w3|wi_1|wi|c_fc|fc1",
            "down": r"down_proj|w2|wo|mlp\.c_proj|fc2",
            "o": r"o_proj|o|attn\.c_proj|self_attn\.out_proj",
        }.get(role, f"{role}_proj|{role}_b_proj|{role}")
        found = [self.tensors[key] for key in self.keys(rf"\b({pattern})\.weight")]
        return [matrix.T if self.is_gpt2 else matrix for matrix in found]

    def scale_norm(self, pattern, factor):
        (key,) = self.keys(pattern)
        adding_one = ("gemma", "gemma2", "gemma3_text", "nemotron", "qwen3_next", "qwen3_5_.*")
        offset = float(bool(re.fullmatch("|".join(adding_one), self.config["model_type"])))
        self.tensors[key] = ((self.tensors[key].float() + offset) * factor - offset).to(
            self.tensors[key]
        )

    def first_scaled_block(self):
        """The first whose rope follows rope_theta and rope_scaling."""
        if "rope_local_base_freq" in self.config:
            return self.block("attention", self.config["layer_types"].index("full_attention"))
        return self.first_block("attention", "self_attn")

    def first_block(self, kind, pattern):
        self.keys(pattern, first=0)
        return self.block(kind)

    def block(self, kind, layer=None):
        return f"{self.stack}layer {self.layer if layer is None else layer} {kind}"

    def opening_block(self):
        kinds = {".0.linear_attn.": "delta net", ".0.mixer.A_log": "Mamba"}
        own = (kind for part, kind in kinds.items() if any(part in key for key in self.tensors))
        return self.block(next(own, "attention"), layer=0)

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
    if export.is_latent:  # each head's rows are its key's, then its value's
        rows = export.tensors[export.keys(r"kv_b_proj")[0]]
        heads = rows.unflatten(0, (export.config["num_attention_heads"], -1))
        heads.copy_(heads.roll(export.config["v_head_dim"], 1))
        return export.block("attention")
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
    heads = export.config[
        export.key_in_config(
            "num_attention_heads", "num_heads", "n_head", "encoder_attention_heads"
        )
    ]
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
        if key.replace(".1.", ".0.", 1) in export.tensors:  # another kind of layer has other names
            _exchange(export.tensors[key], export.tensors[key.replace(".1.", ".0.", 1)])
    return export.opening_block()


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
    names = ("pre_feedforward_layernorm", "post_feedforward_layernorm", "post_attention_layernorm")
    names += ("ln_2", r"layer\.1\.layer_norm", "final_layer_norm", r"(?<=\d\.)norm")
    patterns = [rf"{name}\.weight" for name in names]
    export.scale_norm(next(filter(export.keys, patterns)), 1.01)
    return export.block("MLP")


@fault
def a_tensor_missing(export):
    del export.tensors[export.keys(r"(down_proj|w2|wo|mlp\.c_proj|fc2)(\.weight)?$")[0]]
    return export.block("MLP")


@fault
def one_nan(export):
    export.matrices("up")[0][3, 5] = torch.nan
    return export.block("MLP")


@fault
def one_wrong_embedding_row(export):
    table = next(
        t
        for key, t in export.tensors.items()
        if re.search("embed_tokens|embeddings|wte|shared.w", key)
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
    if export.config["model_type"] == "nemotron_h":  # which never ties
        return None
    export.config["tie_word_embeddings"] = is_tied = not export.config["tie_word_embeddings"]
    return EMBEDDING if export.config["model_type"] == "blenderbot" and not is_tied else HEAD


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
        return export.first_scaled_block()
    return None


@fault
def rope_scaling_dropped(export):
    if export.config.get("rope_scaling"):
        export.config["rope_scaling"] = {"rope_type": "default"}
        return export.first_scaled_block()
    return None


@fault
def window_off_by_one(export):
    if export.config.get("sliding_window"):
        export.config["sliding_window"] -= 1
        return export.block("attention", layer=0)
    return None


@fault
def the_other_gelu(export):
    key = export.key_in_config(
        "dense_act_fn", "hidden_activation", "hidden_act", "activation_function"
    )
    if key and "gelu" in export.config[key]:
        export.config[key] = "gelu_new" if export.config[key] == "gelu" else "gelu_python"
        return export.block("MLP", layer=0)
    return None


@fault
def the_other_epsilon(export):
    key = export.key_in_config("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon")
    if key:
        export.config[key] = 1e-6 if export.config[key] == 1e-5 else 1e-5
        return export.opening_block()
    return None


@fault
def the_bucket_distance(export):
    if export.is_t5:
        export.config["relative_attention_max_distance"] += 8
        return export.block("attention", layer=0)
    return None


@fault
def top_k_renormalisation(export):
    if "norm_topk_prob" in export.config and export.config["model_type"] != "deepseek_v2":
        export.config["norm_topk_prob"] = not export.config["norm_topk_prob"]
        return export.first_block("MLP", "experts")
    return None


@fault
def a_window_in_the_wrong_layer(export):
    if export.config.get("sliding_window") and (types := export.config.get("layer_types")):
        layer = min(2, len(types) - 1)
        types[layer] = "full_attention" if "sliding" in types[layer] else "sliding_attention"
        return export.block("attention", layer)
    return None


@fault
def the_norm_after_attention_off_by_one_percent(export):
    if export.has_norms_after:
        export.scale_norm("post_attention_layernorm", 1.01)
        return export.block("attention")
    return None


@fault
def the_epsilon_of_a_norm_after_not_folded(export):
    if export.has_norms_after:
        export.matrices("down")[0].mul_(10**0.5)
        return export.block("MLP")
    return None


@fault
def the_score_cap_off_by_a_tenth(export):
    if export.config.get("attn_logit_softcapping"):
        export.config["attn_logit_softcapping"] *= 1.1
        return export.block("attention", layer=0)
    return None


@fault
def the_logit_cap_dropped(export):
    if export.config.get("final_logit_softcapping"):
        export.config["final_logit_softcapping"] = None
        return HEAD
    return None


@fault
def the_score_scale_of_the_head_size(export):
    if "query_pre_attn_scalar" in export.config:
        export.config["query_pre_attn_scalar"] = export.config["head_dim"]
        return export.block("attention", layer=0)
    return None


@fault
def yarn_over_another_range(export):
    if (scaling := export.config.get("rope_scaling") or {}).get("rope_type") == "yarn":
        scaling["original_max_position_embeddings"] *= 16
        return export.block("attention", layer=0)
    return None


@fault
def the_rope_key_by_halves(export):
    if export.is_latent:
        rows = export.tensors[export.keys("kv_a_proj")[0]][export.config["kv_lora_rank"] :]
        rows.copy_(torch.cat([rows[::2], rows[1::2]]))
        return export.block("attention")
    return None


@fault
def the_epsilon_of_the_latent_norm(export):
    if export.is_latent:
        (key,) = export.keys("kv_a_proj")
        export.tensors[key] = export.tensors[key].float()
        export.tensors[key][: export.config["kv_lora_rank"]] *= 10**-0.5
        return export.block("attention")
    return None


@fault
def one_choice_bias_off_by_a_hundredth(export):
    for key in export.keys("e_score_correction_bias"):
        export.tensors[key].view(-1)[3] += 0.01
        return export.block("MLP")
    return None


@fault
def every_group_of_experts_kept(export):
    if export.config.get("n_group", 1) > 1:
        export.config["topk_group"] = export.config["n_group"]
        return export.first_block("MLP", "experts")
    return None


@fault
def the_routing_factor_off_by_one_percent(export):
    if "routed_scaling_factor" in export.config:
        export.config["routed_scaling_factor"] *= 1.01
        return export.first_block("MLP", "experts")
    return None


@fault
def the_shared_expert_left_out(export):
    for key in export.keys(r"shared_experts?\.down_proj"):
        was_working = export.tensors[key].any()
        export.tensors[key].zero_()
        return export.block("MLP") if was_working else None
    return None


@fault
def the_shared_gate_negated(export):
    for key in export.keys("shared_expert_gate"):
        return export.block("MLP") if export.tensors[key].neg_().any() else None
    return None


@fault
def tokens_suppressed(export):
    export.files["generation_config.json"]["suppress_tokens"] = [11, 12]
    return GENERATION


@fault
def a_context_of_8(export):
    if "max_position_embeddings" in export.config and not export.is_seq2seq:
        export.config["max_position_embeddings"] = 8
        return CONTEXT
    return None


@fault
def no_decoder(export):
    export.files["tokenizer.json"]["decoder"] = None
    return TOKENIZER


@fault
def the_wrong_eos(export):
    export.files["generation_config.json"]["eos_token_id"] = 7
    return SPECIAL_IDS


@fault
def the_wrong_decoder_start(export):
    if export.is_seq2seq:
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
