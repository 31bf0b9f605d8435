"""Asks AutoTokenizer what it makes of a folder, since each class has rules and defaults of its own.

It runs in a second process and without torch, which spares the conversion a second and 200 MB.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from tokenizers import Tokenizer
lazy from transformers import AutoTokenizer

from unshard.errors import Refusal
from unshard.privacy import telemetry_off

# Settings that a class may have its own default for.
_OPTIONS = (
    *("padding_side", "truncation_side", "model_max_length", "split_special_tokens"),
    "clean_up_tokenization_spaces",
)
_ANSWER = "answer"


class Answer(TypedDict):
    """The tokenizer as AutoTokenizer loads it."""

    tokenizer: str  # as tokenizer.json
    named_tokens: dict[str, str]  # such as eos_token
    extra_tokens: list[str]
    options: dict[str, Any]
    input_names: list[str]
    left_out: list[str]  # names of tokens that the class would have made up


Ask = Callable[[Mapping[str, bytes]], Answer]


@contextmanager
def started(name: object) -> Iterator[Ask]:
    """The process imports Transformers while the caller gets the files ready."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", "-m", __name__, folder]
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stderr"), subprocess.PIPE)
        with telemetry_off():
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, **pipes)
        with process:
            try:
                yield partial(_ask, name, Path(folder), process)
            finally:
                process.kill()


def _ask(
    name: object, folder: Path, process: subprocess.Popen[bytes], files: Mapping[str, bytes]
) -> Answer:
    for file, data in files.items():
        (folder / file).write_bytes(data)
    said = process.communicate()[1].decode(errors="replace")
    if process.returncode:
        raise ChildProcessError(f"Transformers could not be asked:\n{said[-1500:]}")
    answer: Answer | str = json.loads((folder / _ANSWER).read_bytes())
    if isinstance(answer, str):
        raise Refusal(f"Transformers cannot load the tokenizer in {name}: {answer}")
    return answer


def answer_of(folder: Path, wait_for_files: Callable[[], object]) -> Answer | str:
    """Or why there is none."""
    load = partial(
        AutoTokenizer.from_pretrained, folder, trust_remote_code=False, local_files_only=True
    )
    wait_for_files()

    try:
        loaded, invented = load(), []
        if (folder / "tokenizer.json").exists():
            # A class appends its default tokens even if no file has them. No model has their rows.
            saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
            others = (
                file
                for file in folder.glob("*.json")
                if "token" in file.name and file.stem != "tokenizer"
            )
            stated = "".join(json.dumps(json.loads(file.read_bytes())) for file in others)
            invented = [
                name
                for name, token in loaded.special_tokens_map.items()
                if saved.token_to_id(token) is None and json.dumps(token) not in stated
            ]
            loaded = load(**dict.fromkeys(invented)) if invented else loaded
        return Answer(
            tokenizer=loaded.backend_tokenizer.to_str(),
            named_tokens=loaded.special_tokens_map,
            extra_tokens=list(map(str, loaded.extra_special_tokens)),
            options={name: getattr(loaded, name) for name in _OPTIONS},
            input_names=list(map(str, loaded.model_input_names)),
            left_out=invented,
        )
    except Exception as error:
        return f"{type(error).__name__}: {error}".replace(str(folder), "its folder")[:300]


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    gc.disable()
    Path(sys.argv[1], _ANSWER).write_text(json.dumps(answer_of(Path(sys.argv[1]), sys.stdin.read)))
    os._exit(0)  # freeing a large vocabulary would keep the caller waiting
