"""Step 5: the gate."""

from collections.abc import Callable
from functools import partial

from unshard.errors import ParityFailure
from unshard.parity.verdict import PROOFS, Verdict
from unshard.pipeline import proof, release
from unshard.pipeline.build import Built
from unshard.pipeline.release import Proven
from unshard.tasks.common import progress_bar, show_table, show_text, step


@step("parity")
def check_parity(built: Built, spread: Callable[..., list[Verdict]] | None) -> Proven:
    elsewhere = partial(spread, built.out.workspace) if spread else None
    try:
        with progress_bar("parity"):
            proven = release.prove(built, partial(proof.judge, elsewhere=elsewhere))
    except ParityFailure as failure:
        show_text("parity-verdict", "Parity failed", str(failure))
        raise
    _show(proven.verdict)
    return proven


def _show(verdict: Verdict) -> None:
    if verdict.proof == "none":
        show_text("parity-verdict", "Unproven", "Parity was switched off.")
        return
    finding = (
        f"The model {PROOFS[verdict.proof]}. Largest relative error: {verdict.largest_error:.1e}."
    )
    show_text("parity-verdict", "Parity passed", finding)
    rows = [
        {"block": c.block, "probe": c.probe, "error": f"{c.error:.1e}"} for c in verdict.by_block()
    ]
    show_table("parity-blocks", "Each block's worst probe", rows)
