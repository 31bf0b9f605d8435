"""Layouts that no fixture shows, made by re-splitting one and judged by its recorded logits."""

import re

import msgpack
import numpy as np
import pytest
import torch
import yaml

import unshard
from tests.support import megatron_writer, sources, t5x_writer
from tests.support.cases import TOLERANCE, case
from unshard.containers.place import open_place
from unshard.sources.megatron.stores import Parallelism, RankTensors
from unshard.sources.t5x import arrays

MIXTRAL, QWEN2 = "gpt-mixtral-mlm-torchdist", "gpt-qwen2-mlm-legacy"


def saved_by(name, file):
    return sources.load_without_megatron(case(name).source / "iter_0000010" / file)


def assert_right(name, source, tmp_path, **options):
    result = unshard.convert(source, tmp_path / "out", **case(name).options | options)
    assert case(name).logit_error(result.out) <= TOLERANCE


def layer_of(key):
    match = re.search(r"layers\.(\d+)\.", key)
    return match and int(match[1])


def renumbered(key, what, first):
    return re.sub(rf"(?<={what}\.)\d+", lambda match: str(int(match[0]) - first), key)


def test_virtual_pipeline(tmp_path):
    """Four layers on two pipeline ranks go 0 and 2 to the first, 1 and 3 to the second."""
    models = {}
    for rank in range(2):
        stages = [
            saved_by(QWEN2, f"mp_rank_{rank:02d}_{stage:03d}/model_optim_rng.pt")
            for stage in range(2)
        ]
        chunks = [{} for _ in range(4)]
        for stage, saved in enumerate(stages):
            for key, tensor in saved["model"].items():
                local = layer_of(key)
                position = 3 * stage if local is None else 2 * stage + local
                chunks[position][renumbered(key, "layers", local or 0)] = tensor
        for stage in range(2):
            models[f"mp_rank_{rank:02d}_{stage:03d}"] = {
                "model0": chunks[stage],
                "model1": chunks[stage + 2],
            }
    args = vars(stages[0]["args"]) | {"virtual_pipeline_model_parallel_size": 2}
    assert_right(QWEN2, megatron_writer.write_rank_files(tmp_path / "run", args, models), tmp_path)


def _grouped_by_transformer_engine(share):
    return {re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", key): t for key, t in share.items()}


def _grouped_the_old_way(share):
    packed = {key: tensor for key, tensor in share.items() if "local_experts" not in key}
    for key in (key for key in share if "local_experts.0." in key):
        experts = [
            t
            for k, t in sorted(share.items())
            if re.fullmatch(key.replace("experts.0.", r"experts.\d."), k)
        ]
        memory = torch.stack([expert.T for expert in experts]).contiguous()
        shape = (memory.shape[1], -1) if "fc1" in key else (-1, memory.shape[2])
        packed[re.sub(r"local_experts.*fc(\d).*", r"weight\1", key)] = memory.view(shape)
    return packed


@pytest.mark.parametrize("spelling", [dict, _grouped_by_transformer_engine, _grouped_the_old_way])
@pytest.mark.parametrize(
    ("tensor", "pipeline", "expert"), [(1, 1, 2), (2, 1, 2), (2, 2, 4), (1, 2, 1)]
)
def test_experts_in_rank_files(tensor, pipeline, expert, spelling, tmp_path):
    args = vars(saved_by(MIXTRAL, "common.pt")["args"])
    layers, experts = args["num_layers"] // pipeline, args["num_experts"] // expert
    models = {}
    for rank, whole in enumerate(
        megatron_writer.split(sources.stored_tensors(MIXTRAL).items(), tensor)
    ):
        for stage, group in np.ndindex(pipeline, expert):
            share = {}
            for key, values in whole.items():
                layer, number = layer_of(key), re.search(r"experts\.(\d+)", key)
                home = (
                    (0 if "embedding" in key else pipeline - 1)
                    if layer is None
                    else layer // layers
                )
                if home == stage and (not number or int(number[1]) // experts == group):
                    share[
                        renumbered(
                            renumbered(key, "layers", stage * layers), "experts", group * experts
                        )
                    ] = values
            name = (
                f"mp_rank_{rank:02d}"
                + f"_{stage:03d}" * (pipeline > 1)
                + f"_{group:03d}" * (expert > 1)
            )
            models[name] = {"model": spelling(share)}
    args |= {
        "tensor_model_parallel_size": tensor,
        "expert_tensor_parallel_size": tensor,
        "pipeline_model_parallel_size": pipeline,
        "expert_model_parallel_size": expert,
    }
    assert_right(
        MIXTRAL, megatron_writer.write_rank_files(tmp_path / "run", args, models), tmp_path
    )


def test_experts_with_a_tensor_parallel_size_of_their_own(tmp_path):
    state, models = sources.stored_tensors(MIXTRAL), {}
    for rank, share in enumerate(megatron_writer.split(state.items(), 2)):
        own = {k: t for k, t in share.items() if "local_experts" not in k}
        own |= {
            renumbered(k, "experts", 2 * rank): t
            for k, t in state.items()
            if re.search(rf"experts\.[{2 * rank}{2 * rank + 1}]", k)
        }
        models[f"mp_rank_{rank:02d}_{rank:03d}"] = {"model": own}
    args = vars(saved_by(MIXTRAL, "common.pt")["args"]) | {
        "tensor_model_parallel_size": 2,
        "expert_tensor_parallel_size": 1,
    }
    assert_right(
        MIXTRAL, megatron_writer.write_rank_files(tmp_path / "run", args, models), tmp_path
    )


def test_an_experts_piece_follows_from_its_process_where_the_sizes_do_not_divide():
    sizes = Parallelism(tensor=3, expert=3, expert_tensor=2)
    ranks = [RankTensors(tensor_rank=process % 3, expert_rank=process // 2) for process in range(6)]
    assert list(map(sizes.expert_piece, ranks)) == [0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("singleton_shards", [False, True])
def test_numbered_layers_in_torch_dist(singleton_shards, tmp_path):
    state = sources.stored_tensors(MIXTRAL)
    for key in [key for key in state if "fc1" in key and singleton_shards]:
        state[f"{key}_w"], state[f"{key}_v"] = state.pop(key).chunk(2)
    common = saved_by(MIXTRAL, "common.pt")
    common["args"].moe_layer_freq = [1] * common["args"].num_layers
    stack = None if singleton_shards else r"(?<=experts\.)(\d+)\."
    megatron_writer.write_torch_dist(
        tmp_path / "release", state.items(), 2, common=common, stack=stack
    )
    assert_right(MIXTRAL, tmp_path / "release", tmp_path)


def test_rows_ordered_head_channel_role(tmp_path):
    name = "nemo-t5-geglu-tied"
    source = sources.reordered_by_channel(name, tmp_path / "source")
    assert_right(name, source, tmp_path, set={"checkpoint_version": 1.0})


def test_each_rank_trains_only_its_own_heads_position_bias(tmp_path):
    name = "nemo-t5-tp2-fast-swiglu-bf16"
    source = sources.unpacked(name, tmp_path / "source")
    for rank in range(2):

        def spoil_the_others(state, rank=rank):
            for key in (key for key in state if "relative_position" in key):
                state[key].chunk(2, 1)[1 - rank].fill_(7)

        sources.edit_torch_file(
            source / f"mp_rank_{rank:02d}" / "model_weights.ckpt", spoil_the_others
        )
    assert_right(name, source, tmp_path)


def test_biases_of_zero_are_dropped(tmp_path):
    name = "nemo-t5-geglu-tied"
    source = sources.unpacked(name, tmp_path / "source")
    sources.edit_yaml(source / "model_config.yaml", {"tokens_head_bias": True})
    zeros = {"enc_dec_model.tokens_head.bias": torch.zeros(256)}
    sources.edit_torch_file(source / "model_weights.ckpt", lambda state: state.update(zeros))
    assert_right(name, source, tmp_path)


def test_a_nemo_1_training_step_with_distributed_weights(tmp_path):
    source = sources.unpacked("gpt-mistral-nemo1-torchdist", tmp_path / "unpacked")
    config = yaml.safe_load((source / "model_config.yaml").read_text())
    step = (source / "model_weights").rename(source / "megatron_gpt--val_loss=1.00-step=7-last")
    (source / "model_config.yaml").unlink()
    torch.save({"hyper_parameters": {"cfg": config}, "global_step": 7}, step / "common.pt")
    assert_right("gpt-mistral-nemo1-torchdist", source, tmp_path)
    assert unshard.inspect(source).step == 7


def t5x_arrays(name):
    file = open_place(case(name).folder / "run1" / "checkpoint_1000" / "checkpoint")
    return {
        path.removeprefix("target."): t.read() for path, t in arrays.from_msgpack(file)[0].items()
    }


def rewritten(name, tmp_path, change=lambda path, array: (path, array), gin=("", ""), **layout):
    fixture, run = case(name), tmp_path / "run"
    t5x_writer.write_step(run, (change(*pair) for pair in t5x_arrays(name).items()), **layout)
    (run / "config.gin").write_text(
        (fixture.folder / "run1" / "config.gin").read_text().replace(*gin)
    )
    (run / "sentencepiece.model").write_bytes(
        next(fixture.folder.rglob("sentencepiece.model")).read_bytes()
    )
    return run


@pytest.mark.parametrize("layout", ["inline", "gzip", "zstd", "ocdbt"])
@pytest.mark.parametrize("limit", [300, 5000])
def test_t5x_cut_on_any_axis(layout, limit, tmp_path):
    assert_right("t5x-umt5", rewritten("t5x-umt5", tmp_path, layout=layout, limit=limit), tmp_path)


def test_t5x_chunks_too_large_to_unpack_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("unshard.containers.storage.LARGEST_IN_MEMORY", 100)
    for layout in ("gzip", "zstd"):
        assert_right(
            "t5x-umt5", rewritten("t5x-umt5", tmp_path / layout, layout=layout), tmp_path / layout
        )


def test_t5x_inline_arrays_in_pieces(tmp_path):
    def in_pieces(array):
        def numbered(values):
            return {str(index): value for index, value in enumerate(values)}

        pieces = map(t5x_writer.inline, np.array_split(array.ravel(), 3))
        return {
            "__msgpack_chunked_array__": True,
            "shape": numbered(array.shape),
            "chunks": numbered(pieces),
        }

    assert_right(
        "t5x-umt5", rewritten("t5x-umt5", tmp_path, layout="inline", leaf=in_pieces), tmp_path
    )


def test_a_plain_flax_file(tmp_path):
    run = rewritten("t5x-umt5", tmp_path, layout="inline")
    file = run / "checkpoint_1000" / "checkpoint"
    file.write_bytes(msgpack.packb(msgpack.unpackb(file.read_bytes())["optimizer"]))
    assert_right("t5x-umt5", run, tmp_path)


def test_t5x_scanned_on_axis_0_under_the_old_names(tmp_path):
    def change(path, array):
        old = re.sub(r"^(\w+)\.\1\.", r"\1.layers.", path)
        return (
            (path, array)
            if old == path
            else (old.replace("relpos_bias", "relative_posemb"), np.moveaxis(array, 1, 0))
        )

    assert_right("t5x-umt5", rewritten("t5x-umt5", tmp_path, change), tmp_path)


def test_t5x_with_the_linear_branch_first(tmp_path):
    def change(path, array):
        return re.sub(r"wi_(\d)", lambda match: f"wi_{1 - int(match[1])}", path), array

    run = rewritten("t5x-umt5", tmp_path, change, ("('gelu', 'linear')", "('linear', 'gelu')"))
    assert_right("t5x-umt5", run, tmp_path)


@pytest.mark.parametrize(
    ("name", "head_dim", "anchor", "binding"),
    [
        ("t5x-umt5", 6, "network.T5Config.head_dim", "network.T5Config.scale_attn_logits = True"),
        (
            "t5x-flaxformer",
            9,
            "dense.MlpBlock.use_bias",
            "dense_attention.MultiHeadDotProductAttention.rescale_logits = True",
        ),
    ],
)
def test_t5x_scaled_attention(name, head_dim, anchor, binding, tmp_path):
    def change(path, array):
        return path, array * np.float32(head_dim**0.5) if "query" in path else array

    assert_right(
        name, rewritten(name, tmp_path, change, (anchor, f"{binding}\n{anchor}")), tmp_path
    )


def test_flaxformer_norms_centred_at_zero(tmp_path):
    def change(path, array):
        return path, array - 1 if path.endswith("scale") else array

    gin = (
        "layer_norm.T5LayerNorm.dtype",
        "layer_norm.T5LayerNorm.center_scale_at_zero = True\nlayer_norm.T5LayerNorm.dtype",
    )
    assert_right("t5x-flaxformer", rewritten("t5x-flaxformer", tmp_path, change, gin), tmp_path)


def test_flaxformer_final_norm_without_a_weight(tmp_path):
    name, stored = "t5x-flaxformer", t5x_arrays("t5x-flaxformer")
    stored["decoder.logits_dense.kernel"] *= stored.pop("decoder.decoder_norm.scale")[:, None]
    run = rewritten(name, tmp_path)
    t5x_writer.write_step(run, stored.items(), step=2000)
    with (run / "config.gin").open("a") as gin:
        gin.write("t5_architecture.Decoder.layer_norm_factory = @last/layer_norm.T5LayerNorm\n")
        gin.write("last/layer_norm.T5LayerNorm.use_scale = False\n")
    assert_right(name, run, tmp_path)
