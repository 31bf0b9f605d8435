"""The failures that users are meant to read. Only `cli/` turns them into exit codes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from unshard.privacy import without_credentials


class UnshardError(Exception):
    """A failure whose message is the whole story: it needs no traceback and no retry."""

    def __init__(self, *arguments: str | None) -> None:
        super().__init__(*(text and without_credentials(text) for text in arguments))


class UsageError(UnshardError):
    """The options or the settings file make no sense."""


class Refusal(UnshardError):
    """The input is unsupported, ambiguous or damaged. Each argument is one cause."""

    def __str__(self) -> str:
        causes = list(dict.fromkeys(self.args))
        return causes[0] if len(causes) == 1 else "".join(f"\n- {cause}" for cause in causes)


class ParityFailure(UnshardError):
    """The converted model does not compute what the checkpoint computes."""

    def __init__(
        self, message: str, report: str | None = None, verdict: Any = None, about: Any = None
    ) -> None:
        super().__init__(message, report)
        self.report = report
        self.verdict = verdict
        self.about = about  # the model's description

    def __str__(self) -> str:
        return str(self.args[0]) + (f"\nReport: {self.report}" if self.report else "")


class FailedSteps(UnshardError):
    """A look of the watcher in which some steps failed. Each has been told already."""

    def __init__(self, errors: dict[str, Exception]) -> None:
        super().__init__(f"Failed in this look: {'; '.join(errors)}.")
        self.errors = errors


def outcome_of(error: Exception) -> str:
    kinds = {Refusal: "refused", ParityFailure: "parity failed", Exception: "failed"}
    return next(outcome for kind, outcome in kinds.items() if isinstance(error, kind))


def cause_of(error: Exception) -> str:
    """Short enough for a tag or an event."""
    return (without_credentials(error).strip() or type(error).__name__)[:4000]


class Causes(list[str]):
    """Gathers refusals, so that one message can name them all."""

    @contextmanager
    def gather(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.extend(refusal.args)

    def refuse_if_any(self) -> None:
        if self:
            raise Refusal(*self)


def damage(name: object, what: str) -> Refusal:
    return Refusal(f"{name} is damaged: {what}. Copy it again, or use another step.")


@contextmanager
def parsing(name: object) -> Iterator[None]:
    """Whatever a parser raises over a file's bytes is damage. Faults of the disk are not.

    Only for parsers: around other code it would pass our own bugs off as the user's.
    """
    try:
        yield
    except UnshardError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and (error.errno or type(error) is OSError):
            raise
        raise damage(name, f"{type(error).__name__}: {str(error)[:200]}") from error


def some(names: Sequence[str], limit: int = 6) -> str:
    """A list short enough for a message."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
