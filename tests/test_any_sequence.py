"""After any sequence of edits, options and kills, OUT is a fresh conversion or was left alone."""

import json
import os
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import unshard
from tests.support import sources
from tests.support.cases import case
from tests.support.sources import edit_json, edit_yaml, tree_of

CHANGES_ON_DISK = ("os.rename", "os.remove", "os.mkdir", "os.rmdir")
EDITS = {
    "weights": lambda folder, n: sources.rewrite_keeping_size_and_time(
        sorted(folder.glob("source/model_weights/*/[0-9]*"))[n * 3], lambda d: d[4:] + d[:4]
    ),
    "math": lambda f, n: edit_yaml(f / "source/model_config.yaml", {"rotary_base": 100 + n}),
    "training": lambda f, n: edit_yaml(f / "source/model_config.yaml", {"seed": n}),
    "template": lambda f, n: (f / "tokenizer/chat_template.jinja").write_text(f"template {n}"),
    "eos": lambda f, n: edit_json(
        f / "tokenizer/tokenizer_config.json", eos_token=["<|im_end|>", "<|endoftext|>"][n % 2]
    ),
    "sampling": lambda f, n: edit_json(f / "tokenizer/generation_config.json", top_k=n),
}
OPTIONS = [
    *(("dtype", value) for value in (None, "bfloat16")),
    *(("max_shard_size", value) for value in ("5GB", "20KB")),
    *(("no_tokenizer", value) for value in (False, True)),
]
FOREIGN = [".env", ".git/HEAD", "lora/adapter.bin", "conversion/notes", "model.safetensors"]
SEEN = Counter()


class Conversions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.out, self.foreign = self.folder / "out", {}
        self.options = {"max_shard_size": "20KB"}
        tokenizer = {"library": "huggingface", "type": "elsewhere"}
        sources.random_gpt(
            self.folder / "source", layout="zarr", override_vocab_size=384, tokenizer=tokenizer
        )
        shutil.copytree(
            case("gpt-qwen2-mlm-legacy").folder / "tokenizer", self.folder / "tokenizer"
        )

    def teardown(self):
        shutil.rmtree(self.folder)

    def attempt(self, out, **more):
        tokenizer = None if self.options.get("no_tokenizer") else self.folder / "tokenizer"
        return unshard.convert(
            self.folder / "source", out, tokenizer=tokenizer, no_parity=True, **self.options, **more
        )

    @initialize(is_converted=st.booleans())
    def start(self, is_converted):
        if is_converted:
            self.attempt(self.out)

    @rule(overwrite=st.booleans())
    def convert(self, overwrite):
        before = tree_of(self.out)
        try:
            result = self.attempt(self.out, overwrite=overwrite)
        except unshard.Refusal as refusal:
            SEEN["refused"] += 1
            assert not overwrite or "did not write" in str(refusal) or "not a model" in str(refusal)
            assert not before or tree_of(self.out) == before  # a kill may have set it aside
        else:
            SEEN["reused" if result.reused else "converted"] += 1
            shutil.rmtree(self.folder / "fresh", ignore_errors=True)
            fresh = tree_of(self.attempt(self.folder / "fresh").out)
            assert tree_of(self.out) == fresh | self.foreign
            assert not (self.folder / ".out.partial").exists()

    @rule(kind=st.sampled_from(list(EDITS)), number=st.integers(0, 3))
    def edit_an_input(self, kind, number):
        EDITS[kind](self.folder, number)

    @rule(option=st.sampled_from(OPTIONS))
    def change_an_option(self, option):
        self.options.update([option])

    @rule(name=st.sampled_from(FOREIGN))
    def add_a_file(self, name):
        if self.out.exists() and not (self.out / name).exists():
            (self.out / name).parent.mkdir(exist_ok=True)
            (self.out / name).write_bytes(self.foreign.setdefault(name, name.encode()))

    @rule(moment=st.integers(0, 45))
    def kill(self, moment):
        """A real SIGKILL, in a fork, just before its n-th change to a folder."""
        sources.planned(self.folder / "source", tokenizer=self.folder / "tokenizer")  # cached then
        if not (child := os.fork()):
            try:
                die_at(moment)
                self.attempt(self.out, overwrite=True)
            finally:
                os._exit(0)
        SEEN["killed"] += os.WIFSIGNALED(os.waitpid(child, 0)[1])

    @invariant()
    def no_foreign_file_has_changed(self):
        assert all((self.out / name).read_bytes() == data for name, data in self.foreign.items())

    @invariant()
    def a_folder_that_loads_has_all_its_files(self):
        if (self.out / "config.json").exists():
            listed = json.loads((self.out / "conversion/record.json").read_text())["files"]
            assert all((self.out / name).exists() for name in listed)


def die_at(moment):
    countdown = iter(range(moment))

    def count(event, _):
        if event in CHANGES_ON_DISK and next(countdown, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)


def test_any_sequence():
    examples = max(25, settings().max_examples // 10)
    run_state_machine_as_test(
        Conversions, settings=settings(max_examples=examples, stateful_step_count=15)
    )
    assert all(SEEN[outcome] >= 5 for outcome in ("converted", "reused", "refused", "killed")), SEEN
