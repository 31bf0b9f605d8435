"""Adapters: recorded ones, and random ones together with what merging them by hand gives."""

import re
import shutil
import warnings
from typing import NamedTuple

import peft
import torch
import yaml

from tests.support import megatron_writer, random_models, sources
from tests.support.cases import FIXTURES, Case, case, load_model
from unshard.containers.place import open_place
from unshard.parity import streaming
from unshard.sources.megatron.stores import Distributed

RECORDED = sorted(path.name for path in FIXTURES.with_name("adapters").iterdir())
RANK, ALPHA = 4, 6
LINEAR = r"linear_\w+|in_proj|out_proj|router|latent_proj"
_OF_THE_DELTA_NET = ("query", "key", "value", "z", "beta", "alpha")
IN_NEMO_1 = {"qkv": "kqv", "proj": "dense_attention", "fc1": "hto4h", "fc2": "4htoh"}


class Run(NamedTuple):
    adapter: object
    base: object
    merged: object = None  # by hand, as a whole checkpoint


def recorded(name):
    found = Case(FIXTURES.with_name("adapters") / name)
    return found, Run(found.source, found.folder / found.facts["needs"]["base"])


def over(base, adapter):
    """With PEFT alone, and without complaints."""
    model = load_model(base)
    with warnings.catch_warnings(action="ignore"):  # such as that a tied head has an adapter
        return peft.PeftModel.from_pretrained(model, adapter, strict_adapter_check="error").eval()


def random_factors(weight, rank):
    a = torch.randn(*weight.shape[:-2], rank, weight.shape[-1]) / weight.shape[-1] ** 0.5
    return a.bfloat16(), (0.1 * torch.randn(*weight.shape[:-1], rank)).bfloat16()


def on_a_bridge_fixture(name, folder, targets=LINEAR, kind="LoRA", expert_rank=RANK):
    """One rank trains on every linear layer whose name ends with a match of `targets`."""
    torch.manual_seed(0)
    (step,) = case(name).source.glob("iter_*")
    merged = tensors_of(step.parent)
    if re.fullmatch(targets, "output_layer"):
        merged.setdefault("output_layer.weight", merged["embedding.word_embeddings.weight"])
    adapter = {}
    for key, weight in list(merged.items()):
        if not (match := re.fullmatch(rf"(.*(?:{targets}))\.weight(\.\w+)?", key)):
            continue
        path, part = f"{match[1]}.adapter", match[2] or ""
        a, b = random_factors(weight, rank := expert_rank if ".experts." in key else RANK)
        a = adapter.setdefault(f"{path}.linear_in.weight", a)
        adapter[f"{path}.linear_out.weight{part}"] = b
        merged[key] = weight + ALPHA / rank * b.float() @ a.float()
        if kind == "DoRA":
            norms = merged[key].norm(dim=-1)
            adapter[f"{path}.weight_magnitude"] = length = norms * (1 + torch.rand_like(norms) / 4)
            merged[key] *= (length / norms)[..., None]
            if (bias := f"{match[1]}.bias") in merged and "qkv" in key:
                merged[bias] *= length / norms
    for key in [key for key in adapter if key.endswith(".query")]:  # only Mamba's B is split up
        stem = key.removesuffix(".query")
        adapter[stem] = torch.cat([adapter.pop(f"{stem}.{n}") for n in _OF_THE_DELTA_NET], -2)

    config = yaml.safe_load((step / "run_config.yaml").read_text())
    model = config["model"].get("transformer", config["model"])
    model |= {"tensor_model_parallel_size": 1, "expert_tensor_parallel_size": 1}
    settings = {"_target_": f"megatron.bridge.peft.{kind}", "dim": RANK, "alpha": ALPHA}
    _write_step(folder / "adapter", adapter, config | {"peft": settings})
    config["model"]["share_embeddings_and_output_weights"] &= "output_layer.weight" not in merged
    shutil.copytree(
        step / "tokenizer", _write_step(folder / "merged", merged, config) / "tokenizer"
    )
    return Run(folder / "adapter", case(name).source, folder / "merged")


def tensors_of(run):
    (held,) = Distributed(open_place(next(run.glob("iter_*")))).ranks()
    return {key: streaming.load(t, torch.device("cpu")) for key, t in held.tensors.items()}


def replace_tensors(run, state):
    config = yaml.safe_load(next(run.glob("*/run_config.yaml")).read_text())
    shutil.rmtree(run)
    _write_step(run, state, config)


def _write_step(run, state, config):
    step = run / "iter_0000020"
    megatron_writer.write_torch_dist(step, state.items(), gated=False, stack=None)
    (step / "run_config.yaml").write_text(yaml.safe_dump(config))
    (run / "latest_checkpointed_iteration.txt").write_text("20")
    return step


def of_nemo_1(folder, ranks=1, stages=1, virtual=1, selected=range(4), **config):
    """In rank files, on a random model of four layers."""
    adapter = {}

    def merge(state):
        for key, weight in state.items():
            match = re.fullmatch(r".*layers\.(\d)\.(.*)\.linear_(\w+)\.weight", key)
            if match and int(match[1]) in selected:
                a, b = adapter[match.groups()] = random_factors(weight, RANK)
                state[key] = weight + ALPHA / RANK * b.float() @ a.float()

    base = sources.random_gpt(folder / "base", layers=4, **config)
    merged = sources.random_gpt(folder / "merged", merge, layers=4, **config)
    config = random_models.gpt_config(layers=4, **config)
    config |= {"tensor_model_parallel_size": ranks, "pipeline_model_parallel_size": stages}
    config |= {"peft": {"peft_scheme": "lora", "lora_tuning": {"alpha": ALPHA}}}
    config |= {"restore_from_path": "/runs/base.nemo"}
    for rank in range(ranks):
        chunks = [{} for _ in range(stages * virtual)]
        for (layer, module, linear), (a, b) in adapter.items():
            chunk, index = divmod(int(layer), 4 // len(chunks))
            path = f"model.decoder.layers.{index}.{module}.adapter_layer.lora_{IN_NEMO_1[linear]}"
            halves = b.chunk(1 + (linear == "fc1" and "glu" in config["activation"]))
            chunks[chunk] |= {
                f"{path}_adapter.linear_in.weight": a.chunk(ranks, int(linear in ("proj", "fc2")))[
                    rank
                ],
                f"{path}_adapter.linear_out.weight": torch.cat(
                    [h.chunk(ranks)[rank] for h in halves]
                ),
            }
        for stage in range(stages):
            own = {f"model_{i}": chunk for i, chunk in enumerate(chunks[stage::stages])}
            name = (
                f"tp_rank_{rank:02d}_pp_rank_{stage:03d}" if stages > 1 else f"mp_rank_{rank:02d}"
            )
            (place := folder / "adapter" / name).mkdir(parents=True)
            torch.save(own if virtual > 1 else own["model_0"], place / "model_weights.ckpt")
    (folder / "adapter" / "model_config.yaml").write_text(yaml.safe_dump(config))
    return Run(folder / "adapter", base, merged)
