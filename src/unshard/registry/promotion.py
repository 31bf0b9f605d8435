"""Where a model's aliases go, and which of its versions stay."""

from dataclasses import dataclass
from typing import Any

from unshard.evaluation.result import Evaluation
from unshard.evaluation.text import Text
from unshard.pipeline.params import Params
from unshard.registry import queries, retention
from unshard.registry.address import NEWEST
from unshard.registry.alias import Alias
from unshard.registry.curve import Curve
from unshard.registry.furthest import Arrival, Furthest
from unshard.registry.labels import LOSS
from unshard.registry.stored import StoredModel
from unshard.sources.standing import Run

BASE_SUFFIX = "-adapter-base"


@dataclass(frozen=True)
class Promotion:
    holders: dict[str, int]  # of unshard's aliases
    notes: list[str]  # what people should know of the outcome
    moves: dict[str, str]  # what to say of each alias that moved
    removals: list[str]
    unscored: list[str]  # why versions have no loss on the text
    is_stuck: bool = False  # none has one, so the best is not known


def promote(
    client: Any, params: Params, name: str, run: Run, text: Text | None, arrival: Arrival | None
) -> Promotion:
    if not (model := queries.model(client, name)):
        return Promotion({}, [], {}, [], [])
    versions = queries.versions(client, name)
    newest, champion = (Alias(client, model, n, versions) for n in (NEWEST, params.registry.alias))
    furthest = Furthest(
        client, versions, run, arrival, lambda v: StoredModel.of(client, v, params.folder).record()
    )
    latest = furthest.among(newest.own_choice, with_tokenizer=False)
    losses, unscored = _losses(Curve(client, params, name, text), versions) if text else ({}, {})
    if losses:
        best: int | None = min(
            losses, key=lambda number: (losses[number], number != latest, -number)
        )
    elif unscored:
        best = None
    else:
        held = champion.own_choice and [*champion.own_choice, *filter(None, [latest])]
        best = furthest.among(held, with_tokenizer=True)

    choices = {champion: best, newest: latest} if champion.name != NEWEST else {newest: latest}
    steps = {int(version.version): queries.step_of(version.tags) for version in versions}

    def called(number: int | None) -> str:
        assert number is not None
        facts = [f"step {steps[number]}"] if steps.get(number) is not None else []
        facts += [f"loss {losses[number]:.4f}"] if number in losses else []
        return f"version {number}" + (f" ({', '.join(facts)})" if facts else "")

    moves, notes = {}, []
    for alias, number in choices.items():
        if alias.move(number):
            moves[alias.name] = f"{alias.name} went to {called(number)}."
        if alias.is_pinned:
            notes.append(
                f"{alias.name} is pinned: it was moved to {called(alias.holder)} by hand, and "
                "stays there until you delete the alias."
            )
    arrived = int(arrival.version.version) if arrival else None
    if best and arrived in losses and arrived != best and not champion.is_pinned:
        notes.append(f"{champion.name} is {called(best)}, which has the lowest loss.")
    needed = {number for number in (best, latest, arrived, *unscored) if number}
    if params.registry.keep and not losses:
        needed |= _best_on_an_earlier_text(client, versions)
    removed = _remove_old(client, params, name, needed)
    removals = [f"registry.keep removed {', '.join(removed)}."] if removed else []
    holders = {alias.name: alias.holder for alias in choices if alias.holder}
    causes = {why: f"Version {number} has no loss: {why}" for number, why in unscored.items()}
    is_stuck = bool(unscored and not losses)
    return Promotion(holders, notes, moves, removals, list(causes.values()), is_stuck)


def _losses(curve: Curve, versions: list[Any]) -> tuple[dict[int, float], dict[int, str]]:
    """Of the proven versions, and why the others have none."""
    losses, unscored = {}, {}
    for version in filter(queries.is_ours, versions):
        curve.show_on(version)
        found = curve.of(version) if queries.is_proven(version) else None
        if isinstance(found, Evaluation):
            losses[int(version.version)] = found.loss
        elif found:
            unscored[int(version.version)] = found
    return losses, unscored


def _best_on_an_earlier_text(client: Any, versions: list[Any]) -> set[int]:
    """A text that has gone from params.yaml may have gone by mistake."""
    runs = {int(v.version): queries.run_of(client, v) for v in versions if queries.is_proven(v)}
    known = {n: r.data.metrics[LOSS] for n, r in runs.items() if r and LOSS in r.data.metrics}
    return {min(known, key=known.__getitem__)} if known else set()


def _remove_old(client: Any, params: Params, name: str, needed: set[int]) -> list[str]:
    """An adapter's base stays for as long as any version loads over it."""
    if not params.registry.keep or name.endswith(BASE_SUFFIX):
        return []
    removed = [f"version {n}" for n in retention.remove_old(client, params, name, needed)]
    named = (version.tags.get("base", "") for version in queries.versions(client, name))
    bases = {int(number) for uri in named if (number := uri.rpartition("/")[2]).isdecimal()}
    unused = retention.remove_old(client, params, name + BASE_SUFFIX, bases)
    return removed + [f"version {number} of the base" for number in unused]
