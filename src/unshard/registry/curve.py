"""The losses of one model's versions on one text. They share a run, so MLflow draws the curve."""

import json
from dataclasses import asdict
from typing import Any

from unshard.evaluation.result import Evaluation
from unshard.evaluation.text import Text
from unshard.pipeline.params import Params
from unshard.registry import labels, provenance, queries, runs

TEXT = "unshard.text"  # the run's tag for the text's digest
_OF_VERSION = "unshard.loss."  # and the id of the version's own run, which no other ever has


class Curve:
    def __init__(self, client: Any, params: Params, name: str, text: Text) -> None:
        self._client, self._params, self._name, self._text = client, params, name, text
        found = queries.runs(
            client, params.registry.experiment, name, f"tags.`{TEXT}` = '{text.digest}'"
        )
        kept = [run for run in found if not queries.is_deleted(run)]
        self._run_id = kept[0].info.run_id if kept else None
        self._tags = {key: value for run in kept for key, value in run.data.tags.items()}

    def of(self, version: Any) -> Evaluation | str | None:
        """Or why it has none, which is empty if no text could give one. None until it is tried."""
        stored = json.loads(self._tags.get(_OF_VERSION + str(version.run_id), "null"))
        return Evaluation(**stored) if isinstance(stored, dict) else stored

    def add(self, version: Any, found: Evaluation | str) -> None:
        if isinstance(self.of(version), Evaluation):
            return
        client, run_id = self._client, self._run_id or self._start()
        if isinstance(found, Evaluation):
            step = queries.step_of(version.tags) or 0
            client.log_metric(run_id, labels.LOSS, found.loss, step=step)
        key = _OF_VERSION + version.run_id
        self._tags[key] = json.dumps(found[:1000] if isinstance(found, str) else asdict(found))
        client.set_tag(run_id, key, self._tags[key])

    def show_on(self, version: Any) -> None:
        """Puts its loss on this text into a version's own run and its description."""
        found, run = self.of(version), queries.run_of(self._client, version)
        loss = found.loss if isinstance(found, Evaluation) else None
        if not queries.is_deleted(run):
            if found is None or run.data.tags.get(labels.SHOWN) == self._text.digest:
                return
            if loss is not None:
                model_id = version.source.removeprefix("models:/")
                step = queries.step_of(version.tags) or 0
                self._client.log_inputs(version.run_id, [provenance.of_text(self._text)])
                self._client.log_metric(
                    version.run_id, labels.LOSS, loss, step=step, model_id=model_id
                )
            self._client.set_tag(version.run_id, labels.SHOWN, self._text.digest)
        labels.renew_lead(self._client, version, loss)

    def _start(self) -> str:
        text, client = self._text, self._client
        title = f"{self._name}, loss on {text.file.name}"
        run = runs.start(
            client, self._params, self._name, title, {TEXT: text.digest}, max_tokens=text.max_tokens
        )
        client.log_inputs(run.run_id, [provenance.of_text(text)])
        client.set_terminated(run.run_id)
        self._run_id = str(run.run_id)
        return self._run_id
