"""Small sources for a test to shape: random models, and fixtures that are opened up."""

import json
import os
import pickle
from pathlib import Path

import torch
import yaml

from tests.support import megatron_writer, random_models
from tests.support.cases import case
from unshard.pipeline import planning
from unshard.pipeline.options import Options

EXAMPLE = case("gpt-mistral-trained-numbers")
RUN = Path(__file__).parents[2] / "examples" / "numbers-run"
ROWS = 384


def random_gpt(
    folder, change=lambda state: None, dtype=torch.float32, layout="ckpt", ranks=1, **config
):
    config = random_models.gpt_config(**config)
    state = dict(random_models.gpt_state(config, ROWS, dtype))
    change(state)
    return megatron_writer.write_nemo(
        folder, config, state.items(), layout, ranks, random_models.sentencepiece_model(ROWS)
    )


def with_large_biases(folder, query, key):
    """On the slowest rope channels of each head, as in Qwen2.5's first layer."""

    def enlarge(state):
        heads = state["model.decoder.layers.0.self_attention.linear_qkv.bias"].view(4, 128)
        slow = [*range(60, 64), *range(124, 128)]
        heads[:2, slow], heads[2, slow] = query, key

    sizes = {"hidden": 256, "heads": 2, "groups": 1}
    return random_gpt(folder, enlarge, torch.bfloat16, qkv_bias=True, rotary_base=1e6, **sizes)


def planned(source, **options):
    return planning.plan(planning.load(planning.open_source(str(source)), Options(**options)))


def unpacked(name, folder):
    return megatron_writer.unpack(case(name).source, folder)


def edit_yaml(file, changes, section=None):
    tree = yaml.safe_load(file.read_text())
    (tree[section] if section else tree).update(changes)
    file.write_text(yaml.safe_dump(tree))


def with_model_settings(name, folder, changes, without=()):
    """A copy of a fixture whose YAML has other model settings, wherever it nests them."""
    source = case(name).copy_to(folder).source
    (file,) = (
        f for f in source.rglob("*.yaml") if f.stem in ("run_config", "model", "model_config")
    )
    tree = yaml.safe_load(file.read_text())
    model = tree.get("model") or tree.get("config") or tree
    for key, value in changes.items():
        (model if key in model else model.get("transformer", model))[key] = value
    for key in without:
        del model[key]
    file.write_text(yaml.safe_dump(tree))
    return source


def edit_args(run, **changes):
    (file,) = run.glob("*/common.pt")
    saved = load_without_megatron(file)
    vars(saved["args"]).update(changes)
    torch.save(saved, file)


def load_without_megatron(file):
    return torch.load(file, weights_only=False, pickle_module=_Lenient)


class _Lenient:
    """The fixtures' pickles name Megatron's enums, which are not installed."""

    __name__ = "pickle"

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return str if module.startswith("megatron") else super().find_class(module, name)


def edit_text(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def edit_json(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def rewrite_keeping_size_and_time(file, change):
    status = file.stat()
    file.write_bytes(change(file.read_bytes()))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def edit_torch_file(file, change):
    saved = torch.load(file, weights_only=False)
    change(saved)
    torch.save(saved, file)


def stored_tensors(name):
    """A distributed fixture's tensors by key, with its stacks of layers and experts taken apart."""
    state = {}
    for stored in planned(case(name).source, **case(name).options).checkpoint.inventory.stored:
        values = torch.from_numpy(stored.read()).view(getattr(torch, stored.dtype))
        state[stored.name.removeprefix("model.")] = values
    is_numbered = any("layers.0." in key for key in state)
    for stacked, numbered in [
        ("layers.", "layers.{}."),
        ("experts.experts.", "experts.local_experts.{}."),
    ]:
        for key in [
            key for key in state if stacked in key and not (is_numbered and stacked == "layers.")
        ]:
            state |= {
                key.replace(stacked, numbered.format(i)): t for i, t in enumerate(state.pop(key))
            }
    return state


def files_of(folder):
    """The bytes of the weights, the configs and the tokenizer."""
    return {
        p.name: p.read_bytes() for p in Path(folder).iterdir() if p.is_file() and p.suffix != ".md"
    }


def tree_of(folder):
    """The bytes of every file, by its path in the folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def reordered_by_channel(name, folder):
    """A NeMo T5 fixture whose fused rows are (head, channel, role), as in checkpoint version 1."""
    unpacked(name, folder)
    heads = yaml.safe_load((folder / "model_config.yaml").read_text())["encoder"][
        "num_attention_heads"
    ]

    def reorder(state):
        for key in (key for key in state if key.endswith("key_value.weight")):
            rows = state[key].unflatten(0, (heads, 3 if "query_key" in key else 2, -1))
            state[key] = rows.transpose(1, 2).flatten(0, 2).contiguous()

    edit_torch_file(folder / "model_weights.ckpt", reorder)
    return folder
