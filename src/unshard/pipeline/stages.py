"""The DVC stages of a model in params.yaml. They hand each other files."""

import csv
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from unshard.containers.documents import read_json
from unshard.containers.place import Place, open_place
from unshard.errors import Refusal, UsageError
from unshard.evaluation.result import Evaluation
from unshard.evaluation.text import Text
from unshard.parity.verdict import Verdict
from unshard.pipeline import (
    build,
    files,
    loss,
    planning,
    proof,
    recognition,
    release,
    slow_imports,
    written,
)
from unshard.pipeline.build import Built
from unshard.pipeline.contents import Contents, changing_what_loads
from unshard.pipeline.conversion import Steps
from unshard.pipeline.params import FILE, Params
from unshard.pipeline.planning import Planned
from unshard.pipeline.record import Record, write_json
from unshard.pipeline.release import Proven, Result, Version
from unshard.pipeline.workspace import Workspace
from unshard.weights.plan import Shard


class Stages:
    def __init__(self, params: Params, name: str) -> None:
        if name not in params.models:
            raise UsageError(f"{FILE} has no model called {name!r}.")
        if "/" in name or name.startswith("."):
            raise UsageError(f"The model name {name!r} cannot be the name of a folder.")
        self.model = params.models[name]
        self._options = replace(params.options(self.model.options), overwrite=True)
        self._params, self._folder = params, params.folder
        self._identity = params.folder / ".unshard" / "identity" / name
        self._work = params.folder / ".unshard" / "work" / name
        self._reports = params.folder / "reports" / name
        self._out = params.folder / "models" / name

    def identify(self) -> None:
        """DVC cannot know which files a conversion reads, so later stages depend on these."""
        planned, options = self._plan(), self._options
        model = asdict(planned.description) | {"files": planned.small_checksums}
        model |= {"fingerprint": planned.fingerprint, "weights_recipe": planned.weights_recipe}
        write_json(self._identity / "model.json", model)
        asked = {key: getattr(options, key) for key in ("no_parity", "tolerance", "device")}
        write_json(self._identity / "proof.json", asked | {"expect": proof.recording(options)[1]})
        if text := self._params.text(self.model.name):
            loss.require_suited(planned, text)
        write_json(self._identity / "text.json", {"digest": text and text.digest})

    def build(self) -> Result:
        options = replace(self._options, no_parity=True, expect=None)
        write = partial(build.write_shards, keep_cached=True)  # for the parity stage
        steps = Steps(remap=partial(build.remap, write=write))
        return steps.run(self.model.source, str(self._work), options, self._folder, self.model.name)

    def parity(self) -> Verdict:
        with slow_imports.meanwhile(*proof.modules(self._options)):
            planned, (built, folder) = self._plan(), self._whole_build()
        verdict = proof.judge(planned, folder)
        subject = {"fingerprint": built.fingerprint}
        write_json(self._reports / "parity.json", verdict.to_json() | subject)
        write_json(self._reports / "metrics.json", _readable(verdict.metrics()))
        with (self._reports / "blocks.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["index", "block", "error", "tolerance"])
            table.writerows(
                (i, c.block, c.error, c.tolerance) for i, c in enumerate(verdict.by_block())
            )
        proof.require_pass(planned, self.model.name, verdict, self._reports / "report.html")
        return verdict

    def evaluate(self) -> Evaluation | None:
        """None without a text, or for a model that predicts none."""
        built, found = Record.read(open_place(self._work)), None
        if (text := self._params.text(self.model.name)) and not loss.obstacle(built):
            built, folder = self._whole_build()
            base = written.base_of(self._plan()) if built.is_adapter else None
            found = loss.measure(folder, base, text, self._options.device)
        stored = {"fingerprint": built.fingerprint, "evaluation": found and asdict(found)}
        write_json(self._reports / "evaluation.json", stored)
        metrics = {"loss": found.loss, "tokens": found.tokens} if found else {}
        write_json(self._reports / "loss.json", metrics)
        return found

    def publish(self, register: Callable[[Proven], Version] | None) -> Result:
        """A whole conversion, which takes from the earlier stages what is still current."""
        steps = Steps(
            remap=partial(build.remap, write=self._take_weights),
            prove=self._take_verdict,
            evaluate=self._take_loss,
            publish=partial(release.publish, register=register),
        )
        name, text = self.model.name, self._params.text(self.model.name)
        return steps.run(self.model.source, str(self._out), self._options, self._folder, name, text)

    def has_built(self, published: Record) -> bool:
        built = Contents.read(open_place(self._work)).record
        return built is not None and built.fingerprint == published.fingerprint

    def _plan(self) -> Planned:
        source = planning.open_source(self.model.source, near=self._work.parent)
        return planning.plan(planning.load(source, self._options))

    def _whole_build(self) -> tuple[Record, Place]:
        """With a folder that holds its files. The last stage moves the weights to OUT, and DVC
        restores the work folder without them, or beside those of another build."""
        work = Contents.read(open_place(self._work))
        if work.record and work.is_intact:
            return work.record, work.place
        if work.record and self._is_published(work.record):
            return work.record, open_place(self._out)
        files.remove(self._work)
        return self.build().record, open_place(self._work)

    def _is_published(self, built: Record) -> bool:
        with suppress(Refusal):
            out = Contents.read(open_place(self._out))
            if out.record and not changing_what_loads(out.foreign, built.has_tokenizer):
                return out.record.files == built.files and out.is_intact
        return False

    def _take_weights(
        self, planned: Planned, shards: list[Shard], workspace: Workspace
    ) -> dict[str, int]:
        names = [shard.file for shard in shards]
        if built := _holding_weights(self._work, planned):
            for name in names:
                shutil.move(self._work / name, workspace.model / name)
        elif built := _holding_weights(self._out, planned):
            files.copy(names, self._out, workspace.model)
        else:
            return build.write_shards(planned, shards, workspace)
        return {name: built.files[name] for name in names}

    def _take_verdict(self, built: Built) -> Proven:
        stored = self._report_on(built.record, "parity.json")
        if stored and proof.satisfies(verdict := Verdict.from_json(stored), self._options):
            return release.prove(built, lambda *_: verdict)
        return release.prove(built)

    def _take_loss(self, proven: Proven, text: Text) -> Proven:
        stored = self._report_on(proven.record, "evaluation.json").get("evaluation")
        is_current = stored and stored["text_digest"] == text.digest
        return release.evaluate(
            proven, text, Evaluation(**stored) if stored and is_current else None
        )

    def _report_on(self, wanted: Record, name: str) -> dict[str, Any]:
        """An earlier stage's file, if that stage ran on the same model."""
        with suppress(Refusal):
            built, stored = (
                Record.read(open_place(self._work)),
                read_json(open_place(self._reports) / name),
            )
            if stored.get("fingerprint") == built.fingerprint and recognition.behaves_alike(
                built, wanted
            ):
                return stored
        return {}


def _holding_weights(folder: Path, planned: Planned) -> Record | None:
    """The folder's record, if the planned weights lie there whole."""
    found = Contents.read(open_place(folder))
    is_planned = found.record and found.record.weights_recipe == planned.weights_recipe
    return found.record if is_planned and found.is_intact else None


def _readable(metrics: dict[str, float]) -> dict[str, float]:
    """DVC's tables round to five places, so small figures are given in parts per million."""
    small = {key for key in metrics if key.endswith(("_error", "_kl"))}
    return {
        f"{k}_ppm" if k in small else k: v * 1e6 if k in small else v for k, v in metrics.items()
    }
