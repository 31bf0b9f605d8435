"""`make bench`: measures the cases whose keys hold one of the given words, or all of them."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks import report
from benchmarks.cases import CASES, Case
from benchmarks.timing import Cost, files_of, measure, set_cache, timed

ROOT = Path(__file__).parents[1]
PYTHON = sys.executable
BARE_START = """
from unshard.flows.server import prefect_api
with prefect_api():
    import mlflow, prefect
    client = mlflow.MlflowClient("sqlite:///mlflow.db")
    prefect.flow(lambda: client.search_experiments(), name="bare")()
"""
PEFT_MERGE = """
import sys, peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
peft.PeftModel.from_pretrained(base, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
"""
IMPORTS = """
import os, torch, transformers.modeling_utils, unshard.parity.gate
torch.cuda.is_available() and torch.zeros(1, device="cuda")
os._exit(0)
"""
WHOLE_MODEL_LOSS = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
with torch.no_grad():
    for line in open(sys.argv[2]).read().splitlines():
        ids = tokenizer(line, return_tensors="pt").input_ids
        model(ids, labels=ids, use_cache=False).loss
"""


def generated(case: Case, folder: Path) -> Path:
    """The case's checkpoint. One that an earlier run finished in `folder` is used again."""
    source = folder / ("source" if case.model == "t5x" or not case.archive else "source.nemo")
    if not (done := folder / "generated").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        measure([PYTHON, "-m", "benchmarks.generate", case.key, source], folder)
        done.touch()
    return source


def bench(case: Case, source: Path, folder: Path, repeats: int, earlier: Path | None) -> dict:
    baseline = folder / "baseline" if case.lean else source
    size = sum(file.stat().st_size for file in files_of(source))
    costs: dict[str, list[Cost]] = {}
    releases = [None, earlier] if earlier and case.has_baseline else [None]

    def home_of(release: Path | None) -> Path:
        (home := folder / ("earlier" if release else "now")).mkdir(exist_ok=True)
        return home

    def take(name: str, command: list, result: str = "", cold=False, reads_weights=True) -> None:
        """Each release has a working folder, where `result` is cleared first."""
        for release in [None] if command[0] == PYTHON else releases:
            home = home_of(release)
            if result:
                shutil.rmtree(home / result, ignore_errors=True)
            set_cache(source, warm=case.fits_in_memory and not cold)
            run = partial(timed, size=size) if reads_weights else measure
            cost = run(by_release(release, command), home)
            costs.setdefault(name + report.EARLIER * bool(release), []).append(cost)
            is_new = not release and len(costs[name]) == 1
            if result and is_new and case.has_baseline and not name.startswith(("floor", "lean")):
                made = next((home / result).glob("**/config.json")).parent
                measure([PYTHON, "-m", "benchmarks.compare", case.key, baseline, made], folder)
            if result and not case.fits_in_memory:  # nor would two results fit on the disk
                shutil.rmtree(home / result)

    dtype = ["--dtype", case.dtype] if case.dtype else []
    floor = [PYTHON, "-m", "benchmarks.floor", source, "out"]
    convert = ["unshard", "convert", source, "out", *dtype]

    def take_other_interfaces() -> None:
        take("help", ["unshard", "--help"], reads_weights=False)
        take("floor, cold", floor, "out", cold=True)
        take("no parity, cold", [*convert, "--no-parity"], "out", cold=True)
        take("verify", ["unshard", "verify", source, "out"])
        take("python", [PYTHON, "-c", f"import unshard; unshard.convert('{source}', 'out')"], "out")
        for release in releases:  # creates the databases
            measure([PYTHON, "-c", BARE_START], home_of(release))
        take("bare start", [PYTHON, "-c", BARE_START], reads_weights=False)
        take("run", ["unshard", "run", source], "models")
        take("init", ["unshard", "init", source, "--name", "staged"])
        take("dvc repro", ["dvc", "repro"], "models")
        take("dvc repro, again", ["dvc", "repro"])

    for _ in range(repeats if case.fits_in_memory else 1):
        if case.lean:
            lean = [PYTHON, "-m", "benchmarks.lean", case.key, source, baseline]
            take("lean", lean, str(baseline))
        take("floor", floor, "out")
        take("no parity", [*convert, "--no-parity"], "out")
        take("inspect", ["unshard", "inspect", source], reads_weights=False)
        if case.parity:
            take("convert", convert, "out")
        if case.every_interface:
            take_other_interfaces()
        for release in releases:  # with its registry and DVC's cache
            shutil.rmtree(home_of(release))
        releases.reverse()  # whichever follows the floor's writes is slowed by them
    return {"key": case.key, "bytes": size, "costs": best_of(costs)}


def by_release(commands: Path | None, command: list) -> list:
    return ["env", f"PATH={commands}:{os.environ['PATH']}", *command] if commands else command


def bench_merge(case: Case, base: Path, folder: Path, repeats: int) -> dict:
    adapter, converted, for_peft = (base.with_name(n) for n in ("adapter", "converted", "peft"))
    convert = ["unshard", "convert", adapter, "out", "--base"]
    commands = {
        "floor": [PYTHON, "-m", "benchmarks.floor", base, "out"],
        "PEFT's merge": [PYTHON, "-c", PEFT_MERGE, converted, for_peft, "out"],
        "merge into the folder": [*convert, converted, "--no-parity"],
        "merge into the checkpoint": [*convert, base, "--no-parity"],
        "merge, with the gate": [*convert, base],
        "--adapter, with the gate": [*convert, base, "--adapter"],
    }
    return bench_commands(case, base, folder, repeats, commands)


def bench_evaluation(case: Case, source: Path, folder: Path, repeats: int) -> dict:
    model, text = source.with_name("converted"), source.with_name("text.txt")
    commands = {
        report.WHOLE_MODEL: [PYTHON, "-c", WHOLE_MODEL_LOSS, model, text],
        "evaluate": ["unshard", "evaluate", model, "--text", text],
    }
    return bench_commands(case, source, folder, repeats, commands)


def bench_index(case: Case, source: Path, folder: Path, repeats: int, earlier: Path | None) -> dict:
    commands = {"no parity": ["unshard", "convert", source, "out", "--no-parity"]}
    if earlier:
        commands[f"no parity{report.EARLIER}"] = by_release(earlier, commands["no parity"])
    return bench_commands(case, source, folder, repeats, commands)


def bench_bucket(case: Case, source: Path, folder: Path, repeats: int) -> dict:
    commands, address = {}, f"s3://bucket/{source.name}"
    with ExitStack() as servers:
        for name, delay in [("no delay", 0), ("30 ms", 0.03)]:
            command = [PYTHON, "-m", "benchmarks.bucket", str(source.parent), str(delay)]
            server = servers.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            servers.callback(server.kill)
            endpoint = f"AWS_ENDPOINT_URL=http://127.0.0.1:{int(server.stdout.readline())}"
            keys = ["AWS_ACCESS_KEY_ID=bench", "AWS_SECRET_ACCESS_KEY=bench"]
            commands[name] = ["env", endpoint, *keys, "unshard", "convert", address, "out"]
        commands["30 ms, no parity"] = [*commands["30 ms"], "--no-parity"]
        return bench_commands(case, source, folder, repeats, commands)


def bench_machine(case: Case, source: Path, folder: Path, repeats: int) -> dict:
    """The gate's own time is that of `verify`, less the imports."""
    convert, proven = ["unshard", "convert", source, "out"], folder / "proven"
    measure(["unshard", "convert", source, proven, "--no-parity"], folder)
    commands = {
        "floor": [PYTHON, "-m", "benchmarks.floor", source, "out"],
        "no parity": [*convert, "--no-parity"],
        "imports": [PYTHON, "-c", IMPORTS],
        "verify": ["unshard", "verify", source, proven],
        "convert": convert,
    }
    if shutil.which("nvidia-smi"):
        commands["convert, on the CPU"] = [*convert, "--device", "cpu"]
    return bench_commands(case, source, folder, repeats, commands)


def bench_commands(case: Case, base: Path, folder: Path, repeats: int, commands: dict) -> dict:
    costs: dict[str, list[Cost]] = {}
    size = sum(file.stat().st_size for file in files_of(base))
    for _, (name, command) in product(range(repeats), commands.items()):
        shutil.rmtree(folder / "out", ignore_errors=True)
        set_cache(base.parent, warm=True)
        costs.setdefault(name, []).append(timed(command, folder, size))
    return {"key": case.key, "bytes": size, "costs": best_of(costs)}


def best_of(costs: dict[str, list[Cost]]) -> dict[str, Cost]:
    return {
        name: Cost(min(run.seconds for run in runs), max(run.megabytes for run in runs))
        for name, runs in costs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="such as 3GB, or t5x")
    parser.add_argument("--repeats", type=int, default=3, help="the best time of these counts")
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--sources", type=Path, help="a folder that keeps the checkpoints")
    parser.add_argument("--earlier", type=Path, help="the bin folder of another release")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "benchmark")
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT)]))
    os.environ["PATH"] = f"{Path(PYTHON).parent}{os.pathsep}{os.environ['PATH']}"

    results, earlier = [], arguments.earlier and arguments.earlier.resolve()
    kinds = {
        "": partial(bench, earlier=earlier),
        "index": partial(bench_index, earlier=earlier),
        "evaluate": bench_evaluation,
        "bucket": bench_bucket,
        "machine": bench_machine,
    }
    for case in CASES:
        if not arguments.words or any(word in case.key for word in arguments.words):
            with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
                if not case.fits_in_memory and shutil.disk_usage(folder).free < 65e9:
                    print(f"{case.key}: skipped, since it needs 65 GB of disk", file=sys.stderr)
                    continue
                os.environ["PREFECT_HOME"] = f"{folder}/prefect"
                source = generated(case, Path(arguments.sources or folder, case.key).resolve())
                run = bench_merge if case.adapter_rank else kinds.get(case.size, kinds[""])
                results.append(run(case, source, Path(folder), arguments.repeats))
            costs = results[-1]["costs"].items()
            print(
                case.key,
                *(f"{n}: {s:.2f} s, {mb:.0f} MB" for n, (s, mb) in costs),
                sep="\n  ",
                file=sys.stderr,
            )
            (arguments.results / "results.json").write_text(json.dumps(results, indent=1))
    print(report.tables(results))


if __name__ == "__main__":
    main()
