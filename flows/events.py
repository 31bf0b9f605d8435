"""The Prefect events that unshard listens for, and those that it sends."""

from typing import Any

from prefect.events import emit_event

from unshard.containers.place import open_place
from unshard.errors import cause_of, outcome_of
from unshard.pipeline.release import Result
from unshard.privacy import without_credentials
from unshard.sources.standing import meant_save

SAVED = "unshard.checkpoint.saved"
REGISTERED, FAILED = "unshard.model.registered", "unshard.model.failed"


def registered(source: str, result: Result) -> None:
    if (version := result.version) and version.is_new:
        _emit(
            REGISTERED,
            version.name,
            source,
            step=result.record.step,
            version=version.number,
            uri=version.uri,
            aliases=version.aliases,
            verdict=result.verdict.outcome,
            loss=result.evaluation and result.evaluation.loss,
            folder=result.out,
        )


def failed(name: str, source: str, error: Exception) -> None:
    step = meant_save(open_place(source))[1]
    _emit(FAILED, name, source, step=step, outcome=outcome_of(error), cause=cause_of(error))


def _emit(event: str, name: str, source: str, **facts: Any) -> None:
    resource = {"prefect.resource.id": f"unshard.model.{name}", "prefect.resource.name": name}
    emit_event(
        event, resource, payload={"name": name, "source": without_credentials(source)} | facts
    )
