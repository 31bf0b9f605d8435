"""The oracle's draw and its checker. Recording needs Megatron, and is left to `make oracle`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import unshard
from oracle import check
from oracle.judge import Wrong, judge
from oracle.megatron_lm import mixes, record
from oracle.megatron_lm.case import read_sweep
from oracle.recording import Failed, Rejected

FIXTURES = Path(__file__).parent / "fixtures"
LLAMA = "gpt-llama-mlm-current"
UNSUPPORTED = "nemo-t5-refuse-head-bias"


def copy_of(name, folder, **changes):
    case = Path(shutil.copytree(FIXTURES / name, folder / name))
    facts = json.loads((case / "case.json").read_text("utf-8"))
    (case / "case.json").write_text(json.dumps(facts | changes))
    return case


def with_one_logit_moved(folder, by):
    case = copy_of(LLAMA, folder)
    recording = load_file(case / "expected.safetensors")
    recording["logits"][-1, -1, 5] += by
    save_file(recording, folder / "moved")
    (folder / "moved").replace(case / "expected.safetensors")
    return case


def test_another_process_draws_the_same_mixes_in_any_order():
    program = "from oracle.megatron_lm.mixes import draw; print([draw(3, n) for n in range(200)])"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=check.ROOT, env=environment, text=True
    )
    backwards = [mixes.draw(3, number) for number in reversed(range(200))]
    assert printed.strip() == str(backwards[::-1])


def test_seed_number_and_attempt_each_change_the_mix():
    drawn = [mixes.draw(s, n, a) for s in range(2) for n in range(100) for a in range(2)]
    assert len({case.flags for case in drawn}) == len(drawn)
    assert len({case.name for case in drawn}) == len(drawn) // 2
    assert {case.ranks for case in drawn} == {1, 2, 3, 4}


def test_recurrent_layers_are_drawn_only_with_te_and_under_its_own_names():
    drawn = [mixes.draw(0, number) for number in range(200)]
    recurrent = [case for case in drawn if "--mamba-" in case.flags or "--linear-" in case.flags]
    assert recurrent and all(case.with_te for case in recurrent)
    assert not any(case.te_names for case in drawn if case.with_te)


def test_the_sweep_spells_out_its_bases():
    assert all("--hidden-size" in case.flags and "$" not in case.flags for case in read_sweep())


def test_only_a_rejection_is_redrawn_and_a_recording_is_kept(tmp_path, monkeypatch):
    cases = [mixes.draw(0, 0, attempt) for attempt in range(3)]

    def framework(case, folder):
        if case != cases[1]:
            raise Rejected("no")
        folder.mkdir()
        (folder / "case.json").write_text(json.dumps({"recipe": case.recipe}))

    def timeout(case, folder):
        raise Failed(case.flags)

    monkeypatch.setattr(record, "_record", framework)
    assert record.record_first(cases, tmp_path / "mix") == 1
    monkeypatch.setattr(record, "_record", timeout)
    assert record.record_first(cases, tmp_path / "mix") == 1
    with pytest.raises(Failed) as failure:
        record.record_first(cases, tmp_path / "other")
    assert str(failure.value) == cases[0].flags
    with pytest.raises(Failed, match="is no recording"):
        record.record_first(cases, tmp_path)


@pytest.mark.parametrize("by", [3e-4, float("nan")])
def test_one_logit_makes_a_folder_wrong(tmp_path, by):
    verdict, said = check.check(with_one_logit_moved(tmp_path, by))
    assert verdict == "wrong" and "logits are off" in said


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ({"decoder_start_token_id": 7}, "the decoder starts with 7"),
        ({"encoder_no_repeat_ngram_size": 3}, "change the scores"),
    ],
)
def test_an_encoder_decoder_must_generate_as_it_was_trained(tmp_path, setting, said):
    case, out = FIXTURES / "nemo-t5-geglu-tied", tmp_path / "out"
    unshard.convert(case / json.loads((case / "case.json").read_text("utf-8"))["checkpoint"], out)
    judge(out, case)
    file = out / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | setting))
    with pytest.raises(Wrong, match=said):
        judge(out, case)


@pytest.mark.parametrize(
    ("name", "outcome", "verdict"),
    [
        (UNSUPPORTED, "convert", "wrong"),
        (UNSUPPORTED, "either", "refused"),
        (LLAMA, "refuse", "wrong"),
    ],
)
def test_the_outcome_must_be_one_that_the_case_allows(tmp_path, name, outcome, verdict):
    found, said = check.check(copy_of(name, tmp_path, outcome=outcome))
    assert found == verdict and (verdict == "refused" or "but must" in said)


@pytest.mark.parametrize("error", [unshard.ParityFailure("differs"), KeyError("bug")])
def test_a_parity_failure_or_a_crash_is_no_refusal(monkeypatch, error):
    def convert(*_, **__):
        raise error

    monkeypatch.setattr(unshard, "convert", convert)
    verdict, said = check.check(FIXTURES / UNSUPPORTED)
    assert verdict == "wrong" and type(error).__name__ in said


def test_the_totals_and_the_exit_code(tmp_path, capsys):
    passing = [str(FIXTURES / LLAMA), str(FIXTURES / UNSUPPORTED)]
    assert check.main(["--only-5", *passing]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == "1 right, 1 refused, 0 wrong"
    assert check.main(["--only-5", str(copy_of(UNSUPPORTED, tmp_path, outcome="convert"))]) == 1


@pytest.mark.skipif(not check.OVERLAY.exists(), reason="`make test` installs Transformers 4.57")
def test_transformers_4_judges_too(tmp_path):
    moved = with_one_logit_moved(tmp_path, 1)
    with check.old_transformers() as old_judge:
        with pytest.raises(Wrong):
            old_judge(tmp_path, moved)
        verdict, said = check.check(FIXTURES / LLAMA, lambda out, _: old_judge(out, moved))
        assert verdict == "wrong" and "in 4.57: the logits are off" in said
        assert check.check(FIXTURES / LLAMA, old_judge)[0] == "right"
