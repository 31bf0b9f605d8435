"""Puts conversions through llama.cpp, and compares its ids with those of Transformers.

    python -m oracle.llama_cpp.ids LLAMA_CPP_SOURCE

It needs llama-tokenize and llama-server on the PATH.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
import torch
import transformers

import unshard
from tests.support import real_models
from tests.support.cases import case, load_model
from tests.support.sources import EXAMPLE
from unshard.tokenizer.vocabulary import AWKWARD_TEXTS

NEW_TOKENS = 16
TEXTS = (
    *AWKWARD_TEXTS,
    *("\n", "\n\n\n", "\t", " ", "    ", "a\r\nb", "trailing newline\n", "back\\slash \\n"),
    *("3 33 333 3333 33333", "1,000,000.00", "0x1F 1e-9 -7", "I'M sure he'LL say 'tis so"),
    *("https://example.org/a?b=c&d=%20", "snake_case camelCase", "?!?!...---___", "é e\u0301"),
    *("👩\u200d👩\u200d👧 🇸🇪", "zero\u200bwidth \ufeffmark", "ไทย हिन्दी עברית", "x" * 200),
)


def sentencepiece_model(work):
    """A trained Mistral. The texts end inside its window of 24, which llama.cpp does not have."""
    return EXAMPLE.source, {}, ["2027 =", "14 =", "806 ="]


def sentencepiece_model_without_bos(work):
    """Its weights are random, and the server fails on output that is not UTF-8."""
    fixture = case("gpt-llama-mlm-current")
    return fixture.source, fixture.options, []


def byte_level_model(work):
    prompts = ["The capital of France is", "def fibonacci(n):\n", "Crème brûlée is made of"]
    checkpoint, _ = real_models.smol_as_nemo(work / "smol")
    # The file itself. From its folder, Transformers 5 drops the rule that splits digits.
    tokenizer = real_models.download(real_models.SMOL) / "tokenizer.json"
    return checkpoint, {"tokenizer": tokenizer}, prompts


def to_gguf(source, folder, file):
    converter = [sys.executable, f"{source}/convert_hf_to_gguf.py", folder, "--outfile", file]
    done = subprocess.run([*converter, "--outtype", "f32"], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def tokenize(file, text):
    command = [
        "llama-tokenize",
        "--model",
        file,
        "--ids",
        "--no-escape",
        "--log-disable",
        "--stdin",
    ]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return json.loads(done.stdout)


@contextmanager
def server(file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "--model", file, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", "256", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    command += ["--flash-attn", "off", "--threads", "1"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while not is_ready(address := f"http://127.0.0.1:{port}"):
            if process.poll() is not None:
                sys.exit(f"This failed: {' '.join(map(str, command))}")
            time.sleep(0.2)
        yield address
    finally:
        process.terminate()
        process.wait()


def is_ready(address):
    with suppress(requests.ConnectionError):
        return requests.get(f"{address}/health", timeout=10).ok


def continuation(address, prompt):
    request = {"prompt": prompt, "n_predict": NEW_TOKENS, "temperature": 0, "return_tokens": True}
    answer = requests.post(f"{address}/completion", json=request, timeout=300)
    answer.raise_for_status()
    return answer.json()["tokens"]


def comparisons(folder, file, prompts):
    """What was asked, the ids in Transformers, and those in llama.cpp."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), load_model(folder)
    for text in TEXTS:
        yield "text", text, tokenizer(text).input_ids, tokenize(file, text)
    with server(file) as address:
        for prompt in prompts:
            inputs = tokenizer(prompt, return_tensors="pt")
            with torch.no_grad():
                ids = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
            new = ids[0, inputs.input_ids.shape[1] :].tolist()
            yield "continuation", prompt, new, continuation(address, prompt)


def main(source):
    transformers.logging.disable_progress_bar()
    failed = False
    for make in (sentencepiece_model, sentencepiece_model_without_bos, byte_level_model):
        with tempfile.TemporaryDirectory() as work:
            checkpoint, options, prompts = make(Path(work))
            folder, file = Path(work, "out"), Path(work, "model.gguf")
            unshard.convert(checkpoint, folder, **options)
            to_gguf(source, folder, file)
            found = list(comparisons(folder, file, prompts))
        for kind in ("text", "continuation"):
            same = [ours == theirs for which, _, ours, theirs in found if which == kind]
            print(f"{make.__name__}: {sum(same)} of {len(same)} {kind}s have the same ids")
        for kind, text, ours, theirs in found:
            if ours != theirs:
                failed = True
                print(f"  {kind} {text!r}: {ours} in Transformers, {theirs} in llama.cpp")
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
