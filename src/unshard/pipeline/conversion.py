"""The order of the steps. `convert`, the Prefect flow and the DVC stages all run through it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from unshard.containers.place import Place, is_remote, local_path, open_place
from unshard.errors import Refusal, UnshardError
from unshard.evaluation.text import Text
from unshard.pipeline import build, loss, planning, release
from unshard.pipeline.build import Built, Remapped
from unshard.pipeline.destination import require_apart
from unshard.pipeline.options import Options
from unshard.pipeline.out import Out, OwnFolder, claim
from unshard.pipeline.planning import Loaded, Planned
from unshard.pipeline.release import Proven, Result, Version


@dataclass(frozen=True)
class Steps:
    """Each takes the value that the one before it returned. A caller may wrap any of them."""

    load: Callable[[Place, Options], Loaded] = planning.load
    plan: Callable[[Loaded], Planned] = planning.plan
    remap: Callable[[Planned, Out], Remapped] = build.remap
    finish: Callable[[Remapped], Built] = build.finish
    prove: Callable[[Built], Proven] = release.prove
    evaluate: Callable[[Proven, Text], Proven] = release.evaluate
    publish: Callable[[Proven], Result] = release.publish

    def run(
        self,
        source: str,
        out: str | OwnFolder,
        options: Options,
        folder: Path,
        name: str | None = None,
        text: Text | None = None,
    ) -> Result:
        """`folder` is the working folder."""
        address = out if isinstance(out, str) else str(out.stem(None))
        place = planning.open_source(source, folder if is_remote(address) else local_path(address))
        require_apart(place, address)
        if options.base:
            require_apart(open_place(options.base), address, "--base")
        with _blaming_a_changed_source(place):
            planned = self.plan(self.load(place, options))
            if text:
                loss.require_suited(planned, text)
            with claim(out, name, planned, folder) as claimed:
                proven = self.prove(self.finish(self.remap(planned, claimed)))
                return self.publish(self.evaluate(proven, text) if text else proven)


def convert_base(
    adapter: Planned, out: OwnFolder, folder: Path, register: Callable[[Proven], Version]
) -> Result:
    """The model that a PEFT folder is loaded over."""
    options = replace(adapter.options, adapter=False, base=None, dtype=None, expect=None)
    steps = Steps(
        load=partial(planning.load_base_of, adapter),
        publish=partial(release.publish, register=register),
    )
    return steps.run(str(adapter.options.base), out, options, folder, out.name)


@contextmanager
def _blaming_a_changed_source(source: Place) -> Iterator[None]:
    """What a trainer rewrites or deletes during the run would otherwise look like damage."""
    existed = source.exists()
    try:
        yield
    except UnshardError, FileNotFoundError:
        if existed and not open_place(source.address).exists():
            raise Refusal(f"{source} was deleted while it was being converted.") from None
        source.inputs.require_unchanged()
        raise
