"""The parity step: opens both sides, and hands them to the gate."""

import hashlib
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from unshard.containers import model_folder
from unshard.containers.documents import read_typed_json
from unshard.containers.place import Place, open_place
from unshard.containers.tensor import Tensor
from unshard.errors import ParityFailure, Refusal
from unshard.parity.verdict import NEEDS_VERSION_5, Verdict
from unshard.pipeline import pages, progress, rounding, slow_imports, written
from unshard.pipeline.options import Options
from unshard.pipeline.planning import Planned
from unshard.pipeline.target import Target
from unshard.weights import writer
from unshard.workers import without_blas_threads
lazy from unshard.parity import gate
lazy from unshard.parity.gate import Elsewhere, Folder
lazy from unshard.parity.text import SourceText
lazy from unshard.parity.torch_state import choose_device


def modules(options: Options) -> list[str]:
    """Those of the proof that are slow to import."""
    slow = ["unshard.parity.gate", "transformers.modeling_utils", *["peft"] * options.adapter]
    return [] if options.no_parity else slow


def recording(options: Options) -> tuple[dict[str, Tensor] | None, str | None]:
    """The tensors of the --expect file, and its digest."""
    if not options.expect:
        return None, None
    file = open_place(options.expect)
    if not file.is_file():
        raise Refusal(f"The --expect file {options.expect} does not exist.")
    blob = file.blob()
    digest = hashlib.file_digest(blob.open(), "sha256").hexdigest()
    return model_folder.open_safetensors(blob), digest


def require_usable(options: Options) -> None:
    """A mistake in these options should not cost a whole copy."""
    recording(options)
    if options.device.startswith("cuda") and not options.no_parity:
        choose_device(options.device)


def satisfies(verdict: Verdict, options: Options) -> bool:
    """Whether an earlier verdict is at least the proof that is now asked for."""
    if options.no_parity:
        return verdict.passed
    if verdict.outcome != "passed" or recording(options)[1] not in (None, verdict.expected_digest):
        return False
    scale = options.tolerance / (verdict.tolerance or 1)
    return all((check.error or 0) <= (check.tolerance or 0) * scale for check in verdict.checks)


def judge(planned: Planned, folder: Place, elsewhere: Elsewhere | None = None) -> Verdict:
    """With workers `elsewhere`, they have read the source for the copy, and checked its bytes."""
    if planned.options.no_parity:
        return Verdict()
    target = planned.target
    with progress.step("parity"), without_blas_threads(), written.tokenizer_on_disk(folder) as copy:
        with slow_imports.meanwhile(*modules(planned.options)):
            if not elsewhere:
                planned.download()
            writer.unpack_source(target.all_shards)
        checks_tokenizer = target.exports_tokenizer and written.has_tokenizer(folder)
        recorded, digest = recording(planned.options)
        candidate = _candidate(planned, folder, copy if checks_tokenizer else None)
        trial = gate.Trial(
            gate.Source(
                planned.checkpoint.model,
                planned.checkpoint.inventory.parameters,
                planned.checkpoint.inventory.adapter,
                target.config["vocab_size"],
                _source_text(target, checks_tokenizer),
                recorded,
            ),
            candidate,
            planned.options.tolerance,
            planned.options.device,
        )
        if elsewhere and not trial.can_be_spread:
            planned.download()
            elsewhere = None
        verdict = gate.judge(trial, partial(progress.advance, "parity"), elsewhere)
        if not elsewhere:
            writer.verify_source(target.all_shards)
    unchecked = [] if checks_tokenizer else ["No tokenizer was checked."]
    # The plan may have said so already, and with a better reason.
    is_said = candidate.config == target.config and any(
        NEEDS_VERSION_5 in note for note in target.notes
    )
    notes = [note for note in verdict.notes if not (is_said and NEEDS_VERSION_5 in note)]
    return replace(verdict, expected_digest=digest, notes=notes + unchecked)


def _candidate(planned: Planned, folder: Place, tokenizer: Path | None) -> Folder:
    target, generation = planned.target, folder / "generation_config.json"
    config, tensors, adapter_config = written.weights(folder, written.base_of(planned))
    return Folder(
        config,
        read_typed_json(generation) if generation.exists() else None,
        tensors,
        rounding.by_role(target.plan, tensors),
        tokenizer,
        rounding.unrounded(target.plan, tensors),
        adapter_config,
    )


def _source_text(target: Target, with_samples: bool) -> SourceText:
    ids, tokenizer = target.special_ids, target.tokenizer
    text = SourceText(
        vocabulary_size=tokenizer.vocabulary.size if tokenizer else None,
        eos=ids.eos,
        stop_ids=ids.stops,
        decoder_start=ids.decoder_start,
        generation=target.generation_config or {},
    )
    if not (tokenizer and with_samples):
        return text
    before, after = tokenizer.surrounding()
    return replace(
        text,
        samples=tokenizer.samples,
        before=before,
        after=after,
        tokens=tokenizer.vocabulary.tokens(),
        decodings=tokenizer.decodings(),
        longest_text=tokenizer.longest_text,
        chat_templates=tokenizer.chat_templates,
    )


def require_pass(planned: Planned, name: str, verdict: Verdict, report: Path) -> None:
    if verdict.passed:
        return
    conversion = pages.Subject.of(planned, name)
    try:
        report.parent.mkdir(parents=True, exist_ok=True)
        stem, numbers = report.stem, count(2)
        while report.exists() and not pages.is_report(report):
            report = report.with_stem(f"{stem}-{next(numbers)}")
        pages.write_report(report, conversion, verdict)
    except OSError as error:  # the verdict matters more than its page
        message = f"{verdict.first_difference()} No report could be written: {error}"
        raise ParityFailure(message, None, verdict, planned.description) from None
    raise ParityFailure(verdict.first_difference(), str(report), verdict, planned.description)
