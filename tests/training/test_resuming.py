"""Option inheritance, the best checkpoint, the schedule, signals and name resolution of a run."""

import dataclasses
import errno
import json
import shutil
import signal
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from rows import make_corpus, open_frames, write_jsonl
from runs import QUICK, assert_same_losses, load_metrics, read_all_files, run_train
from support import require_module

import mlx_cot as cot
from mlx_cot import training
from mlx_cot.models.checkpoints import Checkpoint, list_checkpoints
from mlx_cot.models.export import export_model
from mlx_cot.models.loading import AmbiguousModelError

TINY = {"model": "tiny", "compile": False}


@pytest.fixture(scope="module")
def data():
    require_module("mlx_lm")
    return open_frames(make_corpus(6, longest=6))


def train_until(trainer, last_step, signal_number=signal.SIGINT):
    with pytest.raises(KeyboardInterrupt):
        trainer.run(lambda record: record["step"] == last_step - 1 and signal.raise_signal(signal_number))


def convert_to_release_0_2(run, **changes):
    """Remove the state keys that release 0.2 did not write."""
    path = Checkpoint(run).directory / "state.json"
    new_keys = ("previous_best_steps", "defaulted_options", "cooldown_offset", "prefetch")
    state = {key: value for key, value in json.loads(path.read_text()).items() if key not in new_keys}
    path.write_text(json.dumps(state | changes))


@pytest.mark.parametrize("length", [{"steps": 5000}, {"epochs": 900}], ids=str)
def test_resume_inherits_every_omitted_option(data, tmp_path, length):
    options = length | {"accumulate": 2, "clip": 0.5, "keep": 7, "save_every": 3, "validate_every": 4}
    batches = {"batch_size": 2, "seed": 5, "max_shapes": 2, "prefetch": 1}
    first = cot.Trainer(data, tmp_path, batches=batches, notes={"a": 1}, **TINY, **options)
    train_until(first, 2)
    resumed = cot.Trainer(data, tmp_path, resume=True)
    assert (resumed.steps, resumed.options) == (first.steps, first.options)
    train_until(resumed, 4)
    state = Checkpoint(tmp_path).state
    assert (state["notes"], state["prefetch"], state["seed"]) == ({"a": 1}, 1, 5)


def test_resume_recomputes_defaults_and_prefers_explicit_options(data, tmp_path):
    cot.Trainer(data, tmp_path, epochs=1, keep=5, memory=8, **TINY).run()
    options = cot.Trainer(data, tmp_path, resume=True, steps=5000, keep=2).options
    assert (options.epochs, options.save_every, options.keep, options.memory) == (None, 500, 2, None)


def test_command_and_api_resume_each_other(tiny_corpus, tmp_path):
    run, flags = tmp_path / "run", (*QUICK, "--steps", 6, "--seed", 2, "--accumulate", 2)
    assert run_train(tiny_corpus, tmp_path / "expected", *flags) == 0
    assert run_train(tiny_corpus, run, *flags, "--save-every", 1, "--keep", 9) == 0
    for step in range(2, 7):
        shutil.rmtree(list_checkpoints(run)[step])
    train_until(cot.Trainer(cot.load_model(run).dataset(tiny_corpus), run, resume=True), 3)
    assert run_train(tiny_corpus, run, "--resume") == 0
    assert_same_losses(run, tmp_path / "expected")
    assert list(list_checkpoints(run)) == [1, 2, 3, 4, 5, 6]


def test_best_checkpoint_is_rescored_and_kept_when_the_validation_set_changes(data, tmp_path):
    rows = make_corpus(3, longest=6, seed=1)
    options = {"learning_rate": 0.01, "warmup": 1, "cooldown": 0, "validate_every": 1, "keep": 1}
    first = cot.Trainer(data, tmp_path, validation=open_frames(rows[:2]), steps=2, **options, **TINY)
    first.run()
    best_step = first.best["step"]
    with pytest.raises(ValueError, match="validation_fraction=0"):
        cot.Trainer(data, tmp_path, resume=True)

    validation = open_frames([*rows[:2], rows[0] | {"speech_tokens": rows[0]["speech_tokens"][::-1]}])
    expected_loss = training.validate(cot.load_model(tmp_path / "best"), validation)["loss"]
    changes = {"resume": True, "allow_changes": True, "validation": validation}
    diverging = cot.Trainer(data, tmp_path, steps=3, learning_rate=5, **changes)
    diverging.run()
    assert diverging.best == {"step": best_step, "loss": pytest.approx(expected_loss, rel=1e-4)}

    path = Checkpoint(tmp_path).directory / "state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"best": {"step": best_step, "loss": 1e30}}))
    cot.Trainer(data, tmp_path, steps=5, **changes).run()
    assert Checkpoint(tmp_path).state["best"]["step"] > best_step
    assert best_step in list_checkpoints(tmp_path)


def test_rescoring_does_not_change_training_losses(data, tmp_path):
    rows, options = make_corpus(3, longest=6, seed=1), TINY | {"cooldown": 0, "validate_every": 1}
    for name, row_count in (("same", 3), ("changed", 2)):
        run = tmp_path / name
        cot.Trainer(data, run, validation=open_frames(rows), steps=2, **options).run()
        path = Checkpoint(run).directory / "state.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"best": {"step": 1, "loss": 0}}))
        cot.Trainer(data, run, validation=open_frames(rows[:row_count]), steps=4, resume=True).run()
    same, changed = ([line["loss"] for line in load_metrics(tmp_path / name)] for name in ("same", "changed"))
    assert changed == pytest.approx(same, rel=1e-4)


def test_short_run_decays_its_learning_rate(data, tmp_path):
    cot.Trainer(data, tmp_path, steps=10, warmup=1, learning_rate=0.01, **TINY).run()
    expected = [0.01] * 6 + [0.008, 0.006, 0.004, 0.002]
    assert [line["learning_rate"] for line in load_metrics(tmp_path)] == pytest.approx(expected)


def test_a_release_0_2_run_keeps_its_schedule_over_several_resumes(data, tmp_path):
    cot.Trainer(data, tmp_path, steps=1, warmup=1, learning_rate=0.01, **TINY).run()
    convert_to_release_0_2(tmp_path)
    for steps in (4, 6):
        cot.Trainer(data, tmp_path, steps=steps, resume=True).run()
    assert [line["learning_rate"] for line in load_metrics(tmp_path)] == pytest.approx([0.01] * 6)


@pytest.mark.parametrize(("rate", "backbone_rate"), [(0, 0.01), (0.01, 0)])
def test_zero_learning_rate_affects_only_its_parameter_group(data, tmp_path, rate, backbone_rate):
    trainer = cot.Trainer(data, tmp_path, steps=2, learning_rate=rate, backbone_learning_rate=backbone_rate, **TINY)
    before = dict(tree_flatten(trainer.model.parameters()))
    after = dict(tree_flatten(trainer.run().parameters()))
    changed = {name for name in before if not mx.array_equal(before[name], after[name])}
    assert {name.startswith("backbone.") for name in changed} == {bool(backbone_rate)}


def test_a_release_0_2_run_with_zero_rate_still_trains_nothing(data, tmp_path):
    trainer = cot.Trainer(data, tmp_path, steps=1, learning_rate=0, **TINY)
    trainer.run()
    convert_to_release_0_2(tmp_path, options=dataclasses.asdict(trainer.options) | {"backbone_learning_rate": 0.1})
    cot.Trainer(data, tmp_path, steps=2, resume=True).run()
    assert load_metrics(tmp_path)[-1]["learning_rate"] == 0


def test_backbone_learning_rate_requires_a_trainable_backbone(data, tmp_path):
    model = nn.Linear(2, 2)
    model.losses = lambda batch: {}
    with pytest.raises(ValueError, match="backbone_learning_rate"):
        cot.Trainer(data, tmp_path, model=model, backbone_learning_rate=0.1)


def test_sighup_saves_a_checkpoint(data, tmp_path):
    previous = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        train_until(cot.Trainer(data, tmp_path / "saved", steps=5, **TINY), 3, signal.SIGHUP)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        cot.Trainer(data, tmp_path / "nohup", steps=4, **TINY).run(lambda _: signal.raise_signal(signal.SIGHUP))
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert [Checkpoint(tmp_path / name).state["step"] for name in ("saved", "nohup")] == [3, 4]


def test_a_closed_terminal_saves_before_its_error_is_raised(data, tmp_path):
    def report_to_closed_terminal(record):
        if record["step"] >= 2:
            raise OSError(errno.EIO, "Input/output error")

    with pytest.raises(OSError, match="Input/output") as caught:
        cot.Trainer(data, tmp_path, **TINY).run(report_to_closed_terminal)
    assert caught.value.errno == errno.EIO
    assert Checkpoint(tmp_path).state["step"] == len(load_metrics(tmp_path)) == 3


def test_new_run_rejects_a_nonempty_directory(data, tmp_path):
    cot.Trainer(data, tmp_path / "run", steps=1, **TINY).run()
    export_model(tmp_path / "run", tmp_path / "export")
    write_jsonl(tmp_path / "corpus/rows.jsonl", make_corpus(1))
    write_jsonl(tmp_path / "project/base/rows.jsonl", make_corpus(1))
    before = read_all_files(tmp_path)
    for name in ("export", "corpus", "project", "run/checkpoint-000001", "run/checkpoint-000009", "run/best"):
        with pytest.raises(FileExistsError):
            cot.Trainer(data, tmp_path / name, steps=1, **TINY)
    assert read_all_files(tmp_path) == before
    for name in (".DS_Store", "train.log"):
        write_jsonl(tmp_path / "logged" / name, [])
    assert cot.Trainer(data, tmp_path / "logged", steps=1, **TINY).step == 0


def test_a_size_that_is_also_a_model_directory_is_ambiguous(data, tiny_corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("tiny").mkdir()
    cot.Trainer(data, "tiny", steps=1, **TINY).run()
    cot.Trainer(data, "tiny", steps=2, resume=True, **TINY).run()
    with pytest.raises(AmbiguousModelError) as caught:
        cot.Trainer(data, "next", model="tiny")
    assert (caught.value.name, caught.value.directory) == ("tiny", Path.cwd() / "tiny")
    assert run_train(tiny_corpus, "next", *QUICK) == 1
    assert "ambiguous" in capsys.readouterr().err
    for name in ("./tiny", Path("tiny")):
        assert cot.Trainer(data, "next", model=name).model.base.directory.name == "checkpoint-000002"
    assert run_train(tiny_corpus, "next", "--model", "scratch:tiny", *QUICK[2:], "--steps", 1) == 0
    assert Checkpoint("next").state["options"]["model"] == "tiny"
