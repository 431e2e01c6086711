"""Runs that release 0.1.0 wrote still load, generate and resume."""

import json
import shutil

import pytest
from runs import load_metrics, run_train
from support import ROOT, require_module

import mlx_cot as cot
from mlx_cot.cli import export

FIXTURE_DIRECTORY = ROOT / "tests/data/release_0_1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())["runs"]
RESTART_REASONS = {"two_voices": "speaker", "tags": "tags", "twice": "recording"}
# Release 0.1.0's greedy frames for "ebb", with the plan below where a model has plans.
EXPECTED_FRAMES = {
    "frames": [[8, 15, 4], [7, 7, 2], [14, 15, 7]],
    "delay": [[2, 6, 10], [2, 6, 10], [2, 6, 10]],
    "flat": [[10, 15, 11], [2, 2, 8], [2, 13, 8]],
    "gpt_neox": [[3, 13, 4], [3, 13, 4], [3, 13, 8]],
}


@pytest.fixture
def run(name, tmp_path):
    require_module("mlx_lm")
    return shutil.copytree(FIXTURE_DIRECTORY / "runs" / name, tmp_path / name)


def resume_run(name, run, *flags):
    return run_train(
        [FIXTURE_DIRECTORY / "rows" / file for file in EXPECTED[name]["files"]], run, "--resume", "--steps", 4, *flags
    )


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - RESTART_REASONS.keys()))
def test_resumed_run_has_the_expected_losses(name, run, capsys):
    assert resume_run(name, run) == 0
    assert [line["loss"] for line in load_metrics(run)[2:]] == pytest.approx(EXPECTED[name]["next_losses"], rel=1e-4)
    assert "restarts" not in capsys.readouterr().err
    assert resume_run(name, run) == 0
    assert cot.load_model(run).config.text_on_frames


@pytest.mark.filterwarnings("ignore:the model")
@pytest.mark.parametrize("name", EXPECTED_FRAMES)
def test_run_generates_the_expected_frames(name, run):
    generator = cot.Generator.load(run, compile=False)
    plan = [{"pitch_bin": 3, "dur_bin": 4, "energy_bin": 1}] if generator.model.spec.plan else None
    assert (
        generator("ebb", plan=plan, temperature=0, repetition_penalty=1, max_frames=3).codes.tolist()
        == EXPECTED_FRAMES[name]
    )


@pytest.mark.parametrize("name", RESTART_REASONS)
def test_run_with_corrected_rows_restarts_its_epoch_with_a_warning(name, run, capsys):
    assert resume_run(name, run) == 0
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "epoch 0 restarts" in line)
    assert RESTART_REASONS[name] in warning
    assert [line["step"] for line in load_metrics(run)] == [1, 2, 3, 4]
    if name == "two_voices":
        assert cot.load_model(run).spec.speakers == {0: "alice", 1: "bob"}


@pytest.mark.parametrize("name", ["frames"])
def test_best_checkpoint_is_found_from_the_metrics(name, run):
    assert cot.load_model(run / "best").base.directory.name == "checkpoint-000002"


@pytest.mark.parametrize("name", ["flat"])
def test_resume_excludes_validation_rows_from_training(name, run, capsys):
    assert resume_run(name, run, "--validation", FIXTURE_DIRECTORY / "rows/held.jsonl") == 0
    assert "epoch 0 restarts" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:the model")
@pytest.mark.parametrize("name", EXPECTED)
def test_export_generates_the_same_speech_as_the_run(name, run, tmp_path):
    assert export.main([str(run), "--out", str(tmp_path / "out")]) == 0
    options = {"temperature": 0, "max_frames": 3, "repetition_penalty": 1}
    before, after = (cot.Generator.load(path, compile=False)("ebb", **options) for path in (run, tmp_path / "out"))
    assert before.row() == after.row()
    assert before.codes.shape[1] == 3
