"""The lean script, as a program: loads everything, remaps it and calls `save_file`.

It writes no config and no tokenizer, checks nothing and does not sync. It shares no code with
unshard, so its tensors are also the benchmark's judge. For T5X it needs no torch.
"""

import io
import json
import pickle
import re
import sys
import tarfile
from pathlib import Path

import numpy as np

from benchmarks.cases import BY_KEY, Case


def open_members(tar: tarfile.TarFile) -> dict:
    members = {m.name.removeprefix("./"): m for m in tar if m.isfile()}
    if tar.fileobj.__class__.__name__ == "GzipFile":  # torch.load seeks, which gzip does badly
        return {n: (lambda m=m: io.BytesIO(tar.extractfile(m).read())) for n, m in members.items()}
    return {name: (lambda m=member: tar.extractfile(m)) for name, member in members.items()}


def load_ranks(members: dict) -> dict:
    import torch

    ranks = [torch.load(members[name]()) for name in sorted(members) if name.endswith(".ckpt")]
    if len(ranks) == 1:
        return ranks[0]
    state = {}
    for key in list(ranks[0]):
        pieces = [rank.pop(key) for rank in ranks]
        if "fc1" in key:
            pieces = [piece.chunk(2)[half] for half in (0, 1) for piece in pieces]
        by_columns = re.search(r"(proj|fc2|dense|4h_to_h)\.weight", key)
        is_copy = "norm" in key or "relative" in key
        state[key] = pieces[0] if is_copy else torch.cat(pieces, 1 if by_columns else 0)
    return state


def load_torch_dist(members: dict) -> dict:
    import torch

    index = pickle.load(members["model_weights/.metadata"]())
    state = {
        k: torch.empty(e.size, dtype=e.properties.dtype)
        for k, e in index.state_dict_metadata.items()
    }
    file = members["model_weights/__0_0.distcp"]()
    for chunk, item in index.storage_data.items():
        file.seek(item.offset)
        piece = torch.load(io.BytesIO(file.read(item.length)))
        state[chunk.fqn][
            tuple(slice(a, a + n) for a, n in zip(chunk.offset, piece.shape, strict=True))
        ] = piece
    return state


def load_zarr(members: dict) -> dict:
    import torch

    state = {}
    for header in (name for name in members if name.endswith(".zarray")):
        about, folder = json.load(members[header]()), header.removesuffix(".zarray")
        whole = state[folder.split("/")[1]] = torch.empty(about["shape"], dtype=torch.bfloat16)
        for name in (n for n in members if n.startswith(folder) and n != header):
            place = zip(
                map(int, name.removeprefix(folder).split(".")), about["chunks"], strict=True
            )
            values = np.frombuffer(members[name]().read(), np.int16).reshape(about["chunks"])
            whole.view(torch.int16).numpy()[tuple(slice(i * n, (i + 1) * n) for i, n in place)] = (
                values
            )
    return state


def remap_gpt(state: dict, case: Case) -> dict:
    def get(name: str, *numbers: int):
        if (stacked := f"model.{re.sub(r'{}.', '', name)}.weight") in state:
            return state[stacked][numbers]
        return state[f"model.{name.format(*numbers)}.weight"]

    hidden, heads, groups = (case.sizes[key] for key in ("hidden", "heads", "groups"))
    out = {
        "model.embed_tokens": get("embedding.word_embeddings"),
        "model.norm": get("decoder.final_layernorm"),
    }
    if "model.output_layer.weight" in state:
        out["lm_head"] = get("output_layer")
    for i in range(case.sizes["layers"]):
        at, layer = f"model.layers.{i}", "decoder.layers.{}"
        qkv = get(f"{layer}.self_attention.linear_qkv", i).view(groups, -1, hidden // heads, hidden)
        for name, part in zip("qkv", qkv.split([heads // groups, 1, 1], 1), strict=True):
            out[f"{at}.self_attn.{name}_proj"] = part.reshape(-1, hidden)
        out[f"{at}.self_attn.o_proj"] = get(f"{layer}.self_attention.linear_proj", i)
        out[f"{at}.input_layernorm"] = get(f"{layer}.input_layernorm", i)
        out[f"{at}.post_attention_layernorm"] = get(f"{layer}.pre_mlp_layernorm", i)
        if experts := case.sizes.get("num_moe_experts"):
            out[f"{at}.block_sparse_moe.gate"] = get(f"{layer}.mlp.router", i)
            for e in range(experts):
                to, of = f"{at}.block_sparse_moe.experts.{e}", f"{layer}.mlp.experts.experts.{{}}"
                out[f"{to}.w1"], out[f"{to}.w3"] = get(f"{of}.linear_fc1", i, e).chunk(2)
                out[f"{to}.w2"] = get(f"{of}.linear_fc2", i, e)
        else:
            out[f"{at}.mlp.gate_proj"], out[f"{at}.mlp.up_proj"] = get(
                f"{layer}.mlp.linear_fc1", i
            ).chunk(2)
            out[f"{at}.mlp.down_proj"] = get(f"{layer}.mlp.linear_fc2", i)
    return out


def remap_nemo_t5(state: dict, case: Case) -> dict:
    state = {
        key.replace("enc_dec_model.", "").removesuffix(".weight"): t for key, t in state.items()
    }
    heads, head_dim, hidden = (case.sizes[key] for key in ("heads", "head_dim", "hidden"))

    def unfuse(fused, parts: int) -> list:
        return [part.reshape(-1, hidden) for part in fused.view(heads, parts, -1).unbind(1)]

    out = {"shared": state["encoder_embedding.word_embeddings"], "lm_head": state["tokens_head"]}
    for stack in ("encoder", "decoder"):
        table = state[f"{stack}_relative_position_embedding.relative_position_embedding"]
        out[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"] = table
        out[f"{stack}.final_layer_norm"] = state[f"{stack}.model.final_layernorm"]
        for i in range(case.sizes["layers"]):
            at, of = f"{stack}.block.{i}.layer", f"{stack}.model.layers.{i}"
            blocks = {
                "SelfAttention": [
                    *unfuse(state[f"{of}.self_attention.query_key_value"], 3),
                    state[f"{of}.self_attention.dense"],
                ]
            }
            if stack == "decoder":
                cross = f"{of}.inter_attention"
                blocks["EncDecAttention"] = [
                    state[f"{cross}.query"],
                    *unfuse(state[f"{cross}.key_value"], 2),
                    state[f"{cross}.dense"],
                ]
            for j, (module, (q, k, v, o)) in enumerate(blocks.items()):
                out |= {
                    f"{at}.{j}.{module}.{n}": t
                    for n, t in zip("qkvo", (q * head_dim**-0.5, k, v, o), strict=True)
                }
            for j, norm in enumerate(
                ["input", "post_attention", "post_inter_attention"][: len(blocks) + 1]
            ):
                out[f"{at}.{j}.layer_norm"] = state[f"{of}.{norm}_layernorm"]
            for name, dense in [("wi_0", "h_to_4h"), ("wi_1", "h_to_4h_2"), ("wo", "4h_to_h")]:
                out[f"{at}.{len(blocks)}.DenseReluDense.{name}"] = state[f"{of}.mlp.dense_{dense}"]
    return out


def load_t5x(run: Path) -> dict:
    import tensorstore

    step = run / "checkpoint_1000"
    if (step / "state").exists():
        names = json.loads((step / "state" / "_METADATA").read_text())["tree_metadata"]
        stores = {
            n: {"driver": "ocdbt", "base": f"file://{step}/state/", "path": f"{n}/"} for n in names
        }
    else:
        stores = {p.name: {"driver": "file", "path": str(p)} for p in step.glob("target.*")}
    reads = {
        n: tensorstore.open({"driver": "zarr", "kvstore": s}).result().read()
        for n, s in stores.items()
    }
    return {name.removeprefix("target."): read.result() for name, read in reads.items()}


def remap_t5x(state: dict, case: Case) -> dict:
    hidden = case.sizes["hidden"]
    out = {
        "shared": state["token_embedder.embedding"],
        "lm_head": state["decoder.logits_dense.kernel"].T,
    }
    for stack, blocks in [
        ("encoder", [("SelfAttention", "attention", "attention")]),
        (
            "decoder",
            [
                ("SelfAttention", "self_attention", "self_attention"),
                ("EncDecAttention", "encoder_decoder_attention", "cross_attention"),
            ],
        ),
    ]:
        of = f"{stack}.{stack}"
        out[f"{stack}.final_layer_norm"] = state[f"{of}_norm.scale"]
        for i in range(case.sizes["layers"]):
            at = f"{stack}.block.{i}.layer"
            out[f"{at}.0.SelfAttention.relative_attention_bias"] = state[
                f"{of}.relpos_bias.rel_embedding"
            ][:, i].T
            for j, (module, name, norm) in enumerate(blocks):
                out[f"{at}.{j}.layer_norm"] = state[f"{of}.pre_{norm}_layer_norm.scale"][:, i]
                for kernel in ("query", "key", "value"):
                    out[f"{at}.{j}.{module}.{kernel[0]}"] = (
                        state[f"{of}.{name}.{kernel}.kernel"][:, i].reshape(hidden, -1).T
                    )
                out[f"{at}.{j}.{module}.o"] = (
                    state[f"{of}.{name}.out.kernel"][:, i].reshape(-1, hidden).T
                )
            out[f"{at}.{len(blocks)}.layer_norm"] = state[f"{of}.pre_mlp_layer_norm.scale"][:, i]
            for name in ("wi_0", "wi_1", "wo"):
                out[f"{at}.{len(blocks)}.DenseReluDense.{name}"] = state[f"{of}.mlp.{name}.kernel"][
                    :, i
                ].T
    return out


def main(case: Case, source: Path, out: Path) -> None:
    if case.model == "t5x":
        from safetensors.numpy import save_file

        tensors = remap_t5x(load_t5x(source), case)
        tensors = {k: np.ascontiguousarray(t, case.dtype) for k, t in tensors.items()}
    else:
        import torch
        from safetensors.torch import save_file

        with tarfile.open(source) as tar:
            load = {"ckpt": load_ranks, "torch_dist": load_torch_dist, "zarr": load_zarr}[
                case.layout
            ]
            state = load(open_members(tar))
        tensors = (remap_gpt if case.model == "gpt" else remap_nemo_t5)(state, case)
        tensors = {
            k: t.to(getattr(torch, case.dtype or "bfloat16")).contiguous()
            for k, t in tensors.items()
        }
    out.mkdir()
    save_file(
        {f"{name}.weight": tensor for name, tensor in tensors.items()}, out / "model.safetensors"
    )


if __name__ == "__main__":
    main(BY_KEY[sys.argv[1]], Path(sys.argv[2]), Path(sys.argv[3]))
