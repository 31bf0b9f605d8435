"""`unshard init`: a folder set up for DVC and Prefect. Files that exist are left as they are."""

import json
import os
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from unshard.containers.place import is_remote, local_path, open_place
from unshard.errors import Refusal
from unshard.pipeline.params import FILE, Params
from unshard.privacy import printable, without_credentials
from unshard.registry.address import as_name, require_name
from unshard.sources.steps import is_run_folder, model_name

_DVC_SETTINGS = {
    "core.analytics": "false",
    "core.check_update": "false",
}
_SOURCE_DEPENDENCY = "        - ${item.source}\n"
_IGNORED = ("/.unshard/", "/dvc_plots/", "/mlflow.db*", "/mlruns/", "/models/")
# The record beside them lists their checksums, and building them again is quicker than DVC's MD5.
_WORK_WEIGHTS = "/.unshard/work/*/*.safetensors"


def set_up(folder: Path, source: str | None, name: str | None, options: dict[str, Any]) -> None:
    entry = _entry(folder, source, name, options) if source else ""
    for file in (FILE, "dvc.yaml", "prefect.yaml"):
        text = (files("unshard.cli") / "templates" / file).read_text()
        if (folder / file).exists():
            print(f"Kept    {file}, which was already there")
        else:
            text = text.replace("models: {}\n", f"models:\n{entry}") if entry else text
            (folder / file).write_text(_with_other_inputs(text, folder), "utf-8")
            print(f"Wrote   {file}")

    has_git = any((parent / ".git").exists() for parent in (folder, *folder.parents))
    if not any((parent / ".dvc").is_dir() for parent in (folder, *folder.parents)):
        place = [] if (folder / ".git").exists() else ["--subdir" if has_git else "--no-scm"]
        _dvc(folder, "init", *place)
        for key, value in _DVC_SETTINGS.items():
            _dvc(folder, "config", key, value)
        print("Set up  DVC")
    _ignore(folder / ".dvcignore", [_WORK_WEIGHTS])
    if has_git:
        _ignore(folder / ".gitignore", _IGNORED)

    models = Params(folder).models.values()
    for model in models:
        _track(folder, model.source, has_git)
    for base in _bases(folder):
        _track(folder, base, has_git)
    print(
        "Next    dvc repro"
        if models
        else f"Next    list a model in {FILE}, then `unshard init` again to version its checkpoint"
    )


def _entry(folder: Path, source: str, name: str | None, options: dict[str, Any]) -> str:
    place = open_place(source)
    if not place.exists():
        raise Refusal(f"{source} does not exist.")
    name = name or as_name(model_name(place))
    require_name(name)
    values = {"source": source} | {key: value for key, value in options.items() if value}
    values |= {key: _from(folder, values[key]) for key in ("source", "base") if key in values}
    text = yaml.safe_dump({name: values}, allow_unicode=True, sort_keys=False)
    entry = textwrap.indent(text, "  ")
    if (folder / FILE).exists() and name not in Params(folder).models:
        print(printable(f"Add this under `models:` in {FILE}:\n{entry}"), file=sys.stderr)
    return entry


def _from(folder: Path, address: str) -> str:
    if is_remote(address):
        return address
    path = local_path(address)
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def _bases(folder: Path) -> list[str]:
    params = Params(folder)
    named = (model.options.get("base") for model in params.models.values())
    return list(dict.fromkeys(map(params.resolve, filter(None, named))))


def _with_other_inputs(text: str, folder: Path) -> str:
    """In dvc.yaml, by their paths: DVC fails on `${item.base}` where a model has none."""
    if _SOURCE_DEPENDENCY not in text:
        return text
    params = Params(folder)
    texts = dict.fromkeys(filter(None, (params.evaluate(name).text for name in params.models)))
    paths = (without_credentials(_from(folder, path)) for path in (*_bases(folder), *texts))
    lines = (f"        - {json.dumps(path, ensure_ascii=False)}\n" for path in paths)
    return text.replace(_SOURCE_DEPENDENCY, _SOURCE_DEPENDENCY + "".join(lines))


def _track(folder: Path, source: str, has_git: bool) -> None:
    """Versions a checkpoint that lies in the project. One elsewhere is only a dependency."""
    path = Path(source)
    if is_remote(source) or not path.exists() or not path.resolve().is_relative_to(folder):
        return
    if any(Path(f"{part}.dvc").is_file() for part in (path, *path.parents) if part.name):
        return
    name = path.relative_to(folder)
    if obstacle := _obstacle(folder, path):
        print(f"Left    {name} out of DVC's cache: {obstacle}")
        if has_git:
            pattern = "/" + re.sub(r"([][*?\\ ])", r"\\\1", name.as_posix())
            _ignore(folder / ".gitignore", [pattern])
    else:
        _dvc(folder, "add", "--no-relink", "--", str(path))
        print(f"Tracked {name} with DVC")


def _obstacle(folder: Path, path: Path) -> str | None:
    """The source belongs to the trainer, and DVC takes over what it tracks."""
    if is_run_folder(open_place(path)):
        return "training may still write to it. Once that has ended, `dvc add` it."
    if re.search(r"^cache\.type=.*(hard|sym)link", _dvc(folder, "config", "--list"), re.MULTILINE):
        return "with this cache.type, DVC would turn it into a read-only link."
    return None


def _ignore(file: Path, lines: Iterable[str]) -> None:
    present = file.read_bytes() if file.exists() else b""
    missing = [line for line in map(os.fsencode, lines) if line not in present.splitlines()]
    if missing:
        separator = b"\n" if present and not present.endswith(b"\n") else b""
        file.write_bytes(present + separator + b"\n".join(missing) + b"\n")


def _dvc(folder: Path, *arguments: str) -> str:
    command = [sys.executable, "-P", "-m", "dvc", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ChildProcessError(f"`dvc {arguments[0]}` failed: {done.stderr.strip()}")
    return done.stdout
