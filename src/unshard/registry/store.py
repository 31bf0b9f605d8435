"""The registry of one working folder: all that the flows and the DVC stages ask of it."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from unshard.errors import Refusal
from unshard.evaluation.result import Evaluation
from unshard.evaluation.text import Text
from unshard.pipeline import loss, progress, recognition, written
from unshard.pipeline.conversion import convert_base
from unshard.pipeline.out import OwnFolder
from unshard.pipeline.params import Params
from unshard.pipeline.record import Record
from unshard.pipeline.release import Proven, Version
from unshard.registry import failures, history, promotion, queries, runs, versions
from unshard.registry.address import exists, require_alias, require_name
from unshard.registry.caller import Caller
from unshard.registry.curve import Curve
from unshard.registry.furthest import Arrival
from unshard.registry.outcomes import History
from unshard.registry.promotion import BASE_SUFFIX, Promotion
from unshard.registry.session import session
from unshard.registry.stored import Altered, StoredModel
from unshard.sources.standing import Run, Standing, standing


class Store:
    def __init__(self, params: Params, caller: Caller) -> None:
        self._params, self._folder, self._caller = params, params.folder, caller
        require_alias(params.registry.alias)

    def require_usable(self) -> None:
        if exists(self._folder):
            with session(self._folder) as client:
                runs.require_experiment(client, self._params)

    def find(self, name: str, fingerprint: str) -> tuple[Record, dict[str, bytes]] | None:
        """A version's record, and the files by which it is recognised."""
        with session(self._folder) as client:
            for version in filter(versions.is_whole, queries.versions(client, name)):
                if version.tags["fingerprint"] != fingerprint:
                    continue
                stored = StoredModel.of(client, version, self._folder)
                if record := stored.record():
                    return record, stored.read(recognition.TELLING_FILES)
        return None

    def history(self, name: str, text: Text | None = None) -> History:
        with session(self._folder) as client:
            return history.read(client, self._params, name, text)

    def model_created(self, name: str) -> int | None:
        with session(self._folder) as client:
            return model.creation_timestamp if (model := queries.model(client, name)) else None

    def model_names(self) -> list[str]:
        with session(self._folder) as client:
            return history.model_names(client, self._params)

    def known_loss(self, name: str, record: Record, text: Text) -> Evaluation | None:
        """That of a version with the same files."""
        with session(self._folder) as client:
            curve = Curve(client, self._params, name, text)
            for version, _, listed in versions.alike(client, self._params, name, record):
                if listed and isinstance(found := curve.of(version), Evaluation):
                    return found
        return None

    def register(self, name: str, proven: Proven) -> Version:
        """The same files give the same version, unless its proof is weaker than this one."""
        require_name(name)
        base = self._register_base(name, proven) if proven.record.is_adapter else None
        self._evaluate_earlier(name, proven.text, proven.planned.options.device)
        with progress.step("register"), session(self._folder) as client:
            runs.require_experiment(client, self._params)
            stands = self._standing(proven)
            version, is_new = versions.find_or_create(
                client, self._params, name, proven, stands, base, self._caller
            )
            if proven.text and proven.evaluation:
                Curve(client, self._params, name, proven.text).add(version, proven.evaluation)
            saves = {stands.save, proven.planned.source.name}
            failures.settle(client, self._params, name, saves)
            result = promotion.promote(
                client, self._params, name, stands.run, proven.text, Arrival(version, stands)
            )
        number = int(version.version)
        aliases = [alias for alias, holder in result.holders.items() if holder == number]
        to_others = [line for alias, line in result.moves.items() if alias not in aliases]
        notes = to_others + result.removals + result.notes + result.unscored
        return Version(name, number, version.tags["fingerprint"], is_new, aliases, notes)

    def promote(self, name: str, run: Run, text: Text | None, device: str) -> Promotion:
        """Follows what happens between registrations: a rollback, a new text, a deleted alias."""
        self._evaluate_earlier(name, text, device)
        with session(self._folder) as client:
            return promotion.promote(client, self._params, name, self._from_here(run), text, None)

    def log_failure(self, name: str, source: str, error: Exception) -> None:
        with session(self._folder) as client:
            failures.log(client, self._params, name, source, error, self._caller)

    def _register_base(self, name: str, adapter: Proven) -> str:
        """All steps of a run find the same version again. Returns its address."""
        out = OwnFolder(self._folder / "models", f"{name}{BASE_SUFFIX}")
        result = convert_base(adapter.planned, out, self._folder, partial(self.register, out.name))
        assert result.version is not None
        return result.version.uri

    def _evaluate_earlier(self, name: str, text: Text | None, device: str) -> None:
        """From the registry's own files, since the trainer may have deleted their checkpoints."""
        if not text:
            return
        with session(self._folder) as client:
            curve, found = Curve(client, self._params, name, text), queries.versions(client, name)
        for version in (v for v in found if queries.is_proven(v) and curve.of(v) is None):
            try:
                outcome = self._evaluate(version, text, device)
            except Altered:
                with session(self._folder) as client:
                    versions.mark_damaged(client, version)
                continue
            with session(self._folder) as client:
                Curve(client, self._params, name, text).add(version, outcome)

    def _evaluate(self, version: Any, text: Text, device: str) -> Evaluation | str:
        """Or why it has no loss. Other runs can use the registry meanwhile."""
        with ExitStack() as stack:
            with session(self._folder) as client:
                stored, under = StoredModel.of(client, version, self._folder), None
                if not (record := stored.record()):
                    raise Altered
                if loss.obstacle(record):
                    return ""
                if uri := version.tags.get("base"):
                    with queries.unless_missing():
                        base = client.get_model_version(*uri.split("/")[1:])
                        with suppress(Altered):
                            under = stack.enter_context(
                                StoredModel.of(client, base, self._folder).opened()
                            )
                    if not under:
                        return f"Its base, {uri}, is gone or damaged."
                folder = stack.enter_context(stored.opened())
            try:
                return loss.measure(folder, written.weights(under) if under else None, text, device)
            except Refusal as refusal:
                return str(refusal)

    def _standing(self, proven: Proven) -> Standing:
        """As it is now: the run may have gone on during the conversion."""
        planned = proven.planned
        found = standing(planned.source, planned.checkpoint)
        return replace(found, run=self._from_here(found.run))

    def _from_here(self, run: Run) -> Run:
        """A run inside the working folder stays the same run when that folder moves."""
        path, here = Path(run.address), self._folder.resolve()
        return (
            replace(run, address=str(path.relative_to(here))) if path.is_relative_to(here) else run
        )
