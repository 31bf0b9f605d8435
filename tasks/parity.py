"""Step 5: the gate."""

from prefect import get_run_logger

from unshard.errors import ParityFailure
from unshard.parity.verdict import PROOFS, Verdict
from unshard.pipeline import release
from unshard.pipeline.build import Built
from unshard.pipeline.params import Params
from unshard.pipeline.release import Proven
from unshard.registry import open_store
from unshard.tasks.common import progress_bar, show_table, show_text, step


@step("parity")
def check_parity(built: Built, name: str, params: Params) -> Proven:
    try:
        with progress_bar("parity"):
            proven = release.prove(built)
    except ParityFailure as failure:
        show_text("parity-verdict", "Parity failed", str(failure))
        try:
            open_store(params).log_failure(name, built.record, failure.verdict, failure.report)
        except OSError as error:  # the verdict must not be lost behind this
            get_run_logger().warning("The failed run could not be logged: %s", error)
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
