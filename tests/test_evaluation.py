"""`evaluate` gives the loss that the framework and Transformers give."""

import json
import shutil

import pytest
import torch
import transformers

import unshard
from tests.support import adapters, real_models
from tests.support.cases import ONE_PER_FAMILY, case, load_model
from tests.support.sources import EXAMPLE, RUN, edit_json
from unshard.containers.blob import DiskFile
from unshard.evaluation import attention, scoring

TEXTS = ["13 = thirteen", "2027 = two thousand twenty seven", "14 = fourteen", "7", "one two three"]
CHAT = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Blue."}]


def written(file, records):
    file.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return file


def inputs_for(tokenizer, model, record):
    if "target" in record and model.config.is_encoder_decoder:
        inputs = tokenizer(record["input"], text_target=record["target"])
        return inputs.input_ids, inputs.labels
    if "target" in record:
        given = tokenizer(record["input"]).input_ids
        target = tokenizer(record["target"], add_special_tokens=False).input_ids
        return given + target, [-100] * len(given) + target
    if "messages" in record:
        return (tokenizer.apply_chat_template(record["messages"])["input_ids"],) * 2
    return (tokenizer(record["text"]).input_ids,) * 2


def own_loss(folder, records, model=None):
    """Transformers', one record at a time."""
    model = model or load_model(folder)
    model.set_attn_implementation("eager")
    tokenizer, total, tokens = transformers.AutoTokenizer.from_pretrained(folder), 0, 0
    for ids, labels in (inputs_for(tokenizer, model, record) for record in records):
        scored = labels if model.config.is_encoder_decoder else labels[1:]
        if count := sum(label >= 0 for label in scored):
            with torch.no_grad():
                loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
            total, tokens = total + count * float(loss), tokens + count
    return pytest.approx(total / tokens, abs=2e-5), tokens


def loss_of(folder, records, tmp_path, **options):
    found = unshard.evaluate(folder, text=written(tmp_path / "text.jsonl", records), **options)
    return found.loss, found.tokens


@pytest.fixture
def example(converted):
    return converted(EXAMPLE.folder.name).out


@pytest.mark.parametrize(("step", "loss"), json.loads((RUN / "losses.json").read_text()).items())
def test_it_is_megatrons_own_loss(step, loss, tmp_path, cli):
    unshard.convert(RUN / "checkpoints" / f"iter_{int(step):07}", tmp_path / "out", no_parity=True)
    said = cli("evaluate", tmp_path / "out", "--text", RUN / "valid.jsonl", "--json")
    found, _ = json.JSONDecoder().raw_decode(said)
    assert (found["loss"], found["tokens"]) == (pytest.approx(loss, abs=2e-4), 1660)


@pytest.mark.parametrize("in_slices", [False, True])
@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_it_is_transformers_own_loss(name, in_slices, converted, tmp_path, monkeypatch):
    if in_slices:  # as long records of a large model are
        monkeypatch.setattr(scoring, "BUDGET", 60_000)
        monkeypatch.setattr(scoring, "SCAN_CHUNK", 4)
        monkeypatch.setattr(attention, "SCORES", 1)
        monkeypatch.setattr(attention, "FEWEST_QUERIES", 5)
    result = converted(name)
    records = [
        {"input": one, "target": other} for one, other in zip(TEXTS, TEXTS[::-1], strict=True)
    ]
    records += [{"text": text} for text in TEXTS if result.record.kind == "decoder"]
    assert loss_of(result.out, records, tmp_path) == own_loss(result.out, records)


@pytest.mark.parametrize("name", adapters.RECORDED)
def test_an_adapter_over_its_base(name, tmp_path, cli):
    _, run = adapters.recorded(name)
    base = unshard.convert(run.base, tmp_path / "base", no_parity=True).out
    out = unshard.convert(
        run.adapter, tmp_path / "out", base=base, adapter=True, no_parity=True
    ).out
    records = [{"text": text} for text in TEXTS]
    wanted = own_loss(out, records, adapters.over(base, out))
    assert loss_of(out, records, tmp_path, base=base) == wanted
    assert "Pass --base" in cli("evaluate", out, "--text", tmp_path / "text.jsonl", code=3)


@pytest.mark.hub
@pytest.mark.parametrize("name", [real_models.SMOL, real_models.FLAN])
def test_trained_models(name, tmp_path):
    folder = real_models.download_or_skip(name)
    records = [{"input": f"Translate to German: {text}", "target": "Dreizehn."} for text in TEXTS]
    if name == real_models.SMOL:
        records += [{"messages": CHAT}, {"text": "The capital of France is Paris. " * 45}]
    assert loss_of(folder, records, tmp_path) == own_loss(folder, records)


def test_a_record_longer_than_the_context_is_split(example, tmp_path):
    model, text = load_model(example), " ".join(TEXTS * 20)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(example)(text).input_ids)
    context = model.config.max_position_embeddings
    assert len(ids) > 2 * context
    with torch.no_grad():
        logits = torch.cat([model(piece[None]).logits[0] for piece in ids[:-1].split(context)])
    wanted = float(torch.nn.functional.cross_entropy(logits, ids[1:]))
    found = unshard.evaluate(example, written(tmp_path / "long.jsonl", [{"text": text}]))
    assert (found.loss, found.tokens) == (pytest.approx(wanted, abs=2e-5), len(ids) - 1)
    assert "longer than the context" in found.notes[0]


@pytest.mark.parametrize("name", ["gpt-gpt2-mlm-torchdist", "nemo-t5-stock-narrow-heads"])
def test_every_token_of_a_long_target_is_scored(name, converted, tmp_path):
    """Both have tables of positions, so a piece that is too long would fail."""
    result, long = converted(name), " ".join(TEXTS * 40)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.out)
    wanted = tokenizer(long, add_special_tokens=result.record.kind != "decoder").input_ids
    assert loss_of(result.out, [{"input": long, "target": long}], tmp_path)[1] == len(wanted)


def test_max_tokens_takes_the_first(example, tmp_path):
    records = [{"text": text} for text in TEXTS]
    loss, tokens = own_loss(example, records[:2])
    assert loss_of(example, records, tmp_path, max_tokens=tokens) == (loss, tokens)
    assert loss_of(example, records, tmp_path, max_tokens=tokens - 2)[1] == tokens - 2


@pytest.mark.parametrize("name", ["gpt-qwen3moe-bridge", "t5x-umt5"])
def test_records_of_many_lengths_share_one_read(name, converted, tmp_path, monkeypatch):
    folder, sizes, read = converted(name).out, [], DiskFile.read_into

    def counting(file, offset, buffer):
        sizes.append(len(buffer) * file.path.endswith(".safetensors"))
        return read(file, offset, buffer)

    monkeypatch.setattr(DiskFile, "read_into", counting)
    loss_of(folder, [{"input": "1", "target": "1 " * n} for n in range(1, 12)], tmp_path)
    assert 0 < sum(sizes) < 1.3 * converted(name).record.weight_bytes


PLAIN = "13 = thirteen\n7 = sévén\n"
AS_JSON = '{"text": "13 = thirteen"}\n{"text": "7 = s\\u00e9vén", "id": 2, "messages": null}\n'
SPELLINGS = {
    "windows.txt": b"\xef\xbb\xbf" + PLAIN.replace("\n", "\r\n").encode(),
    "old-mac.txt": PLAIN.replace("\n", "\r").encode(),
    "gaps.txt": b"\n" + PLAIN.replace("\n", "\n  \n").encode(),
    "no-last-newline": PLAIN.strip().encode(),
    "lines.jsonl": AS_JSON.encode(),
    "json-in.txt": AS_JSON.encode(),
    "joined.jsonl": "".join(f"\ufeff{line}\r\n" for line in AS_JSON.splitlines()).encode(),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_however_it_was_saved_it_is_the_same_text(name, example, tmp_path):
    (tmp_path / "clean").write_text(PLAIN, "utf-8")
    (tmp_path / name).write_bytes(SPELLINGS[name])
    assert unshard.evaluate(example, tmp_path / name) == unshard.evaluate(
        example, tmp_path / "clean"
    )


BAD_LINES = {
    "cut off": (b'{"text": "a', "is not JSON"),
    "plain": (b"just words", "is not JSON"),
    "deep": (b"[" * 100_000, "nested too deeply"),
    "a list": (b'["a"]', "is not a JSON object"),
    "other keys": (b'{"prompt": "a", "completion": "b"}', "has neither `text`"),
    "no target": (b'{"input": "a"}', "has neither `text`"),
    "two forms": (b'{"text": "a", "input": "a", "target": "b"}', "both `text` and `input`"),
    "a number": (b'{"text": 7}', "`text` must be a string"),
    "no roles": (b'{"messages": [{"from": "human", "value": "a"}]}', "a `role` and a `content`"),
    "no template": (json.dumps({"messages": CHAT}).encode(), "no chat template"),
    "latin-1": (b'{"text": "caf\xe9"}', "is not UTF-8"),
    "half a pair": (b'{"text": "\\ud83d"}', "surrogate"),
    "endless": (b"a" * (17 << 20), "past the limit"),
}


@pytest.mark.parametrize("kind", BAD_LINES)
def test_a_bad_line_is_named(kind, example, tmp_path, cli):
    line, cause = BAD_LINES[kind]
    (file := tmp_path / "text").write_bytes(b'{"text": "1 = one"}\n\n' + line + b"\n")
    said = cli("evaluate", example, "--text", file, code=3)
    assert f"{file}, line 3" in said and cause in said


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("empty.txt", b" \n", "holds no text"),
        ("utf-16.txt", PLAIN.encode("utf-16-le"), "is not UTF-8"),
        ("table.csv", b"text\none\n", "is a table"),
        ("array.txt", b'[{"text": "one"}]', "one object a line"),
        ("short.jsonl", b'{"text": ""}', "a second token"),
    ],
)
def test_a_file_that_is_no_text(name, data, cause, example, tmp_path, cli):
    (tmp_path / name).write_bytes(data)
    assert cause in cli("evaluate", example, "--text", tmp_path / name, code=3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "has no `input` and `target`"),
        ({"encoder_only": True}, "predicts no next token"),
        ({"no_tokenizer": True}, "has no tokenizer"),
    ],
)
def test_a_model_that_cannot_score_the_text(options, cause, tmp_path, cli):
    unshard.convert(case("nemo-t5-geglu-tied").source, tmp_path / "out", no_parity=True, **options)
    assert cause in cli("evaluate", tmp_path / "out", "--text", RUN / "valid.jsonl", code=3)


def test_weights_that_are_missing_are_not_taken_for_zeros(example, tmp_path, cli):
    folder = shutil.copytree(example, tmp_path / "deeper")
    edit_json(folder / "config.json", num_hidden_layers=9)
    assert "is missing" in cli("evaluate", folder, "--text", RUN / "valid.jsonl", code=3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_on_a_gpu(name, converted, tmp_path):
    folder, records = converted(name).out, [{"input": text, "target": text} for text in TEXTS]
    assert loss_of(folder, records, tmp_path, device="cuda") == own_loss(folder, records)
