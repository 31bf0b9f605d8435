"""Damage gives a refusal that names the file, or else the right model. Never a wrong one."""

import pickle
import random
import shutil
import tarfile
from contextlib import nullcontext

import pytest
import torch

import unshard
from tests.support import sources
from tests.support.cases import CONVERTIBLE, case
from tests.support.sources import EXAMPLE, files_of
from unshard.sources.megatron import tensor_keys
from unshard.weights.schema_check import meanwhile, started_early

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234567\n"
# Bytes are flipped only in these and in gzip. Nothing covers plain or zstd chunks, or text.
WITH_CHECKSUMS = (".distcp", ".ckpt", ".pt")


def weights_of(folder):
    return {
        name: data
        for name, data in files_of(folder).items()
        if name.endswith(".safetensors") or name == "config.json"
    }


def refused(source, tmp_path, words, **options):
    with pytest.raises(unshard.Refusal, match=words):
        unshard.convert(source, tmp_path / "out", no_parity=True, **options)
    assert not list(tmp_path.glob("*out*"))


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 0x10]) + data[position + 1 :]


def variants(fixture, chance):
    files = [
        p
        for p in sorted(fixture.folder.rglob("*"))
        if p.is_file() and p.name not in ("case.json", "expected.safetensors")
    ]
    # A gin or vocabulary text that is cut between two lines is simply another valid file.
    files = [
        p
        for p in files
        if p.suffix not in (".gin", ".txt", ".yaml", ".jinja")
        and "tokenizer" not in str(p.parent.name)
    ]
    weights = [p.stat().st_size + 2000 for p in files]
    for kind in [
        "cut",
        "cut",
        "cut",
        "missing",
        "empty",
        "pointer",
        "flipped",
        "flipped",
        "flipped",
    ]:
        (file,) = chance.choices(files, weights)
        data = file.read_bytes()
        position = chance.randrange(len(data))
        if kind == "flipped" and file.suffix == ".nemo" and data[:2] != b"\x1f\x8b":
            with tarfile.open(file) as tar:
                members = [m for m in tar if m.name.endswith(WITH_CHECKSUMS)]
            member = max(members, key=lambda member: member.size)
            position = member.offset_data + chance.randrange(member.size)
        elif (
            kind == "flipped" and not file.name.endswith(WITH_CHECKSUMS) and data[:2] != b"\x1f\x8b"
        ):
            kind = "cut"
        changed = {
            "cut": data[:position],
            "empty": b"",
            "pointer": LFS,
            "flipped": flipped(data, position),
        }
        file.unlink() if kind == "missing" else file.write_bytes(changed[kind])
        yield kind, file
        file.write_bytes(data)


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_nine_damaged_variants(name, converted, tmp_path):
    fixture, right = case(name).copy_to(tmp_path), weights_of(converted(name).out)
    refusals = 0
    for kind, file in variants(fixture, random.Random(name)):
        try:
            unshard.convert(fixture.source, tmp_path / "out", no_parity=True, **fixture.options)
        except unshard.Refusal as refusal:
            refusals += 1
            assert not list(tmp_path.glob("*out*"))
            named = (file.name, file.parent.name, "okenizer")
            assert any(word in str(refusal) for word in named), (kind, file, refusal)
        else:  # it hit something that is never read, such as the optimizer's state
            assert weights_of(tmp_path / "out") == right, (kind, file)
            shutil.rmtree(tmp_path / "out")
    assert refusals


@pytest.mark.parametrize("layout", ["ckpt", "torch_dist"])
@pytest.mark.parametrize(
    "key", ["layers.1.self_attention.linear_qkv", "layers.1.mlp.linear_fc2", "output_layer"]
)
def test_a_flipped_bit_in_the_weights(layout, key, tmp_path):
    def mark(state):
        next(tensor for name, tensor in state.items() if key in name)[-1, -1] = 1234.5

    source = sources.random_gpt(tmp_path / "source", mark, layout=layout, ranks=2)
    needle = torch.tensor(1234.5).numpy().tobytes()
    file = next(p for p in source.rglob("*") if p.is_file() and needle in p.read_bytes())
    file.write_bytes(flipped(file.read_bytes(), file.read_bytes().index(needle)))
    refused(source, tmp_path, f"{file.name}.* do not match the stored checksum")


@pytest.mark.parametrize("layout", ["ckpt", "torch_dist"])
def test_a_file_without_checksums_is_not_damaged(layout, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        source = sources.random_gpt(tmp_path / "source", layout=layout)
    finally:
        torch.serialization.set_crc32_options(True)
    usual = unshard.convert(
        sources.random_gpt(tmp_path / "usual", layout=layout), tmp_path / "other"
    )
    assert unshard.convert(source, tmp_path / "out").record == usual.record


def test_a_tar_cut_between_two_members(tmp_path):
    with tarfile.open(EXAMPLE.source) as tar:
        last = tar.getmembers()[-1]
    (tmp_path / "cut.nemo").write_bytes(EXAMPLE.source.read_bytes()[: last.offset])
    refused(tmp_path / "cut.nemo", tmp_path, "cut.nemo is damaged")


def test_a_missing_chunk(tmp_path):
    fixture = case("t5x-t5-1-1-bf16").copy_to(tmp_path)
    next(fixture.folder.rglob("*layers_0.encoder_decoder_attention.query.kernel/1.0")).unlink()
    refused(fixture.source, tmp_path, r"query.kernel/1\.0 is missing", **fixture.options)


@pytest.mark.parametrize("rank", ["mp_rank_00_000", "mp_rank_01_001"])
def test_a_missing_rank(rank, tmp_path):
    fixture = case("gpt-qwen2-mlm-legacy").copy_to(tmp_path)
    shutil.rmtree(fixture.source / "iter_0000010" / rank)
    refused(fixture.source, tmp_path, "model_optim_rng.pt is missing", **fixture.options)


@pytest.mark.parametrize("shift", [-4, 4])
def test_chunks_that_overlap_and_leave_a_hole(shift, tmp_path):
    source = sources.random_gpt(tmp_path / "source", layout="torch_dist", ranks=2)
    file = source / "model_weights" / ".metadata"
    index = pickle.loads(file.read_bytes())
    chunk = index.state_dict_metadata["model.output_layer.weight"].chunks[1]
    chunk.offsets = torch.Size([chunk.offsets[0] + shift, 0])
    file.write_bytes(pickle.dumps(index))
    refused(source, tmp_path, "output_layer.weight overlap or leave a hole")


@pytest.mark.parametrize(
    ("name", "rank", "key"),
    [
        ("gpt-llama-nemo1-mprank", "mp_rank_01", "final_layernorm.weight"),
        ("nemo-t5-pp4-reglu", "tp_rank_00_pp_rank_003", "enc_dec_model.word_embeddings.weight"),
    ],
)
def test_ranks_from_different_steps(name, rank, key, tmp_path):
    source = sources.unpacked(name, tmp_path / "source")
    sources.edit_torch_file(
        source / rank / "model_weights.ckpt",
        lambda state: next(t for k, t in state.items() if k.endswith(key)).view(-1)[-1].add_(0.5),
    )
    refused(source, tmp_path, f"{rank}/.*{key} should be copies")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda state: state.pop("model.decoder.layers.1.mlp.linear_fc2.weight"),
            r"missing: decoder\.1\.MLP\.output",
        ),
        (
            lambda state: state.update({"model.value_head.weight": torch.ones(1, 32)}),
            "no place.*value_head",
        ),
        (
            lambda state: state.update({"model.output_layer.weight": torch.ones(384, 31)}),
            r"shape \[384, 31\]",
        ),
        (
            lambda state: state.update(
                {"model.output_layer.weight": torch.ones(384, 32).to(torch.float8_e4m3fn)}
            ),
            "float8",
        ),
    ],
)
def test_a_missing_extra_or_misshapen_tensor(change, words, tmp_path):
    refused(sources.random_gpt(tmp_path / "source", change), tmp_path, words)


def test_an_adapter_alone(tmp_path):
    def only_lora(state):
        state.clear()
        state["model.decoder.layers.0.self_attention.adapter_layer.lora.linear_in.weight"] = (
            torch.ones(2, 32)
        )

    refused(
        sources.random_gpt(tmp_path / "source", only_lora, peft={"peft_scheme": "lora"}),
        tmp_path,
        "adapts no linear layer",
    )


def test_things_that_are_no_checkpoint(converted, tmp_path):
    (tmp_path / "folder").mkdir()
    for name, data in [("empty.nemo", b""), ("pointer.nemo", LFS), ("page.nemo", b"<html>")]:
        (tmp_path / name).write_bytes(data)
    for source, words in [
        (tmp_path / "nothing", "does not exist"),
        (tmp_path / "folder", "an empty folder"),
        (tmp_path / "empty.nemo", "is empty"),
        (tmp_path / "pointer.nemo", "git lfs pull"),
        (tmp_path / "page.nemo", "not a NeMo"),
        (converted(EXAMPLE.folder.name).out, "already is a Transformers model"),
    ]:
        refused(source, tmp_path, words)


@pytest.mark.parametrize("start", [nullcontext, started_early])
def test_the_schemas_refuse_in_their_own_process(start):
    planned = sources.planned(EXAMPLE.source)
    source, target = list(planned.source_manifest()), list(planned.target_manifest())
    with start(), meanwhile(source, target):
        pass
    faulty = [target[1] | {"shape": [-1]}, target[2] | {"dtype": "int8"}, *target[2:]]
    with pytest.raises(unshard.Refusal) as refusal, start(), meanwhile(source, faulty):
        pass
    for words in ("used or dropped", "uniqueness", "isin"):
        assert words in str(refusal.value)


def test_a_bug_of_ours_is_not_called_damage(monkeypatch):
    monkeypatch.setattr(tensor_keys, "name_tensors", lambda *_: {}["oops"])
    with pytest.raises(KeyError, match="oops"):
        unshard.inspect(EXAMPLE.source)
