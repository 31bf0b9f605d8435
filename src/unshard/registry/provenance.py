"""Where a version comes from, as the inputs of its MLflow run and as lines of its description."""

import hashlib
import json
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag

from unshard.containers.place import Place, is_remote, open_place
from unshard.evaluation.text import Text
from unshard.pipeline.release import Proven
from unshard.registry import labels, queries
from unshard.registry.caller import Caller
from unshard.sources import trainer_figures

CHECKPOINT = "checkpoint"


class Provenance:
    def __init__(self, client: Any, save: Place, caller: Caller, proven: Proven | None) -> None:
        """A step that failed has no `proven`."""
        in_state = proven.planned.checkpoint.figures if proven else {}
        self.figures = trainer_figures.of_save(save, in_state) if proven else {}
        self.inputs = [
            _file(CHECKPOINT, save, proven.record.fingerprint if proven else "", self.figures)
        ]
        self.lines = [f"Source: {labels.as_code(str(save))}"]
        if proven and (base := proven.planned.options.base) and proven.record.base_fingerprint:
            self.inputs.append(_file("base", open_place(base), proven.record.base_fingerprint))
            self.lines.append(f"Base: {labels.as_code(str(open_place(base)))}")
        if loss := self.figures.get("val_loss"):
            self.lines.append(f"The trainer's val_loss: {loss:.6g}")
        if samples := self.figures.get("consumed_samples"):
            self.lines.append(f"Consumed samples: {samples:,.0f}")
        if caller.mlflow_run:
            self._add_training_run(client, caller.mlflow_run)
        if run_id := caller.prefect_run:
            self.inputs.append(_run("prefect run", "prefect", run_id, f"flow-runs/{run_id}"))
            self.lines.append(f"Prefect run: {labels.as_code(run_id)}")

    def _add_training_run(self, client: Any, run_id: str) -> None:
        self.inputs.append(_run("training run", "mlflow", run_id, f"runs:/{run_id}"))
        shown = run_id
        with queries.unless_missing():  # it may lie in another store
            run = client.get_run(run_id).info
            shown = (
                f"[{labels.as_code(run.run_name)}]({labels.run_page(run.experiment_id, run_id)})"
            )
        self.lines.append(f"Training run: {shown}")


def of_text(text: Text) -> DatasetInput:
    return _file("evaluation", text.file, text.digest)


def source_of(run: Any) -> str | None:
    datasets = (given.dataset for given in run.inputs.dataset_inputs) if run else ()
    sources = (json.loads(d.source) for d in datasets if d.name == CHECKPOINT)
    return next((str(*source.values()) for source in sources), None)


def _file(role: str, place: Place, content: str, profile: object = None) -> DatasetInput:
    address = str(place)
    kind, key = ("http", "url") if is_remote(address) else ("local", "uri")
    # MLflow keeps only the first source of a name and a digest, and files move.
    digest = hashlib.sha256(json.dumps([address, content]).encode()).hexdigest()[:32]
    described = json.dumps(profile) if profile else None
    return _input(Dataset(role, digest, kind, json.dumps({key: address}), profile=described))


def _run(role: str, kind: str, run_id: str, uri: str) -> DatasetInput:
    return _input(Dataset(role, run_id, kind, json.dumps({"uri": uri})))


def _input(dataset: Dataset) -> DatasetInput:
    return DatasetInput(dataset, [InputTag("mlflow.data.context", dataset.name)])
